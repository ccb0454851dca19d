"""Tests of `convert --example`. The builds run only if environment variables name the user's own SDKs."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from mcu_det.board_file import build_board
from mcu_det.boards import BOARDS, NAMED_BOARDS, find_memory_name
from mcu_det.conversion.stored_models import find_stored_model
from mcu_det.convert import convert, write_converted_model
from mcu_det.converters.errors import InputError
from mcu_det.frame_rate import measure_frame_rate
from mcu_det.images import load_image
from mcu_det.link.connection import Timeouts
from mcu_det.models import load_model
from mcu_det.profiling.elf_image import ElfImage
from mcu_det.profiling.estimate import profile
from mcu_det.sample_image import get_sample_image_path
from mcu_det.simulator.camera import SimulatedCamera, StillScene
from mcu_det.simulator.renode import start_renode
from mcu_det.verification.comparison import ReferenceComparator
from tests.support.fake_board import build_patch_detector
from tests.support.manual import PAGES, find_example

MODEL_NAME = "slimssd-person"
# Zephyr resets its UART during start-up, which discards the first request.
TIMEOUTS = Timeouts(retry_interval_seconds=5, timeout_seconds=120)
REQUIRED_VARIABLES = {
    ("mcuxpresso", "compiled"): ["MCU_DET_MCUXPRESSO_SDK", "MCU_DET_CMSIS"],
    ("mcuxpresso", "tflm"): ["MCU_DET_MCUXPRESSO_SDK", "MCU_DET_CMSIS", "MCU_DET_TFLM_LIB", "MCU_DET_TFLM_INCLUDE"],
    ("zephyr", "compiled"): ["ZEPHYR_BASE"],
    ("zephyr", "tflm"): ["ZEPHYR_BASE"],
}


def build_example(directory, sdk, engine):
    """Build the example with the commands of its README, and return the paths of its images."""
    if sdk == "zephyr":
        options = {f"CONFIG_MCU_DET_ENGINE_{engine.upper()}": "y"}
    else:
        options = {
            "SDK_DIR": os.environ["MCU_DET_MCUXPRESSO_SDK"],
            "CMSIS_DIR": os.environ["MCU_DET_CMSIS"],
            "ENGINE": engine,
            "TFLM_LIB": os.environ.get("MCU_DET_TFLM_LIB", ""),
            "TFLM_INCLUDE": os.environ.get("MCU_DET_TFLM_INCLUDE", "").replace(os.pathsep, ";"),
        }
    build_directory = directory / "build"
    arguments = [f"-D{name}={value}" for name, value in options.items()]
    subprocess.run(["cmake", "-S", directory / "examples" / sdk, "-B", build_directory, *arguments], check=True)
    subprocess.run(["cmake", "--build", build_directory, "--parallel", str(os.cpu_count())], check=True)
    stem = build_directory / ("zephyr/zephyr" if sdk == "zephyr" else "detector")
    return SimpleNamespace(elf=stem.with_suffix(".elf"), bin=stem.with_suffix(".bin"))


def assert_runs_in_renode(firmware, sdk):
    """Check an uploaded image against the host, then frames from the camera, as `verify`, `view` and `fps` do."""
    model, image, board = load_model(MODEL_NAME), load_image(get_sample_image_path()), NAMED_BOARDS[f"rt1060-{sdk}"]
    with (
        start_renode(board, "rt1060-sdk") as simulation,
        simulation.attach_camera(SimulatedCamera("mt9m114", StillScene(image))),
        simulation.run_firmware(firmware, TIMEOUTS) as device,
    ):
        device.manifest.check_model(model)
        device.speed_up()
        comparison = ReferenceComparator(model).compare_input(device, "sample", image)
        assert not comparison.difference
        rate = measure_frame_rate(device, 0, estimate=profile(model, board))
        assert (rate.frame_size, rate.timing) == ((480, 272), "estimated")
        device.start_camera(preview_width=40)
        reports = []
        while {hasattr(report, "detections") for report in reports} != {False, True}:  # a preview and a result
            reports += device.poll_reports()
        assert all(report.detections for report in reports if hasattr(report, "detections"))


@pytest.mark.parametrize("kit", ["rt1060", "rt1170-evkb"])
@pytest.mark.parametrize(("sdk", "engine"), REQUIRED_VARIABLES)
def test_example_builds_and_runs(tmp_path, sdk, engine, kit):
    if missing_variables := [name for name in REQUIRED_VARIABLES[sdk, engine] if name not in os.environ]:
        pytest.skip(f"needs {' and '.join(missing_variables)}; see docs/integrate.md")
    report = convert(MODEL_NAME, tmp_path, board=BOARDS[kit], example=sdk, estimate_speed=False)
    firmware = build_example(tmp_path, sdk, engine)
    sections = ElfImage.from_elf(firmware.elf.read_bytes()).sections
    assert [find_memory_name(sections[".model_fast"].address)] == report.engines[engine].activations_in
    if kit == "rt1060":
        assert_runs_in_renode(firmware, sdk)


def test_examples_are_kept_and_follow_the_model_that_asked_last(tmp_path):
    model = build_patch_detector(["thing", "other"])
    report = write_converted_model(model, tmp_path, name="first", board=BOARDS["rt1170"], example="zephyr")
    assert (report.board, find_stored_model(tmp_path).board.frame_size) == ("rt1170-zephyr", (320, 240))
    write_converted_model(model, tmp_path, name="first", example="mcuxpresso")
    write_converted_model(model, tmp_path, name="second", example="zephyr")
    write_converted_model(model, tmp_path, name="first")
    for sdk, name in {"mcuxpresso": "first", "zephyr": "second"}.items():
        settings = (tmp_path / "examples" / sdk / "model.cmake").read_text()
        assert f"set(MCU_DET_MODEL {name})\nset(MCU_DET_KIT rt1170)" in settings
    assert (tmp_path / "examples/zephyr/module/zephyr/module.yml").is_file()
    assert (
        find_example(PAGES["protocol.md"], "c", "mcu_det_link_step")
        in (tmp_path / "examples/mcuxpresso/main.c").read_text()
    )


@pytest.mark.parametrize(
    ("board", "message"),
    [
        (NAMED_BOARDS["cortex-m4"], "needs a board that is based on one of rt1060"),
        (build_board("my.toml", {"base": "rt1060"}), "memory.dtcm_kib = 360; expected a number from 0 to 128"),
    ],
)
def test_rejects_board_that_the_example_cannot_provide(tmp_path, board, message):
    with pytest.raises(InputError, match=message):
        write_converted_model(build_patch_detector(["thing", "other"]), tmp_path / "out", board=board, example="zephyr")
    assert not list(tmp_path.glob("out/*.*"))


def test_person_detector_reaches_42_fps_with_default_flexram_partition(tmp_path):
    engine = convert(MODEL_NAME, tmp_path).engines["compiled"]
    assert set(engine.projects) == {"mcuxpresso", "zephyr"}
    for project in engine.projects.values():
        assert 42 <= project.estimated_fps < engine.estimated_fps
        assert "flash" not in project.weights_in
