"""The intermediate representation that every head is lowered to.

Scores and coordinates are fixed-point, and each nonlinear step is a function of one quantized value, which becomes a
256-entry lookup table in C. The firmware therefore needs no math library and computes the same boxes as the host.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mcu_det.converters.ir.integer_math import divide_up

SCORE_ONE = 1 << 15  # the fixed-point score that represents 1.0
SUBPIXELS = 16  # coordinate units per input pixel
FACTOR_BITS = 16  # fractional bits of a box term factor
BIN_FRACTION_BITS = 8  # fractional bits of an expected bin
MAX_FACTOR = 4096.0  # keeps every sum of terms within 32 bits
MAX_INPUT_SIDE = 2047  # in pixels, so that subpixel coordinates fit in int16

type Shape = tuple[int, ...]
type Float64Array = NDArray[np.float64]
type Int64Array = NDArray[np.int64]
type ElementwiseFunction = Callable[[Float64Array], Float64Array]
type ScoreKind = Literal["sigmoid", "probability"]


def apply_identity(values: Float64Array) -> Float64Array:
    return values


def compute_exp(values: Float64Array) -> Float64Array:
    return np.asarray(np.exp(np.minimum(values, 80)))  # the clamp prevents overflow


def compute_sigmoid(values: Float64Array) -> Float64Array:
    return 1 / (1 + compute_exp(-values))


def compute_fixed_exponentials(logits: Float64Array) -> Int64Array:
    """Return the numerators of a softmax over each row of `logits`, as fixed-point scores. The largest is SCORE_ONE."""
    return to_fixed_score(compute_exp(logits - logits.max(axis=1, keepdims=True)))


def clip_probability(values: Float64Array) -> Float64Array:
    return np.minimum(np.maximum(values, 0), 1)


SCORE_FUNCTIONS: dict[ScoreKind, ElementwiseFunction] = {"sigmoid": compute_sigmoid, "probability": clip_probability}


def to_fixed_score(values: Float64Array) -> Int64Array:
    return np.rint(clip_probability(values) * SCORE_ONE).astype(np.int64)


def to_fixed_factor(values: Float64Array) -> Int64Array:
    return np.rint(np.minimum(np.maximum(values, -MAX_FACTOR), MAX_FACTOR) * (1 << FACTOR_BITS)).astype(np.int64)


def to_subpixels(pixels: Float64Array | float) -> Int64Array:
    return np.asarray(np.rint(np.clip(pixels, -MAX_INPUT_SIDE, MAX_INPUT_SIDE) * SUBPIXELS), np.int64)


def list_cell_coordinates(grid_shape: Shape) -> Int64Array:
    """Return the (column, row) of each cell of a grid of `grid_shape`, in row-major order."""
    return np.indices(grid_shape).reshape(2, -1)[::-1].T


@dataclass(frozen=True)
class ModelGeometry:
    """The input size, class count and output shapes of a network."""

    width: int
    height: int
    class_count: int
    output_shapes: dict[int, Shape]
    """Keyed by model output index, in the order that the head reads them."""

    def get_grid_shape(self, stride: int) -> tuple[int, int]:
        """Return (rows, columns) of the feature map at `stride`, rounded up as padded convolutions do."""
        return divide_up(self.height, stride), divide_up(self.width, stride)


@dataclass(frozen=True)
class OutputField:
    """A strided view of one output, with `width` values for each of `item_count` items (cells or anchors).

    Value v of item i is element `offset + i * item_stride + v * value_stride` of the flattened output.
    """

    output_index: int
    item_count: int
    width: int
    item_stride: int
    value_stride: int
    offset: int = 0
    columns: int = 0
    """The grid width, or 0 if the items are a flat list."""

    @property
    def rows(self) -> int:
        return self.item_count // self.columns

    def slice_values(self, start: int, width: int) -> OutputField:
        offset = self.offset + start * self.value_stride
        return OutputField(
            self.output_index, self.item_count, width, self.item_stride, self.value_stride, offset, self.columns
        )

    def as_grid(self, first_item: int, item_step: int, rows: int, columns: int) -> OutputField:
        """Return every `item_step`-th item from `first_item` on, as a grid of `rows` x `columns` cells."""
        offset = self.offset + first_item * self.item_stride
        return OutputField(
            self.output_index,
            rows * columns,
            self.width,
            item_step * self.item_stride,
            self.value_stride,
            offset,
            columns,
        )

    def read_values(self, outputs: list[Float64Array]) -> Float64Array:
        return outputs[self.output_index].take(self._element_indices).T

    @cached_property
    def _element_indices(self) -> Int64Array:
        """Indices into the flattened output, by value and item, so that reductions over values are fast."""
        item_offsets = self.offset + np.arange(self.item_count) * self.item_stride
        return np.add.outer(np.arange(self.width) * self.value_stride, item_offsets)


@dataclass(frozen=True)
class BoxTerm:
    """One of the four terms of a box: `function(value) * scale_pixels`.

    If `field` has several values per item, they are the logits of bins 0, 1, 2 ..., and the value is the expected bin.
    """

    field: OutputField
    function: ElementwiseFunction
    scale_pixels: float = 1.0


@dataclass(frozen=True, eq=False)
class DecodeLevel:
    """Items with the same decoding parameters: the cells of one feature map for one anchor, or a list of boxes.

    The origin of an item is the center of its prior, otherwise the center of its cell, otherwise (0, 0).
    """

    scores: OutputField
    score_function: ElementwiseFunction = clip_probability
    """Non-decreasing, so that a score threshold maps to a threshold on quantized values."""
    objectness: OutputField | None = None
    objectness_function: ElementwiseFunction = clip_probability
    terms: tuple[BoxTerm, ...] = ()
    """The center offset from the origin, width and height; or, if `uses_corners`, the offsets of both corners."""
    uses_corners: bool = False
    priors: Float64Array | None = None
    """Per item (cx, cy, w, h) in input pixels. w and h replace each term's `scale_pixels`."""
    peak_radius: int = 1
    """The distance in cells within which a higher heat map value suppresses a peak."""
    peak_iou: float = 0
    """If nonzero, a higher cell suppresses a peak only when the IoU of their boxes exceeds this."""
