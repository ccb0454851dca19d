"""The SMLAL convolution against TFLite Micro: every tile geometry, and its fields at the limits of their range."""

import numpy as np
import pytest

from mcu_det.converters.backends.compiled.kernels.long_matmul import LongMatmulKernel
from mcu_det.converters.backends.compiled.kernels.requantize_solver import _find_min_multiple
from mcu_det.converters.backends.compiled.lowering import conv2d
from mcu_det.converters.backends.compiled.target import CORTEX_M4
from mcu_det.converters.ir.graph import Activation, Padding, Quantization
from mcu_det.profiling.cycle_counter import count_cycles
from mcu_det.profiling.elf_image import link_image
from tests.support.bit_exact import assert_graph_bit_exact
from tests.support.graph_builder import GraphBuilder


@pytest.fixture(autouse=True)
def prefer_long_matmul(monkeypatch):
    monkeypatch.setattr(conv2d, "_estimate_cycles", lambda step: step.record_layout is None)


def list_long_kernels(compiled):
    return [step.kernel for step in compiled.program.steps if isinstance(step.kernel, LongMatmulKernel)]


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 3), (3, 1, 5), (4, 4, 8), (5, 7, 3), (7, 5, 50)])
def test_window_options_at_tile_boundaries(shape):
    builder = GraphBuilder((1, *shape))
    padded = builder.add_pad(builder.input, 2, 1)
    outputs = [
        builder.add_conv(builder.input, 1),
        builder.add_conv(builder.input, 7, 1, stride=2),
        builder.add_conv(builder.input, 4, 3),
        builder.add_conv(builder.input, 5, (2, 5), stride=2),
        builder.add_conv(builder.input, 4, (3, 1), dilation=2),
        builder.add_conv(padded, 3, 3, stride=3, padding=Padding.VALID),
        builder.add_conv(padded, 3, 1, stride=2, padding=Padding.VALID),
    ]
    assert len(list_long_kernels(assert_graph_bit_exact(builder.build_graph(*outputs)))) == len(outputs)


def test_single_issue_core_loads_in_runs():
    builder = GraphBuilder((1, 6, 6, 16))
    compiled = assert_graph_bit_exact(builder.build_graph(builder.add_conv(builder.input, 32, 3)), target=CORTEX_M4)
    cycles = count_cycles(link_image(compiled.files, target=CORTEX_M4), "model_invoke", target=CORTEX_M4)
    assert cycles < 1.2 * compiled.layers[0].macs


def test_concatenated_and_shuffled_channels():
    builder = GraphBuilder((1, 5, 6, 70))
    other = builder.add_conv(builder.input, 6, quantization=builder.input.quantization)
    joined = builder.add_concat([other, builder.input])
    shuffled = builder.add_operator("GATHER", joined, builder.rng.permutation(76)[:70], axis=3)
    compiled = assert_graph_bit_exact(
        builder.build_graph(builder.add_conv(joined, 8, 3), builder.add_conv(shuffled, 4))
    )
    assert len(list_long_kernels(compiled)) == 3


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.RELU])
@pytest.mark.parametrize("channels", [16, 32, 33, 64, 65, 161])
def test_fields_at_their_limits(channels, activation):
    """32 products of 255 and -128 just fit a signed field, and 64 an unsigned one."""
    builder = GraphBuilder((1, 3, 8, channels))
    builder.input.quantization = Quantization.per_tensor(0.05, -128)
    outputs = []
    for weights in ([-128, -128, 127, 127], [127, -128, -128, 127]):
        outputs.append(builder.add_conv(builder.input, 4, activation=activation))
        source, weight_tensor, _ = builder.operators[-1].inputs
        weight_tensor.data[:] = np.reshape(weights, (4, 1, 1, 1))
        output_range = source.scale * weight_tensor.quantization.scales.max() * channels * 255 * 128
        outputs[-1].quantization = Quantization.per_tensor(output_range / 127, -128 if activation else 0)
    # The lanes of the eight tiles take every combination of the lowest and the highest input.
    is_highest = np.arange(8) >> np.arange(3)[:, None] & 1
    extremes = np.broadcast_to(np.int8(255 * is_highest - 128)[None, :, :, None], builder.input.shape)
    compiled = assert_graph_bit_exact(builder.build_graph(*outputs), watch=False, inputs=[extremes])
    kernels = list_long_kernels(compiled)
    assert len(kernels) == 2
    assert channels != 16 or not any(kernel.is_chunked for kernel in kernels)
    assert channels < 65 or all(kernel.is_chunked for kernel in kernels)


def test_output_overwrites_input_only_after_it_is_read():
    builder = GraphBuilder((1, 12, 30, 16))
    compiled = assert_graph_bit_exact(builder.build_graph(builder.add_conv(builder.input, 48)), watch=False)
    assert compiled.plan.cascades[0].input_alias


def test_min_multiple_equals_exhaustive_search():
    rng = np.random.default_rng(0)
    for step, *bounds in rng.integers(0, 256, (2000, 3)).tolist():
        start, end = min(bounds), min(min(bounds) + max(bounds) % 9, 255)
        expected = next((count for count in range(256) if start <= count * step % 256 <= end), None)
        assert _find_min_multiple(step, 256, start, end) == expected
