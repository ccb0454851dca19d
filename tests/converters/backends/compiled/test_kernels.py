"""Each kernel family against TFLite Micro: at, below and above its tile size, and at its arithmetic limits."""

import numpy as np
import pytest

from mcu_det.converters.backends.compiled import engine
from mcu_det.converters.backends.compiled.kernels import elementwise
from mcu_det.converters.backends.compiled.kernels.requantize import IDENTITY_TABLE, OutputQuantization, RequantizeMethod
from mcu_det.converters.backends.compiled.kernels.requantize_solver import GainSupport, solve_per_channel_requantization
from mcu_det.converters.backends.compiled.kernels.unroll_config import UNROLL_CONFIGS
from mcu_det.converters.backends.compiled.lowering import binary
from mcu_det.converters.ir.fixed_point import multiply_by_quantized_multiplier, quantize_multiplier
from mcu_det.converters.ir.graph import Activation, Padding, Quantization
from mcu_det.converters.model import prepare_model
from tests.support.bit_exact import assert_graph_bit_exact
from tests.support.graph_builder import GraphBuilder

RELU_QUANTIZATION = Quantization.per_tensor(0.02, -128)


def list_kernels(compiled):
    return [step.kernel for step in compiled.program.steps]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 3), (2, 2, 5), (3, 5, 7), (2, 4, 8), (1, 7, 127), (2, 2, 260)])
def test_pointwise_convolution_at_tile_boundaries(shape):
    builder = GraphBuilder((1, *shape))
    assert_graph_bit_exact(builder.build_graph(*(builder.add_conv(builder.input, filters) for filters in (1, 2, 7))))


@pytest.mark.parametrize("channels", [1, 3, 4, 40])
def test_convolution_window_options(channels):
    builder = GraphBuilder((1, 6, 7, channels))
    outputs = [
        builder.add_conv(builder.input, 4, 3),
        builder.add_conv(builder.input, 2, 3, stride=2, padding=Padding.VALID),
        builder.add_conv(builder.add_pad(builder.input, 1, 1), 3, 3, stride=2, padding=Padding.VALID),
        builder.add_conv(builder.input, 2, (1, 3), dilation=3),
    ]
    assert_graph_bit_exact(builder.build_graph(*outputs))


def test_grouped_convolution():
    builder = GraphBuilder((1, 4, 4, 12))
    assert_graph_bit_exact(
        builder.build_graph(
            builder.add_conv(builder.input, 6, 3, groups=3), builder.add_conv(builder.input, 4, 1, groups=4)
        )
    )


@pytest.mark.parametrize("zero_point", [-128, 5])
@pytest.mark.parametrize("width", [1, 5, 6, 7, 8, 14, 25])
def test_depthwise_at_strip_boundaries(width, zero_point):
    builder = GraphBuilder((1, 3, width, 3))
    builder.input.quantization = Quantization.per_tensor(0.04, zero_point)
    shapes = [(3, 1, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (3, 1, 2), ((2, 4), 1, 1), ((1, 4), 3, 1), ((3, 1), 1, 1)]
    assert_graph_bit_exact(
        builder.build_graph(*(builder.add_depthwise(builder.input, k, s, dilation=d) for k, s, d in shapes))
    )


def test_offsets_beyond_immediate_range():
    builder = GraphBuilder((1, 2, 7, 1100))
    pooled = builder.add_pool("MAX_POOL_2D", builder.input, 3, 2)
    outputs = (
        builder.add_depthwise(builder.input),
        pooled,
        builder.add_operator("ADD", builder.input, builder.add_operator("RELU", builder.input)),
    )
    assert_graph_bit_exact(builder.build_graph(*outputs, builder.add_conv(pooled, 2, 3, dilation=2)), watch=False)


@pytest.mark.parametrize("unroll_config", UNROLL_CONFIGS)
def test_every_unroll_config(unroll_config, monkeypatch):
    monkeypatch.setattr(engine, "UNROLL_CONFIGS", [unroll_config])
    builder = GraphBuilder((1, 4, 9, 4))
    x = builder.add_depthwise(
        builder.add_conv(builder.input, 74, quantization=RELU_QUANTIZATION, activation=Activation.RELU), 5
    )
    assert_graph_bit_exact(builder.build_graph(builder.add_conv(builder.add_depthwise(x), 3, (1, 2))), watch=False)


def _set_multipliers(builder, layer, multipliers, zero_point):
    """Set the per-channel `multipliers` of `layer`, with weights and biases that keep its outputs in range."""
    source, weights, bias = builder.operators[-1].inputs
    layer.quantization = Quantization.per_tensor(1, zero_point)
    scales = np.float32(multipliers) / np.float32(source.scale)
    weights.quantization = Quantization(scales, weights.quantization.zero_points, weights.quantization.axis)
    bias.quantization = Quantization(scales * np.float32(source.scale), bias.quantization.zero_points)
    bias.data = np.clip(builder.rng.uniform(-60, 60, len(scales)) / multipliers, -(2**30), 2**30).astype(np.int32)
    if max(multipliers) > 0.01:
        weights.data = np.sign(weights.data)
    return layer


@pytest.mark.parametrize(
    ("multipliers", "method"),
    [
        ([2.0**-3, 2.0**-4, 2.0**-7, 0.2499], RequantizeMethod.TWO_MULTIPLIES),  # powers of two produce exact ties
        ([2.0**-15, 3e-5, 2.0**-9, 1e-4], RequantizeMethod.SIGN_CORRECTED),
        ([1e-12, 1e-10, 1e-9, 0.01], RequantizeMethod.TWO_MULTIPLIES),
        ([0.25, 0.5, 0.999, 1.0], RequantizeMethod.SHIFTED),
        ([3.7, 2.0**-20, 0.6, 2.0**-6], RequantizeMethod.SHIFTED),
        ([2.0**15, 2.0**-20, 0.6, 2.0**-6], RequantizeMethod.GENERAL),
    ],
)
@pytest.mark.parametrize("zero_point", [-127, 0, 127])
def test_extreme_multipliers(multipliers, method, zero_point):
    builder = GraphBuilder((1, 18, 14, 4))  # the widest depthwise strips, which leave the fewest registers
    convolution = _set_multipliers(builder, builder.add_conv(builder.input, 4, 3), multipliers, zero_point)
    depthwise = _set_multipliers(builder, builder.add_depthwise(builder.input), multipliers, zero_point)
    compiled = assert_graph_bit_exact(builder.build_graph(convolution, depthwise), watch=False)
    assert zero_point != 0 or list_kernels(compiled)[0].requantizer.method is method


def test_extreme_inputs_and_weights():
    builder = GraphBuilder((1, 3, 3, 512))
    outputs = []
    for weight in (-128, 127):
        outputs.append(builder.add_conv(builder.input, 2, 3, quantization=Quantization.per_tensor(40, 0)))
        builder.operators[-1].inputs[1].data[:] = weight
    extremes = [np.full(builder.input.shape, value, np.int8) for value in (-128, 127)]
    assert_graph_bit_exact(builder.build_graph(*outputs), watch=False, inputs=extremes)


def _build_exhaustive_binary_case(kind, seed):
    """Return a graph that applies `kind` to two channels, and an input with all 65,536 pairs of values."""
    builder = GraphBuilder((1, 256, 256, 2), seed)
    a, b = builder.add_operator("SPLIT", 3, builder.input, output_count=2, num_splits=2)
    b = builder.add_operator(
        "QUANTIZE", b, quantization=Quantization.per_tensor(a.scale * builder.rng.uniform(0.3, 1.2), a.zero_point - 9)
    )
    scale = Quantization.per_tensor(a.scale * builder.rng.uniform(0.5, 4), builder.rng.integers(-128, 128))
    pairs = np.stack(np.mgrid[-128:128, -128:128], axis=-1)[None].astype(np.int8)
    return builder.build_graph(builder.add_operator(kind, a, b, quantization=scale)), [pairs]


@pytest.mark.parametrize("kind", ["ADD", "SUB", "MUL", "PRELU"])
@pytest.mark.parametrize("seed", range(2))
def test_binary_operators_on_all_input_pairs(kind, seed):
    graph, inputs = _build_exhaustive_binary_case(kind, seed)
    assert_graph_bit_exact(graph, watch=False, inputs=inputs)


@pytest.mark.parametrize("kind", ["ADD", "SUB"])
def test_staged_sum_fallback(kind, monkeypatch):
    monkeypatch.setattr(binary, "_solve_weighted_sum", lambda operator: None)
    graph, inputs = _build_exhaustive_binary_case(kind, 0)
    compiled = assert_graph_bit_exact(graph, watch=False, inputs=inputs)
    assert any(isinstance(kernel, elementwise.StagedSumKernel) for kernel in list_kernels(compiled))


def test_broadcasts_of_computed_operands():
    builder = GraphBuilder((1, 5, 9, 6))
    gate = builder.add_operator(
        "MEAN", builder.input, [1, 2], keep_dims=True, quantization=builder.create_quantization()
    )
    attention = builder.add_conv(builder.input, 1)
    outputs = [
        builder.add_operator(kind, builder.input, x, quantization=builder.create_quantization())
        for kind in ("MUL", "ADD")
        for x in (gate, attention)
    ]
    assert_graph_bit_exact(builder.build_graph(*outputs))


def test_large_pooling_windows():
    builder = GraphBuilder((1, 7, 300, 5))
    outputs = [
        builder.add_pool("MAX_POOL_2D", builder.input, 9, 1),
        builder.add_pool("AVERAGE_POOL_2D", builder.input, 5, 3),
    ]
    assert_graph_bit_exact(
        builder.build_graph(
            *outputs, builder.add_operator("MEAN", builder.input, [1, 2], quantization=builder.create_quantization())
        ),
        watch=False,
    )


@pytest.mark.parametrize("seed", range(3))
def test_single_multiply_equals_reference_for_all_accumulators(seed):
    """Cover the whole accumulator range in NumPy, which is infeasible with inputs to the emulated kernel."""
    rng = np.random.default_rng(seed)
    single_multiply_count = 0
    for gain_support in [GainSupport.SHARED, GainSupport.PER_CHANNEL] * 8:
        zero_point = int(rng.choice([0, 0, 40]))
        output_quantization = OutputQuantization(zero_point, np.maximum(IDENTITY_TABLE, zero_point))
        multipliers = quantize_multiplier(2.0 ** (rng.uniform(-10, -1) - rng.uniform(0, 3, 4)))
        weights, bias = rng.integers(-127, 128, (4, 30)), rng.integers(-9000, 9000, 4)
        solution, _, initial_accumulators = solve_per_channel_requantization(
            weights, bias, 0, multipliers, output_quantization, gain_support
        )
        if solution.requantizer.method is RequantizeMethod.ONE_MULTIPLY:
            single_multiply_count += 1
            for channel, (slope, intercept) in enumerate(solution.parameters):
                products = np.arange(*(255 * clip(weights[channel], 0).sum() for clip in (np.minimum, np.maximum)))
                accumulators = products * np.broadcast_to(solution.gains, 4)[channel] + initial_accumulators[channel]
                actual = (((accumulators * slope) >> 32) + intercept) >> solution.requantizer.shift
                expected = (
                    multiply_by_quantized_multiplier(products + bias[channel], *(part[channel] for part in multipliers))
                    + zero_point
                )
                assert np.array_equal(np.clip(actual, zero_point, 255), np.clip(expected, zero_point, 255))
    assert single_multiply_count >= 10


def test_worked_example_of_solver_docstring():
    multipliers, weights = quantize_multiplier([0.0007]), np.array([[127, 127, 127, 127, -100]])
    solution, _, initial_accumulators = solve_per_channel_requantization(
        weights, np.array([0]), 0, multipliers, OutputQuantization(0, IDENTITY_TABLE), GainSupport.SHARED
    )
    assert (solution.requantizer.method, solution.requantizer.shift) == (RequantizeMethod.ONE_MULTIPLY, 10)
    assert (solution.gains.tolist(), initial_accumulators.tolist()) == ([2], [4])
    assert solution.parameters.tolist() == [[1539316279, 511]]
    accumulators = np.arange(-25500, 129541)
    actual = ((((2 * accumulators + 4) * 1539316279) >> 32) + 511) >> 10
    expected = multiply_by_quantized_multiplier(accumulators, *multipliers)
    assert np.array_equal(np.maximum(actual, 0), np.maximum(expected, 0))
    assert (accumulators[np.argmax(expected > 0)], expected.max()) == (714, 91)


@pytest.mark.parametrize("multipliers", [[0.9, 0.3, 0.25, 0.07], [2.0**-7, 2.0**-9, 1e-9, 0.004]])
def test_extreme_multipliers_before_a_relu(multipliers):
    builder = GraphBuilder((1, 16, 16, 4))
    convolution = _set_multipliers(builder, builder.add_conv(builder.input, 4, 3), multipliers, -128)
    depthwise = _set_multipliers(builder, builder.add_depthwise(builder.input), multipliers, -128)
    compiled = assert_graph_bit_exact(builder.build_graph(convolution, depthwise), watch=False)
    assert list_kernels(compiled)[1].requantizer.method is RequantizeMethod.ONE_MULTIPLY


@pytest.mark.parametrize("kernel", [1, 2, 3, (2, 3), 7])
def test_average_pooling_rounds_halves_away_from_zero(kernel):
    builder = GraphBuilder((1, 9, 12, 5))
    padded = builder.add_pool("AVERAGE_POOL_2D", builder.add_pad(builder.input, 1, 2), kernel, 2, padding=Padding.VALID)
    assert_graph_bit_exact(
        builder.build_graph(builder.add_pool("AVERAGE_POOL_2D", builder.input, kernel, 1), padded), watch=False
    )


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 6), (3, 2, 35), (1, 5, 100)])
def test_matrix_product_at_tile_boundaries(shape):
    builder = GraphBuilder((1, *shape))
    other = builder.add_conv(builder.input, shape[2])
    product = builder.add_operator(
        "BATCH_MATMUL", builder.input, other, adj_y=True, quantization=builder.create_quantization()
    )
    assert_graph_bit_exact(prepare_model(builder.build_graph(product)).graph)
