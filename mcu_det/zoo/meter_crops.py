"""Generator of the crops that `slimssd-wheels` learns from, cut from meter images as `water-meter` cuts them.

`python -m mcu_det.zoo.meter_crops METERS DIR` reads `train.json` and `val.json` in METERS, and writes both splits as a
COCO dataset. A training crop shows a photograph, a repainted photograph or a synthetic counter, either levelled on its
wheels or framed as `slimssd-meter` framed one of the photographs.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mcu_det.applications.box_row import fit_row
from mcu_det.applications.crop import ONE_PIXEL, CropRegion, enclose_box, level_region, sample_crop
from mcu_det.applications.objects import Box, DetectedObject
from mcu_det.converters.detection.preprocess import GRAY_WEIGHTS
from mcu_det.datasets.loading import load_dataset
from mcu_det.datasets.samples import Sample
from mcu_det.images import load_image
from mcu_det.models import load_model
from mcu_det.predict import Predictor
from mcu_det.zoo.counter_scenes import INPUT_SIZE, SCENE_SIZE, CounterScene, View, build_view, render_crop, sample_view
from mcu_det.zoo.digit_glyphs import CLASSES, UNCLEAR_LABEL
from mcu_det.zoo.drawn_counters import draw_counter
from mcu_det.zoo.repainted_counters import DISPUTED_LABEL, InkLibrary, repaint_counter, separate_ink
from mcu_det.zoo.synthetic_images import LabelledImage, write_coco_dataset

IMAGE_COUNT = 40_000
WINDOW_MARGIN, ROW_MARGIN = 38, 44  # in 1/256, as in the water-meter application
REAL_IMAGE_FRACTION, SYNTHETIC_FRACTION = 0.2, 0.3  # the other training crops are repainted photographs
_MIN_APERTURE_SIDE = 8


@dataclass(frozen=True)
class MeterImage:
    scene: CounterScene
    window_view: View
    """The first stage's crop."""
    pixel_size: float
    """The width of a pixel of the photograph, in scene pixels."""


def _to_integer_box(box: NDArray[np.float32] | tuple[float, ...]) -> Box:
    return Box._make(round(16 * float(value)) for value in box)


def _to_complex(region: CropRegion) -> tuple[complex, complex]:
    """Return the center and the step of `region` as x + iy, in pixels."""
    return complex(*region[:2]) / ONE_PIXEL, complex(*region[2:]) / ONE_PIXEL


def _load_meter(sample: Sample, window_detector: Predictor) -> MeterImage | None:
    order = np.argsort(sample.boxes[:, 0])
    boxes = sample.boxes[order]
    gray = ((load_image(sample.path) @ GRAY_WEIGHTS + 128) >> 8).astype(np.uint8)[..., None]
    windows = window_detector.predict(gray.repeat(3, axis=2), 0.05)
    row = fit_row([DetectedObject(_to_integer_box(box), score=1, label=0) for box in boxes])
    if not windows or not row or abs(row.slope) > 0.6 * ONE_PIXEL:
        return None
    # The whole image as a crop with a step of one pixel, so that the row is in its coordinates.
    identity = CropRegion(INPUT_SIZE[0] * ONE_PIXEL // 2, INPUT_SIZE[1] * ONE_PIXEL // 2, ONE_PIXEL, 0)
    region = level_region(identity, INPUT_SIZE, row, ROW_MARGIN)
    center, step = _to_complex(region)
    window_center, window_step = _to_complex(enclose_box(_to_integer_box(windows[0].box), INPUT_SIZE, WINDOW_MARGIN))

    # A tilted wheel of size (w, h) has a bounding box of (w cos + h sin, w sin + h cos), which is solved for (w, h).
    cosine, sine = step.real / abs(step), abs(step.imag / step)
    bounding_sizes = boxes[:, 2:] - boxes[:, :2]
    sizes = np.maximum(bounding_sizes @ np.linalg.inv([[cosine, sine], [sine, cosine]]), 0.6 * bounding_sizes)
    sizes = np.maximum(sizes / abs(step), _MIN_APERTURE_SIDE)
    centers = ((boxes[:, :2] + boxes[:, 2:]) @ np.array([0.5, 0.5j]) - center) / step + complex(*SCENE_SIZE) / 2
    corners = np.column_stack([centers.real, centers.imag]) - sizes / 2
    if corners.min() < 0 or (corners + sizes + 1 > SCENE_SIZE).any():
        return None
    scene = CounterScene(
        np.asarray(sample_crop(gray, region, SCENE_SIZE)[..., 0] / np.float32(255), np.float32),
        np.hstack([corners, sizes]).round().astype(np.int64),
        sample.labels[order].tolist(),
    )
    return MeterImage(scene, build_view(step / window_step, (center - window_center) / window_step), 1 / abs(step))


def _count_differences(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(a != b and UNCLEAR_LABEL not in (a, b) for a, b in zip(first, second, strict=True))


def check_labels(labels: list[int], readings: Sequence[list[int]]) -> list[int] | None:
    """Compare one photograph's `labels` with the `readings` of all. Most meters were photographed several times.

    Return None if a longer reading shows that a wheel has no label. Otherwise return `labels`, with DISPUTED_LABEL for
    each digit that is not the most frequent one among the similar readings. The last wheel turns between photographs.
    """
    if len(labels) > 5 and any(
        len(reading) == len(labels) + 1 and not _count_differences(labels, reading[:index] + reading[index + 1 :])
        for reading in readings
        for index in range(len(reading))
    ):
        return None
    similar_readings = [
        reading
        for reading in readings
        if len(reading) == len(labels) and _count_differences(labels[:-1], reading[:-1]) <= 1
    ]
    checked_labels = list(labels)
    for index, label in enumerate(labels[:-1]):
        votes = Counter(reading[index] for reading in similar_readings if reading[index] != UNCLEAR_LABEL)
        if label != UNCLEAR_LABEL and 2 * votes[label] <= votes.total():
            checked_labels[index] = DISPUTED_LABEL
    return checked_labels


class TrainingCropGenerator:
    def __init__(self, meters: Sequence[MeterImage]) -> None:
        readings = [meter.scene.labels for meter in meters]
        self._scenes = [
            separate_ink(replace(meter.scene, labels=labels), meter.pixel_size)
            for meter in meters
            if (labels := check_labels(meter.scene.labels, readings))
        ]
        self._library = InkLibrary(self._scenes)
        self._window_views = [meter.window_view for meter in meters]

    def generate_crop(self, seed: int) -> LabelledImage:
        rng = np.random.default_rng(seed)
        kind = rng.random()
        if kind < SYNTHETIC_FRACTION:
            scene, strength = draw_counter(self._library.sample_typeface(0.15, rng), rng), rng.uniform(0.25, 1)
        else:
            separated = self._scenes[rng.integers(len(self._scenes))]
            scene = repaint_counter(separated, self._library, 0 if kind > 1 - REAL_IMAGE_FRACTION else 0.8, rng)
            # A photograph that is already faint or small is degraded less.
            quality = min(1.0, 3 * float(np.median(np.abs(separated.contrasts))), 1.2 / separated.pixel_size)
            strength = quality * rng.uniform(0.02, 0.85)
        return render_crop(scene, sample_view(self._window_views, rng), strength, rng)


def _generate_validation_crops(meters: Sequence[MeterImage]) -> Iterator[LabelledImage]:
    rng = np.random.default_rng(0)
    return (render_crop(meter.scene, view, 0, rng) for meter in meters for view in (meter.window_view, np.eye(3)))


def load_meters(meter_directory: Path) -> tuple[list[MeterImage], list[MeterImage]]:
    """Return the training and the validation images in which a window and a row of labelled wheels are found."""
    dataset = load_dataset([meter_directory / "train.json", meter_directory / "val.json"], CLASSES[: UNCLEAR_LABEL + 1])
    window_detector = Predictor(load_model("slimssd-meter"))
    training_meters, validation_meters = (
        [meter for sample in samples if (meter := _load_meter(sample, window_detector))]
        for samples in (dataset.train, dataset.val)
    )
    return training_meters, validation_meters


def write_meter_crops(meter_directory: Path, output_directory: Path, image_count: int = IMAGE_COUNT) -> None:
    training_meters, validation_meters = load_meters(meter_directory)
    training_crops = map(TrainingCropGenerator(training_meters).generate_crop, range(image_count))
    for split, crops in (("train", training_crops), ("val", _generate_validation_crops(validation_meters))):
        write_coco_dataset(output_directory, crops, CLASSES, split=split, suffix=".jpg")


if __name__ == "__main__":
    write_meter_crops(Path(sys.argv[1]), Path(sys.argv[2]))
