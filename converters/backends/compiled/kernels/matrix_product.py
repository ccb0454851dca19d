"""The product of two activation matrices, for BATCH_MATMUL."""

from collections.abc import Iterator
from dataclasses import dataclass

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelArgument, copy_parameters
from mcu_det.converters.backends.compiled.kernels.requantize import Requantizer
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder, StackSlot, ror
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister

_TILE_SIZE = 2
_WORDS_PER_ITERATION = 8


@dataclass(frozen=True)
class MatrixProductKernel:
    """Computes the dot product of each left vector with each right vector, two by two.

    UXTAB16 widens two bytes and subtracts their zero point at once, so a tile takes one of them per SMLAD.
    Arguments: ROWS holds the left and the right matrix, whose vectors are word-aligned and `vector_strides` apart.
    Parameter stream: the negated zero point of each operand in both halves of a word, the output zero point, and the
    parameters of `requantizer`.
    """

    row_count: int
    column_count: int
    depth: int
    vector_strides: tuple[int, int]
    output_pixel_bytes: int
    requantizer: Requantizer

    @property
    def label(self) -> str:
        return f"matrix_product_{self.depth}"

    def generate_code(self, code: FunctionBuilder) -> None:
        constants = code.allocate_slots(3 + self.requantizer.parameter_word_count)
        copy_parameters(code, constants)
        output = code.get_argument_slot(KernelArgument.OUTPUT)
        with code.reserve_registers(2) as (left, right):
            code.write_variable(left, code.read_argument(KernelArgument.ROWS))
            for row_count in _iterate_tiles(code, self.row_count):
                code.write_variable(right, code.read_argument(KernelArgument.ROWS + 1))
                for column_count in _iterate_tiles(code, self.column_count):
                    self._emit_tile(code, (left, right), (row_count, column_count), constants)
                    code.increment_variable(right, column_count * self.vector_strides[1])
                    code.increment_variable(output, column_count)
                code.increment_variable(left, row_count * self.vector_strides[0])
                code.increment_variable(output, row_count * self.output_pixel_bytes - self.column_count)

    def _emit_tile(
        self,
        code: FunctionBuilder,
        pointers: tuple[VirtualRegister, VirtualRegister],
        shape: tuple[int, int],
        constants: list[StackSlot],
    ) -> None:
        iteration_count, remaining_bytes = divmod(self.depth, 4 * _WORDS_PER_ITERATION)

        def accumulate_word(sums: list[VirtualRegister], offset: int, byte_count: int) -> None:
            words = [
                [code.emit_load("ldr", pointer, offset + index * stride) for index in range(vector_count)]
                for pointer, stride, vector_count in zip(pointers, self.vector_strides, shape, strict=True)
            ]
            for half in range(min(byte_count, 2)):  # bytes 0 and 2, then 1 and 3; those past the depth are padding
                mnemonic = "smlad" if half + 2 < byte_count else "smlabb"
                rows, columns = (
                    [code.emit("uxtab16", code.read_variable(slot), ror(word, 8) if half else word) for word in operand]
                    for slot, operand in zip(constants, words, strict=False)
                )
                for index, total in enumerate(sums):
                    code.emit(mnemonic, rows[index // shape[1]], columns[index % shape[1]], total, into=total)

        with code.reserve_registers(shape[0] * shape[1]) as sums:
            for total in sums:
                code.emit("mov", 0, into=total)
            if iteration_count:
                with code.loop_repeat(iteration_count):
                    for word in range(_WORDS_PER_ITERATION):
                        accumulate_word(sums, 4 * word, 4)
                    for pointer in pointers:
                        code.increment_variable(pointer, 4 * _WORDS_PER_ITERATION)
            for offset in range(0, remaining_bytes, 4):
                accumulate_word(sums, offset, min(remaining_bytes - offset, 4))
            for pointer in pointers:
                code.increment_variable(pointer, remaining_bytes - self.depth)
        totals = code.adopt_registers(sums)
        batch_size = len(totals) if self.requantizer.parameter_word_count == 2 else 1
        for start in range(0, len(totals), batch_size):
            results = self.requantizer.emit_output_bytes(
                code,
                totals[start : start + batch_size],
                *code.get_slot_address(constants[3]),
                code.read_variable(constants[2]),
            )
            for index, result in enumerate(results, start):
                row, column = divmod(index, shape[1])
                output = code.read_argument(KernelArgument.OUTPUT)
                code.emit_store("strb", result, output, row * self.output_pixel_bytes + column)


def _iterate_tiles(code: FunctionBuilder, vector_count: int) -> Iterator[int]:
    """Emit a loop over the whole tiles along one axis, then the remainder, and yield the size of each."""
    for tile_size, tile_count in zip((_TILE_SIZE, 1), divmod(vector_count, _TILE_SIZE), strict=True):
        if tile_count:
            with code.loop_repeat(tile_count):
                yield tile_size
