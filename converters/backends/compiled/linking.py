"""Deduplicates kernels and constants across steps, assigns kernels to ITCM or flash, and bounds the program's size."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from mcu_det.converters.backends.compiled.kernels.calling_convention import KernelGenerator
from mcu_det.converters.backends.compiled.lowering.steps import CKernel, KernelStep, LoweredProgram, StepInput
from mcu_det.converters.backends.compiled.target import Target
from mcu_det.converters.backends.compiled.thumb.function import AssembledFunction, FunctionBuilder
from mcu_det.converters.ir.integer_math import round_up

MAX_WEIGHT_SECTION_BYTES = 16 * 1024
"""Constants are split into sections that can be placed in different memories. Only a single blob exceeds this size."""

# Upper bounds for the C in templates/: code, stack, and the sizes of its table entries.
_DRIVER_CODE_BYTES, _C_KERNEL_CODE_BYTES = 1408, 768
_DRIVER_STACK_BYTES, _C_KERNEL_STACK_BYTES = 320, 256
_STEP_BYTES, _SOURCE_BYTES, _SPAN_BYTES, _CALL_BYTES = 72, 32, 8, 6
# What templates/long_convolution.c.j2 adds to those. Its stack also holds four more arrays of row pointers.
_LONG_DRIVER_CODE_BYTES, _LONG_DRIVER_STACK_BYTES, _RECORD_LAYOUT_BYTES = 1400, 64, 32


@functools.lru_cache(maxsize=1024)
def assemble_kernel(kernel: KernelGenerator, target: Target, is_unscheduled: bool = False) -> AssembledFunction:
    code = FunctionBuilder(target, is_unscheduled)
    kernel.generate_code(code)
    return code.assemble()


@dataclass(frozen=True)
class LinkedKernel:
    symbol: str
    assembly: AssembledFunction
    is_hot: bool


def link_kernels(
    program: LoweredProgram, name: str, target: Target, is_unscheduled: bool
) -> dict[KernelGenerator, LinkedKernel]:
    """Assemble each distinct kernel of `program`, and give it a symbol with the prefix `name`.

    `target.hot_kernel_bytes` of ITCM is filled greedily, by output bytes per code byte. Other kernels stay in flash.
    """
    output_bytes: Counter[KernelGenerator] = Counter()
    for step in program.steps:
        for kernel in (*(span.kernel for span in step.spans), step.kernel):
            if not isinstance(kernel, CKernel):
                output_bytes[kernel] += step.output.nbytes
    assemblies = {kernel: assemble_kernel(kernel, target, is_unscheduled) for kernel in output_bytes}
    hot_kernels, free_bytes = set(), target.hot_kernel_bytes
    for kernel in sorted(output_bytes, key=lambda kernel: assemblies[kernel].code_bytes / output_bytes[kernel]):
        if assemblies[kernel].code_bytes <= free_bytes:
            hot_kernels.add(kernel)
            free_bytes -= assemblies[kernel].code_bytes
    return {
        kernel: LinkedKernel(f"{name}_{kernel.label}_k{index}", assemblies[kernel], kernel in hot_kernels)
        for index, kernel in enumerate(output_bytes)
    }


def serialize_row_table(source: StepInput) -> bytes:
    return b"" if source.row_table is None else source.row_table.astype("<i2").tobytes()


def serialize_lookup_table(step: KernelStep) -> bytes:
    return b"" if step.lookup_table is None else step.lookup_table.tobytes()


class ConstantLocation(NamedTuple):
    section_index: int
    offset: int


class ConstantPool:
    """The distinct constant blobs of a program, word-aligned and in order of first use."""

    def __init__(self, program: LoweredProgram) -> None:
        self.locations: dict[bytes, ConstantLocation] = {}
        self.sections = [bytearray()]
        for step in program.steps:
            input_blobs = [
                blob for source in step.sources for blob in (source.feature_map.constant, serialize_row_table(source))
            ]
            for blob in (*input_blobs, serialize_lookup_table(step), step.parameters):
                if blob and blob not in self.locations:
                    self._append_blob(blob)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.sections))

    def _append_blob(self, blob: bytes) -> None:
        if self.sections[-1] and len(self.sections[-1]) + len(blob) > MAX_WEIGHT_SECTION_BYTES:
            self.sections.append(bytearray())
        self.locations[blob] = ConstantLocation(len(self.sections) - 1, len(self.sections[-1]))
        self.sections[-1] += blob.ljust(round_up(len(blob), 4), b"\0")


@dataclass(frozen=True)
class LinkedProgram:
    """A program with its kernels and constants. Sizes are upper bounds, which tests compare with built objects."""

    program: LoweredProgram
    kernels: dict[KernelGenerator, LinkedKernel]
    constants: ConstantPool

    @classmethod
    def from_program(
        cls, program: LoweredProgram, name: str, target: Target, is_unscheduled: bool = False
    ) -> LinkedProgram:
        """Link `program`. Unscheduled kernels serve to estimate the size."""
        return cls(program, link_kernels(program, name, target, is_unscheduled), ConstantPool(program))

    @property
    def c_kernels(self) -> list[CKernel]:
        return [c_kernel for c_kernel in CKernel if any(step.kernel is c_kernel for step in self.program.steps)]

    @property
    def max_input_rows(self) -> int:
        return max((sum(source.rows.kernel_size for source in step.sources) for step in self.program.steps), default=1)

    @property
    def _has_long_convolution(self) -> bool:
        return any(step.record_layout for step in self.program.steps)

    def get_code_bytes(self, hot_only: bool = False) -> int:
        kernel_bytes = sum(
            kernel.assembly.code_bytes for kernel in self.kernels.values() if kernel.is_hot or not hot_only
        )
        driver_bytes = _DRIVER_CODE_BYTES + _LONG_DRIVER_CODE_BYTES * self._has_long_convolution
        return kernel_bytes + driver_bytes + _C_KERNEL_CODE_BYTES * len(self.c_kernels)

    def get_schedule_bytes(self, call_count: int) -> int:
        """Return the size of the step, source, span and output tables, and of `call_count` call entries."""
        step_bytes = sum(
            _STEP_BYTES
            + _SOURCE_BYTES * len(step.sources)
            + _SPAN_BYTES * len(step.spans)
            + _RECORD_LAYOUT_BYTES * bool(step.record_layout)
            for step in self.program.steps
        )
        return step_bytes + _CALL_BYTES * call_count + 4 * len(self.program.outputs) + 16

    @property
    def stack_bytes(self) -> int:
        kernel_stack_bytes = max(
            [_C_KERNEL_STACK_BYTES, *(kernel.assembly.stack_bytes for kernel in self.kernels.values())]
        )
        long_driver_bytes = (_LONG_DRIVER_STACK_BYTES + 16 * self.max_input_rows) * self._has_long_convolution
        return _DRIVER_STACK_BYTES + 4 * self.max_input_rows + long_driver_bytes + kernel_stack_bytes
