"""Matrix product of im2col tiles and int8 filters, which implements every convolution except the depthwise one.

The register tile is three pixels (lanes) by two filters. Per pair of inputs, its six SMLADs need one weight load, two
SXTB16 and three pixel loads, so a dual-issue core executes one SMLAD and one other instruction per cycle. The weights
stay 8-bit and are read sequentially, one filter pair for all tiles of a call.
"""

from dataclasses import dataclass

import numpy as np

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelArgument
from mcu_det.converters.backends.compiled.kernels.requantize import (
    RequantizeMethod,
    Requantizer,
    emit_byte_packing,
    pack_words,
)
from mcu_det.converters.backends.compiled.kernels.requantize_solver import RequantizeParameters
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder, ror
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister
from mcu_det.converters.ir.fixed_point import Int64Array

MAX_LANE_COUNT = 3


@dataclass(frozen=True)
class MatmulKernel:
    """Multiplies a buffer of im2col tiles by all filters, requantizes, and stores two channels at a time.

    Arguments: the tiles occupy [IM2COL_TILES, OUTPUT), and COUNT is the filter count minus 2.
    Tile layout, written by `Im2colKernel`: `1 + pair_count` groups of `lane_count` words. The first group holds each
    pixel's output address, and each further group two int16 inputs per pixel.
    Parameter stream, written by `pack_matmul_parameters`:

        output zero point
        for each pair of filters (f, g), from last to first:
            initial accumulators of f and g
            for each pair of inputs (i, j), one word with the int8 weights f[i], g[i], f[j], g[j]
            `requantizer.parameter_word_count` words for f, then for g

    Preconditions: the filter count is even, `lane_count` is at most `MAX_LANE_COUNT`, there is at least one tile, the
    inputs already carry the requantizer's gain, and every lane (used or not) has a halfword-aligned output address.
    """

    pair_count: int
    lane_count: int
    requantizer: Requantizer
    unrolled_pair_count: int

    @property
    def label(self) -> str:
        return f"matmul_{2 * self.pair_count}"

    @property
    def im2col_tile_bytes(self) -> int:
        return 4 * self.lane_count * (1 + self.pair_count)

    @property
    def tile_cycles(self) -> int:
        """Approximate Cortex-M7 cycles per tile and filter pair. The planner uses it only to compare memory plans."""
        return (3 + self.lane_count) * self.pair_count + 7 * self.lane_count

    @property
    def _has_inner_loop(self) -> bool:
        return self.pair_count > 2 * self.unrolled_pair_count

    def generate_code(self, code: FunctionBuilder) -> None:
        zero_point = code.allocate_slot()
        with code.reserve_registers(2) as (tile, weights):
            code.write_variable(weights, code.read_argument(KernelArgument.PARAMETERS))
            code.write_variable(zero_point, code.emit_load("ldr", weights))
            code.increment_variable(weights, 4)
            with code.loop_count_down(code.get_argument_slot(KernelArgument.COUNT), 2):
                code.write_variable(tile, code.read_argument(KernelArgument.IM2COL_TILES))
                with code.loop_until_equal(tile, code.get_argument_slot(KernelArgument.OUTPUT)):
                    self._emit_tile(code, tile, weights, code.read_variable(zero_point))
                code.increment_variable(weights, 4 * (2 + self.pair_count + 2 * self.requantizer.parameter_word_count))

    def _emit_tile(
        self, code: FunctionBuilder, tile: VirtualRegister, weights: VirtualRegister, zero_point: VirtualRegister
    ) -> None:
        accumulators = [code.get_word(weights, 4 * (index % 2)) for index in range(2 * self.lane_count)]
        if not self._has_inner_loop:
            accumulators = self._emit_accumulation(code, tile, weights, accumulators, range(self.pair_count))
            self._emit_output(code, tile, weights, accumulators, zero_point)
            code.increment_variable(tile, self.im2col_tile_bytes)
            return
        iteration_count, peeled_pair_count = divmod(self.pair_count - 1, self.unrolled_pair_count)
        peeled_pair_count += 1
        with code.reserve_registers(2 * self.lane_count) as loop_accumulators:
            self._emit_accumulation(code, tile, weights, accumulators, range(peeled_pair_count), loop_accumulators)
            with code.loop_repeat(iteration_count):
                self._emit_accumulation(
                    code,
                    tile,
                    weights,
                    loop_accumulators,
                    range(peeled_pair_count, peeled_pair_count + self.unrolled_pair_count),
                    loop_accumulators,
                )
                code.increment_variable(weights, 4 * self.unrolled_pair_count)
                code.increment_variable(tile, 4 * self.lane_count * self.unrolled_pair_count)
            code.increment_variable(weights, -4 * iteration_count * self.unrolled_pair_count)
            code.increment_variable(tile, -4 * self.lane_count * iteration_count * self.unrolled_pair_count)
            self._emit_output(code, tile, weights, loop_accumulators, zero_point)
            code.increment_variable(tile, self.im2col_tile_bytes)

    def _emit_accumulation(
        self,
        code: FunctionBuilder,
        tile: VirtualRegister,
        weights: VirtualRegister,
        accumulators: list[VirtualRegister],
        pair_indices: range,
        into: list[VirtualRegister] | None = None,
    ) -> list[VirtualRegister]:
        accumulators = list(accumulators)
        for pair in pair_indices:
            packed = code.emit_load("ldr", weights, 4 * (2 + pair))
            filters = code.emit("sxtb16", packed), code.emit("sxtb16", ror(packed, 8))
            for lane in range(self.lane_count):
                pixel = code.emit_load("ldr", tile, 4 * (self.lane_count * (1 + pair) + lane))
                for index, taps in enumerate(filters, 2 * lane):
                    accumulators[index] = code.emit(
                        "smlad", pixel, taps, accumulators[index], into=into[index] if into else None
                    )
        return accumulators

    def _emit_output(
        self,
        code: FunctionBuilder,
        tile: VirtualRegister,
        weights: VirtualRegister,
        accumulators: list[VirtualRegister],
        zero_point: VirtualRegister,
    ) -> None:
        has_register_pressure = self.requantizer.method is RequantizeMethod.GENERAL or self._has_inner_loop
        batch_size = 1 if has_register_pressure else self.lane_count  # lanes that are requantized together
        parameter_offsets = [
            4 * (2 + self.pair_count + index * self.requantizer.parameter_word_count) for index in range(2)
        ]
        channel = code.read_argument(KernelArgument.COUNT)
        for first_lane in range(0, self.lane_count, batch_size):
            results = [
                self.requantizer.emit_output_bytes(
                    code, accumulators[index::2][first_lane : first_lane + batch_size], weights, offset, zero_point
                )
                for index, offset in enumerate(parameter_offsets)
            ]
            for lane, pair in enumerate(zip(*results, strict=True), first_lane):
                code.emit_store(
                    "strh", emit_byte_packing(code, list(pair)), code.emit_load("ldr", tile, 4 * lane), channel
                )


def pack_matmul_parameters(
    weights: Int64Array, initial_accumulators: Int64Array, requantization: RequantizeParameters, zero_point: int
) -> bytes:
    """Return the parameter stream of `MatmulKernel` for `weights` of shape (filters, inputs), both even."""
    filter_pair_count = len(weights) // 2
    interleaved = np.ascontiguousarray(weights.astype(np.int8).reshape(filter_pair_count, 2, -1).transpose(0, 2, 1))
    taps = interleaved.reshape(filter_pair_count, -1).view("<u4")
    stream = np.hstack(
        [
            initial_accumulators.reshape(filter_pair_count, 2),
            taps,
            requantization.parameters.reshape(filter_pair_count, -1),
        ]
    )
    return pack_words([zero_point]) + pack_words(stream[::-1])
