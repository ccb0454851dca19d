"""Depthwise convolution of any kernel size, stride and dilation, directly on NHWC rows.

SMLAD multiplies two taps of one channel, packed as halfwords. Vertically adjacent inputs are loaded as bytes and packed
once, and that word is reused by every output whose window covers its column. If the kernel height is odd, the inputs of
the last row are packed with a horizontal neighbor, each into one word only. An output whose window cuts such a word
multiplies one half of it.

The accumulators of a strip and the weights of a row pair take nearly all registers, so the channel loop has no counter
and one pointer. That pointer visits the even rows in turn, by adding distances that the prologue stores on the stack.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelArgument
from mcu_det.converters.backends.compiled.kernels.requantize import RequantizeMethod, Requantizer, pack_words
from mcu_det.converters.backends.compiled.kernels.requantize_solver import RequantizeParameters
from mcu_det.converters.backends.compiled.kernels.row_loop import RowLoop
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder, StackSlot, lsl
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister
from mcu_det.converters.ir.fixed_point import Int64Array
from mcu_det.converters.ir.integer_math import divide_up

type _Position = tuple[int, int]  # row, column
type _PackedWord = tuple[_Position, ...]  # the positions in the low and, if there is one, the high halfword


class _Product(NamedTuple):
    pixel: int
    mnemonic: str
    weight_index: int


class _StackFrame(NamedTuple):
    row_distances: list[StackSlot]
    """For each input row, its distance from the even row before it; for row 0, from the previous channel's last."""
    output_distance: StackSlot
    """From the last even row."""
    parameters_end: StackSlot
    zero_point: StackSlot


def _list_tap_pairs(height: int, width: int) -> list[_PackedWord]:
    """Return the taps of each weight word, in stream order. In an odd last row, every tap starts a pair."""
    vertical_pairs = [((row, column), (row + 1, column)) for row in range(0, height - 1, 2) for column in range(width)]
    last_row_taps = [(height - 1, column) for column in range(width)] if height % 2 else []
    return [*vertical_pairs, *(pairwise(last_row_taps) if width > 1 else batched(last_row_taps, 1, strict=True))]


def _count_weight_words(height: int, width: int, has_int8_weights: bool) -> int:
    return divide_up(len(_list_tap_pairs(height, width)), 2 if has_int8_weights else 1)


@dataclass(frozen=True)
class DepthwiseKernel:
    """Computes one output row, one channel of up to `strip_width` pixels per iteration.

    Arguments: as for `RowLoop`, with one input row per kernel row.
    Parameter stream, written by `pack_depthwise_parameters`:

        output zero point
        for each channel:
            initial accumulator
            weights in the order of `_list_tap_pairs`: two int16 (times the gain) or four int8 per word
            `requantizer.parameter_word_count` words

    Preconditions: output channel c reads only input channel c; `row_loop.channels_per_iteration` is 1; `padding_value`
    is an unsigned byte; with `has_int8_weights`, `requantizer` has no gain.
    """

    row_loop: RowLoop
    padding_value: int
    requantizer: Requantizer
    strip_width: int
    has_int8_weights: bool
    """Whether weights are stored as int8 and widened at each use: half the flash, about 10 % more cycles."""

    @property
    def label(self) -> str:
        return f"depthwise_{len(self.row_loop.rows)}x{self.row_loop.columns.kernel_size}"

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.row_loop.rows), self.row_loop.columns.kernel_size

    @property
    def _requantize_offset(self) -> int:
        return 4 * (1 + _count_weight_words(*self._shape, self.has_int8_weights))

    @property
    def _channel_parameter_bytes(self) -> int:
        return self._requantize_offset + 4 * self.requantizer.parameter_word_count

    def generate_code(self, code: FunctionBuilder) -> None:
        loop = self.row_loop
        input_stride = loop.columns.stride * loop.rows[0].pixel_bytes
        with code.reserve_registers(2) as (parameters, pointer):
            frame = self._emit_prologue(code, parameters, pointer)
            for (width, valid_columns), strip_count in loop.count_strips(self.strip_width):
                with code.loop_repeat(strip_count):
                    with code.loop_until_equal(parameters, frame.parameters_end):
                        sums = self._emit_accumulation(code, frame, parameters, pointer, width, valid_columns)
                        self._emit_output(code, frame, parameters, pointer, sums)
                        code.increment_variable(parameters, self._channel_parameter_bytes)
                        code.emit("add", pointer, code.read_variable(frame.row_distances[0]), into=pointer)
                    code.increment_variable(parameters, -loop.channel_count * self._channel_parameter_bytes)
                    code.increment_variable(pointer, width * input_stride - loop.channel_count)
                    code.increment_variable(frame.output_distance, width * (loop.output_pixel_bytes - input_stride))

    def _emit_prologue(
        self, code: FunctionBuilder, parameters: VirtualRegister, pointer: VirtualRegister
    ) -> _StackFrame:
        row_count = len(self.row_loop.rows)
        frame = _StackFrame(code.allocate_slots(row_count), *code.allocate_slots(3))
        rows = [code.read_argument(KernelArgument.ROWS + row) for row in range(row_count)]
        even_rows = rows[::2]
        for row in range(1, row_count):
            code.write_variable(frame.row_distances[row], code.emit("sub", rows[row], even_rows[(row - 1) // 2]))
        code.write_variable(frame.row_distances[0], code.emit("add", code.emit("sub", rows[0], even_rows[-1]), 1))
        output = code.read_argument(KernelArgument.OUTPUT)
        code.write_variable(frame.output_distance, code.emit("sub", output, even_rows[-1]))
        code.write_variable(pointer, rows[0])
        stream = code.read_argument(KernelArgument.PARAMETERS)
        code.write_variable(frame.zero_point, code.emit_load("ldr", stream))
        code.add_immediate(stream, 4, into=parameters)
        stream_bytes = self.row_loop.channel_count * self._channel_parameter_bytes
        code.write_variable(frame.parameters_end, code.add_immediate(parameters, stream_bytes))
        return frame

    def _get_weight_pair(self, code: FunctionBuilder, parameters: VirtualRegister, word_index: int) -> VirtualRegister:
        if self.has_int8_weights:
            return code.get_sign_extended_pair(
                code.get_word(parameters, 4 * (1 + word_index // 2)), odd_bytes=word_index % 2 == 1
            )
        return code.get_word(parameters, 4 * (1 + word_index))

    def _list_products(self, width: int, columns: range) -> dict[_PackedWord, list[_Product]]:
        """Return the products of a strip of `width` pixels by input word, omitting the inputs outside `columns`."""
        window, (height, kernel_width) = self.row_loop.columns, self._shape
        last_row, first_horizontal_index = height - 1, height // 2 * kernel_width
        products: defaultdict[_PackedWord, list[_Product]] = defaultdict(list)
        single_taps = []
        for pixel in range(width):
            previous_starts_pair = False
            for tap in range(kernel_width):
                if (column := pixel * window.stride + tap * window.dilation) not in columns:
                    continue
                for row in range(0, last_row, 2):
                    index = row // 2 * kernel_width + tap
                    products[(row, column), (row + 1, column)].append(_Product(pixel, "smlad", index))
                if previous_starts_pair or height % 2 == 0:
                    previous_starts_pair = False
                    continue
                neighbor, is_even = column + window.dilation, (column - columns.start) // window.dilation % 2 == 0
                if previous_starts_pair := is_even and tap + 1 < kernel_width and neighbor in columns:
                    product = _Product(pixel, "smlad", first_horizontal_index + tap)
                    products[(last_row, column), (last_row, neighbor)].append(product)
                else:
                    single_taps.append((pixel, tap, (last_row, column)))
        words_by_position = {position: word for word in products for position in word}
        for pixel, tap, position in single_taps:
            word = words_by_position.get(position, (position,))
            mnemonic = f"smla{'bt'[word.index(position)]}{'bt'[tap > 0]}"
            products[word].append(_Product(pixel, mnemonic, first_horizontal_index + max(tap - 1, 0)))
        return products

    def _emit_accumulation(
        self,
        code: FunctionBuilder,
        frame: _StackFrame,
        parameters: VirtualRegister,
        pointer: VirtualRegister,
        width: int,
        valid_columns: range,
    ) -> list[VirtualRegister]:
        """Return the sum of each pixel for the current channel. Move `pointer` from row 0 to the last even row."""

        def load_input(row: int, column: int) -> VirtualRegister:
            if column not in valid_columns:
                return code.get_constant(self.padding_value)
            base = code.get_sum(code.read_variable(frame.row_distances[row]), pointer) if row % 2 else pointer
            return code.emit_load("ldrb", base, column * self.row_loop.rows[row].pixel_bytes)

        def load_word(word: _PackedWord) -> VirtualRegister:
            if all(column not in valid_columns for _, column in word):
                return code.get_constant(self.padding_value * 0x10001)
            *high, low = (load_input(*position) for position in word[::-1])  # a shifted operand is needed earlier
            return code.emit("orr", low, lsl(high[0], 16)) if high else low

        all_columns = range(self.row_loop.columns.get_input_extent(width))
        products = self._list_products(width, all_columns if self.padding_value else valid_columns)
        sums = [code.get_word(parameters, 0)] * width
        for row in range(0, len(self.row_loop.rows), 2):
            if row:
                code.emit("add", pointer, code.read_variable(frame.row_distances[row]), into=pointer)
            for word in sorted(word for word in products if word[0][0] == row):
                inputs = load_word(word)
                for pixel, mnemonic, weight_index in sorted(products[word]):
                    weights = self._get_weight_pair(code, parameters, weight_index)
                    sums[pixel] = code.emit(mnemonic, inputs, weights, sums[pixel])
        return sums

    def _emit_output(
        self,
        code: FunctionBuilder,
        frame: _StackFrame,
        parameters: VirtualRegister,
        pointer: VirtualRegister,
        sums: list[VirtualRegister],
    ) -> None:
        output = code.get_sum(code.read_variable(frame.output_distance), pointer)
        batch_size = 1 if self.requantizer.method is RequantizeMethod.GENERAL else len(sums)
        for first_pixel in range(0, len(sums), batch_size):
            batch, zero_point = sums[first_pixel : first_pixel + batch_size], code.read_variable(frame.zero_point)
            results = self.requantizer.emit_output_bytes(code, batch, parameters, self._requantize_offset, zero_point)
            for pixel, result in enumerate(results, first_pixel):
                code.emit_store("strb", result, output, pixel * self.row_loop.output_pixel_bytes)


def pack_depthwise_parameters(
    weights: Int64Array,
    initial_accumulators: Int64Array,
    requantization: RequantizeParameters,
    zero_point: int,
    has_int8_weights: bool,
) -> bytes:
    """Return the parameter stream of `DepthwiseKernel` for `weights` of shape (channels, height, width)."""
    channel_count, height, width = weights.shape
    pairs = np.zeros(
        (channel_count, _count_weight_words(height, width, has_int8_weights) * (1 + has_int8_weights), 2), np.int64
    )
    for word_index, taps in enumerate(_list_tap_pairs(height, width)):
        for half, (row, column) in enumerate(taps):
            pairs[:, word_index, half] = weights[:, row, column]
    if has_int8_weights:
        taps_by_word = pairs.reshape(channel_count, -1, 2, 2).swapaxes(2, 3).astype(np.int8)
    else:
        taps_by_word = (requantization.gains[:, None, None] * pairs).astype("<i2")
    words = np.ascontiguousarray(taps_by_word.reshape(channel_count, -1)).view("<u4")
    return pack_words([zero_point]) + pack_words(
        np.column_stack([initial_accumulators, words, requantization.parameters])
    )
