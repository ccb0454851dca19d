"""Post-training full-integer quantization, with per-channel weights and per-tensor activations.

The stages are channel statistics, decomposition of gated activations, cross-layer equalization, range selection,
weight quantization and bias correction. They are repeated without outlier images and, if the result is inaccurate, with
more gated activations decomposed. A variant is kept if it has a clearly lower error.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from mcu_det.converters.detection.decoding import Decoder
from mcu_det.converters.detection.description import Description
from mcu_det.converters.detection.normalizations import ValueRange
from mcu_det.converters.errors import InputError
from mcu_det.converters.ir.editing import copy_graph
from mcu_det.converters.ir.graph import Graph, Tensor
from mcu_det.converters.passes.float.tensors import FloatArray, list_float_activations
from mcu_det.converters.passes.pipelines import optimize_float_graph
from mcu_det.converters.quantize.bias_correction import correct_biases
from mcu_det.converters.quantize.equalize import equalize_channels
from mcu_det.converters.quantize.gated_activations import decompose_gated_activations, find_high_error_gated_activations
from mcu_det.converters.quantize.int8_graph import QuantizedGraphPair, build_int8_graph
from mcu_det.converters.quantize.output_errors import compute_output_errors, run_int8
from mcu_det.converters.quantize.output_ranges import clip_outputs
from mcu_det.converters.quantize.ranges import choose_activation_quantizations
from mcu_det.converters.quantize.statistics import GraphStatistics, collect_statistics, find_outlier_inputs
from mcu_det.converters.runtime.litert_runner import LiteRtRunner

MAX_SAMPLE_COUNT = 32
"""Histograms, means and errors converge on far fewer inputs than minima and maxima, so they use a subsample."""

# Decomposing a gated activation costs inference time. Those above the required noise level are always decomposed.
# Those above the optional level are decomposed only if the relative output error exceeds ACCEPTABLE_ERROR, and
# decomposing them reduces it to below MAX_ERROR_RATIO times its value.
REQUIRED_DECOMPOSITION_NOISE = 0.06
OPTIONAL_DECOMPOSITION_NOISE = 0.02
ACCEPTABLE_ERROR = 0.15
MAX_ERROR_RATIO = 0.8

MIN_DETECTED_INLIER_COUNT = 4  # of the subsample; with fewer, the outliers may be the only images with objects

type ProgressTracker = Callable[[Sequence[Any], str], Iterable[Any]]
"""Yields the items while displaying a progress bar with the given title."""


def _skip_progress[Item](items: Sequence[Item], title: str) -> Iterable[Item]:
    return items


def quantize_graph(
    graph: Graph,
    calibration: Sequence[FloatArray],
    input_range: ValueRange | None = None,
    description: Description | None = None,
) -> Graph:
    """Optimize and quantize the float `graph`. `calibration` holds NHWC inputs.

    `input_range` holds the normalized values of pixels 0 and 255, and defaults to the range of `calibration`.
    The head of `description` tells which inputs show objects, so that the ranges can exclude outliers safely.
    """
    graph = optimize_float_graph(graph)
    return quantize_optimized_graph(graph, calibration, input_range, description=description).int8_graph


def quantize_optimized_graph(
    graph: Graph,
    calibration: Sequence[FloatArray],
    input_range: ValueRange | None = None,
    track_progress: ProgressTracker = _skip_progress,
    output_ranges: Mapping[int, ValueRange] = {},
    description: Description | None = None,
) -> QuantizedGraphPair:
    """Quantize a result of `optimize_float_graph`, without modifying `graph`.

    The outputs may saturate outside `output_ranges`. The other arguments are as in `quantize_graph`.
    """
    if not len(calibration):
        raise InputError("`calibration` is empty; provide images that are representative of the camera input")
    quantizer = _Quantizer(graph, calibration, input_range, output_ranges, track_progress)
    indices = list(range(len(calibration)))
    statistics = quantizer.collect_statistics(graph, indices)
    required_gates = find_high_error_gated_activations(graph, statistics, REQUIRED_DECOMPOSITION_NOISE)
    best = quantizer.build_candidate(indices, statistics, required_gates)

    outliers = find_outlier_inputs(graph, statistics)
    inlier_indices = sorted(set(indices) - set(outliers))
    test_indices = _subsample(inlier_indices)
    if outliers and quantizer.count_detected_inputs(description, test_indices) < MIN_DETECTED_INLIER_COUNT:
        # The outputs of one outlier can dominate the error, so outliers are compared only if they may be essential.
        test_indices += outliers[:: math.ceil(len(outliers) / 4)]
    compute_error = cache(partial(quantizer.compute_max_relative_error, indices=test_indices))
    if outliers:
        inlier_statistics = quantizer.collect_statistics(graph, inlier_indices)
        candidate = quantizer.build_candidate(inlier_indices, inlier_statistics, required_gates)
        if compute_error(candidate) < MAX_ERROR_RATIO * compute_error(best):
            best, statistics = candidate, inlier_statistics

    optional_gates = find_high_error_gated_activations(graph, statistics, OPTIONAL_DECOMPOSITION_NOISE)
    if set(optional_gates) > set(required_gates) and compute_error(best) > ACCEPTABLE_ERROR:
        candidate = quantizer.build_candidate(best.indices, statistics, optional_gates)
        if compute_error(candidate) < MAX_ERROR_RATIO * compute_error(best):
            best = candidate
    return best.graphs


def _subsample(indices: list[int]) -> list[int]:
    return indices[:: math.ceil(len(indices) / MAX_SAMPLE_COUNT)]


@dataclass(frozen=True, eq=False)
class _Candidate:
    graphs: QuantizedGraphPair
    indices: list[int]
    """The calibration inputs that it was built from."""


@dataclass(frozen=True)
class _Quantizer:
    """The arguments of `quantize_optimized_graph`. `indices` always select inputs of `calibration`."""

    graph: Graph
    calibration: Sequence[FloatArray]
    input_range: ValueRange | None
    output_ranges: Mapping[int, ValueRange]
    track_progress: ProgressTracker

    def get_inputs(self, indices: list[int]) -> list[FloatArray]:
        return [self.calibration[index] for index in indices]

    def count_detected_inputs(self, description: Description | None, indices: list[int]) -> int:
        """Return the number of inputs in which the float model detects an object, or 0 without a head."""
        if not (description and description.head):
            return 0
        decoder, (_, rows, columns, _) = Decoder.from_graph(description, self.graph), self.graph.inputs[0].shape
        all_outputs = map(LiteRtRunner(self.graph).run, self.get_inputs(indices))
        return sum(bool(decoder.decode(outputs, (columns, rows))) for outputs in all_outputs)

    def collect_statistics(
        self, graph: Graph, indices: list[int], tensors: list[Tensor] | None = None
    ) -> GraphStatistics:
        tracked_indices = self.track_progress(indices, "Collecting statistics")
        return collect_statistics(graph, (self.calibration[index] for index in tracked_indices), tensors)

    def build_candidate(self, indices: list[int], statistics: GraphStatistics, gate_indices: list[int]) -> _Candidate:
        """Quantize a copy of `graph` whose gated activations at `gate_indices` are decomposed."""
        graph, sample = copy_graph(self.graph), self.get_inputs(_subsample(indices))
        copied_tensors = dict(zip(self.graph.list_tensors(), graph.list_tensors(), strict=True))
        statistics = {copied_tensors[tensor]: channels for tensor, channels in statistics.items()}
        if lower_bounds := decompose_gated_activations(graph, gate_indices):
            changed_tensors = [tensor for tensor in list_float_activations(graph) if tensor not in statistics]
            statistics |= self.collect_statistics(graph, indices, [*changed_tensors, *lower_bounds])
            for tensor, lower_bound in lower_bounds.items():
                statistics[tensor].low = np.maximum(statistics[tensor].low, lower_bound)
        quantizations = choose_activation_quantizations(
            graph,
            equalize_channels(graph, statistics),
            self.track_progress(sample, "Choosing ranges"),
            self.input_range,
            self.output_ranges,
        )
        graphs = build_int8_graph(graph, quantizations)
        correct_biases(graphs, sample, clipped_tensors=lower_bounds)
        return _Candidate(graphs, indices)

    def compute_max_relative_error(self, candidate: _Candidate, indices: list[int]) -> float:
        int8_graph, inputs = candidate.graphs.int8_graph, self.get_inputs(indices)
        expected = [clip_outputs(outputs, self.output_ranges) for outputs in map(LiteRtRunner(self.graph).run, inputs)]
        actual = list(run_int8(LiteRtRunner(int8_graph).run, int8_graph, inputs))
        return max(error.relative_error for error in compute_output_errors(self.graph, expected, actual))
