"""Improve a draft on labelled images, by changing one group of keys at a time and keeping what scores best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path

from mcu_det.calibration import list_calibration_images, sample_evenly
from mcu_det.converters.detection.decoding import Decoder
from mcu_det.converters.detection.description import Description, InputConfig
from mcu_det.converters.detection.heads.boxes import BoxesHead
from mcu_det.converters.detection.heads.centernet import CenterNetHead
from mcu_det.converters.detection.heads.fastestdet import FastestDetHead
from mcu_det.converters.detection.heads.ssd import SsdHead
from mcu_det.converters.detection.heads.yolo import YoloHead
from mcu_det.converters.detection.preprocess import resize_to_region
from mcu_det.converters.detection.probing import ImageOutputs, run_on_images
from mcu_det.converters.errors import InputError
from mcu_det.converters.ir.graph import Graph
from mcu_det.images import load_image
from mcu_det.inspection.anchor_fitting import fit_anchors
from mcu_det.inspection.drafts import list_input_configs
from mcu_det.inspection.model_file import ModelFile
from mcu_det.labelled_images import LabelledImages, load_labelled_images
from mcu_det.scoring import ClassScores
from mcu_det.support.progress import track_progress

IMAGE_COUNT = 48
MIN_AP50 = 0.05
"""Below this, the differences between descriptions are noise."""
_MAX_DRAFTS = 6
_MAX_SINGLE_CLASSES = 4
_MIN_SCORE = 0.05
_MIN_GAIN = 1.02
"""A change must raise AP50 + AP by this factor, so that noise does not replace the more common value."""
_MAX_ROUNDS = 3
_ALL_CLASSES_LABEL = "object"


@dataclass(frozen=True)
class TuningResult:
    description: Description
    scores: ClassScores
    image_count: int
    trial_count: int


def tune_description(model_file: ModelFile, drafts: Sequence[Description], dataset: Path) -> TuningResult:
    """Return the variant of `drafts` that scores best on the training images of `dataset`.

    What the file itself states is not varied.
    """
    images = load_labelled_images(dataset, sample_evenly(list_calibration_images(dataset), IMAGE_COUNT))
    if images is None or not images.count_boxes():
        raise InputError(f"--calib {dataset} has no labelled boxes, which `inspect` needs to compare descriptions")
    scorer, known = _Scorer(model_file.graph, images), model_file.description
    variations: list[Callable[[Description], Iterator[Description]]] = [
        lambda best: _vary_labels(best, images, known),
        _vary_color,
        lambda best: _vary_normalization(best, model_file),
        lambda best: _vary_labels(best, images, known),  # the anchors are fitted to the boxes of these labels
        lambda best: _vary_head(best, drafts, scorer),
        _vary_resize,
    ]
    best = drafts[0]
    for _ in range(_MAX_ROUNDS):
        previous_best = best
        for vary in () if known.head else variations:
            candidate = max(
                track_progress(list(vary(best)), "Trying descriptions"), key=scorer.compute_merit, default=best
            )
            # A wrong head can match a few boxes by chance, and the search would not return from it.
            is_credible = candidate.head == best.head or scorer.score_description(candidate).ap50 >= MIN_AP50
            if is_credible and scorer.compute_merit(candidate) > _MIN_GAIN * scorer.compute_merit(best):
                best = candidate
        if best == previous_best:
            break
    if scorer.score_description(best).ap50 < MIN_AP50:
        best = drafts[0]
    return TuningResult(best, scorer.score_description(best), len(images.samples), scorer.trial_count)


class _Scorer:
    """Scores descriptions of `graph` on `images`, and caches both the scores and the latest network outputs."""

    def __init__(self, graph: Graph, images: LabelledImages) -> None:
        self.graph, self.images = graph, images
        self._scores: dict[str, ClassScores] = {}
        self._run_network = lru_cache(maxsize=2)(self._run_network_uncached)

    @property
    def trial_count(self) -> int:
        return len(self._scores)

    def _run_network_uncached(self, input_json: str) -> list[ImageOutputs]:
        description = Description(input=InputConfig.model_validate_json(input_json))
        _, height, width, _ = self.graph.inputs[0].shape
        images = [
            resize_to_region(load_image(sample.path), description.input, (width, height))
            for sample in self.images.samples
        ]
        return run_on_images(self.graph, description, images)

    def get_outputs(self, description: Description) -> list[ImageOutputs]:
        return self._run_network(description.input.model_dump_json())

    def score_description(self, description: Description) -> ClassScores:
        """Score by class if a label names a class of the dataset, and otherwise score all boxes as one class."""
        if (key := description.model_dump_json()) not in self._scores:
            decoder, images, labels = Decoder.from_graph(description, self.graph), self.images, description.labels
            detections = [
                decoder.decode(outputs, (sample.width, sample.height), _MIN_SCORE)
                for outputs, sample in zip(self.get_outputs(description), images.samples, strict=True)
            ]
            if not images.match_labels(labels):
                images, labels = images.merge_classes(_ALL_CLASSES_LABEL), [_ALL_CLASSES_LABEL]
                detections = [[replace(box, label=_ALL_CLASSES_LABEL) for box in boxes] for boxes in detections]
            self._scores[key] = images.score_detections(detections, labels) or ClassScores(0, 0, 0, 0)
        return self._scores[key]

    def compute_merit(self, description: Description) -> float:
        scores = self.score_description(description)
        return scores.ap50 + scores.ap


def _vary_labels(best: Description, images: LabelledImages, known: Description) -> Iterator[Description]:
    """Yield `best` with the dataset's classes, and a single-class model with each of its most frequent classes."""
    if best.labels == known.labels:
        return
    label_lists = [images.classes] if len(images.classes) == len(best.labels) else []
    if len(best.labels) == 1:
        label_lists += [[name] for name, _ in images.count_boxes().most_common(_MAX_SINGLE_CLASSES)]
    yield from (best.model_copy(update={"labels": labels}) for labels in label_lists)


def _vary_input(best: Description, *input_configs: InputConfig) -> Iterator[Description]:
    return (best.model_copy(update={"input": input_config}) for input_config in input_configs)


def _vary_normalization(best: Description, model_file: ModelFile) -> Iterator[Description]:
    is_known = model_file.description.input.has_normalization
    return _vary_input(best, *() if is_known else list_input_configs(model_file.graph, best.input))


def _vary_color(best: Description) -> Iterator[Description]:
    keys = {key: value[::-1] for key, value in best.input if isinstance(value, list)}
    swapped = best.input.model_copy(update=keys | {"color": best.input.swapped_color})
    return _vary_input(best, *[swapped] * (best.input.color != "gray"))


def _vary_resize(best: Description) -> Iterator[Description]:
    """Swap stretching and letterboxing. The alignment of a letterbox changes AP by less than the sampling noise."""
    mode = "letterbox" if best.input.resize == "stretch" else "stretch"
    return _vary_input(best, best.input.model_copy(update={"resize": mode}))


def _vary_head(best: Description, drafts: Sequence[Description], scorer: _Scorer) -> Iterator[Description]:
    """Yield the heads of `drafts` with each value of the keys that neither shapes nor synthetic images decide."""
    for draft in drafts[:_MAX_DRAFTS]:
        labels = best.labels if len(best.labels) == len(draft.labels) else draft.labels
        options, samples = _list_key_options(draft), scorer.images.list_samples_for_labels(labels)
        for values in product(*options.values()):
            variant = best.model_copy(update={"labels": labels, "head": draft.head}).with_head(
                **dict(zip(options, values, strict=True))
            )
            yield fit_anchors(scorer.graph, variant, scorer.get_outputs(variant), samples)


def _list_key_options(draft: Description) -> dict[str, Sequence[object]]:
    match draft.head:
        case BoxesHead(strides=list()):
            return {"origin": (draft.head.origin, "center" if draft.head.origin == "corner" else "corner")}
        case BoxesHead(box_format=box_format):
            return {"box_format": list(dict.fromkeys((box_format, "cxcywh", "xyxy", "yxyx")))}
        case YoloHead(scores="sigmoid" | "softmax"):
            return {"coding": ("v3", "v5"), "scores": ("sigmoid", "softmax")}
        case SsdHead(coding="linear" | "corners"):
            return {"box_order": ("xywh", "yxhw")}
        case SsdHead():
            return {"box_order": ("xywh", "yxhw"), "scales": ((10.0, 10.0, 5.0, 5.0), (1.0, 1.0, 1.0, 1.0))}
        case FastestDetHead():
            return {"objectness_power": (0.6, 1.0)}
        case CenterNetHead():
            return {"distance_scale": (16.0, 8.0, 4.0, 1.0), "distances": ("linear", "exp")}
    return {}
