"""The lowered IR: feature maps of bytes, and steps that each compute any range of rows of one feature map."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelGenerator
from mcu_det.converters.backends.compiled.kernels.long_matmul import LANE_COUNT, LongMatmulKernel
from mcu_det.converters.backends.compiled.kernels.matmul import MatmulKernel
from mcu_det.converters.backends.compiled.kernels.requantize import LookupTable
from mcu_det.converters.backends.compiled.kernels.row_loop import SlidingWindow
from mcu_det.converters.backends.compiled.kernels.unroll_config import UnrollConfig
from mcu_det.converters.backends.compiled.lowering.tiling import Im2colTiling, RecordLayout, RecordTiling, Tiling
from mcu_det.converters.ir.fixed_point import Int64Array, to_int64
from mcu_det.converters.ir.integer_math import round_up

ALIGNMENT = 8
"""Alignment in bytes of the offset and size of every arena buffer."""


@dataclass(eq=False)
class FeatureMap:
    """Unsigned bytes in [row, column, channel] order. Pixels are padded to whole words, except at the model's I/O."""

    name: str
    height: int
    width: int
    pixel_bytes: int
    constant: bytes | None = None
    """The contents, if the feature map is stored with the weights instead of in the arena."""

    @property
    def row_bytes(self) -> int:
        return self.width * self.pixel_bytes

    @property
    def nbytes(self) -> int:
        return self.height * self.row_bytes


@dataclass(frozen=True, eq=False)
class StepInput:
    """One input of a step: a feature map, and the rows of it that each output row reads."""

    feature_map: FeatureMap
    rows: SlidingWindow
    offset: int = 0
    """Byte offset in a row at which the kernel starts. Negative if the window starts in the left padding."""
    pixel_stride: int = 0
    """Bytes between the windows of consecutive output pixels. The driver advances im2col row pointers by it."""
    row_table: Int64Array | None = None
    """Explicit input rows, shape [output row, tap]. Overrides the stride, dilation and padding of `rows`."""

    def get_input_rows(self) -> Int64Array:
        """Return the input rows, shape [output row, tap]. A row outside the feature map is padding."""
        if self.row_table is not None:
            return self.row_table
        starts = np.arange(self.rows.output_size) * self.rows.stride - self.rows.padding
        return to_int64(starts[:, None] + np.arange(self.rows.kernel_size) * self.rows.dilation)


def build_whole_input(feature_map: FeatureMap) -> StepInput:
    """Return an input for a single-call step, whose kernel gets one pointer to the start of `feature_map`."""
    return StepInput(feature_map, SlidingWindow(feature_map.height, 1))


class CKernel(Enum):
    """The kernels that are written in C. Each value is the name of the function and of its template."""

    COPY_STRIDED = "copy_strided"
    DIVIDE = "divide"
    L2_NORMALIZE = "l2_normalize"
    PAD_CHANNELS = "pad_channels"
    RESIZE_NEAREST = "resize_nearest"
    SOFTMAX = "softmax"
    WINDOW_MEAN = "window_mean"


class ColumnSpan(NamedTuple):
    """The output columns, from the previous span up to but excluding `end`, that share the im2col `kernel`.

    A step with a `record_layout` has one span per source instead: its packing kernel, and the bytes that a call adds
    to a record.
    """

    end: int
    kernel: KernelGenerator


@dataclass(eq=False)
class KernelStep:
    sources: list[StepInput]
    output: FeatureMap
    kernel: KernelGenerator | CKernel
    parameters: bytes = b""
    lookup_table: LookupTable | None = None
    padding_value: int = 0
    """The unsigned value of input rows outside the feature map."""
    is_single_call: bool = False
    """The kernel reads whole inputs and writes the whole output in one call, so it cannot be cascaded."""
    spans: tuple[ColumnSpan, ...] = ()
    filter_count: int = 0
    """Rounded up to the kernel's group size. Like `spans`, set only for a standard convolution."""
    record_layout: RecordLayout | None = None
    """Set only for a `LongMatmulKernel`."""
    build_variant: Callable[[UnrollConfig], KernelStep] | None = None
    """Returns this step for an `UnrollConfig`. None if it does not depend on it."""
    layer_index: int = 0

    def apply_unroll_config(self, unroll_config: UnrollConfig) -> KernelStep:
        """Return the final variant of this step. It holds no closure, so that a compiled model can be pickled."""
        step = self.build_variant(unroll_config) if self.build_variant else self
        return replace(step, layer_index=self.layer_index, build_variant=None)

    @property
    def height(self) -> int:
        return 1 if self.is_single_call else self.output.height

    @property
    def concurrent_row_count(self) -> int:
        """Number of output rows that the driver computes side by side, as long as a call has that many left."""
        return LANE_COUNT if self.record_layout else 1

    @cached_property
    def padding_row_bytes(self) -> int:
        """The scratch size of the row that substitutes for input rows in the vertical padding."""
        padded_row_sizes = [
            source.feature_map.row_bytes
            for source in self.sources
            if source.row_table is None and source.rows.is_padded
        ]
        return round_up(max([*padded_row_sizes, self.padding_pixel_bytes]), 4)

    @property
    def padding_pixel_bytes(self) -> int:
        """The size of the pixel, at the start of the padding row, that a packing kernel reads for a padding column."""
        if self.record_layout and self.record_layout.columns.is_padded:
            return round_up(max(source.feature_map.pixel_bytes for source in self.sources), 4)
        return 0

    @cached_property
    def tiling(self) -> Tiling | None:
        """Set for a standard convolution, whose tile buffer follows the padding row in the scratch buffer."""
        if isinstance(self.kernel, MatmulKernel):
            return Im2colTiling(self.kernel, self.output.width, self.filter_count, self.output.pixel_bytes)
        if isinstance(self.kernel, LongMatmulKernel) and self.record_layout:
            return RecordTiling(self.kernel, self.record_layout, self.filter_count)
        return None

    def get_scratch_bytes(self, row_count: int, pass_count: int) -> int:
        """Return the scratch size with which a call of `row_count` rows takes `pass_count` passes."""
        return self.padding_row_bytes + (self.tiling.get_buffer_bytes(row_count, pass_count) if self.tiling else 0)


@dataclass(frozen=True)
class FusedLayer:
    """An operator that has steps, including the operators fused into it. The unit of reports and profiles."""

    name: str
    kind: str
    macs: int
    shape: tuple[int, ...]


@dataclass
class LoweredProgram:
    steps: list[KernelStep]
    layers: list[FusedLayer]
    input: FeatureMap
    outputs: list[FeatureMap]
