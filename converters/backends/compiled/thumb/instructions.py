"""Instructions on virtual registers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mcu_det.converters.backends.compiled.timing import InstructionClass, OperandRole


@dataclass(eq=False, slots=True)
class VirtualRegister:
    """A 32-bit value, of one of three kinds.

    - A variable has a physical `register`. It is live across blocks and may be assigned repeatedly.
    - A rematerializable value has a `rematerialization_sequence`, which computes it before its first use and again
      after each eviction.
    - A temporary has neither. It is assigned once and is local to one block.
    """

    register: str | None = None
    rematerialization_sequence: tuple[VirtualInstruction, ...] = ()


type MemoryWord = tuple[VirtualRegister, int]
"""A base register and an offset."""


class ShiftedOperand(NamedTuple):
    value: VirtualRegister
    shift: str
    amount: int


@dataclass(eq=False, slots=True)
class VirtualInstruction:
    text: str
    """Format string: `{0}` is the result register and `{1}`, `{2}`, ... are the source registers."""
    instruction_class: InstructionClass
    result: VirtualRegister | None
    sources: tuple[VirtualRegister, ...] = ()
    operand_roles: tuple[OperandRole, ...] = ()
    memory_word: MemoryWord | None = None
    """Set for a word access at a variable plus a constant. Accesses with equal values keep their order; a block must
    not read any other memory that it writes."""
    bank: tuple[VirtualRegister, int] | None = field(default=None, repr=False)
    """For a load whose offset is a multiple of 4: the base register and bit 2 of the offset (the TCM bank)."""

    def rename_registers(self, replacements: dict[VirtualRegister, VirtualRegister]) -> VirtualInstruction:
        result = replacements.get(self.result, self.result) if self.result else None
        sources = tuple(replacements.get(source, source) for source in self.sources)
        return VirtualInstruction(
            self.text, self.instruction_class, result, sources, self.operand_roles, self.memory_word, self.bank
        )
