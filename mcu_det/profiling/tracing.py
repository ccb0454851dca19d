"""Records the basic blocks that one call executes, and the memory accesses of a few executions of each block.

A hook on every access would take minutes. Instead, a second core that shares the memory replays the sampled executions.
"""

from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import unicorn
from numpy.typing import NDArray
from unicorn.unicorn_py3.unicorn import UcError

from mcu_det.profiling.disassembly import DecodedInstruction, disassemble_block
from mcu_det.profiling.emulator import Emulator

type IndexArray = NDArray[np.intp]

_FIRST_SAMPLE_INTERVAL = 3
_SAMPLE_INTERVAL_GROWTH = 3.3  # not an integer, so that the samples do not alias with a loop period


class MemoryAccess(NamedTuple):
    instruction_index: int
    address: int
    size: int
    is_store: bool


@dataclass
class BasicBlock:
    address: int
    end_address: int
    instructions: list[DecodedInstruction]
    instruction_indices: dict[int, int]
    """Index into `instructions`, by instruction address."""
    samples: list[list[MemoryAccess]] = field(default_factory=list)


@dataclass(frozen=True)
class Trace:
    blocks: list[BasicBlock]
    order: NDArray[np.int32]
    """Indices into `blocks`, in execution order."""

    @cached_property
    def edges(self) -> tuple[IndexArray, NDArray[np.int32]]:
        """The distinct (block, successor) pairs, and the index of the pair for each transition in `order`."""
        block_count = len(self.blocks)
        pairs = self.order[:-1] * np.int64(block_count) + self.order[1:]
        distinct = np.unique(pairs)  # `return_inverse` takes three times the memory
        return np.column_stack(np.divmod(distinct, block_count)), np.searchsorted(distinct, pairs).astype(np.int32)

    def find_visits(self, address: int) -> IndexArray:
        """Return the indices into `order` at which the block that starts at `address` was executed."""
        return np.flatnonzero(self.order == self._block_indices.get(address, -1))

    @cached_property
    def _block_indices(self) -> dict[int, int]:
        return {block.address: index for index, block in enumerate(self.blocks)}

    @property
    def instruction_count(self) -> int:
        return int(np.array([len(block.instructions) for block in self.blocks])[self.order].sum())


def trace_call(emulator: Emulator, function: str) -> Trace:
    """Call `function` and return its trace. Each block is sampled at geometrically growing intervals."""
    replayer = _BlockReplayer(emulator)
    addresses = array("I")
    blocks: dict[int, BasicBlock] = {}
    visits_until_sample: dict[int, int] = {}

    def on_block_entry(_core: object, address: int, size: int, _data: None) -> None:
        addresses.append(address)
        if remaining_visits := visits_until_sample.get(address):
            visits_until_sample[address] = remaining_visits - 1
            return
        if block := blocks.get(address):
            replayer.sample_accesses(block)
        else:
            listing = disassemble_block(emulator.read_memory(address, size))
            instruction_indices = {
                address + offset: instruction_index for instruction_index, offset in enumerate(listing)
            }
            block = blocks[address] = BasicBlock(address, address + size, list(listing.values()), instruction_indices)
        visits_until_sample[address] = int(_FIRST_SAMPLE_INTERVAL * _SAMPLE_INTERVAL_GROWTH ** len(block.samples)) - 1

    with emulator.install_hook(unicorn.UC_HOOK_BLOCK, on_block_entry):
        emulator.call_function(function)
    starts = sorted(blocks)
    order = np.searchsorted(np.array(starts, np.uint32), np.asarray(addresses)).astype(np.int32)
    return Trace([blocks[start] for start in starts], order)


class _BlockReplayer:
    def __init__(self, emulator: Emulator) -> None:
        self._emulator, self._replay_core = emulator, emulator.create_core()
        self._replay_core.hook_add(unicorn.UC_HOOK_BLOCK, self._on_block_entry)
        self._replay_core.hook_add(unicorn.UC_HOOK_CODE, self._on_instruction)
        self._replay_core.hook_add(unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE, self._on_memory_access)
        self._address = self._entered_block_count = 0
        # (instruction address, data address, size, bytes that a store overwrote)
        self._accesses: list[tuple[int, int, int, bytes]] = []

    def sample_accesses(self, block: BasicBlock) -> None:
        """Replay `block`, which the main core is about to execute, record its accesses, and undo its stores."""
        self._entered_block_count, self._accesses = 0, []
        self._replay_core.context_restore(self._emulator.core.context_save())
        # A basic block that starts inside an IT block may execute instructions that the main core skips, and fault.
        with suppress(UcError):
            self._replay_core.emu_start(block.address | 1, 0)
        for _, address, _, overwritten_bytes in reversed(self._accesses):
            if overwritten_bytes:
                self._emulator.write_memory(address, overwritten_bytes)
        block.samples.append(
            [
                MemoryAccess(block.instruction_indices[instruction_address], address, size, bool(overwritten_bytes))
                for instruction_address, address, size, overwritten_bytes in self._accesses
                if instruction_address
            ]
        )

    def _on_block_entry(self, _replay_core: object, _address: int, _size: int, _data: None) -> None:
        self._entered_block_count += 1
        if self._entered_block_count > 1:
            self._replay_core.emu_stop()

    def _on_instruction(self, _replay_core: object, address: int, _size: int, _data: None) -> None:
        self._address = address if self._entered_block_count == 1 else 0  # Unicorn does not stop inside an IT block

    def _on_memory_access(
        self, _replay_core: object, access: int, address: int, size: int, _value: int, _data: None
    ) -> None:
        overwritten_bytes = self._emulator.read_memory(address, size) if access == unicorn.UC_MEM_WRITE else b""
        self._accesses.append((self._address, address, size, overwritten_bytes))
