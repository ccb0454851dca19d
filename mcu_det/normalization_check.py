"""Reject the `mean` and `std` of a float detector if another common normalization clearly detects better.

With labelled images, the measure is AP50. Without, it uses the fact that a real object is also found in the mirror
image, whereas the boxes that a wrong normalization causes are fewer, or do not follow the image:

    reproduced(image) = score of its boxes that recur in its own mirror image - score of those in another image's
    merit(image) = reproduced(image) * sum(reproduced) / sum(all scores)

A higher input gain also helps a correctly described model on dim images, so an alternative must win both on the images
as they are and with their contrast stretched.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mcu_det.calibration import sample_evenly
from mcu_det.converters.detection.decoding import Decoder, Detection
from mcu_det.converters.detection.description import Description, InputConfig
from mcu_det.converters.detection.heads.base import format_keys
from mcu_det.converters.detection.heads.iou import is_iou_above
from mcu_det.converters.detection.heads.levels import Float64Array, Int64Array
from mcu_det.converters.detection.normalizations import (
    IMAGENET,
    RAW_PIXELS,
    SYMMETRIC_RANGE,
    UNIT_RANGE,
    compute_range_distance,
    list_normalizations,
)
from mcu_det.converters.detection.preprocess import ImageSize, PixelArray, resize_to_region, to_float_input
from mcu_det.converters.errors import InputError
from mcu_det.converters.importers.description_checks import expects_raw_pixels
from mcu_det.converters.ir.graph import Graph
from mcu_det.converters.passes.float.convolution_view import ConvolutionView
from mcu_det.converters.runtime.litert_runner import LiteRtRunner
from mcu_det.images import load_image
from mcu_det.labelled_images import MIN_LABELLED_BOXES, LabelledImages, load_labelled_images
from mcu_det.support.progress import show_status

_SCREENING_IMAGE_COUNT, _IMAGE_COUNT = 12, 96
_MIN_LAYER_COUNT = 12
"""The scores of a shallower network can simply increase with its input."""
_MIN_RANGE_DISTANCE = 0.1
_MIN_AP_SCORE = 0.05
_MIN_AP50_GAIN, _AP50_GAIN_NOISE = 0.05, 1.0
"""The latter is divided by sqrt(box count)."""
_CORNER_SCALE = 4096
_MIN_MIRROR_IOU = 0.7
_MIN_REPRODUCED_FRACTION = 0.5
_MIN_MERIT_RATIO = 1.5
_MIN_STANDARD_ERRORS = 3
_SCREENING_RATIO = 1.15
_TIE_RATIO = 0.8


@dataclass(frozen=True)
class _Trial:
    """The result of one normalization. `image_merits` is None if `merit` is an AP50."""

    input_config: InputConfig
    merit: float
    image_merits: Float64Array | None = None
    reproduced_fraction: float = 1
    labelled_boxes: int = 1

    def is_clearly_better(self, other: _Trial) -> bool:
        if self.image_merits is None or other.image_merits is None:
            return self.merit - other.merit > max(_MIN_AP50_GAIN, _AP50_GAIN_NOISE / math.sqrt(self.labelled_boxes))
        gains = self.image_merits - other.image_merits
        return bool(
            self.reproduced_fraction >= _MIN_REPRODUCED_FRACTION
            and self.merit > _MIN_MERIT_RATIO * other.merit
            and gains.sum() > _MIN_STANDARD_ERRORS * np.linalg.norm(gains)
        )


class _Comparison:
    """Runs the float `graph` on the images at `paths`, whose boxes are `labelled_images` if those are known."""

    def __init__(
        self, graph: Graph, description: Description, paths: Sequence[Path], labelled_images: LabelledImages | None
    ) -> None:
        self._runner, self._shape = LiteRtRunner(graph), graph.inputs[0].shape
        self._decoder, self._labelled_images = Decoder.from_graph(description, graph), labelled_images
        self._images: list[tuple[PixelArray, ImageSize]] = [
            (resize_to_region(rgb, description.input, (self._shape[2], self._shape[1])), (rgb.shape[1], rgb.shape[0]))
            for rgb in map(load_image, paths)
        ]

    def stretch_contrast(self) -> None:
        self._images = [
            (np.asarray(ImageOps.autocontrast(Image.fromarray(rgb), cutoff=1, preserve_tone=True)), size)
            for rgb, size in self._images
        ]

    def run_trial(self, input_config: InputConfig) -> _Trial:
        if self._labelled_images:
            detections = [self._detect_objects(rgb, size, input_config, _MIN_AP_SCORE) for rgb, size in self._images]
            scores = self._labelled_images.score_detections(detections, self._decoder.description.labels)
            return _Trial(input_config, scores.ap50, labelled_boxes=scores.boxes) if scores else _Trial(input_config, 0)
        return self._run_mirror_trial(input_config)

    def _run_mirror_trial(self, input_config: InputConfig) -> _Trial:
        threshold, total_score = self._decoder.head.threshold, 0.0
        detections, mirror_corners = [], []
        for rgb, size in self._images:
            detections.append(self._detect_objects(rgb, size, input_config, threshold))
            corners = _normalize_corners(self._detect_objects(rgb[:, ::-1], size, input_config, threshold / 2), size)
            mirror_corners.append(np.abs(corners[:, [2, 1, 0, 3]] - (_CORNER_SCALE, 0) * 2))
        reproduced = np.zeros(len(detections))
        for index, (boxes, (_, size)) in enumerate(zip(detections, self._images, strict=True)):
            corners, box_scores = _normalize_corners(boxes, size), np.array([box.score for box in boxes])
            total_score += box_scores.sum()
            for sign, mirror_index in ((1, index), (-1, index - len(detections) // 2)):
                is_match = is_iou_above(_MIN_MIRROR_IOU, corners[:, None], mirror_corners[mirror_index])
                reproduced[index] += sign * box_scores[is_match.any(axis=1)].sum()
        fraction = max(reproduced.sum(), 0) / max(total_score, 1e-9)
        return _Trial(input_config, fraction * reproduced.sum(), fraction * reproduced, fraction)

    def _detect_objects(
        self, rgb: PixelArray, size: ImageSize, input_config: InputConfig, threshold: float
    ) -> list[Detection]:
        outputs = self._runner.run(to_float_input(rgb, Description(input=input_config), self._shape))
        return self._decoder.decode(outputs, size, threshold)


def _normalize_corners(detections: Sequence[Detection], size: ImageSize) -> Int64Array:
    """Return the corners of `detections` in an image of `size`, scaled to a square of side `_CORNER_SCALE`."""
    corners = np.reshape([detection.box for detection in detections], (-1, 4))
    return np.asarray(corners * _CORNER_SCALE / np.tile(size, 2), np.int64)


def check_normalization_on_images(
    graph: Graph, description: Description, image_paths: Sequence[Path], dataset: Path
) -> None:
    """Raise InputError if the optimized float `graph` detects clearly better with another common normalization.

    `image_paths` are the calibration images, and `dataset` may have their labels.
    """
    declared = description.input
    if not description.head or not declared.has_normalization or len(image_paths) < 2:
        return
    if not (alternatives := _list_alternatives(graph, declared)):
        return
    paths = sample_evenly(image_paths, _IMAGE_COUNT)
    labelled_images = _load_matching_labels(dataset, paths, description.labels)
    if not labelled_images and len(ConvolutionView.list_from_graph(graph)) < _MIN_LAYER_COUNT:
        return
    with show_status("Checking mean and std"):
        screening_labels = labelled_images and replace(
            labelled_images, samples=sample_evenly(labelled_images.samples, _SCREENING_IMAGE_COUNT)
        )
        comparison = _Comparison(graph, description, sample_evenly(paths, _SCREENING_IMAGE_COUNT), screening_labels)
        min_merit = _SCREENING_RATIO * comparison.run_trial(declared).merit
        if not (alternatives := [config for config in alternatives if comparison.run_trial(config).merit > min_merit]):
            return
        comparison = _Comparison(graph, description, paths, labelled_images)
        baseline = comparison.run_trial(declared)
        trials = [trial for trial in map(comparison.run_trial, alternatives) if trial.is_clearly_better(baseline)]
        if not trials:
            return
        best = max(trials, key=lambda trial: trial.merit)
        comparison.stretch_contrast()
        if not comparison.run_trial(best.input_config).is_clearly_better(comparison.run_trial(declared)):
            return
    evidence = (
        f"AP50 is {100 * baseline.merit:.1f} with them and {100 * best.merit:.1f} with another normalization"
        if labelled_images
        else f"the model's boxes have a reproducible score sum of {baseline.merit:.1f} with them and {best.merit:.1f} "
        "with another normalization"
    )
    likely_values = ", or ".join(
        format_keys(trial.input_config.model_dump(include={"mean", "std"}))
        for trial in trials
        if trial.merit >= _TIE_RATIO * best.merit
    )
    raise InputError(
        f"the description's `mean` and `std` are not this model's: on {len(paths)} calibration images, {evidence}. "
        f"The likely values are {likely_values}."
    )


def _load_matching_labels(dataset: Path, paths: Sequence[Path], labels: list[str]) -> LabelledImages | None:
    """Return the boxes of `paths` if enough of them have one of the model's `labels`."""
    with suppress(InputError):  # calibration needs no labels
        if images := load_labelled_images(dataset, paths):
            box_counts = images.count_boxes()
            if sum(box_counts[name] for name in images.match_labels(labels).values()) >= MIN_LABELLED_BOXES:
                return images
    return None


def _list_alternatives(graph: Graph, declared: InputConfig) -> list[InputConfig]:
    """Return `declared` with each other widespread normalization that suits the scale of the first layer."""
    normalizations = (RAW_PIXELS,) if expects_raw_pixels(graph) else (UNIT_RANGE, SYMMETRIC_RANGE, IMAGENET)
    return [
        declared.with_normalization(normalization)
        for normalization in list_normalizations(graph.inputs[0].shape[3])
        if normalization in normalizations
        and compute_range_distance(declared.value_range, normalization.value_range) > _MIN_RANGE_DISTANCE
    ]
