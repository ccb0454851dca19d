"""Helpers for the synthetic dataset generators. The fonts are those bundled with Matplotlib."""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageFont

FONTS = ("DejaVuSans", "DejaVuSansMono", "DejaVuSans-Bold", "DejaVuSansMono-Bold", "cmss10", "cmtt10", "STIXGeneral")

type GrayImage = NDArray[np.float32]
type LabelledImage = tuple[NDArray[np.uint8], list[tuple[int, list[int]]]]
"""An image with the class index and (x, y, width, height) of each object."""


@cache
def load_font(font_name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", f"{font_name}.ttf"), size)


def generate_smooth_noise(rng: Generator, rows: int, columns: int, size: tuple[int, int]) -> GrayImage:
    """Return Gaussian noise on a `rows` x `columns` grid, upsampled bicubically to `size` (width, height)."""
    coarse = rng.standard_normal((rows, columns), np.float32)
    return np.asarray(cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC), np.float32)


def write_coco_dataset(
    output_directory: Path,
    labelled_images: Iterable[LabelledImage],
    classes: list[str],
    *,
    split: str = "train",
    suffix: str = ".png",
) -> None:
    """Write `labelled_images` to `output_directory`/`split`, in the format of `suffix`, and a COCO `split`.json."""
    (output_directory / split).mkdir(parents=True)
    images, annotations = [], []
    for index, (image, objects) in enumerate(labelled_images):
        file_name = f"{split}/{index}{suffix}"
        Image.fromarray(image).save(output_directory / file_name, quality=92)
        images.append({"id": index, "file_name": file_name, "width": image.shape[1], "height": len(image)})
        annotations += [{"image_id": index, "category_id": label, "bbox": box} for label, box in objects]
    categories = [{"id": label, "name": name} for label, name in enumerate(classes)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (output_directory / f"{split}.json").write_text(json.dumps(content), "utf-8")
