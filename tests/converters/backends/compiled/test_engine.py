"""End-to-end tests of the compiled engine on whole graphs."""

import csv
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from mcu_det.boards import DEFAULT_BOARD
from mcu_det.building import toolchain
from mcu_det.building.engines import compile_for_board
from mcu_det.converters.backends.compiled.engine import compile_graph
from mcu_det.converters.backends.compiled.target import CORTEX_M7
from mcu_det.converters.errors import InputError
from mcu_det.converters.ir.graph import Activation, Quantization
from mcu_det.converters.model import prepare_model, read_model
from mcu_det.profiling.elf_image import ElfImage, link_image
from tests.support.bit_exact import (
    STRICT_COMPILER_FLAGS,
    assert_compiled_bit_exact,
    assert_graph_bit_exact,
    assert_image_bit_exact,
)
from tests.support.edge_case_layers import EDGE_CASES, build_edge_case_graph
from tests.support.graph_builder import PROBABILITY_QUANTIZATION, GraphBuilder
from tests.support.random_layers import LAYER_FACTORIES, build_random_graph

KINDS = sorted(LAYER_FACTORIES)


@pytest.mark.parametrize("seed", range(len(KINDS)), ids=KINDS)
def test_each_operator_is_bit_exact_in_random_graph(seed):
    other_kinds = np.random.default_rng(seed).choice([*KINDS, *["CONV_2D", "DEPTHWISE_CONV_2D"] * 10], 2)
    assert_graph_bit_exact(prepare_model(build_random_graph(seed, [KINDS[seed], *other_kinds])).graph)


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_case_graphs_are_bit_exact(case):
    assert_graph_bit_exact(prepare_model(build_edge_case_graph(case)).graph)


def test_reference_models_are_bit_exact_and_fit_itcm(shared_directory):
    with (shared_directory / "baselines.csv").open() as file:
        for row in csv.DictReader(file):
            graph = read_model(shared_directory / "models" / row["model"]).graph
            compiled, _ = compile_for_board(graph, DEFAULT_BOARD)  # shares its cache entry with the benchmark's tests
            assert_compiled_bit_exact(graph, compiled, watch=False)
            assert compiled.hot_code_bytes == compiled.code_bytes <= 96 * 1024


def build_small_detector():
    builder = GraphBuilder((1, 48, 40, 3))
    x = builder.add_conv(builder.input, 16, 3, stride=2, activation=Activation.RELU6)
    fine = builder.add_operator(
        "ADD",
        x,
        builder.add_conv(builder.add_depthwise(builder.add_conv(x, 48)), 16),
        quantization=builder.create_quantization(),
    )
    coarse = builder.add_conv(builder.add_pool("MAX_POOL_2D", fine), 8)
    mean = builder.add_operator("MEAN", coarse, [1, 2], keep_dims=True, quantization=builder.create_quantization())
    resized = [builder.add_operator(kind, coarse, [24, 20]) for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")]
    return builder.build_graph(
        builder.add_operator(
            "SOFTMAX", builder.add_conv(builder.add_concat(resized), 3), quantization=PROBABILITY_QUANTIZATION, beta=1.0
        ),
        mean,
    )


def test_peak_ram_is_below_largest_feature_map():
    compiled = assert_graph_bit_exact(build_small_detector(), watch=False)
    assert compiled.ram_bytes < 24 * 20 * 48


def test_buffers_beyond_fast_bytes_spill_to_bulk_region():
    compiled = assert_graph_bit_exact(build_small_detector(), watch=False, fast_bytes=8000)
    assert 0 < compiled.fast_bytes <= 8000
    assert compiled.bulk_bytes


def test_kernels_beyond_target_itcm_budget_stay_in_flash():
    compiled = assert_graph_bit_exact(
        build_small_detector(), watch=False, target=replace(CORTEX_M7, hot_kernel_bytes=0)
    )
    assert not any(kernel.is_hot for kernel in compiled.linked.kernels.values())
    assert compiled.hot_code_bytes < compiled.code_bytes


def test_data_movement_and_lookup_tables_emit_no_steps():
    builder = GraphBuilder((1, 8, 8, 8))
    x = builder.add_conv(builder.input, 8)
    silu = builder.add_operator(
        "MUL",
        x,
        builder.add_operator("LOGISTIC", x, quantization=PROBABILITY_QUANTIZATION),
        quantization=builder.input.quantization,
    )
    left, right = builder.add_operator(
        "SPLIT", 3, builder.add_concat([silu, builder.input]), output_count=2, num_splits=2
    )
    shuffled = builder.add_operator("GATHER", builder.add_concat([right, left]), [0, 8, 1, 9, 2, 10, 3, 3], axis=3)
    compiled = assert_graph_bit_exact(
        builder.build_graph(builder.add_conv(builder.add_pad(shuffled, 1, 2), 4, 1, stride=2))
    )
    assert [layer.kind for layer in compiled.layers if layer.kind != "COPY"] == ["CONV_2D", "CONV_2D"]


def test_later_consumers_read_shuffle_copy_instead_of_source_feature_maps():
    builder = GraphBuilder((1, 8, 8, 4))
    feature_maps = [builder.add_conv(builder.input, 16, quantization=builder.input.quantization) for _ in range(4)]
    parts = [builder.add_operator("SLICE", x, [0, 0, 0, 3], [1, 8, 8, 2]) for x in feature_maps]
    outputs = builder.add_depthwise(builder.add_concat(parts)), builder.add_conv(builder.add_concat(parts[::-1]), 4)
    steps = assert_graph_bit_exact(builder.build_graph(*outputs)).program.steps
    assert [source.feature_map for source in steps[-1].sources] == [steps[len(feature_maps)].output]


@pytest.mark.parametrize("axes", [[3], [1, 2], [2], [-1, 1]])
@pytest.mark.parametrize("scale", [0.01, 0.3])
def test_sum_reduction_is_bit_exact(axes, scale):
    builder = GraphBuilder((1, 5, 6, 7))
    builder.add_operator("SUM", builder.input, axes, quantization=Quantization.per_tensor(scale, -9))
    assert_graph_bit_exact(prepare_model(builder.build_graph()).graph)


def test_folded_pad_keeps_input_addresses_after_other_consumers():
    builder = GraphBuilder((1, 6, 6, 4))
    transposed = builder.add_operator("TRANSPOSE", builder.input, [0, 2, 1, 3])
    padded, flat = builder.add_pad(transposed, 1, 1), builder.add_operator("RESHAPE", transposed, [1, 36, 4])
    assert_graph_bit_exact(builder.build_graph(flat, builder.add_conv(padded, 4, 3, stride=2)))


def test_constant_concatenation_input_is_requantized():
    builder = GraphBuilder((1, 4, 4, 4))
    part = builder.create_constant((1, 4, 4, 2))
    graph = prepare_model(builder.build_graph(builder.add_concat([builder.input, part]))).graph
    assert_graph_bit_exact(graph)
    requantized = graph.operators[-1].inputs[1]
    dequantized = [(tensor.values.astype(int) - tensor.zero_point) * tensor.scale for tensor in (requantized, part)]
    assert (
        np.abs(dequantized[0] - dequantized[1])[np.abs(requantized.values.astype(int)) < 127].max() < requantized.scale
    )


@pytest.mark.parametrize(("shape", "message"), [((1, 2**15, 1, 1), "32,768 rows"), ((1, 2**18 + 1), "channels")])
def test_rejects_oversized_feature_map(shape, message):
    builder = GraphBuilder(shape)
    with pytest.raises(InputError, match=message):
        compile_graph(builder.build_graph(builder.add_operator("RESHAPE", builder.input, shape)))


def test_compiles_graph_without_steps():
    builder = GraphBuilder((1, 3, 3, 3))
    assert_graph_bit_exact(builder.build_graph(builder.add_operator("RESHAPE", builder.input, [1, 27])))


def test_compilation_is_deterministic():
    assert compile_graph(build_small_detector()).files == compile_graph(build_small_detector()).files


def test_tensor_names_are_escaped_in_comments():
    graph = build_small_detector()
    for operator in graph.operators:
        operator.output.name = '*/ #error "é" \\\n'
    assert_graph_bit_exact(graph, watch=False)


def test_unoptimized_build_is_bit_exact():
    graph = build_small_detector()
    compiled = compile_graph(graph)
    assert_image_bit_exact(graph, compiled, link_image(compiled.files, (*STRICT_COMPILER_FLAGS, "-O0")), watch=False)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.parametrize(
    "build_graph",
    [build_small_detector, lambda: prepare_model(build_edge_case_graph("a product in two batches")).graph],
)
def test_clang_build_is_bit_exact(tmp_path, build_graph):
    graph = build_graph()
    compiled = compile_graph(graph)
    for name, text in compiled.files.items():
        (tmp_path / name).write_text(text)
    sources = [name for name in compiled.files if not name.endswith(".h")]
    command = [
        "clang",
        "--target=arm-none-eabi",
        "-ffreestanding",
        *CORTEX_M7.compiler_flags,
        *STRICT_COMPILER_FLAGS,
        "-c",
        *sources,
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    objects = [path.name for path in tmp_path.glob("*.o")]
    toolchain.run_tool(
        "gcc", [*CORTEX_M7.compiler_flags, "-nostdlib", "-Wl,-e0", *objects, "-o", "image.elf"], tmp_path
    )
    assert_image_bit_exact(graph, compiled, ElfImage.from_elf((tmp_path / "image.elf").read_bytes()), watch=False)
