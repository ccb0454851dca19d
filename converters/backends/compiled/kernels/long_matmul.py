"""A matrix product with three multiply-accumulates per SMLAL, where SMLAD has two.

Packed operands
---------------
With B = 2^21, a word holds two bytes as `low + high * B`. One input of the pixels (lanes) a0, a1, a2 is the two words
a0 + a1 B and a1 + a2 B, and its weights in the filters f and g are the word f + g B. Let u[i] and v[i] be the dot
products of lane i with f and with g. Two 64-bit accumulators then hold all six in three fields each:

    P = sum (a0 + a1 B)(f + g B) = u[0] + (v[0] + u[1]) B + v[1] B^2
    Q = sum (a1 + a2 B)(f + g B) = u[1] + (v[1] + u[2]) B + v[2] B^2

Invariant: the initial accumulators keep u[0], u[1], u[2] and v[0] in [0, B), and v[1] and v[2] in [-B, B), for all
input bytes. `build_long_matmul` proves this from the weights. Then each accumulator (high, low) decodes exactly, given
the term k of its middle field that is an outer field of the other: u[1] for P, and v[1] for Q.

    bottom = low mod B
    t      = (low >> 21) - k                middle + top * B = t + high * 2^11
    middle = (t + high * 2^11) mod B
    top    = (high + (t >> 11)) >> 10

If the sums in the middle fields provably stay in [0, B) too, they carry nothing, and top = high >> 10.

A dot product whose range exceeds B is split into chunks, whose decoded results are added in memory.

Register tile
-------------
Three lanes by four filters: 8 accumulator registers, and per input 4 SMLALs with one load beside each. The loads need
5 registers, which leaves one pointer. So the weights are addressed through SP: the kernel expands the int8 weights of
four filters into its stack frame, which takes about as long as one tile, and then uses them for all tiles.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched, count, islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelArgument, copy_parameters
from mcu_det.converters.backends.compiled.kernels.requantize import (
    RequantizeMethod,
    Requantizer,
    pack_words,
)
from mcu_det.converters.backends.compiled.kernels.requantize_solver import RequantizeParameters
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder, StackSlot, asr, lsl, lsr
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister
from mcu_det.converters.ir.fixed_point import Int64Array
from mcu_det.converters.ir.integer_math import divide_up

type WeightMatrix = NDArray[np.int8]

LANE_COUNT, GROUP_FILTER_COUNT = 3, 4
FIELD_BITS = 21
PACKED_INPUT_BYTES = 8
"""Size of one input of all three lanes."""

_FIELD_SIZE = 1 << FIELD_BITS
_SIGN_OFFSET = _FIELD_SIZE // 2  # makes a signed field non-negative, and is an immediate operand
_HIGH_SHIFT = 32 - FIELD_BITS
_HEADER_BYTES = 4 * (1 + LANE_COUNT)
_EXPANDED_WORDS_PER_ITERATION = 32
_LOADS_IN_FLIGHT = 6


class _StackFrame(NamedTuple):
    weights: list[StackSlot]
    """Per input, the packed words of both filter pairs."""
    group_constants: list[StackSlot]
    """The four initial words of the current filter group, then its requantization parameters."""
    initial_accumulators: list[StackSlot]
    """The low and high words of P for both filter pairs."""
    zero_point: StackSlot
    field_mask: StackSlot


@dataclass(frozen=True)
class LongMatmulKernel:
    """Multiplies tiles of packed inputs by all filters, requantizes, and stores four channels at a time.

    Arguments: the tile descriptors occupy [IM2COL_TILES, OUTPUT), and COUNT is the filter count minus 4.
    Descriptor: the address of the tile's packed inputs, the output address of each lane, and, if `is_chunked`, space
    for 12 partial sums.
    Parameter stream, written by `build_long_matmul`:

        output zero point
        if `is_chunked`: the chunk count minus 1, and the byte offset of the last chunk in the packed inputs
        for each group of 4 filters, from last to first:
            4 words: the initial P of both filter pairs, or if `is_chunked` the initial sum of each filter
            `requantizer.parameter_word_count` words per filter
            for each chunk from last to first, for each of its `chunk_length` inputs: 4 int8 weights

    Preconditions: `requantizer` has no gain and
    is not GENERAL; there is at least one tile; output addresses are word-aligned.
    """

    chunk_length: int
    is_chunked: bool
    has_carry: bool
    """Whether a middle field may carry into the top field."""
    requantizer: Requantizer

    @property
    def label(self) -> str:
        return f"{'chunked' if self.is_chunked else 'long'}_matmul_{self.chunk_length}"

    @property
    def descriptor_bytes(self) -> int:
        return _HEADER_BYTES + 4 * LANE_COUNT * GROUP_FILTER_COUNT * self.is_chunked

    def estimate_tile_cycles(self, input_count: int) -> int:
        """Return the approximate Cortex-M7 cycles per tile and filter group, for dot products of `input_count`."""
        chunk_count = divide_up(input_count, self.chunk_length)
        output_cycles = 53 if self.requantizer.method is RequantizeMethod.ONE_MULTIPLY else 62
        return chunk_count * (4 * self.chunk_length + 40 * self.is_chunked) + output_cycles

    def estimate_expansion_cycles(self, input_count: int) -> int:
        """Return the approximate Cortex-M7 cycles per call and filter group that do not depend on the tile count."""
        return divide_up(input_count, self.chunk_length) * (17 * self.chunk_length // 4 + 20) + 25

    def generate_code(self, code: FunctionBuilder) -> None:
        group_constants = code.allocate_slots(GROUP_FILTER_COUNT * (1 + self.requantizer.parameter_word_count))
        initial_accumulators = group_constants[:4]
        if self.is_chunked:  # every sum starts at `_SIGN_OFFSET`
            initial_accumulators = code.allocate_slots(2) * 2
            initial_value = _pack_fields(_SIGN_OFFSET, 2 * _SIGN_OFFSET, _SIGN_OFFSET)
            for slot, word in zip(initial_accumulators, (initial_value, initial_value >> 32), strict=False):
                code.write_variable(slot, code.get_constant(word))
        frame = _StackFrame(
            code.allocate_slots(2 * self.chunk_length), group_constants, initial_accumulators, *code.allocate_slots(2)
        )
        last_chunk_slots = code.allocate_slots(2 * self.is_chunked)
        code.write_variable(frame.field_mask, code.get_constant(_FIELD_SIZE - 1))
        copy_parameters(code, [frame.zero_point, *last_chunk_slots])
        with code.loop_count_down(code.get_argument_slot(KernelArgument.COUNT), GROUP_FILTER_COUNT):
            copy_parameters(code, frame.group_constants)
            if self.is_chunked:
                self._emit_chunked_group(code, frame, last_chunk_slots)
            else:
                self._emit_unchunked_group(code, frame)

    def _emit_unchunked_group(self, code: FunctionBuilder, frame: _StackFrame) -> None:
        _emit_weight_expansion(code, frame.weights)
        is_signed = _has_signed_fields(self.requantizer)
        with self._loop_over_tiles(code) as descriptor:
            accumulators = self._emit_accumulation(code, frame, descriptor)

            def iterate_sums() -> Iterator[list[VirtualRegister]]:
                for pair_accumulators in (accumulators[:4], accumulators[4:]):
                    first, second = self._emit_decoding(code, frame, pair_accumulators)
                    if is_signed:  # the top fields, second[1:], have no offset
                        first = [code.emit("sub", value, _SIGN_OFFSET) for value in first]
                        second[0] = code.emit("sub", second[0], _SIGN_OFFSET)
                    yield from (first, second)

            self._emit_output(code, frame, descriptor, iterate_sums())

    def _emit_chunked_group(self, code: FunctionBuilder, frame: _StackFrame, last_chunk_slots: list[StackSlot]) -> None:
        sum_offsets = [
            [_HEADER_BYTES + 4 * (LANE_COUNT * index + lane) for lane in range(LANE_COUNT)]
            for index in range(GROUP_FILTER_COUNT)
        ]
        chunk_index, chunk_offset = code.allocate_slots(2)
        for slot, initial_value in zip((chunk_index, chunk_offset), last_chunk_slots, strict=True):
            code.write_variable(slot, code.read_variable(initial_value))
        with self._loop_over_tiles(code) as descriptor:
            for initial_sum, offsets in zip(frame.group_constants, sum_offsets, strict=False):
                for offset in offsets:
                    code.emit_store("str", code.read_variable(initial_sum), descriptor, offset)
        with code.loop_count_down(chunk_index):
            _emit_weight_expansion(code, frame.weights)
            with self._loop_over_tiles(code) as descriptor:
                accumulators = self._emit_accumulation(code, frame, descriptor, chunk_offset)
                for pair in range(2):
                    first, second = self._emit_decoding(code, frame, accumulators[4 * pair : 4 * pair + 4])
                    offsets = sum_offsets[2 * pair] + sum_offsets[2 * pair + 1]
                    for value, offset in zip(first + second, offsets, strict=True):
                        total = code.emit("add", value, code.emit_load("ldr", descriptor, offset))
                        code.emit_store("str", total, descriptor, offset)
            # The first chunk starts at offset 0, and so may overlap the second.
            previous = code.add_immediate(code.read_variable(chunk_offset), -PACKED_INPUT_BYTES * self.chunk_length)
            code.write_variable(chunk_offset, code.emit("bic", previous, asr(previous, 31)))
        with self._loop_over_tiles(code) as descriptor:
            sums = ([code.emit_load("ldr", descriptor, offset) for offset in offsets] for offsets in sum_offsets)
            self._emit_output(code, frame, descriptor, sums)

    @contextmanager
    def _loop_over_tiles(self, code: FunctionBuilder) -> Iterator[VirtualRegister]:
        with code.reserve_registers(1) as (descriptor,):
            code.write_variable(descriptor, code.read_argument(KernelArgument.IM2COL_TILES))
            with code.loop_until_equal(descriptor, code.get_argument_slot(KernelArgument.OUTPUT)):
                yield descriptor
                code.increment_variable(descriptor, self.descriptor_bytes)

    def _emit_accumulation(
        self, code: FunctionBuilder, frame: _StackFrame, pointer: VirtualRegister, chunk_offset: StackSlot | None = None
    ) -> list[VirtualRegister]:
        """Emit the products of one chunk, and return the low and high words of P and Q for both filter pairs.

        `pointer` holds the descriptor before and after, and the address of the packed inputs in between.
        """
        saved_descriptor = code.allocate_slot()
        with code.reserve_registers(8, prefers_high=True) as accumulators, code.keep_program_order():
            code.write_variable(saved_descriptor, pointer)
            code.emit_load("ldr", pointer, into=pointer)
            if chunk_offset:
                code.emit("add", pointer, code.emit_load("ldr", *code.get_slot_address(chunk_offset)), into=pointer)
            for index, slot in enumerate(frame.initial_accumulators):
                code.emit_load("ldr", *code.get_slot_address(slot), into=accumulators[index + (index & 2)])
            # Q starts as P, except that with signed fields its middle field lacks the offset of v[0].
            is_signed = not self.is_chunked and _has_signed_fields(self.requantizer)
            for p_low, p_high, q_low, q_high in (accumulators[:4], accumulators[4:]):
                code.emit("mov", p_low, into=q_low)
                code.emit("sub", p_high, is_signed * _SIGN_OFFSET >> _HIGH_SHIFT, into=q_high)
            self._emit_products(code, frame, pointer, accumulators)
            code.emit_load("ldr", *code.get_slot_address(saved_descriptor), into=pointer)
        return code.adopt_registers(accumulators)

    def _emit_products(
        self, code: FunctionBuilder, frame: _StackFrame, inputs: VirtualRegister, accumulators: list[VirtualRegister]
    ) -> None:
        """Emit a software pipeline of (load, SMLAL) pairs in which each load precedes its first use by two cycles.

        On a core that charges for each run of loads, the four loads of an input precede its four SMLALs instead.
        """
        addresses = [
            address
            for index in range(self.chunk_length)
            for address in (
                code.get_slot_address(frame.weights[2 * index]),
                (inputs, PACKED_INPUT_BYTES * index),
                (inputs, PACKED_INPUT_BYTES * index + 4),
                code.get_slot_address(frame.weights[2 * index + 1]),
            )
        ]
        words: list[VirtualRegister] = []
        for cycle in range(len(addresses)):
            first_word = cycle - cycle % 4
            load_count = 4 + (first_word if code.timing.load_setup_cycles else cycle)
            words += [code.emit_load("ldr", *address) for address in addresses[len(words) : load_count]]
            weights, pixels, accumulator = ((0, 1, 0), (0, 2, 2), (3, 2, 6), (3, 1, 4))[cycle % 4]
            code.emit_long_accumulation(
                *accumulators[accumulator : accumulator + 2], words[first_word + pixels], words[first_word + weights]
            )

    def _emit_decoding(
        self, code: FunctionBuilder, frame: _StackFrame, accumulators: list[VirtualRegister]
    ) -> tuple[list[VirtualRegister], list[VirtualRegister]]:
        """Return u and v of the module docstring, from the low and high words of P and Q in `accumulators`."""
        p_low, p_high, q_low, q_high = accumulators
        mask = code.read_variable(frame.field_mask)

        def decode_upper_fields(difference: VirtualRegister, high: VirtualRegister) -> tuple[VirtualRegister, ...]:
            unmasked = code.emit("add", difference, lsl(high, _HIGH_SHIFT))
            if self.has_carry:
                high = code.emit("add", high, asr(difference, _HIGH_SHIFT))
            return code.emit("asr", high, FIELD_BITS - _HIGH_SHIFT), code.emit("and", unmasked, mask)

        u1 = code.emit("and", q_low, mask)
        p_difference = code.emit("rsb", u1, lsr(p_low, FIELD_BITS))
        u0 = code.emit("and", p_low, mask)
        v1, v0 = decode_upper_fields(p_difference, p_high)
        v2, u2 = decode_upper_fields(code.emit("rsb", v1, lsr(q_low, FIELD_BITS)), q_high)
        return [u0, u1, u2], [v0, v1, v2]

    def _emit_output(
        self,
        code: FunctionBuilder,
        frame: _StackFrame,
        descriptor: VirtualRegister,
        sums_by_filter: Iterator[list[VirtualRegister]],
    ) -> None:
        words: list[VirtualRegister] = []
        for index, sums in enumerate(sums_by_filter):
            parameters = frame.group_constants[GROUP_FILTER_COUNT + index * self.requantizer.parameter_word_count]
            results = self.requantizer.emit_output_bytes(
                code, sums, *code.get_slot_address(parameters), code.read_variable(frame.zero_point)
            )
            words = [
                code.emit("orr", words[lane], lsl(result, 8 * index)) if index else result
                for lane, result in enumerate(results)
            ]
        channel = code.read_argument(KernelArgument.COUNT)
        for lane, word in enumerate(words):
            code.emit_store("str", word, code.emit_load("ldr", descriptor, 4 * (1 + lane)), channel)


def _pack_fields[Value: (int, Int64Array)](bottom: Value, middle: Value, top: Value) -> Value:
    packed: Value = bottom + (middle << FIELD_BITS) + (top << 2 * FIELD_BITS)
    return packed


def _has_signed_fields(requantizer: Requantizer) -> bool:
    """Return whether an unchunked kernel adds and removes `_SIGN_OFFSET`. ONE_MULTIPLY absorbs any offset instead."""
    return requantizer.method is not RequantizeMethod.ONE_MULTIPLY


def _emit_weight_expansion(code: FunctionBuilder, slots: list[StackSlot]) -> None:
    """Move the next int8 pairs of the parameter stream into `slots`, as packed words."""
    cursor = code.get_argument_slot(KernelArgument.PARAMETERS)
    iteration_count, remaining_count = divmod(len(slots), _EXPANDED_WORDS_PER_ITERATION)
    with code.reserve_registers(2) as (source, destination):

        def expand_words(word_count: int) -> None:
            byte_loads = ((source, offset) for offset in range(2 * word_count))
            for index, word in enumerate(iterate_packed_words(code, "ldrsb", byte_loads, 2)):
                code.emit_store("str", word, destination, 4 * index)
            code.increment_variable(source, 2 * word_count)

        code.emit_load("ldr", *code.get_slot_address(cursor), into=source)
        code.add_immediate(*code.get_slot_address(slots[0]), into=destination)
        if iteration_count:
            with code.loop_repeat(iteration_count):
                expand_words(_EXPANDED_WORDS_PER_ITERATION)
                code.increment_variable(destination, 4 * _EXPANDED_WORDS_PER_ITERATION)
        expand_words(remaining_count)
        code.write_variable(cursor, source)


def iterate_packed_words(
    code: FunctionBuilder, mnemonic: str, addresses: Iterable[tuple[VirtualRegister, int]], group_size: int
) -> Iterator[VirtualRegister]:
    """Load the bytes at `addresses`, and yield each two adjacent ones of every group of `group_size` as a packed word.

    The loads run ahead of the packing, because a byte is ready as a shifted operand only after three cycles.
    """
    pending: deque[list[VirtualRegister]] = deque()
    groups = batched(addresses, group_size, strict=True)
    while True:
        pending.extend(
            [code.emit_load(mnemonic, *address) for address in group]
            for group in islice(groups, _LOADS_IN_FLIGHT // group_size - len(pending))
        )
        if not pending:
            return
        for low, high in pairwise(pending.popleft()):
            yield code.emit("add", low, lsl(high, FIELD_BITS))


def _split_into_chunks(weights: WeightMatrix, chunk_length: int) -> WeightMatrix:
    """Return `weights` as [filter, chunk, input]. The first chunk is zero where it overlaps the second."""
    overlap = -weights.shape[1] % chunk_length
    padded = np.insert(weights, [chunk_length - overlap] * overlap, 0, axis=1) if overlap else weights
    return padded.reshape(len(weights), -1, chunk_length)


def _fits_in_field(weights: WeightMatrix, initial_values: Int64Array) -> bool:
    """Return whether `initial_values` plus the dot products along the last axis stay in [0, B) for all input bytes."""
    lowest, highest = (initial_values + 255 * clip(weights, 0).sum(axis=-1) for clip in (np.minimum, np.maximum))
    return bool(lowest.min() >= 0 and highest.max() < _FIELD_SIZE)


def _find_chunk_length(weights: WeightMatrix, max_chunk_length: int) -> int:
    """Return the length of the fewest equal chunks whose dot products fit a signed field, as 32 inputs always do."""
    input_count = weights.shape[1]
    # For each filter and sign, the magnitude of the sum of its last n weights with that sign.
    suffix_sums = np.zeros((2, len(weights), input_count + 1), np.int32)
    for sums, clip in zip(suffix_sums, (np.minimum, np.maximum), strict=True):
        np.abs(np.cumsum(clip(weights[:, ::-1], 0), axis=1, dtype=np.int32), out=sums[:, 1:])
    chunk_lengths = (divide_up(input_count, chunks) for chunks in count(divide_up(input_count, max_chunk_length)))
    return next(
        length
        for length in chunk_lengths
        if 255 * np.diff(suffix_sums[..., [*range(0, input_count, length), input_count]]).max() < _SIGN_OFFSET
    )


def build_long_matmul(
    weights: WeightMatrix,
    initial_accumulators: Int64Array,
    requantization: RequantizeParameters,
    zero_point: int,
    max_chunk_length: int,
) -> tuple[LongMatmulKernel, bytes]:
    """Return the kernel with the fewest chunks whose fields cannot overflow, and its parameter stream.

    `weights` has the shape (filters, inputs), with a multiple of 4 filters.
    """
    requantizer, (filter_count, input_count) = requantization.requantizer, weights.shape
    offset = _SIGN_OFFSET * _has_signed_fields(requantizer)
    is_chunked = input_count > max_chunk_length or not _fits_in_field(weights, initial_accumulators + offset)
    if is_chunked:
        chunks = _split_into_chunks(weights, _find_chunk_length(weights, max_chunk_length))
        _, chunk_count, chunk_length = chunks.shape
        header = [zero_point, chunk_count - 1, PACKED_INPUT_BYTES * (input_count - chunk_length)]
        initial_words = initial_accumulators - chunk_count * _SIGN_OFFSET
    else:
        chunks, header = weights[:, None], [zero_point]
        u, v = initial_accumulators[::2] + offset, initial_accumulators[1::2]
        initial_words = _pack_fields(u, v + offset + u, v).astype("<i8").view("<u4")
    group_count = filter_count // GROUP_FILTER_COUNT
    grouped = chunks[:, ::-1].reshape(group_count, GROUP_FILTER_COUNT, -1).transpose(0, 2, 1)
    parts = initial_words, requantization.parameters, np.ascontiguousarray(grouped).view("<u4")
    stream = np.hstack([part.reshape(group_count, -1) for part in parts])
    # With signed fields, the offset of v[0] always carries.
    has_carry = is_chunked or bool(offset) or not _fits_in_field(weights.reshape(filter_count // 2, -1), u + v)
    kernel = LongMatmulKernel(chunks.shape[2], is_chunked, has_carry, requantizer)
    return kernel, pack_words(header) + pack_words(stream[::-1])
