"""Instruction classes and the type of a core's timing table. The values for each core are in `target.py`."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum


class InstructionClass(IntEnum):
    """Instructions that share their latencies and dual-issue rules."""

    ALU = 0
    SHIFT = 1  # a shift, or an ALU instruction with a shifted operand
    DSP = 2
    SHIFTING_DSP = 3
    SATURATING_DSP = 4
    SATURATE = 5
    MULTIPLY = 6
    LOAD = 7
    NARROW_LOAD = 8  # byte or halfword
    STORE = 9
    SINGLE_ISSUE = 10  # multi-word transfers and integer division
    BRANCH = 11
    FLOAT = 12


class OperandRole(IntEnum):
    """How an instruction uses a source operand, which determines the pipeline stage that reads it."""

    ALU_INPUT = 0
    MULTIPLICAND = 1
    ACCUMULATOR = 2
    EARLY = 3  # an address, a shifted operand, or the last operand of `EARLY_OPERAND_CLASSES`
    STORE_DATA = 4


@dataclass(frozen=True, eq=False)
class TimingTable:
    """Issue rules and latencies of an in-order core, in cycles. Compared and hashed by identity."""

    latencies: Mapping[InstructionClass, tuple[int, ...]]
    """Cycles from a producer's issue to its consumer's, by producer class, then indexed by `OperandRole`."""
    dual_issue_pairs: frozenset[tuple[InstructionClass, InstructionClass]]
    """The (older, younger) classes that can issue in one cycle; empty for a single-issue core.

    Two loads also need different TCM banks, that is, addresses that differ in bit 2.
    """
    shared_slot_classes: frozenset[InstructionClass]
    """Classes that compete for one issue slot. The scheduler fills that slot first."""
    blocking_cycles: Mapping[str, int]
    """Total cycles of the instructions that stall the pipeline, by mnemonic."""
    transfer_words_per_cycle: int
    """Throughput of multi-word loads and stores."""
    mispredict_cycles: int
    unaligned_cycles: int
    store_to_load_cycles: int
    """Minimum distance from a store's issue to that of a load from the same word."""
    narrow_store_cycles: float
    """Sustained distance between consecutive byte or halfword stores."""
    load_setup_cycles: int = 0
    """Extra cycles of a multi-word transfer, and of the first of a run of consecutive single loads."""
    taken_branch_cycles: int = 0
    """Pipeline refill after each taken branch, on a core without branch prediction."""
    address_stall_cycles: int = 0
    """Delay of a load or store whose address the preceding instruction produced, beyond `latencies`."""


_MNEMONICS = {
    InstructionClass.SHIFT: "asr lsl lsr ror",
    InstructionClass.DSP: "clz sadd16 sel shsub8 ssub16 sxtb sxtb16 sxth uadd8 uadd16 usub8 usub16 uxtb uxtb16 uxth",
    InstructionClass.SHIFTING_DSP: "bfc bfi pkhbt pkhtb rbit rev rev16 sbfx sxtab sxtab16 sxtah ubfx uxtab uxtab16 "
    "uxtah",
    InstructionClass.SATURATING_DSP: "qadd qsub uqadd8 uqsub8",
    InstructionClass.SATURATE: "ssat ssat16 usat usat16",
    InstructionClass.MULTIPLY: "mla mls mul smlabb smlabt smlad smlal smlatb smlatt smmla smmlar smmul smmulr smuad "
    "smulbb smull umlal umull",
    InstructionClass.LOAD: "ldr vldr",
    InstructionClass.NARROW_LOAD: "ldrb ldrh ldrsb ldrsh",
    InstructionClass.STORE: "str strb strh vstr",
    InstructionClass.SINGLE_ISSUE: "ldm ldmdb ldrd pop push sdiv stm stmdb strd udiv vldmia vpop vpush vstmia",
    InstructionClass.BRANCH: "b bl blx bx cbnz cbz tbb tbh",
    InstructionClass.FLOAT: "vadd vcvt vdiv vfma vfms vmla vmls vmul vsqrt vsub",
}
INSTRUCTION_CLASSES = {
    mnemonic: instruction_class for instruction_class, names in _MNEMONICS.items() for mnemonic in names.split()
}
LOAD_CLASSES = frozenset({InstructionClass.LOAD, InstructionClass.NARROW_LOAD})
EARLY_OPERAND_CLASSES = frozenset({InstructionClass.SHIFTING_DSP, InstructionClass.SATURATE})
"""Classes whose last register operand passes through the shifter, even if the instruction names no shift."""


def get_instruction_class(mnemonic: str, has_shifted_operand: bool = False) -> InstructionClass:
    """Classify `mnemonic`, given without its condition, flag and width suffixes."""
    return INSTRUCTION_CLASSES.get(mnemonic, InstructionClass.SHIFT if has_shifted_operand else InstructionClass.ALU)
