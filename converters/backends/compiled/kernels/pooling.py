"""Pooling over small windows. Each input column is reduced once, and the windows that cover it share the result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelArgument
from mcu_det.converters.backends.compiled.kernels.requantize import emit_table_lookup, pack_words
from mcu_det.converters.backends.compiled.kernels.row_loop import RowLoop, SlidingWindow, Strip
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder, lsl
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister

_STRIP_WIDTH = 5
_HEADROOM_BITS = 2  # keeps the reciprocal for a one-pixel window below 2^31


def emit_bytewise_maximum(code: FunctionBuilder, a: VirtualRegister, b: VirtualRegister) -> VirtualRegister:
    """Emit the maximum of each unsigned byte as `a + max(b - a, 0)`, which cannot carry into the next byte."""
    return code.emit("add", a, code.emit("uqsub8", b, a))


def _emit_window_reduction(
    strip: Strip, combine: Callable[[VirtualRegister, VirtualRegister], VirtualRegister], padding: int
) -> Iterator[tuple[int, VirtualRegister]]:
    """Reduce each window of `strip` with `combine`, and yield (pixel, result) as soon as it is complete.

    `padding` is the reduced value of a column that lies in the padding.
    """
    columns, results = strip.row_loop.columns, dict[int, VirtualRegister]()
    for column in range(columns.get_input_extent(strip.width)):
        pixels = [pixel for pixel in range(strip.width) if 0 <= column - pixel * columns.stride < columns.kernel_size]
        column_result = strip.code.get_constant(padding) if padding else None
        for row in range(len(strip.row_loop.rows)) if pixels else ():
            if value := strip.load_input(row, column):
                column_result = combine(column_result, value) if row and column_result else value
        for pixel in pixels:
            if column_result:
                results[pixel] = combine(results[pixel], column_result) if pixel in results else column_result
            if column == pixel * columns.stride + columns.kernel_size - 1:
                yield pixel, results.get(pixel) or strip.code.get_constant(0)


@dataclass(frozen=True)
class MaxPoolKernel:
    """Max pooling of one output row, four channels per iteration.

    Arguments: as for `RowLoop`, with one input row per window row. There is no parameter stream.
    Preconditions: `row_loop.channels_per_iteration` is 4, the dilation is 1, and input and output have the same
    quantization. `padding_value` is an unsigned byte; 0 excludes the padding from the maximum.
    """

    row_loop: RowLoop
    padding_value: int

    @property
    def label(self) -> str:
        return f"max_pool_{len(self.row_loop.rows)}x{self.row_loop.columns.kernel_size}"

    def generate_code(self, code: FunctionBuilder) -> None:
        for strip in self.row_loop.iterate_strips(code, _STRIP_WIDTH):
            for pixel, maximum in _emit_window_reduction(
                strip, lambda a, b: emit_bytewise_maximum(code, a, b), self.padding_value * 0x01010101
            ):
                strip.store_output(pixel, maximum)


@dataclass(frozen=True)
class AveragePoolKernel:
    """Average pooling of one output row, as a multiplication by the reciprocal of the window's pixel count.

    Arguments: as for `RowLoop`, with one input row per window row; COUNT is the index of the output row.
    Parameter stream, written by `pack_divisors`: for each output row and each column count from 1 to the window width,
    an offset that converts the unsigned sum to the int8 sum, and the reciprocal.
    Preconditions: `row_loop.channels_per_iteration` is 1, the dilation is 1, and input and output have the same
    quantization.
    """

    row_loop: RowLoop
    padding_value: int | None
    """Unsigned value of the padding, or None to exclude the padding from the average."""
    uses_lookup_table: bool

    @property
    def label(self) -> str:
        return f"average_pool_{len(self.row_loop.rows)}x{self.row_loop.columns.kernel_size}"

    def generate_code(self, code: FunctionBuilder) -> None:
        columns = self.row_loop.columns
        with code.reserve_registers(1) as (divisors,):
            row, start = (
                code.read_argument(argument) for argument in (KernelArgument.COUNT, KernelArgument.PARAMETERS)
            )
            code.emit("mla", row, code.get_constant(8 * columns.kernel_size), start, into=divisors)
            for strip in self.row_loop.iterate_strips(code, _STRIP_WIDTH):
                padding = (self.padding_value or 0) * len(self.row_loop.rows)
                for pixel, window_sum in _emit_window_reduction(strip, lambda a, b: code.emit("add", a, b), padding):
                    window = range(pixel * columns.stride, pixel * columns.stride + columns.kernel_size)
                    column_count = sum(
                        self.padding_value is not None or column in strip.valid_columns for column in window
                    )
                    signed_sum = code.emit(
                        "add", code.get_word(divisors, 8 * column_count - 8), lsl(window_sum, _HEADROOM_BITS)
                    )
                    mean = code.emit(
                        "smmlar", signed_sum, code.get_word(divisors, 8 * column_count - 4), code.get_constant(128)
                    )
                    strip.store_output(pixel, emit_table_lookup(code, [mean])[0] if self.uses_lookup_table else mean)


def pack_divisors(rows: SlidingWindow, columns: SlidingWindow, includes_padding: bool) -> bytes:
    """Return the parameter stream of `AveragePoolKernel`.

    Each reciprocal is slightly above the exact value, so ties round away from zero, as in TFLite Micro's int8 kernel.
    """
    heights = [
        rows.kernel_size if includes_padding else len(rows.get_valid_range(row, 1)) for row in range(rows.output_size)
    ]
    divisors = np.outer(heights, np.arange(1, columns.kernel_size + 1)) << _HEADROOM_BITS
    return pack_words(np.stack([-128 * divisors, 2**32 // divisors + 1], axis=-1))
