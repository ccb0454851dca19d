"""Kernels that gather each pixel's input bytes from fixed offsets: im2col for `MatmulKernel`, and channel copies.

Convolution windows, padding, concatenations, splits and channel shuffles all reduce to lists of `InputOffset`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelArgument
from mcu_det.converters.backends.compiled.kernels.requantize import emit_byte_packing
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder, StackSlot, lsl, lsr
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister

_WORDS_PER_ITERATION = 8
_MAX_ROW_REGISTERS = 4


class InputOffset(NamedTuple):
    """A byte `offset` in input row `row` (an index into ROWS), relative to the current pixel's window."""

    row: int
    offset: int


PADDING = InputOffset(-1, 0)


@dataclass(frozen=True)
class _GatherKernel:
    pixel_strides: tuple[int, ...]
    """Bytes from one output pixel's window to the next, for each input row."""
    words: tuple[InputOffset, ...]
    """Inputs that are loaded as aligned 32-bit words."""
    single_bytes: tuple[InputOffset, ...]

    @contextmanager
    def _loop_over_pixels(
        self, code: FunctionBuilder, count: VirtualRegister, pointers: dict[int, int]
    ) -> Iterator[dict[int, VirtualRegister]]:
        """Emit a loop over `count` pixels (at least 1) and yield the current pointers by argument index.

        `pointers` gives the stride per pixel of each argument that advances along with the input rows.
        """
        rows = sorted(
            {input_offset.row for input_offset in (*self.words, *self.single_bytes) if input_offset != PADDING}
        )
        pixel_strides = pointers | {KernelArgument.ROWS + row: self.pixel_strides[row] for row in rows}
        with code.reserve_registers(1 + len(pointers) + min(len(rows), _MAX_ROW_REGISTERS)) as (
            remaining_count,
            *registers,
        ):
            locations: dict[int, StackSlot | VirtualRegister] = {
                argument: code.get_argument_slot(argument) for argument in pixel_strides
            }
            for argument, register in zip(pixel_strides, registers, strict=False):
                code.write_variable(register, code.read_variable(locations[argument]))
                locations[argument] = register
            code.write_variable(remaining_count, count)
            with code.loop_count_down(remaining_count, last=1):
                yield {argument: code.read_variable(location) for argument, location in locations.items()}
                for argument, step in pixel_strides.items():
                    code.increment_variable(locations[argument], step)

    def _iterate_words(
        self,
        code: FunctionBuilder,
        rows: dict[int, VirtualRegister],
        output_base: VirtualRegister,
        start: int,
        stride: int,
    ) -> Iterator[tuple[VirtualRegister | None, VirtualRegister, int]]:
        """Load each of `words` and yield (value or None for padding, destination base, destination offset).

        Word i goes to `output_base + start + i * stride`. A long contiguous run becomes a loop, whose body is
        yielded once.
        """
        index = 0
        while index < len(self.words):
            first, run_length = self.words[index], 1
            step = 0 if first == PADDING else 4
            while self.words[index + run_length : index + run_length + 1] == (
                InputOffset(first.row, first.offset + step * run_length),
            ):
                run_length += 1
            row = rows.get(KernelArgument.ROWS + first.row) if step else None
            iteration_count = run_length // _WORDS_PER_ITERATION if run_length >= 3 * _WORDS_PER_ITERATION else 0
            if iteration_count:
                with code.reserve_registers(2) as (source, destination):
                    if row:
                        code.add_immediate(row, first.offset, into=source)
                    code.add_immediate(output_base, start + stride * index, into=destination)
                    with code.loop_repeat(iteration_count):
                        for word in range(_WORDS_PER_ITERATION):
                            yield row and code.emit_load("ldr", source, 4 * word), destination, stride * word
                        code.increment_variable(source, step * _WORDS_PER_ITERATION)
                        code.increment_variable(destination, stride * _WORDS_PER_ITERATION)
            for word in range(iteration_count * _WORDS_PER_ITERATION, run_length):
                yield (
                    row and code.emit_load("ldr", row, first.offset + 4 * word),
                    output_base,
                    start + stride * (index + word),
                )
            index += run_length


@dataclass(frozen=True)
class Im2colKernel(_GatherKernel):
    """Widens the inputs of COUNT pixels to int16, into one lane of COUNT consecutive im2col tiles.

    Arguments: IM2COL_TILES points to the lane in the first tile, and OUTPUT to the first pixel's output.
    Layout of a lane, whose words are `4 * lane_count` bytes apart: the pixel's output address; bytes (0, 2) and then
    (1, 3) of each of `words`; then `single_bytes` in pairs. Each value is multiplied by `gain`, and `PADDING` reads as
    `padding_value`.
    Preconditions: `gain` is a power of two up to 128, `single_bytes` has an even length, and COUNT is at least 1.
    """

    lane_count: int
    gain: int
    padding_value: int
    output_pixel_bytes: int

    @property
    def label(self) -> str:
        return f"widen_{4 * len(self.words) + len(self.single_bytes)}"

    def generate_code(self, code: FunctionBuilder) -> None:
        stride, gain_bits = 4 * self.lane_count, self.gain.bit_length() - 1
        single_bytes_offset = stride * (1 + 2 * len(self.words))
        tile_bytes = single_bytes_offset + stride * len(self.single_bytes) // 2
        pointer_strides = {
            int(KernelArgument.OUTPUT): self.output_pixel_bytes,
            int(KernelArgument.IM2COL_TILES): tile_bytes,
        }
        padding_value = code.get_constant(self.gain * self.padding_value * 0x10001)
        with code.reserve_registers(1) as (mask,):
            code.write_variable(mask, code.get_constant(self.gain * 0xFF00FF))
            with self._loop_over_pixels(code, code.read_argument(KernelArgument.COUNT), pointer_strides) as pointers:
                tile = pointers[KernelArgument.IM2COL_TILES]
                code.emit_store("str", pointers[KernelArgument.OUTPUT], tile)
                for word, base, offset in self._iterate_words(code, pointers, tile, stride, 2 * stride):
                    # The mask selects the even bytes from the first shift and the odd bytes from the second.
                    halves = (lsl(word, gain_bits), lsr(word, 8 - gain_bits)) if word else (None, None)
                    for index, half in enumerate(halves):
                        code.emit_store(
                            "str",
                            code.emit("and", mask, half) if half else padding_value,
                            base,
                            offset + index * stride,
                        )
                for index in range(0, len(self.single_bytes), 2):
                    low, high = (
                        self._load_byte(code, pointers, input_offset)
                        for input_offset in self.single_bytes[index : index + 2]
                    )
                    pair = code.emit("orr", low, lsl(high, 16))
                    pair = code.emit("mov", lsl(pair, gain_bits)) if gain_bits else pair
                    code.emit_store("str", pair, tile, single_bytes_offset + stride * index // 2)

    def _load_byte(
        self, code: FunctionBuilder, pointers: dict[int, VirtualRegister], input_offset: InputOffset
    ) -> VirtualRegister:
        if input_offset == PADDING:
            return code.get_constant(self.padding_value)
        return code.emit_load("ldrb", pointers[KernelArgument.ROWS + input_offset.row], input_offset.offset)


@dataclass(frozen=True)
class CopyChannelsKernel(_GatherKernel):
    """Copies selected channels of `width` pixels into one contiguous output row.

    Layout of an output pixel: `words`, then `single_bytes`, zero-padded to a multiple of 4 bytes.
    Preconditions: OUTPUT is word-aligned, and no offset is `PADDING`.
    """

    width: int

    @property
    def label(self) -> str:
        return f"copy_{4 * len(self.words) + len(self.single_bytes)}"

    def generate_code(self, code: FunctionBuilder) -> None:
        starts = range(0, len(self.single_bytes), 4)
        pointer_strides = {int(KernelArgument.OUTPUT): 4 * (len(self.words) + len(starts))}
        with self._loop_over_pixels(code, code.get_constant(self.width), pointer_strides) as pointers:
            output = pointers[KernelArgument.OUTPUT]
            for word, base, offset in self._iterate_words(code, pointers, output, 0, 4):
                assert word
                code.emit_store("str", word, base, offset)
            for start in starts:
                input_offsets = self.single_bytes[start : start + 4]
                parts = [
                    code.emit_load("ldrb", pointers[KernelArgument.ROWS + input_offset.row], input_offset.offset)
                    for input_offset in input_offsets
                ]
                code.emit_store("str", emit_byte_packing(code, parts), output, 4 * len(self.words) + start)
