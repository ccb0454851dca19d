"""Image loading: any supported format, mode and EXIF orientation to 8-bit RGB."""

import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mcu_det.converters.errors import InputError
from mcu_det.support.file_search import list_files_recursively

IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_READABLE_SUFFIXES = ".jpg .jpeg .jpe .jfif .mpo .png .apng .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .avif"
_UNREADABLE_SUFFIXES = ".heic .heif .hif .jxl .jp2 .j2k .tga .qoi .exr .dcm"
IMAGE_SUFFIXES = frozenset(f"{_READABLE_SUFFIXES} {_UNREADABLE_SUFFIXES}".split())
"""Includes formats that cannot be read, so that such a file is an error instead of being skipped."""
THUMBNAIL_SIDE = 32
MAX_PIXELS = 128_000_000
MAX_SIDE = 65535
BAND_ROWS = 512  # converting in bands avoids several full-size copies of a large image
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height

# Pillow warns about corrupt EXIF data, which does not affect pixels, and about sizes that MAX_PIXELS allows.
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$")


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open and validate the image at `path`, converting Pillow's exceptions to InputError."""
    size_error = InputError(f"{path} exceeds {MAX_PIXELS // 10**6} megapixels or {MAX_SIDE} pixels per side; resize it")
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise size_error
            _check_bit_depth(image, path)
            yield image
    except FileNotFoundError:
        raise InputError(f"image {path} does not exist") from None
    except Image.DecompressionBombError:
        raise size_error from None
    except UnidentifiedImageError:
        raise InputError(
            f"{path} is not an image in a supported format ({', '.join(IMAGE_FORMATS)}); convert it"
        ) from None
    except (OSError, ValueError, SyntaxError, TypeError, struct.error) as error:
        raise InputError(f"the image {path} cannot be read: {error}") from None


def _check_bit_depth(image: Image.Image, path: Path) -> None:
    """Reject `image` if its range is unknown: 10- to 14-bit sensor data is indistinguishable from dark 16-bit data."""
    if image.mode == "F" or (image.mode.startswith("I") and _has_ambiguous_range(np.asarray(image))):
        raise InputError(
            f"{path} has an ambiguous white level: its pixels are floats or use fewer than 15 bits; "
            "save it with 8 bits, scaled as the camera's frames will be on the device"
        )


def _has_ambiguous_range(values: NDArray[np.integer]) -> bool:
    # Values that are all multiples of 256 or of 257 were widened from 8 bits, so their range is known.
    return bool(values.max() < (1 << 14) and (values % 256).any() and (values % 257).any())


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grayscale, which Pillow's own conversion would clip
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def load_image(path: str | Path) -> NDArray[np.uint8]:
    """Return the image at `path` as [height, width, 3], with EXIF orientation applied and alpha blended over white."""
    with _open_image(Path(path)) as image:
        ImageOps.exif_transpose(image, in_place=True)
        pixels = np.empty((image.height, image.width, 3), np.uint8)
        for top in range(0, image.height, BAND_ROWS):
            band = image.crop((0, top, image.width, min(top + BAND_ROWS, image.height)))
            pixels[top : top + BAND_ROWS] = np.asarray(_convert_to_rgb(band))
        return pixels


@dataclass(frozen=True)
class ImageInfo:
    size: tuple[int, int]
    """Width and height after applying the EXIF orientation."""
    orientation: int
    thumbnail: NDArray[np.uint8]
    """The oriented image in gray, stretched to a square of `THUMBNAIL_SIDE`."""

    @property
    def is_transposed(self) -> bool:
        return self.orientation in TRANSPOSING_ORIENTATIONS

    def orient_boxes(self, boxes: NDArray[np.float64]) -> NDArray[np.float64]:
        """Map normalized corner `boxes` of a transposed image from stored to displayed coordinates."""
        y1, x1, y2, x2 = boxes.T
        if self.orientation in (6, 7):
            x1, x2 = 1 - x2, 1 - x1
        if self.orientation in (7, 8):
            y1, y2 = 1 - y2, 1 - y1
        return np.column_stack([x1, y1, x2, y2])


def inspect_image(path: Path) -> ImageInfo:
    """Validate `path` as `load_image` does and return its metadata. A JPEG is decoded at reduced size, for speed."""
    with _open_image(path) as image:
        width, height = image.size
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        is_transposed = (
            orientation in TRANSPOSING_ORIENTATIONS and image.format != "TIFF"
        )  # Pillow orients a TIFF on open
        image.draft("L", (2 * THUMBNAIL_SIDE, 2 * THUMBNAIL_SIDE))
        opaque_image = image if image.mode == "L" else _convert_to_rgb(image)
        thumbnail = opaque_image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, reducing_gap=4)
        if orientation != 1 and image.format != "TIFF":
            thumbnail.getexif()[ExifTags.Base.Orientation] = orientation
            ImageOps.exif_transpose(thumbnail, in_place=True)
        size = (height, width) if is_transposed else (width, height)
        return ImageInfo(size, orientation, np.asarray(thumbnail.convert("L")))


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by the sorted images under it."""
    image_paths = []
    for path in paths:
        matches = sorted(filter(is_image_file, list_files_recursively(path))) if path.is_dir() else [path]
        if not matches:
            raise InputError(f"no images in {path}")
        if not path.exists():
            raise InputError(f"image {path} does not exist")
        image_paths += matches
    return image_paths
