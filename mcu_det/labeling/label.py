"""Runs a model over images and videos, and writes its boxes as a dataset, with the least certain images first."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from PIL import Image

from mcu_det.converters.errors import InputError
from mcu_det.converters.importers.image_input import ImageSize
from mcu_det.images import inspect_image
from mcu_det.labeling.detectors import open_detector
from mcu_det.labeling.formats import IMAGE_DIRECTORIES, DatasetFormat, LabelledImage, generate_annotation_files
from mcu_det.labeling.frame_filter import FrameFilter
from mcu_det.media import MediaFile, find_media, iterate_frames
from mcu_det.support.directory_transaction import apply_transaction, lock_directory, open_staging_directory
from mcu_det.support.file_names import UniqueFileNames
from mcu_det.support.output_directory import check_output_directory
from mcu_det.video import VideoFrame

_CANDIDATE_THRESHOLD_RATIO = 0.5  # boxes from this fraction of the threshold upward count toward the uncertainty
_PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png")
_JPEG_QUALITY = 95


@dataclass(frozen=True)
class LabelResult:
    images: list[LabelledImage]
    """The least certain first."""
    duplicate_count: int
    threshold: float


def label_images(
    model: str | Path,
    paths: Sequence[str | Path],
    out: str | Path,
    *,
    describe: str | Path | None = None,
    size: ImageSize | None = None,
    outputs: Sequence[str] = (),
    dataset_format: DatasetFormat = "coco",
    classes: Sequence[str] = (),
    threshold: float | None = None,
    max_frame_count: int | None = None,
    keep_duplicates: bool = False,
) -> LabelResult:
    """Label the images, directories and videos `paths` with `model`, and write a new dataset to the directory `out`.

    `classes` selects and orders the model's labels, and `threshold` defaults to the model's. Either the whole dataset
    is written or nothing is.
    """
    out, describe = Path(out), Path(describe) if describe else None
    check_output_directory(out)
    _require_empty_directory(out)
    media_files = find_media(map(Path, paths), max_frame_count)
    images: list[LabelledImage] = []
    frame_filter, file_names = FrameFilter(), UniqueFileNames()
    with (
        open_detector(model, describe, size, outputs) as detector,
        lock_directory(out),
        open_staging_directory(out) as staging_directory,
    ):
        _require_empty_directory(out)  # another writer may have held the lock
        class_names = _select_classes(classes, detector.description.labels)
        threshold = detector.default_threshold if threshold is None else threshold
        for media_file, frame in iterate_frames(media_files, "Labeling"):
            if not keep_duplicates and frame_filter.is_repeated_scene(frame.pixels):
                continue
            image_size = frame.pixels.shape[1], frame.pixels.shape[0]
            candidates = [
                detection
                for detection in detector.detect(frame.pixels, _CANDIDATE_THRESHOLD_RATIO * threshold)
                if detection.label in class_names
            ]
            if not keep_duplicates and frame_filter.is_small_movement(candidates, image_size):
                continue
            name = _stage_image(media_file, frame, staging_directory, file_names)
            detections = [detection for detection in candidates if detection.score >= threshold]
            uncertainty = max((_compute_uncertainty(item.score, threshold) for item in candidates), default=0.0)
            images.append(
                LabelledImage(
                    PurePosixPath(IMAGE_DIRECTORIES[dataset_format], name), image_size, detections, uncertainty
                )
            )
        images.sort(key=lambda image: -image.uncertainty)
        texts = generate_annotation_files(images, class_names, dataset_format, Path(model).name)
        # No manifest: these files are the user's to edit, and no later command may replace or skip them.
        files: dict[str, bytes | Path] = {str(image.path): staging_directory / image.path.name for image in images}
        apply_transaction(out, files | {name: text.encode() for name, text in texts.items()})
    frame_count = sum(media_file.frame_count for media_file in media_files)
    return LabelResult(images, frame_count - len(images), threshold)


def _require_empty_directory(directory: Path) -> None:
    if entry := next(directory.glob("[!.]*"), None):
        raise InputError(f"{directory} already contains {entry.name}; choose a new directory with -o")


def _select_classes(classes: Sequence[str], labels: list[str]) -> list[str]:
    if unknown := [name for name in classes if name not in labels]:
        raise InputError(f"--classes has {unknown[0]!r}, which is not one of the model's labels: {', '.join(labels)}")
    return list(dict.fromkeys(classes or labels))


def _compute_uncertainty(score: float, threshold: float) -> float:
    """Return 1 at `threshold`, falling linearly to 0 at the scores 0 and 1."""
    return score / threshold if score < threshold else (1 - score) / max(1 - threshold, 1e-9)


def _stage_image(media_file: MediaFile, frame: VideoFrame, directory: Path, file_names: UniqueFileNames) -> str:
    """Write `frame` to `directory` and return its file name. The stems are unique, since they name YOLO's labels."""
    path = media_file.path
    # Labeling tools do not agree on EXIF orientation and read few formats, so only plain JPEG and PNG are copied.
    is_copied = path.suffix.lower() in _PORTABLE_SUFFIXES and inspect_image(path).orientation == 1
    stem = f"{path.stem}_{frame.index:06}" if media_file.video_info else path.stem
    portable_stem = re.sub(r'^\.|[\x00-\x1f\ud800-\udfff\x85\u2028\u2029\\:*?"<>|]', "_", stem)
    name = file_names.reserve_name(portable_stem) + (path.suffix.lower() if is_copied else ".jpg")
    if is_copied:
        shutil.copyfile(path, directory / name)
    else:
        Image.fromarray(frame.pixels).save(directory / name, quality=_JPEG_QUALITY)
    return name
