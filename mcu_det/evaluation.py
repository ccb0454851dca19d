"""Evaluation of a described int8 model on a labelled dataset."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain
from pathlib import Path

from mcu_det.applications.application import Application
from mcu_det.converters.detection.decoding import Decoder, Detection
from mcu_det.converters.ir.integer_math import divide_up
from mcu_det.converters.model import Model
from mcu_det.datasets.loading import load_split
from mcu_det.datasets.samples import Sample, Split
from mcu_det.datasets.training_record import TrainingRecord
from mcu_det.images import load_image
from mcu_det.predict import BatchPredictor, SequencePredictor
from mcu_det.scoring import MIN_DETECTION_SCORE, Scores, compute_scores
from mcu_det.support.parallel import map_in_parallel
from mcu_det.support.progress import show_status, track_progress

CLASS_AGNOSTIC_LABEL = "object"
MAX_THREADS = 8
COLOR_CHECK_IMAGE_COUNT = 100
COLOR_CHECK_MIN_BOXES = 30
MIN_AP50_GAIN = 0.03
AP50_NOISE_COEFFICIENT = 0.8  # divided by sqrt(box count): about two standard errors of an AP50 difference


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    split: Split
    images: int
    notes: list[str]
    """Corrections made to the dataset, and the number of model labels that it lacks."""
    other_color_ap50: float | None
    """AP50 with red and blue swapped, if significantly higher: the description's `color` is then likely wrong."""


def evaluate(
    model: Model,
    dataset: str | Path,
    *,
    split: Split | None = None,
    class_agnostic: bool = False,
    seed: int | None = None,
) -> Evaluation:
    """Score `model` on one split of `dataset`. A model whose only label is "object" is scored class-agnostically.

    Images in the model's training record are never scored as a test. A model of release 0.1.0 has no record: if it was
    trained on `dataset`, pass the `seed` of that run to reproduce its splits.
    """
    Decoder.from_graph(model.description, model.graph)  # rejects a model without a head before loading the dataset
    labels = model.labels if isinstance(model, Application) else model.description.labels
    merge_as = CLASS_AGNOSTIC_LABEL if class_agnostic or labels == [CLASS_AGNOSTIC_LABEL] else None
    record = TrainingRecord.from_bytes(model.training_record) if model.training_record else None
    loaded_dataset, split = load_split(Path(dataset), labels, split, merge_as=merge_as, seed=seed, record=record)
    samples, notes = loaded_dataset.splits[split], loaded_dataset.format_notes()
    if merge_as:
        model = replace(model, description=model.description.with_head(nms_across_classes=True))
    detections = detect_samples(model, samples, merge_as)
    with show_status("Scoring"):
        scores = compute_scores(samples, detections, loaded_dataset.classes)
    if not merge_as and (unscored_count := len(labels) - len(scores.per_class)):
        notes.append(f"model labels without a box in this split, not scored: {unscored_count}")
    swapped_ap50 = _score_swapped_color_order(model, samples, detections, loaded_dataset.classes, merge_as, scores)
    return Evaluation(scores, split, len(samples), notes, swapped_ap50)


def detect_samples(
    model: Model, samples: Sequence[Sample], merge_as: str | None = None, progress_label: str = "Detecting"
) -> list[list[Detection]]:
    """Run `model` on `samples`, and return the detections that reach `MIN_DETECTION_SCORE`."""
    if isinstance(model, Application):
        sequence_predictor = SequencePredictor(model)
        detections = [
            sequence_predictor.predict_frame(load_image(sample.path), threshold=MIN_DETECTION_SCORE)[0]
            for sample in track_progress(samples, progress_label)
        ]
    else:
        predictor = BatchPredictor(model)
        batch_results = map_in_parallel(
            lambda batch: predictor.predict_batch((load_image(sample.path) for sample in batch), MIN_DETECTION_SCORE),
            list(batched(samples, predictor.BATCH_SIZE, strict=False)),
            min(os.cpu_count() or 1, MAX_THREADS),
            progress_label,
        )
        detections = list(chain.from_iterable(batch_results))
    if merge_as:
        return [
            [replace(detection, label=merge_as) for detection in image_detections] for image_detections in detections
        ]
    return detections


def _score_swapped_color_order(
    model: Model,
    samples: list[Sample],
    detections: list[list[Detection]],
    classes: list[str],
    merge_as: str | None,
    scores: Scores,
) -> float | None:
    """Return the AP50 with red and blue swapped if it is significantly higher than `scores.ap50`, otherwise None.

    A subset is scored first, so the check is cheap when the color order is correct.
    """
    box_count = sum(class_scores.boxes for class_scores in scores.per_class.values())
    if model.graph.inputs[0].shape[-1] == 1 or box_count < COLOR_CHECK_MIN_BOXES:
        return None
    input_config = model.description.input
    swapped_input = input_config.model_copy(update={"color": input_config.swapped_color})
    swapped_model = replace(model, description=model.description.model_copy(update={"input": swapped_input}))
    positive_indices = [index for index, sample in enumerate(samples) if not sample.ignored.all()]
    subset_indices = positive_indices[:: divide_up(len(positive_indices), COLOR_CHECK_IMAGE_COUNT)]
    subset, progress_label = [samples[index] for index in subset_indices], "Scoring with red and blue swapped"
    swapped_detections = dict(zip(subset, detect_samples(swapped_model, subset, merge_as, progress_label), strict=True))
    baseline_scores = compute_scores(subset, [detections[index] for index in subset_indices], classes)
    if (
        compute_scores(subset, list(swapped_detections.values()), classes).ap50 - baseline_scores.ap50
        < MIN_AP50_GAIN / 2
    ):
        return None
    remaining_samples = [sample for sample in samples if sample not in swapped_detections]
    swapped_detections.update(
        zip(remaining_samples, detect_samples(swapped_model, remaining_samples, merge_as, progress_label), strict=True)
    )
    ap50 = compute_scores(samples, [swapped_detections[sample] for sample in samples], classes).ap50
    return ap50 if ap50 - scores.ap50 >= max(MIN_AP50_GAIN, AP50_NOISE_COEFFICIENT / box_count**0.5) else None
