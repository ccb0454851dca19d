"""The loop nest of all per-channel kernels: over the strips of one output row, then over the channels.

A strip is a group of adjacent output pixels. With the channel loop innermost, the inner loop is long and every load and
store has a constant offset. Strips at the left and right edge get specialized code in which padding is a constant.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelArgument
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister
from mcu_det.converters.ir.integer_math import divide_up


@dataclass(frozen=True)
class SlidingWindow:
    """A sliding window along one axis."""

    input_size: int
    output_size: int
    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    """Number of padding elements before the first input."""

    def get_input_extent(self, output_count: int) -> int:
        """Return the number of inputs, including padding, that `output_count` adjacent outputs span."""
        return (output_count - 1) * self.stride + (self.kernel_size - 1) * self.dilation + 1

    def get_valid_range(self, first_output: int, output_count: int) -> range:
        """Return the indices within `get_input_extent(output_count)` that are not padding, from `first_output` on."""
        start = first_output * self.stride - self.padding
        return range(max(-start, 0), min(self.get_input_extent(output_count), self.input_size - start))

    @property
    def is_padded(self) -> bool:
        return len(self.get_valid_range(0, self.output_size)) < self.get_input_extent(self.output_size)


class InputRowLayout(NamedTuple):
    pixel_bytes: int
    """Stride between pixels; 0 broadcasts one pixel along the row."""
    per_channel: bool = True
    """False broadcasts one value over the channels."""


@dataclass(frozen=True)
class Strip:
    """The body of the channel loop for `width` adjacent output pixels. Columns count from the first window's start."""

    code: FunctionBuilder
    row_loop: RowLoop
    channel: VirtualRegister
    width: int
    valid_columns: range

    def load_input(self, row: int, column: int) -> VirtualRegister | None:
        """Load the current channels at `row` and `column`. Return None if `column` lies in the padding."""
        if column not in self.valid_columns:
            return None
        layout = self.row_loop.rows[row]
        start = self.code.read_argument(KernelArgument.ROWS + row)
        base = self.code.get_sum(start, self.channel) if layout.per_channel else start
        return self.code.emit_load(
            "ldr" if self.row_loop.channels_per_iteration == 4 else "ldrb", base, column * layout.pixel_bytes
        )

    def store_output(self, pixel: int, value: VirtualRegister) -> None:
        base = self.code.get_sum(self.code.read_argument(KernelArgument.OUTPUT), self.channel)
        self.code.emit_store(
            "str" if self.row_loop.channels_per_iteration == 4 else "strb",
            value,
            base,
            pixel * self.row_loop.output_pixel_bytes,
        )


@dataclass(frozen=True)
class RowLoop:
    """Shape of the loop nest for one output row. Channels are processed from last to first.

    Arguments: OUTPUT points to the output row, and ROWS holds one pointer per entry of `rows`. Each points to the left
    edge of the first window, which may lie in the padding; padding columns are never read.
    Precondition: if `channels_per_iteration` is 4, all pixels are word-aligned and padded to whole words.
    """

    columns: SlidingWindow
    channel_count: int
    rows: tuple[InputRowLayout, ...]
    output_pixel_bytes: int
    channels_per_iteration: int = 1
    """1 for byte accesses, or 4 for word accesses."""

    def count_strips(self, max_width: int) -> list[tuple[tuple[int, range], int]]:
        """Split the row into strips of nearly equal width. Return each run's (width, valid columns) and length."""
        strip_count = divide_up(self.columns.output_size, max_width)
        base_width, wide_strip_count = divmod(self.columns.output_size, strip_count)
        widths = [base_width + 1] * wide_strip_count + [base_width] * (strip_count - wide_strip_count)
        shapes = [
            (width, self.columns.get_valid_range(base_width * i + min(i, wide_strip_count), width))
            for i, width in enumerate(widths)
        ]
        return [(shape, len(list(equal_strips))) for shape, equal_strips in groupby(shapes)]

    def iterate_strips(self, code: FunctionBuilder, max_width: int) -> Iterator[Strip]:
        """Emit the loops, and yield one `Strip` per run of identical strips for the caller to emit its body."""
        with code.reserve_registers(1) as (channel,):
            for (width, valid_columns), strip_count in self.count_strips(max_width):
                with code.loop_repeat(strip_count):
                    code.write_variable(
                        channel,
                        code.get_constant(
                            (self.channel_count - 1) // self.channels_per_iteration * self.channels_per_iteration
                        ),
                    )
                    with code.loop_count_down(channel, self.channels_per_iteration):
                        yield Strip(code, self, channel, width, valid_columns)
                    code.increment_variable(
                        code.get_argument_slot(KernelArgument.OUTPUT), width * self.output_pixel_bytes
                    )
                    for index, row in enumerate(self.rows):
                        code.increment_variable(
                            code.get_argument_slot(KernelArgument.ROWS + index),
                            width * self.columns.stride * row.pixel_bytes,
                        )
