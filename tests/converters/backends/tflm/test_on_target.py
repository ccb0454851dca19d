"""Tests of the tflm engine against the Cortex-M7 build of TFLite Micro with CMSIS-NN named by MCU_DET_TFLM_LIB."""

import os
from pathlib import Path

import numpy as np
import pytest
import unicorn

from mcu_det.boards import BOARDS
from mcu_det.building import toolchain
from mcu_det.building.engines import TflmLibrary
from mcu_det.building.firmware import build_firmware
from mcu_det.converters.backends.c_source.formatting import render_template
from mcu_det.converters.backends.compiled.target import CORTEX_M7
from mcu_det.converters.backends.tflm.arena import compute_arena_bytes, compute_min_arena_bytes
from mcu_det.converters.backends.tflm.kernels import TFLM_KERNELS
from mcu_det.converters.errors import InputError
from mcu_det.converters.model import prepare_model, read_model
from mcu_det.converters.runtime.reference import ReferenceInterpreter
from mcu_det.profiling.elf_image import ElfImage
from mcu_det.profiling.emulator import Emulator
from mcu_det.verification.verify import verify
from tests.support.edge_case_layers import EDGE_CASES, build_edge_case_graph
from tests.support.graph_builder import generate_random_input
from tests.support.random_layers import LAYER_FACTORIES, build_random_graph

pytestmark = pytest.mark.skipif(
    "MCU_DET_TFLM_LIB" not in os.environ, reason="needs MCU_DET_TFLM_LIB and MCU_DET_TFLM_INCLUDE; see docs/convert.md"
)

REFERENCE_MODELS = [
    "himax_yolo_fastest_person_160_int8",
    "mcunet_person_det_160x128",
    "mlperf_resnet8_int8",
    "mlperf_vww_96_int8",
    "nxp_dperson_220_int8",
    "nxp_mpp_persondetect_160x128_int8",
    "nxp_nanodet_m05_320_int8",
    "nxp_ultraface_ultraslim_128_int8",
    "openmv_fomo_face_96_int8",
    "tflm_person_detect_int8",
]
TOO_LARGE = {("nxp_dperson_220_int8", "rt1060"), ("nxp_nanodet_m05_320_int8", "rt1060")}


@pytest.fixture(scope="module")
def library():
    includes = os.environ["MCU_DET_TFLM_INCLUDE"].split(os.pathsep)
    return TflmLibrary(
        Path(os.environ["MCU_DET_TFLM_LIB"]).absolute(), tuple(Path(path).absolute() for path in includes)
    )


@pytest.fixture(scope="module")
def harness(library, tmp_path_factory):
    directory = tmp_path_factory.mktemp("harness")
    values = {
        "name": "every",
        "NAME": "EVERY",
        "resolver": "resolver",
        "layout": "plain",
        "kernels": TFLM_KERNELS.values(),
    }
    for file in ("ops.h", "ops.cc"):
        (directory / f"every_{file}").write_text(
            render_template("mcu_det.converters.backends.tflm", f"{file}.j2", **values)
        )
    flags = ["-O2", "-std=c++17", "-fno-rtti", "-fno-exceptions", "-DTF_LITE_STATIC_MEMORY", "-I."]
    flags += [*(f"-I{path}" for path in library.includes), "-nostartfiles", "--specs=nosys.specs", "-Wl,-e0"]
    log_source = Path(__file__).parents[4] / "firmware" / "board" / "tflm_log.c"
    toolchain.run_tool("gcc", [*CORTEX_M7.compiler_flags, "-c", log_source], directory)
    sources = [Path(__file__).with_name("harness.cc"), "every_ops.cc", "tflm_log.o", library.archive]
    toolchain.run_tool("g++", [*CORTEX_M7.compiler_flags, *flags, *sources, "-o", "harness.elf"], directory)
    return ElfImage.from_elf((directory / "harness.elf").read_bytes())


def load_reference_model(shared_directory, name):
    description = Path(__file__).parents[3] / "support" / "descriptions" / f"{name}.toml"
    return read_model(shared_directory / "models" / f"{name}.tflite", description if description.exists() else None)


def start_interpreter(harness, model, arena_size):
    """Return the emulator, or None if `model` fails to allocate its tensors in `arena_size` bytes."""
    emulator = Emulator(harness)
    emulator.write_memory(harness.symbols["model"].address, model.to_bytes())
    try:
        return emulator if emulator.call_function("start", arena_size) == 0 else None
    except unicorn.UcError:  # some kernels use an allocation without checking it
        return None


def assert_bit_exact_in_minimal_arena(harness, graph):
    model = prepare_model(graph)
    recommended_bytes = compute_arena_bytes(model.graph)
    undersized_bytes = min(int(recommended_bytes / 1.1), recommended_bytes - 2048)
    assert undersized_bytes < 256 or not start_interpreter(harness, model, undersized_bytes)
    emulator, values = (
        start_interpreter(harness, model, compute_min_arena_bytes(model.graph)),
        generate_random_input(model.graph),
    )
    assert emulator, "the arena is too small without its margin"
    emulator.write_memory(emulator.call_function("input"), values.tobytes())
    assert emulator.call_function("invoke") == 0
    for index, expected in enumerate(ReferenceInterpreter(model.graph).run(values)):
        assert emulator.read_memory(emulator.call_function("output", index), expected.size) == expected.tobytes()


@pytest.mark.parametrize("kind", LAYER_FACTORIES)
def test_kernel_is_bit_exact(harness, kind):
    for seed in range(8):
        assert_bit_exact_in_minimal_arena(harness, build_random_graph(seed, [kind]))


@pytest.mark.parametrize("case", EDGE_CASES)
def test_legalized_graph_is_bit_exact(harness, case):
    assert_bit_exact_in_minimal_arena(harness, build_edge_case_graph(case))


@pytest.mark.parametrize("seed", range(30))
def test_random_graph_is_bit_exact(harness, seed):
    assert_bit_exact_in_minimal_arena(
        harness, build_random_graph(seed, np.random.default_rng(seed).choice(list(LAYER_FACTORIES), 2 * seed + 2))
    )


@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_reference_model_is_bit_exact(shared_directory, harness, name):
    assert_bit_exact_in_minimal_arena(harness, load_reference_model(shared_directory, name).graph)


@pytest.mark.parametrize("board", ["rt1060", "rt1170"])
@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_reference_model_is_bit_exact_in_renode(shared_directory, library, name, board):
    model = load_reference_model(shared_directory, name)
    if (name, board) in TOO_LARGE:
        with pytest.raises(InputError, match="does not fit"):
            build_firmware(model, BOARDS[board], library)
        return
    result = verify(model, [shared_directory / "data" / "voc2007" / "images" / "000677.jpg"], BOARDS[board], library)
    assert result.passed, result.format_lines()
