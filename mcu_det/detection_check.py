"""Compare the detections of an int8 model with those of its source, and with labels if there are any."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mcu_det.calibration import select_detection_images
from mcu_det.converters.detection.decoding import Decoder, Detection, dequantize_tensor
from mcu_det.converters.detection.preprocess import to_float_input, to_int8_input
from mcu_det.converters.errors import InputError
from mcu_det.converters.importers.sources import SourceModel
from mcu_det.converters.model import Model
from mcu_det.converters.quantize.agreement import AccuracyComparison, compare_boxes
from mcu_det.converters.quantize.quality import QualityReport
from mcu_det.converters.runtime.litert_runner import LiteRtRunner
from mcu_det.images import load_image
from mcu_det.labelled_images import MIN_LABELLED_BOXES, load_labelled_images
from mcu_det.sample_image import get_sample_image_path
from mcu_det.scoring import MIN_DETECTION_SCORE
from mcu_det.support.progress import track_progress

MAX_DETECTION_IMAGES = 200
MIN_DETECTION_IMAGES = 50
_MAC_BUDGET = 50 * 10**9


def add_detection_results(
    quality: QualityReport,
    source: SourceModel,
    model: Model,
    image_paths: Sequence[Path],
    dataset: Path | None,
    macs: int,
) -> QualityReport:
    """Return `quality` with the detections of `source` and `model` compared on some of `image_paths`.

    The labels are those of `dataset`. `model` runs on LiteRT's optimized kernels, which are much faster.
    """
    if not source.description or not (head := source.description.head):
        return quality
    image_count = min(max(_MAC_BUDGET // max(macs, 1), MIN_DETECTION_IMAGES), MAX_DETECTION_IMAGES)
    paths = select_detection_images(image_paths, image_count) or [get_sample_image_path()]
    notes, labelled_images, labels = quality.notes, None, source.description.labels
    try:
        labelled_images = load_labelled_images(dataset, paths) if dataset else None
    except InputError as error:  # calibration needs no labels
        notes = [*notes, f"AP50 was not checked, because the labels are invalid: {error}"]
    has_labels = labelled_images is not None and bool(labelled_images.match_labels(labels))
    min_score = min(head.threshold / 2, MIN_DETECTION_SCORE if has_labels else 1)

    source_decoder = Decoder.from_graph(source.description, source.graph)
    decoder, runner = Decoder.from_graph(model.description, model.graph), LiteRtRunner(model.graph)
    expected: list[list[Detection]] = []
    actual: list[list[Detection]] = []
    for pixels in map(load_image, track_progress(paths, "Comparing detections")):
        size = (pixels.shape[1], pixels.shape[0])
        outputs = source.run(to_float_input(pixels, source.description, source.graph.inputs[0].shape))
        expected.append(source_decoder.decode(outputs, size, min_score))
        outputs = runner.run(to_int8_input(pixels, model.description, model.graph.inputs[0]))
        actual.append(
            decoder.decode(list(map(dequantize_tensor, outputs, model.graph.outputs, strict=True)), size, min_score)
        )

    accuracy = None
    if labelled_images and has_labels:
        source_scores, scores = (labelled_images.score_detections(boxes, labels) for boxes in (expected, actual))
        if source_scores and scores and scores.boxes >= MIN_LABELLED_BOXES:
            accuracy = AccuracyComparison(source_scores.ap50, scores.ap50, scores.boxes)
    boxes = compare_boxes(expected, actual, head.threshold)
    return replace(quality, boxes=boxes, accuracy=accuracy, detection_images=len(paths), notes=notes)
