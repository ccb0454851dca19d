"""Bilinear resize of one output row, with TFLite Micro's 10-bit interpolation weights."""

from dataclasses import dataclass

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelArgument
from mcu_det.converters.backends.compiled.kernels.requantize import emit_byte_packing
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder, StackSlot, lsl, lsr
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister

WEIGHT_FRACTION_BITS = 10


@dataclass(frozen=True)
class BilinearKernel:
    """Interpolates the `width` pixels of one output row, four channels per iteration.

    Arguments: ROWS holds the top and the bottom input row, and COUNT the index of the output row.
    Parameter stream: for each output column, three words (the byte offsets of the left and the right input pixel, and
    the weight of the right one); then, for each output row, the weight of the bottom input row.
    Preconditions: input and output have the same quantization, and `pixel_bytes` is a multiple of 4.
    """

    width: int
    pixel_bytes: int

    label = "bilinear"

    def generate_code(self, code: FunctionBuilder) -> None:
        column_entry, output, bottom_weight = (
            code.get_argument_slot(KernelArgument.PARAMETERS),
            code.get_argument_slot(KernelArgument.OUTPUT),
            code.allocate_slot(),
        )
        corners = [(code.allocate_slot(), code.allocate_slot()) for _ in range(4)]
        row_weight_address = code.emit(
            "add",
            code.read_variable(column_entry),
            lsl(code.read_argument(KernelArgument.COUNT), 2),
        )
        code.write_variable(
            bottom_weight, code.emit_load("ldr", code.add_immediate(row_weight_address, 12 * self.width))
        )
        with code.reserve_registers(1) as (channel,), code.loop_repeat(self.width):
            self._emit_corner_setup(code, code.read_variable(column_entry), code.read_variable(bottom_weight), corners)
            code.write_variable(channel, code.get_constant(self.pixel_bytes - 4))
            with code.loop_count_down(channel, 4):
                code.emit_store(
                    "str", self._emit_interpolation(code, channel, corners), code.read_variable(output), channel
                )
            code.increment_variable(column_entry, 12)
            code.increment_variable(output, self.pixel_bytes)

    def _emit_corner_setup(
        self,
        code: FunctionBuilder,
        column_entry: VirtualRegister,
        bottom_weight: VirtualRegister,
        corners: list[tuple[StackSlot, StackSlot]],
    ) -> None:
        """Store the address and the 20-bit weight of each of the four input pixels in its slots in `corners`."""
        one, right_weight = code.get_constant(1 << WEIGHT_FRACTION_BITS), code.get_word(column_entry, 8)
        column_weights, row_weights = (
            (code.emit("sub", one, right_weight), right_weight),
            (code.emit("sub", one, bottom_weight), bottom_weight),
        )
        for index, (address, weight) in enumerate(corners):
            row = code.read_argument(KernelArgument.ROWS + index // 2)
            code.write_variable(address, code.emit("add", row, code.get_word(column_entry, 4 * (index % 2))))
            code.write_variable(weight, code.emit("mul", column_weights[index % 2], row_weights[index // 2]))

    def _emit_interpolation(
        self, code: FunctionBuilder, channel: VirtualRegister, corners: list[tuple[StackSlot, StackSlot]]
    ) -> VirtualRegister:
        # Ties round away from the int8 zero, which is 128 in unsigned form. Bit 27 of the accumulator is set for
        # results of 128 and above, so start at one half minus 1 and add that bit at the end. For a tie, the initial
        # value cannot change bit 27.
        accumulators = [code.get_constant((1 << (2 * WEIGHT_FRACTION_BITS - 1)) - 1)] * 4
        for address, weight in corners:
            for byte in range(4):
                value = code.emit_load("ldrb", code.get_sum(code.read_variable(address), channel), byte)
                accumulators[byte] = code.emit("mla", value, code.read_variable(weight), accumulators[byte])
        rounded = [
            code.emit("add", accumulator, lsr(accumulator, 2 * WEIGHT_FRACTION_BITS + 7))
            for accumulator in accumulators
        ]
        return emit_byte_packing(
            code, [code.emit("lsr", accumulator, 2 * WEIGHT_FRACTION_BITS) for accumulator in rounded]
        )
