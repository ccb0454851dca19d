"""Image pre-processing: the bit-exact host reference for the pre-processing in `detect/`.

The resize filter averages a window of the source, centered on the output pixel, in a vertical and then a horizontal
pass. The window is as wide as an output pixel or a source pixel, whichever is wider: an area filter on an axis that
shrinks, and linear interpolation with half-pixel centers on one that grows. In each pass the weights of a pixel are
integers that sum to 256, and the result is rounded to 8 bits.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from mcu_det.converters.detection.description import Description, InputConfig, InputResizeMode
from mcu_det.converters.ir.graph import Tensor

type ImageSize = tuple[int, int]
"""Width, height."""
type PixelArray = NDArray[np.uint8]

WEIGHT_SUM = 256
GRAY_WEIGHTS = np.array([77, 150, 29], np.uint16)  # BT.601 luma coefficients in Q8


@dataclass(frozen=True)
class ResizeRegion:
    """The rectangle of the network input that the resized image fills, and the image rows that map to it."""

    left: int
    top: int
    width: int
    height: int
    source_rows: range

    def map_boxes_to_image(self, boxes: NDArray[np.float64], image_size: ImageSize) -> NDArray[np.float64]:
        """Convert the corners in `boxes` from input pixels to image pixels, clipped to this region."""
        fractions = np.clip((boxes - (self.left, self.top) * 2) / ((self.width, self.height) * 2), 0, 1)
        return np.asarray(fractions * ((image_size[0], len(self.source_rows)) * 2) + (0, self.source_rows.start) * 2)


def compute_resize_region(image_size: ImageSize, input_size: ImageSize, resize: InputResizeMode) -> ResizeRegion:
    """Return the region that an image of `image_size` occupies in an input of `input_size` under mode `resize`."""

    def scale_side(side: int, numerator: int, denominator: int) -> int:
        return max(1, (side * numerator + denominator // 2) // denominator)

    (image_width, image_height), (width, height), row_count = image_size, input_size, image_size[1]
    if resize != "stretch" and image_width * height > image_height * width:
        height = scale_side(image_height, width, image_width)
    elif resize == "fit-width":
        row_count = scale_side(image_width, height, width)
    elif resize != "stretch":
        width = scale_side(image_width, height, image_height)
    if resize == "letterbox-top-left":
        return ResizeRegion(0, 0, width, height, range(row_count))
    first_row = (image_height - row_count) // 2
    left, top = (input_size[0] - width) // 2, (input_size[1] - height) // 2
    return ResizeRegion(left, top, width, height, range(first_row, first_row + row_count))


@lru_cache(maxsize=512)
def _compute_filter_taps(source_length: int, target_length: int) -> tuple[NDArray[np.int64], NDArray[np.uint16]]:
    """Return the source indices and their weights, each of shape [taps, `target_length`].

    Positions are in units of 1 / (2 * `target_length`) source pixels, in which window edges are integers. A window that
    would cross the border is moved inside, which equals replicating the border pixel. Rounding the cumulative weights,
    not the individual ones, makes each pixel's weights sum to exactly WEIGHT_SUM.
    """
    pixel_width, half_window = 2 * target_length, max(source_length, target_length)
    window = 2 * half_window
    centers = (2 * np.arange(target_length) + 1) * source_length
    starts = np.clip(centers - half_window, 0, source_length * pixel_width - window)
    edges = starts // pixel_width + np.arange(-(-source_length // target_length) + 2)[:, None]
    cumulative_weights = (np.clip(edges * pixel_width - starts, 0, window) * WEIGHT_SUM + half_window) // window
    weights = np.diff(cumulative_weights, axis=0).astype(np.uint16)
    is_tap_used = weights.any(axis=1)
    return np.minimum(edges[:-1], source_length - 1)[is_tap_used], weights[is_tap_used]


def _resize_first_axis(pixels: PixelArray, target_length: int) -> PixelArray:
    if len(pixels) == target_length:
        return pixels
    accumulator = np.full((target_length, *pixels.shape[1:]), WEIGHT_SUM // 2, np.uint16)
    for indices, weights in zip(*_compute_filter_taps(len(pixels), target_length), strict=True):
        accumulator += pixels[indices] * weights[:, None, None]
    return (accumulator >> 8).astype(np.uint8)


def resize_image(pixels: PixelArray, size: ImageSize) -> PixelArray:
    """Resize `pixels` [height, width, channels] to `size`, without preserving the aspect ratio."""
    return _transpose_image(_resize_first_axis(_transpose_image(_resize_first_axis(pixels, size[1])), size[0]))


def _transpose_image(pixels: PixelArray) -> PixelArray:
    """Swap rows and columns. One copy per channel is several times as fast as NumPy's loop over three bytes."""
    height, width, channel_count = pixels.shape
    transposed = np.empty((width, height, channel_count), np.uint8)
    for channel in range(channel_count):
        transposed[..., channel] = pixels[..., channel].T
    return transposed


def resize_to_region(rgb: PixelArray, input_config: InputConfig, input_size: ImageSize) -> PixelArray:
    """Resize `rgb` to its region of the input, without padding. The result pre-processes to the same input as `rgb`."""
    region = compute_resize_region((rgb.shape[1], rgb.shape[0]), input_size, input_config.resize)
    return resize_image(rgb[region.source_rows.start : region.source_rows.stop], (region.width, region.height))


def resize_and_pad(rgb: PixelArray, input_config: InputConfig, input_size: ImageSize) -> PixelArray:
    """Resize and pad `rgb` to `input_size`, without color conversion."""
    region = compute_resize_region((rgb.shape[1], rgb.shape[0]), input_size, input_config.resize)
    padded = np.full((input_size[1], input_size[0], 3), input_config.pad, np.uint8)
    padded[region.top : region.top + region.height, region.left : region.left + region.width] = resize_to_region(
        rgb, input_config, input_size
    )
    return padded


def convert_color(rgb: PixelArray, input_config: InputConfig, channel_count: int) -> PixelArray:
    """Convert `rgb`, an array of any rank with channels last, to the network's color format."""
    if channel_count == 1:
        return ((rgb @ GRAY_WEIGHTS + 128) >> 8).astype(np.uint8)[..., None]
    return rgb[..., ::-1] if input_config.color == "bgr" else rgb


def _prepare_input_pixels(rgb: PixelArray, input_config: InputConfig, input_shape: tuple[int, ...]) -> PixelArray:
    _, height, width, channel_count = input_shape
    return convert_color(resize_and_pad(rgb, input_config, (width, height)), input_config, channel_count)[None]


def to_float_input(rgb: PixelArray, description: Description, input_shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Pre-process `rgb` for a float network with `input_shape` [1, height, width, channels]."""
    return description.input.normalize_pixels(_prepare_input_pixels(rgb, description.input, input_shape)).astype(
        np.float32
    )


def to_int8_input(rgb: PixelArray, description: Description, input_tensor: Tensor) -> NDArray[np.int8]:
    """Pre-process `rgb` into the shape and quantization of `input_tensor`."""
    pixels = _prepare_input_pixels(rgb, description.input, input_tensor.shape)
    table = description.input.build_pixel_table(input_tensor)
    return np.stack([table[:, channel].take(pixels[..., channel]) for channel in range(table.shape[1])], axis=-1)
