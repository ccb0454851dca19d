import numpy as np
import pytest

from mcu_det.converters.detection.description import Description
from mcu_det.converters.quantize.quantizer import quantize_graph, quantize_optimized_graph
from tests.support.cell_detectors import SIDE, build_yolo_graph
from tests.support.float_nets import compute_max_relative_error, generate_normal_inputs
from tests.support.graph_builder import GraphBuilder


def quantize_with_outlier(output_ranges):
    """Quantize a linear network on inputs of which one is 300 times larger than the others."""
    builder = GraphBuilder((1, 8, 8, 3), dtype=np.float32)
    builder.add_conv(builder.input, 4)
    graph = builder.build_graph()
    inputs = generate_normal_inputs(graph, 200)
    graphs = quantize_optimized_graph(graph, [*inputs, 300 * inputs[0]], output_ranges=output_ranges)
    return graph, graphs.int8_graph, inputs


def test_outlier_is_dropped_if_its_outputs_saturate():
    assert compute_max_relative_error(*quantize_with_outlier({0: (-6.5, 6.5)})) < 0.05


def test_outlier_is_kept_if_its_outputs_matter():
    _, int8_graph, _ = quantize_with_outlier({})
    assert int8_graph.inputs[0].scale > 1


@pytest.mark.parametrize(("red_level", "is_dropped"), [(1, True), (0, False)])
def test_outlier_is_dropped_if_the_head_finds_objects_in_the_other_inputs(red_level, is_dropped):
    description = Description.model_validate({"labels": ["red"], "head": {"type": "yolo", "anchors": [[[8, 8]] * 3]}})
    inputs = np.random.default_rng(0).uniform(0, 0.2, (16, 1, SIDE, SIDE, 3)).astype(np.float32)
    inputs[:, :, :8, :8, 2] += red_level

    int8_graph = quantize_graph(build_yolo_graph(), [*inputs, 300 * inputs[0]], description=description)

    assert (int8_graph.inputs[0].scale < 0.01) == is_dropped
