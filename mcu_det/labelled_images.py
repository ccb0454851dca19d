"""A small labelled sample of a calibration set, on which two models or two descriptions can be compared by AP."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mcu_det.converters.detection.decoding import Detection
from mcu_det.datasets.discovery import read_annotation_set
from mcu_det.datasets.samples import Sample
from mcu_det.datasets.validation import validate_annotations
from mcu_det.scoring import ClassScores, compute_scores

MIN_LABELLED_BOXES = 30
"""With fewer boxes, a difference in AP is noise."""


@dataclass(frozen=True)
class LabelledImages:
    classes: list[str]
    """All classes of the dataset, in its order."""
    samples: list[Sample]

    def count_boxes(self) -> Counter[str]:
        return Counter(self.classes[index] for sample in self.samples for index in sample.labels[~sample.ignored])

    def merge_classes(self, name: str) -> LabelledImages:
        return LabelledImages([name], [replace(sample, labels=np.zeros_like(sample.labels)) for sample in self.samples])

    def match_labels(self, labels: Sequence[str]) -> dict[str, str]:
        """Return the class of each of `labels` that names one, ignoring case."""
        classes = {name.casefold(): name for name in self.classes}
        return {
            label: label if label in self.classes else classes[label.casefold()]
            for label in labels
            if label.casefold() in classes
        }

    def list_samples_for_labels(self, labels: Sequence[str]) -> list[Sample]:
        """Return the samples with the boxes of other classes than `labels` ignored, unless no label names a class."""
        indices = [self.classes.index(name) for name in self.match_labels(labels).values()] or range(len(self.classes))
        return [replace(sample, ignored=sample.ignored | ~np.isin(sample.labels, indices)) for sample in self.samples]

    def score_detections(self, detections: Sequence[Sequence[Detection]], labels: Sequence[str]) -> ClassScores | None:
        """Score one list of `detections` per sample. Return None if no box has one of the model's `labels`.

        Each class is weighted by its number of boxes. In a small sample, the plain mean follows the rarest classes.
        """
        classes = self.match_labels(labels)
        renamed = [
            [replace(box, label=classes[box.label]) for box in boxes if box.label in classes] for boxes in detections
        ]
        per_class = compute_scores(self.samples, renamed, self.classes).per_class
        if not (scores := [per_class[name] for name in classes.values() if name in per_class]):
            return None
        box_counts = [entry.boxes for entry in scores]
        ap, ap50, ap75 = np.average([(entry.ap, entry.ap50, entry.ap75) for entry in scores], 0, box_counts).tolist()
        return ClassScores(ap, ap50, ap75, sum(box_counts))


def load_labelled_images(dataset: Path, image_paths: Sequence[Path]) -> LabelledImages | None:
    """Return `image_paths` with their boxes in `dataset`, or None if `dataset` has no boxes."""
    annotation_set = read_annotation_set(dataset)
    annotations = {annotation.path: annotation for annotation in annotation_set.images}
    used_classes = {box.label for annotation in annotations.values() for box in annotation.boxes if box.label}
    if not used_classes or not annotations.keys() >= set(image_paths):
        return None
    classes = list(dict.fromkeys([*annotation_set.declared_classes, *sorted(used_classes)]))
    classes = [name for name in classes if name in used_classes]
    class_indices = {name: index for index, name in enumerate(classes)}
    selected = [annotations[path] for path in image_paths]
    return LabelledImages(classes, validate_annotations(selected, class_indices, Counter()))
