"""The dependency graph of one basic block. Sets of instructions are bit masks over their indices in the block."""

from collections import defaultdict
from typing import NamedTuple

from mcu_det.converters.backends.compiled.thumb.instructions import MemoryWord, VirtualInstruction, VirtualRegister
from mcu_det.converters.backends.compiled.timing import InstructionClass, OperandRole, TimingTable

type _Location = VirtualRegister | MemoryWord

_MAX_LATENCY = 3
_PATH_LENGTH_WEIGHT = 0.2
_UNKNOWN_BANK = -1


class DependencyNode(NamedTuple):
    """What the schedule of an instruction depends on. It names no register or offset, so equal blocks compare equal."""

    instruction_class: InstructionClass
    predecessor_masks: tuple[int, ...]
    """Entry i holds the instructions that must issue at least i + 1 cycles earlier."""
    allocated_count: int
    """1 if its result takes a register, else 0."""
    reader_masks: tuple[int, ...]
    """For each temporary that it reads, all instructions that read it."""
    bank: int
    """Two loads provably access different TCM banks if their values differ in bit 0 only."""
    urgency: float
    """An estimate of the cycles from its issue to the end of the block."""


def build_dependency_graph(block: list[VirtualInstruction], timing: TimingTable) -> tuple[DependencyNode, ...]:
    """Return one node per instruction, with the dependencies through registers and memory words.

    A read follows the write by the producer's latency. A write follows earlier reads and writes by one cycle. Byte and
    halfword stores keep their order, at the distance that the core sustains.
    """
    writers: dict[_Location, int] = {}
    readers: defaultdict[_Location, list[int]] = defaultdict(list)
    reader_masks: defaultdict[VirtualRegister, int] = defaultdict(int)
    edges: list[tuple[int, int, int]] = []  # predecessor, successor, cycles
    narrow_stores: list[int] = []
    for index, instruction in enumerate(block):
        reads: list[tuple[_Location, OperandRole]] = [*zip(instruction.sources, instruction.operand_roles, strict=True)]
        written: _Location | None = instruction.result
        if instruction.instruction_class is InstructionClass.STORE:
            written = instruction.memory_word
        elif instruction.memory_word:
            reads.append((instruction.memory_word, OperandRole.EARLY))
        for location, role in reads:
            if (writer := writers.get(location)) is not None:
                edges.append((writer, index, timing.latencies[block[writer].instruction_class][role] or 1))
            readers[location].append(index)
        if instruction.text.startswith(("strb", "strh")):
            if count := len(narrow_stores):
                distance = int(count * timing.narrow_store_cycles) - int((count - 1) * timing.narrow_store_cycles)
                edges.append((narrow_stores[-1], index, distance))
            narrow_stores.append(index)
        if written:
            edges += [(earlier, index, 1) for earlier in readers.pop(written, ()) if earlier != index]
            if written in writers:
                edges.append((writers[written], index, 1))
            writers[written] = index
        for source in instruction.sources:
            reader_masks[source] |= 1 << index

    # Both are longest paths to the end of the block. The second also has all later instructions, at two per cycle.
    path_lengths, remaining_cycles = [0] * len(block), [(len(block) - index) / 2 for index in range(len(block))]
    predecessor_masks = [[0] * _MAX_LATENCY for _ in block]
    for predecessor, successor, cycles in reversed(edges):
        predecessor_masks[successor][cycles - 1] |= 1 << predecessor
        path_lengths[predecessor] = max(path_lengths[predecessor], path_lengths[successor] + cycles)
        remaining_cycles[predecessor] = max(remaining_cycles[predecessor], remaining_cycles[successor] + cycles)
    base_ids: dict[VirtualRegister, int] = {}
    return tuple(
        DependencyNode(
            instruction.instruction_class,
            tuple(predecessor_masks[index]),
            int(instruction.result is not None and not instruction.result.register),
            tuple(reader_masks[source] for source in dict.fromkeys(instruction.sources) if not source.register),
            2 * base_ids.setdefault(bank[0], len(base_ids)) + bank[1] // 4
            if (bank := instruction.bank)
            else _UNKNOWN_BANK,
            remaining_cycles[index] + _PATH_LENGTH_WEIGHT * path_lengths[index],
        )
        for index, instruction in enumerate(block)
    )
