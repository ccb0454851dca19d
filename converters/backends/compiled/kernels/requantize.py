"""Code generation for requantization: from a 32-bit accumulator to an output byte, bit-exact with TFLite Micro.

`requantize_solver.py` selects the method and its parameters for each layer, and derives why they are exact. In its
notation, M is the multiplier's Q0.31 mantissa and s its right shift.
"""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelArgument
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder, asr, lsl, lsr
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister
from mcu_det.converters.ir.fixed_point import to_int64

type LookupTable = NDArray[np.uint8]
IDENTITY_TABLE: LookupTable = np.arange(256, dtype=np.uint8)


class RequantizeMethod(Enum):
    """Instruction sequences from the cheapest to the most general, each with its parameter words."""

    ONE_MULTIPLY = auto()
    """One SMMLA, and a shift that all channels share, folded into USAT. Parameters: slope, intercept."""
    TWO_MULTIPLIES = auto()
    """One multiply per rounding of the reference. Parameters: 2 M, 2^(32 - s) plus 1 if negative ties can occur."""
    SIGN_CORRECTED = auto()
    """Two multiplies, with 1 subtracted from a negative intermediate result. Parameters: 2 M, 2^(32 - s)."""
    SHIFTED = auto()
    """A left shift before each of two multiplies. Parameters: 2 M, 2^(30 - s) plus 1 likewise, left shift."""
    GENERAL = auto()
    """Exact for any multiplier and accumulator. Parameters: M, left shift, floor(2^s / 2), s."""


@dataclass(frozen=True)
class OutputQuantization:
    """Output stage of a layer: add the unsigned `zero_point`, saturate to [0, 255], then look up in `table`."""

    zero_point: int
    table: LookupTable

    @property
    def uses_lookup_table(self) -> bool:
        return not np.array_equal(self.table, IDENTITY_TABLE)

    @property
    def optional_table(self) -> LookupTable | None:
        return self.table if self.uses_lookup_table else None


@dataclass(frozen=True)
class Requantizer:
    """The part of a requantization that determines the generated code. The rest is in the parameter stream."""

    method: RequantizeMethod
    adds_zero_point: bool
    """False if the zero point is 0, or is already part of the ONE_MULTIPLY intercept."""
    uses_lookup_table: bool
    shift: int = 0

    @property
    def parameter_word_count(self) -> int:
        """Number of parameter words per channel."""
        return {RequantizeMethod.GENERAL: 4, RequantizeMethod.SHIFTED: 3}.get(self.method, 2)

    def emit_output_bytes(
        self,
        code: FunctionBuilder,
        accumulators: list[VirtualRegister],
        base: VirtualRegister,
        offset: int,
        zero_point: VirtualRegister,
    ) -> list[VirtualRegister]:
        """Scale, saturate and look up `accumulators` of one channel, whose parameters are at `base + offset`."""
        return emit_saturation(
            code, self.emit_scaling(code, accumulators, base, offset, zero_point), self.uses_lookup_table, self.shift
        )

    def emit_scaling(
        self,
        code: FunctionBuilder,
        accumulators: list[VirtualRegister],
        base: VirtualRegister,
        offset: int,
        addend: VirtualRegister,
    ) -> list[VirtualRegister]:
        """Scale `accumulators`, which already carry the gain, and add `addend` if `adds_zero_point`. No saturation."""
        mantissa, second_parameter, *other_parameters = (
            code.get_word(base, offset + 4 * index) for index in range(self.parameter_word_count)
        )
        if self.method is RequantizeMethod.ONE_MULTIPLY:
            return [code.emit("smmla", accumulator, mantissa, second_parameter) for accumulator in accumulators]
        if self.method is RequantizeMethod.GENERAL:
            scaled = [
                _emit_general_requantization(code, accumulator, mantissa, second_parameter, *other_parameters)
                for accumulator in accumulators
            ]
            return [code.emit("qadd", value, addend) for value in scaled] if self.adds_zero_point else scaled
        if self.method is RequantizeMethod.SHIFTED:
            accumulators = [code.emit("lsl", accumulator, *other_parameters) for accumulator in accumulators]
        high_products = [code.emit("smmlar", accumulator, mantissa, accumulator) for accumulator in accumulators]
        if self.method is RequantizeMethod.SHIFTED:
            high_products = [code.emit("lsl", high, 2) for high in high_products]
        if self.method is RequantizeMethod.SIGN_CORRECTED:
            high_products = [code.emit("add", high, asr(high, 31)) for high in high_products]
        return [
            code.emit("smmlar", high, second_parameter, addend)
            if self.adds_zero_point
            else code.emit("smmulr", high, second_parameter)
            for high in high_products
        ]


def emit_saturation(
    code: FunctionBuilder, values: list[VirtualRegister], uses_lookup_table: bool, shift: int = 0
) -> list[VirtualRegister]:
    """Shift `values` right by `shift`, saturate them to [0, 255], and apply the lookup table if there is one."""
    clamped = [code.emit("usat", 8, asr(value, shift) if shift else value) for value in values]
    return emit_table_lookup(code, clamped) if uses_lookup_table else clamped


def emit_table_lookup(code: FunctionBuilder, values: list[VirtualRegister]) -> list[VirtualRegister]:
    return [code.emit_load("ldrb", code.read_argument(KernelArgument.TABLE), value) for value in values]


def _emit_general_requantization(
    code: FunctionBuilder,
    accumulator: VirtualRegister,
    mantissa: VirtualRegister,
    left_shift: VirtualRegister,
    rounding_offset: VirtualRegister,
    right_shift: VirtualRegister,
) -> VirtualRegister:
    """Emit the reference's MultiplyByQuantizedMultiplier step by step."""
    shifted = code.emit("lsl", accumulator, left_shift)
    # The rounding doubling high multiply, from the product's high word and the top two bits of its low word.
    carry = code.emit("add", code.emit("lsr", code.emit("mul", shifted, mantissa), 30), 1)
    high = code.emit("add", code.emit("lsl", code.emit("smmul", shifted, mantissa), 1), lsr(carry, 1))
    # Shift the magnitude, so that ties round away from zero.
    sign = code.emit("asr", high, 31)
    magnitude = code.emit("sub", code.emit("eor", high, sign), sign)
    rounded = code.emit("lsr", code.emit("add", magnitude, rounding_offset), right_shift)
    return code.emit("sub", code.emit("eor", rounded, sign), sign)


def pack_words(words: ArrayLike) -> bytes:
    """Return `words` as little-endian 32-bit words, wrapping values that do not fit."""
    return to_int64(words).astype("<u4").tobytes()


def emit_byte_packing(code: FunctionBuilder, byte_values: list[VirtualRegister]) -> VirtualRegister:
    """Pack up to four unsigned `byte_values` into one word, the first in the low byte."""
    word = byte_values[0]
    for position, byte_value in enumerate(byte_values[1:], 1):
        word = code.emit("orr", word, lsl(byte_value, 8 * position))
    return word
