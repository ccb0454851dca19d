"""Decoding of output tensors into boxes in the source image: the host reference for the decoder in `detect/`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mcu_det.converters.detection.description import Description
from mcu_det.converters.detection.heads.candidates import CLASS_COLUMN, SCORE_COLUMN, SEARCH_FUNCTIONS, Candidates
from mcu_det.converters.detection.heads.levels import SCORE_ONE, SUBPIXELS, Float64Array, Shape
from mcu_det.converters.detection.heads.nms import apply_nms, rank_candidates
from mcu_det.converters.detection.heads.second_stage import refine_proposals
from mcu_det.converters.detection.preprocess import ImageSize, compute_resize_region
from mcu_det.converters.errors import InputError
from mcu_det.converters.ir.graph import Graph, Tensor

MAX_BOXES = 100


@dataclass(frozen=True, slots=True)
class Detection:
    label: str
    score: float
    box: tuple[float, float, float, float]
    """x1, y1, x2, y2 in the source image's pixels."""
    track: int | None = None
    """The track ID, in an application with a tracker."""


def dequantize_tensor(quantized: NDArray[Any], tensor: Tensor) -> Float64Array:
    return (quantized.astype(np.float64) - tensor.zero_point) * tensor.scale


def _replace_non_finite(values: Float64Array) -> Float64Array:
    return values if np.isfinite(values).all() else np.nan_to_num(values)  # the check is ten times as fast


class Decoder:
    """A decoder of real-valued outputs, so that one instance serves a float network and its int8 version."""

    def __init__(self, description: Description, input_shape: Shape, output_shapes: Sequence[Shape]) -> None:
        if description.head is None:
            raise InputError(
                "the model has no description with a [head], so its outputs cannot be decoded into boxes. "
                "Write one and pass it with --describe."
            )
        self.description = description
        self.head = description.head
        self._output_shapes = output_shapes
        self.geometry = description.build_geometry(input_shape, output_shapes)
        self.levels = self.head.build_levels(self.geometry)
        self.second_stage = self.head.build_second_stage(self.geometry)

    @classmethod
    def from_graph(cls, description: Description, graph: Graph) -> Decoder:
        return cls(description, graph.inputs[0].shape, [tensor.shape for tensor in graph.outputs])

    def decode(
        self,
        outputs: Sequence[NDArray[Any]],
        image_size: ImageSize,
        threshold: float | None = None,
        max_boxes: int = MAX_BOXES,
    ) -> list[Detection]:
        """Return at most `max_boxes` detections, by descending score, for an image of `image_size` (width, height).

        Int8 `outputs` must first go through `dequantize_tensor`. `threshold` defaults to the head's.
        """
        threshold = self.head.threshold if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise InputError(f"threshold must be between 0 and 1, got {threshold}")
        reshaped_outputs = map(np.reshape, outputs, self._output_shapes, strict=True)
        float_outputs = [_replace_non_finite(output.astype(np.float64)) for output in reshaped_outputs]
        min_score = max(1, math.ceil(np.float32(threshold) * SCORE_ONE))
        return self._map_to_image(self._select_boxes(float_outputs, min_score), image_size, max_boxes)

    def _select_boxes(self, outputs: list[Float64Array], min_score: int) -> Candidates:
        head = self.head
        candidates = np.vstack(
            [SEARCH_FUNCTIONS[head.search_method](level, outputs, self.geometry, min_score) for level in self.levels]
        )
        top_candidates = rank_candidates(candidates, head.max_candidates)
        if self.second_stage:
            return refine_proposals(self.second_stage, top_candidates, outputs, self.geometry, min_score)
        return apply_nms(top_candidates, head.nms_iou, head.nms_across_classes, head.max_candidates)

    def _map_to_image(self, selected: Candidates, image_size: ImageSize, max_boxes: int) -> list[Detection]:
        region = compute_resize_region(
            image_size, (self.geometry.width, self.geometry.height), self.description.input.resize
        )
        boxes = region.map_boxes_to_image(selected[:, :4] / SUBPIXELS, image_size)
        # A box can lie entirely in the padding.
        indices = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))[:max_boxes]
        labels = self.description.labels
        return [
            Detection(labels[label], score / SCORE_ONE, tuple(box))
            for box, (score, label) in zip(
                boxes[indices].tolist(), selected[indices][:, [SCORE_COLUMN, CLASS_COLUMN]].tolist(), strict=True
            )
        ]
