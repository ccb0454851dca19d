"""Unary and binary elementwise kernels with broadcasting.

Quantization constants are in the parameter stream, so layers of equal shape share their code.
"""

from dataclasses import dataclass
from typing import ClassVar

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelArgument
from mcu_det.converters.backends.compiled.kernels.pooling import emit_bytewise_maximum
from mcu_det.converters.backends.compiled.kernels.requantize import (
    Requantizer,
    emit_saturation,
    emit_table_lookup,
)
from mcu_det.converters.backends.compiled.kernels.row_loop import RowLoop, Strip
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder, asr
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister


@dataclass(frozen=True)
class ElementwiseKernel:
    """Base class that computes one output row; a subclass emits the function of one element.

    Arguments: as for `RowLoop`, with one input row per operand, whose `InputRowLayout` describes its broadcasting.
    Preconditions: `row_loop.columns` is a window of size 1 without padding, and `row_loop.channels_per_iteration` is 1.
    """

    row_loop: RowLoop

    label: ClassVar[str]

    @property
    def interleave_count(self) -> int:
        """Number of pixels whose instructions are interleaved to hide their latencies."""
        return 4

    def generate_code(self, code: FunctionBuilder) -> None:
        with code.reserve_registers(1) as (parameters,):
            code.write_variable(parameters, code.read_argument(KernelArgument.PARAMETERS))
            for strip in self.row_loop.iterate_strips(code, 2 * self.interleave_count):
                rows = range(len(self.row_loop.rows))
                broadcast_operands = {
                    row: self._load_operand(strip, parameters, row, 0)
                    for row in rows
                    if not self.row_loop.rows[row].pixel_bytes
                }
                for first_pixel in range(0, strip.width, self.interleave_count):
                    for pixel in code.interleave_instructions(
                        range(strip.width)[first_pixel : first_pixel + self.interleave_count]
                    ):
                        operands = [
                            broadcast_operands.get(row) or self._load_operand(strip, parameters, row, pixel)
                            for row in rows
                        ]
                        strip.store_output(pixel, self.emit_result(code, parameters, *operands))

    def _load_operand(self, strip: Strip, parameters: VirtualRegister, row: int, pixel: int) -> VirtualRegister:
        value = strip.load_input(row, pixel)
        assert value
        return self.prepare_operand(strip.code, parameters, row, value)

    def prepare_operand(
        self, code: FunctionBuilder, parameters: VirtualRegister, index: int, value: VirtualRegister
    ) -> VirtualRegister:
        """Emit the computation that depends only on operand `index`. For a broadcast operand it runs once per strip."""
        return value

    def emit_result(
        self, code: FunctionBuilder, parameters: VirtualRegister, *operands: VirtualRegister
    ) -> VirtualRegister:
        """Emit the output value for `operands`, as returned by `prepare_operand`."""
        raise NotImplementedError


@dataclass(frozen=True)
class LookupTableKernel(ElementwiseKernel):
    """Computes `table[x]` for one operand. TABLE points to 256 bytes; there is no parameter stream."""

    label = "look_up"

    def emit_result(
        self, code: FunctionBuilder, parameters: VirtualRegister, *operands: VirtualRegister
    ) -> VirtualRegister:
        return emit_table_lookup(code, list(operands))[0]


@dataclass(frozen=True)
class WeightedSumKernel(ElementwiseKernel):
    """ADD or SUB as `saturate((a * factor_a + b * factor_b + constant) >> shift)`.

    Parameter stream: `factor_a`, `factor_b`, `constant`.
    Precondition: these reproduce the reference for all pairs of input bytes, which the caller verifies.
    """

    shift: int
    uses_lookup_table: bool

    label = "weighted_sum"

    def emit_result(
        self, code: FunctionBuilder, parameters: VirtualRegister, *operands: VirtualRegister
    ) -> VirtualRegister:
        accumulator = code.get_word(parameters, 8)
        for index, operand in enumerate(operands):
            accumulator = code.emit("mla", operand, code.get_word(parameters, 4 * index), accumulator)
        return emit_saturation(code, [accumulator], self.uses_lookup_table, self.shift)[0]


@dataclass(frozen=True)
class MinMaxKernel(ElementwiseKernel):
    """MAXIMUM or MINIMUM of two operands with equal quantization. There is no parameter stream."""

    is_maximum: bool
    uses_lookup_table: bool

    label = "extreme"

    def emit_result(
        self, code: FunctionBuilder, parameters: VirtualRegister, *operands: VirtualRegister
    ) -> VirtualRegister:
        a, b = operands
        result = (
            emit_bytewise_maximum(code, a, b) if self.is_maximum else code.emit("sub", a, code.emit("uqsub8", a, b))
        )
        return emit_table_lookup(code, [result])[0] if self.uses_lookup_table else result


@dataclass(frozen=True)
class _RequantizingKernel(ElementwiseKernel):
    """Base class of the binary kernels that apply one `Requantizer` per stage.

    Parameter stream: the negated zero point of each operand, the output zero point, then each stage's parameters.
    Precondition: each stage comes from `solve_per_tensor_requantization`.
    """

    requantizers: tuple[Requantizer, ...]

    @property
    def interleave_count(self) -> int:
        return 2 if any(requantizer.parameter_word_count > 2 for requantizer in self.requantizers) else 4

    def _subtract_zero_point(
        self, code: FunctionBuilder, parameters: VirtualRegister, index: int, value: VirtualRegister
    ) -> VirtualRegister:
        return code.emit("add", value, code.get_word(parameters, 4 * index))

    def _requantize_stage(
        self,
        code: FunctionBuilder,
        parameters: VirtualRegister,
        stage: int,
        value: VirtualRegister,
        addend: VirtualRegister | None = None,
    ) -> VirtualRegister:
        offset = 4 * (3 + sum(earlier.parameter_word_count for earlier in self.requantizers[:stage]))
        return self.requantizers[stage].emit_scaling(
            code, [value], parameters, offset, addend or code.get_word(parameters, 8)
        )[0]

    def _saturate_output(self, code: FunctionBuilder, value: VirtualRegister) -> VirtualRegister:
        return emit_saturation(code, [value], self.requantizers[-1].uses_lookup_table)[0]


@dataclass(frozen=True)
class MultiplyKernel(_RequantizingKernel):
    """MUL as `requantize((a - zero_point_a) * (b - zero_point_b))`, with one stage."""

    label = "product"

    def prepare_operand(
        self, code: FunctionBuilder, parameters: VirtualRegister, index: int, value: VirtualRegister
    ) -> VirtualRegister:
        return self._subtract_zero_point(code, parameters, index, value)

    def emit_result(
        self, code: FunctionBuilder, parameters: VirtualRegister, *operands: VirtualRegister
    ) -> VirtualRegister:
        return self._saturate_output(code, self._requantize_stage(code, parameters, 0, code.emit("mul", *operands)))


@dataclass(frozen=True)
class StagedSumKernel(_RequantizingKernel):
    """ADD or SUB in the reference's own steps, for the few scales that no `WeightedSumKernel` reproduces.

    With `is_squared`, the combined operands are squared before stage 2, which gives SQUARED_DIFFERENCE.
    Stages 0 and 1 rescale the operands after a shift by `left_shift`, and must not add a zero point. `mnemonic` (`add`
    or `sub`) combines them, and stage 2 requantizes the result.
    """

    mnemonic: str
    left_shift: int
    is_squared: bool = False

    label = "staged_sum"

    @property
    def interleave_count(self) -> int:
        return 2

    def prepare_operand(
        self, code: FunctionBuilder, parameters: VirtualRegister, index: int, value: VirtualRegister
    ) -> VirtualRegister:
        shifted = code.emit("lsl", self._subtract_zero_point(code, parameters, index, value), self.left_shift)
        return self._requantize_stage(code, parameters, index, shifted)

    def emit_result(
        self, code: FunctionBuilder, parameters: VirtualRegister, *operands: VirtualRegister
    ) -> VirtualRegister:
        total = code.emit(self.mnemonic, *operands)
        accumulator = code.emit("mul", total, total) if self.is_squared else total
        return self._saturate_output(code, self._requantize_stage(code, parameters, 2, accumulator))


@dataclass(frozen=True)
class PreluKernel(_RequantizingKernel):
    """PRELU as `positive_table[x] + requantize(min(x - zero_point, 0) * slope)`, with one stage.

    Operand 0 is x and operand 1 the slope. The parameter stream ends with `positive_table`, 256 bytes that hold the
    output for the positive part of each x, including the output zero point.
    Precondition: the stage has `adds_zero_point` set, because the table entry is passed as its addend.
    """

    label = "prelu"

    @property
    def interleave_count(self) -> int:
        return min(super().interleave_count, 3)

    def prepare_operand(
        self, code: FunctionBuilder, parameters: VirtualRegister, index: int, value: VirtualRegister
    ) -> VirtualRegister:
        return self._subtract_zero_point(code, parameters, 1, value) if index else value

    def emit_result(
        self, code: FunctionBuilder, parameters: VirtualRegister, *operands: VirtualRegister
    ) -> VirtualRegister:
        value, slope = operands
        positive = code.emit_load(
            "ldrb", code.get_sum(parameters, 4 * (3 + self.requantizers[0].parameter_word_count)), value
        )
        centered = self._subtract_zero_point(code, parameters, 0, value)
        negative = code.emit("mul", code.emit("and", centered, asr(centered, 31)), slope)
        return self._saturate_output(code, self._requantize_stage(code, parameters, 0, negative, positive))
