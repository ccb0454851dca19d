"""Data movement that has its own lowering, and memory plans with an empty region."""

import pytest

from mcu_det.converters.backends.compiled.engine import compile_graph
from mcu_det.converters.backends.compiled.lowering.steps import CKernel
from mcu_det.converters.backends.tflm.arena import compute_arena_bytes
from mcu_det.converters.model import prepare_model
from tests.support.bit_exact import assert_graph_bit_exact
from tests.support.edge_case_layers import build_edge_case_graph
from tests.support.graph_builder import GraphBuilder


def add_channel_padding(builder, source, before, after, *value):
    return builder.add_operator("PADV2" if value else "PAD", source, [[0, 0]] * 3 + [[before, after]], *value)


@pytest.mark.parametrize("channel_count", [1, 4, 10])
def test_channel_padding_at_every_alignment(channel_count):
    builder = GraphBuilder((1, 3, 2, channel_count))
    features = builder.add_conv(builder.input, channel_count + 1)
    sources = builder.input, features, builder.add_operator("SLICE", features, [0, 0, 0, 1], [1, -1, -1, -1])
    outputs = [
        add_channel_padding(builder, source, *amounts) for source in sources for amounts in ((0, 4), (4, 1), (3, 0))
    ]
    outputs.append(add_channel_padding(builder, features, 0, 6, builder.create_constant((), features.quantization)))
    assert_graph_bit_exact(builder.build_graph(*outputs))


@pytest.mark.parametrize("channel_count", [1, 3, 8])
def test_spatial_padding_with_partial_words(channel_count):
    builder = GraphBuilder((1, 21, 5, channel_count))
    amounts = [[1, 1], [1, 1], [0, 0]], [[0, 2], [0, 0], [0, 0]], [[0, 0], [0, 3], [0, 0]], [[2, 0], [1, 0], [1, 2]]
    outputs = [builder.add_operator("PAD", builder.input, [[0, 0], *axes]) for axes in amounts]
    assert_graph_bit_exact(builder.build_graph(*outputs))


def test_residual_blocks_with_channel_padding_stream():
    builder = GraphBuilder((1, 128, 128, 3))
    x = builder.add_conv(builder.input, 24, 5, 2)
    for stride, channel_count in ((1, 24), (1, 28), (2, 32), (1, 36), (2, 48)):
        branch = builder.add_conv(builder.add_depthwise(x, 3, stride), channel_count)
        skip = builder.add_pool("MAX_POOL_2D", x) if stride == 2 else x
        skip = add_channel_padding(builder, skip, 0, channel_count - x.shape[3])
        x = builder.add_operator("ADD", skip, branch, quantization=builder.create_quantization())
    graph = prepare_model(builder.build_graph(x)).graph
    assert compile_graph(graph).ram_bytes <= 0.6 * compute_arena_bytes(graph)


def test_gathered_resize_runs_as_one_resize_step():
    graph = prepare_model(build_edge_case_graph("half-pixel resize by a fraction")).graph
    kernels = [step.kernel for step in assert_graph_bit_exact(graph).program.steps]
    assert kernels.count(CKernel.RESIZE_NEAREST) == 1


def test_compiles_with_empty_fast_region():
    builder = GraphBuilder((1, 8, 8, 3))
    graph = builder.build_graph(builder.add_operator("TRANSPOSE", builder.input, [0, 2, 1, 3]))
    assert assert_graph_bit_exact(graph, fast_bytes=64).fast_bytes == 0
