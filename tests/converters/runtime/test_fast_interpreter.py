from dataclasses import replace

import numpy as np
import pytest

from mcu_det.converters.errors import InputError
from mcu_det.converters.ir.graph import Quantization
from mcu_det.converters.model import prepare_model
from mcu_det.converters.runtime import fast_interpreter
from mcu_det.converters.runtime.fast_interpreter import FastInterpreter
from mcu_det.converters.runtime.reference import ReferenceInterpreter
from mcu_det.models import ZOO_DIRECTORY, load_model
from tests.support.graph_builder import GraphBuilder, generate_random_input
from tests.support.random_layers import LAYER_FACTORIES, build_extreme_graph, build_random_graph


def assert_matches_reference(graph, *inputs):
    """By default, check one full and one partial batch. The second must not overwrite the results of the first."""
    interpreter, reference = FastInterpreter(graph, 1 if inputs else 2), ReferenceInterpreter(graph)
    inputs = inputs or [generate_random_input(graph, seed) for seed in range(3)]
    for values, outputs in zip(inputs, interpreter.run_batch(inputs), strict=True):
        for actual, expected in zip(outputs, reference.run(values), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("kind", LAYER_FACTORIES)
def test_operator_between_convolutions_is_bit_exact(kind):
    for seed in range(3):
        assert_matches_reference(prepare_model(build_random_graph(seed, ["CONV_2D", kind, "DEPTHWISE_CONV_2D"])).graph)


@pytest.mark.parametrize("kind", ["ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "MUL"])
def test_extreme_scales_are_bit_exact(kind):
    tested_count = 0
    for seed in range(40):
        try:
            graph = prepare_model(build_extreme_graph(seed, kind, octaves=8)).graph
        except InputError:
            continue
        assert_matches_reference(graph)
        tested_count += 1
    assert tested_count >= 20


@pytest.mark.parametrize("exponent", range(-16, 2))
def test_requantization_is_bit_exact_around_every_tie(exponent):
    """Channel c adds all 256 input values to a bias at the tie between outputs c - 128 and c - 127."""
    for mantissa in (0.5, 0.75, 0.7071):
        multiplier = mantissa * 2.0**exponent
        builder = GraphBuilder((1, 16, 16, 1))
        builder.input.quantization = Quantization.per_tensor(1, 0)
        graph = builder.build_graph(builder.add_conv(builder.input, 256, quantization=Quantization.per_tensor(1, 0)))
        _, weights, bias = graph.operators[0].inputs
        weights.data, bias.data = np.ones_like(weights.values), np.int32((np.arange(-128, 128) + 0.5) / multiplier)
        weights.quantization = bias.quantization = replace(weights.quantization, scales=np.full(256, multiplier, "f4"))
        assert_matches_reference(graph, np.arange(-128, 128, dtype=np.int8))


@pytest.mark.parametrize("depth", [64, 512, 520, 2000])
def test_sums_beyond_float32_precision_are_bit_exact(depth):
    """With weights of 127 and inputs 255 above the zero point, 519 terms exceed 2^24. The bias cancels the sum."""
    builder = GraphBuilder((1, 1, 64, depth))
    builder.input.quantization = Quantization.per_tensor(1, -128)
    graph = builder.build_graph(builder.add_conv(builder.input, 1, quantization=Quantization.per_tensor(1, 0)))
    _, weights, bias = graph.operators[0].inputs
    weights.data, bias.data = np.full_like(weights.values, 127), np.int32([-127 * 255 * depth])
    weights.data[..., 0], bias.data[0] = 1, bias.data[0] + 126 * 255
    weights.quantization = bias.quantization = Quantization.per_tensor(1, 0)
    values = np.full(builder.input.shape, 127, np.int8)
    values[0, 0, :, 0] -= np.arange(64, dtype=np.int8)
    assert FastInterpreter(graph).run(values)[0].ravel().tolist() == list(range(0, -64, -1))


def test_large_graph_runs_in_the_reference_interpreter(monkeypatch):
    monkeypatch.setattr(fast_interpreter, "_MAX_ACTIVATION_VALUES", 0)
    monkeypatch.setattr(fast_interpreter, "_build_stage", None)
    assert_matches_reference(prepare_model(build_random_graph(0, ["CONV_2D", "ADD", "CONV_2D"])).graph)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in ZOO_DIRECTORY.glob("*/model.tflite")))
def test_zoo_model_is_bit_exact(name):
    graph = load_model(name).graph
    assert_matches_reference(graph, generate_random_input(graph))
