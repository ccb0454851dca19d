"""Scheduling of one basic block for an in-order core that issues up to two instructions per cycle, by beam search.

A partial schedule advances by one cycle at a time: by two instructions, one, or a stall. Its score is the sum of
2^(urgency / 4) over its instructions, so that the most urgent pending instruction dominates the comparison. After each
cycle the search keeps the partial schedules with the highest scores. A beam of width 1 is list scheduling.
Sets of instructions are bit masks over their indices in program order.

Invariant: the pending instructions, in program order, fit the free registers. The kernel generator establishes it, and
an instruction is hoisted only if it still holds afterwards, so the register allocator never has to spill.
"""

import functools
from dataclasses import dataclass
from itertools import accumulate, combinations
from operator import itemgetter
from typing import NamedTuple

from mcu_det.converters.backends.compiled.thumb.dependencies import DependencyNode, build_dependency_graph
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualInstruction
from mcu_det.converters.backends.compiled.thumb.registers import find_live_in_values, rematerialize_values
from mcu_det.converters.backends.compiled.timing import LOAD_CLASSES, InstructionClass, OperandRole, TimingTable

type _Graph = tuple[DependencyNode, ...]
type _IssueGroup = tuple[int, ...]


_RESERVED_REGISTER_COUNTS = (1, 0)
"""Registers to withhold from rematerialized values, so that the scheduler can overlap independent instructions."""
_LOOKAHEAD = 14  # pending instructions that are candidates in each cycle
_BEAM_WIDTH = 4
_URGENCY_CYCLES_PER_DOUBLING = 4


@dataclass(slots=True)
class _Candidate:
    """A pending instruction whose operands are ready."""

    window_index: int
    block_index: int
    instruction_class: InstructionClass
    is_load: bool
    bank: int
    live_count_change: int
    """If it issues now. Hoisting it adds at most this to the live value count at the instructions that it passes."""
    priority: int


class _PartialSchedule(NamedTuple):
    score: int
    order: tuple[int, ...]
    window: list[int]
    """The first pending instructions."""
    pending_masks: tuple[int, int, int]
    """The pending instructions now, one cycle earlier, and two cycles earlier."""
    live_count: int


def schedule_block(
    block: list[VirtualInstruction], register_count: int, timing: TimingTable
) -> list[VirtualInstruction]:
    """Return the shortest schedule found for `block`, with its rematerialization sequences inserted."""
    schedules, live_in_count = [], len(find_live_in_values(block))
    for reserved_count in _RESERVED_REGISTER_COUNTS:
        expanded_block = rematerialize_values(block, register_count - reserved_count)
        graph = build_dependency_graph(expanded_block, timing)
        order, cycle_count = _search_schedule(graph, live_in_count, register_count, timing)
        schedules.append(([expanded_block[index] for index in order], cycle_count))
        shared_slot_count = sum(node.instruction_class in timing.shared_slot_classes for node in graph)
        min_cycle_count = max(shared_slot_count, len(order) / (2 if timing.dual_issue_pairs else 1))
        if cycle_count <= 1.03 * min_cycle_count + 3:  # close enough to the lower bound
            break
    return min(schedules, key=itemgetter(1))[0]


@functools.lru_cache(maxsize=4096)  # blocks that differ only in their offsets and constants have equal graphs
def _search_schedule(
    graph: _Graph, live_in_count: int, register_count: int, timing: TimingTable
) -> tuple[tuple[int, ...], int]:
    """Return the indices of `graph` in issue order, and the length of the schedule in cycles."""
    return _BeamSearch(graph, register_count, timing).find_schedule(live_in_count)


@functools.cache
def _get_in_order_pairs(timing: TimingTable) -> set[tuple[InstructionClass, InstructionClass]]:
    """Return the dual-issue pairs that also write back in program order.

    LLVM's model of the core requires that order. It costs nothing, because most pairs can be swapped.
    """
    has_late_writeback = {
        instruction_class: instruction_class is InstructionClass.STORE or latencies[OperandRole.ALU_INPUT] > 1
        for instruction_class, latencies in timing.latencies.items()
    }
    return {
        (older, younger)
        for older, younger in timing.dual_issue_pairs
        if has_late_writeback[older] <= has_late_writeback[younger]
    }


class _BeamSearch:
    def __init__(self, graph: _Graph, register_count: int, timing: TimingTable) -> None:
        self._graph, self._register_count, self._groups_loads = graph, register_count, timing.load_setup_cycles > 0
        self._dual_issue_pairs = _get_in_order_pairs(timing)
        # Integers, because the priorities of a long block span more bits than a float has.
        exponents = (divmod(node.urgency / _URGENCY_CYCLES_PER_DOUBLING, 1) for node in graph)
        self._priorities = [int(256 * 2**fraction) << int(whole) for whole, fraction in exponents]

    def find_schedule(self, live_in_count: int) -> tuple[tuple[int, ...], int]:
        all_pending = (1 << len(self._graph)) - 1
        window = list(range(min(_LOOKAHEAD, len(self._graph))))
        beam, cycle = [_PartialSchedule(0, (), window, (all_pending,) * 3, live_in_count)], 0
        while not (finished := [schedule for schedule in beam if not schedule.window]):
            candidates = [(score, schedule, group) for schedule in beam for score, group in self._list_groups(schedule)]
            candidates.sort(key=itemgetter(0), reverse=True)
            successors: dict[int, _PartialSchedule] = {}
            for score, schedule, group in candidates:
                pending = schedule.pending_masks[0] - sum([1 << index for index in group])
                if pending not in successors:
                    successors[pending] = self._issue_group(schedule, group, score)
                    if len(successors) == _BEAM_WIDTH:
                        break
            beam, cycle = list(successors.values()), cycle + 1
        return finished[0].order, cycle

    def _list_groups(self, schedule: _PartialSchedule) -> list[tuple[int, _IssueGroup]]:
        """Return each group of instructions that `schedule` can issue next, with the resulting score."""
        candidates, live_counts = self._list_candidates(schedule)
        limit, peaks = self._register_count, list(accumulate(live_counts, max))
        assert live_counts[1] <= limit, f"the block needs more than the {limit} free registers"
        singles = [single for single in candidates if peaks[single.window_index] + single.live_count_change <= limit]
        if self._groups_loads:  # continue a run of loads, and otherwise postpone loads so that they form one
            follows_load = bool(schedule.order) and self._graph[schedule.order[-1]].instruction_class in LOAD_CLASSES
            singles = [single for single in singles if single.is_load == follows_load] or singles
        groups: list[tuple[int, _IssueGroup]] = [
            (schedule.score + single.priority, (single.block_index,)) for single in singles
        ]
        pairs, free_count = self._dual_issue_pairs, limit - live_counts[0]
        for first, second in combinations(candidates, 2):
            if first.live_count_change <= free_count and (first.instruction_class, second.instruction_class) in pairs:
                group = first.block_index, second.block_index
            elif (
                second.live_count_change <= free_count and (second.instruction_class, first.instruction_class) in pairs
            ):
                group = second.block_index, first.block_index
            else:
                continue
            # Two loads pair only if they provably access different banks.
            if first.is_load and second.is_load and first.bank ^ second.bank != 1:
                continue
            max_live_count = limit - second.live_count_change  # at each instruction that the second passes
            if (
                peaks[first.window_index] + first.live_count_change <= max_live_count
                and max(live_counts[first.window_index + 1 : second.window_index + 1]) <= max_live_count
            ):
                groups.append((schedule.score + first.priority + second.priority, group))
        return groups or [(schedule.score, ())]

    def _list_candidates(self, schedule: _PartialSchedule) -> tuple[list[_Candidate], list[int]]:
        """Return the ready instructions, and the live value count after each prefix of the window in program order."""
        pending, pending_before, pending_earlier = schedule.pending_masks
        candidates, live_counts, remaining = [], [live_count := schedule.live_count], pending
        for window_index, index in enumerate(schedule.window):
            instruction_class, (first, second, third), change, reader_masks, bank, _ = self._graph[index]
            bit = 1 << index
            remaining -= bit
            live_count += change
            for readers in reader_masks:
                if not readers & remaining:
                    live_count -= 1
                    change -= readers & pending == bit
            live_counts.append(live_count)
            if not (first & pending or second & pending_before or third & pending_earlier):
                is_load, priority = instruction_class in LOAD_CLASSES, self._priorities[index]
                candidates.append(_Candidate(window_index, index, instruction_class, is_load, bank, change, priority))
        return candidates, live_counts

    def _issue_group(self, schedule: _PartialSchedule, group: _IssueGroup, score: int) -> _PartialSchedule:
        _, order, window, (pending, *earlier_masks), live_count = schedule
        history = pending, earlier_masks[0]
        next_index = len(order) + len(window)
        window = [*window, *range(next_index, min(next_index + len(group), len(self._graph)))]
        for index in group:
            node = self._graph[index]
            window.remove(index)
            pending -= 1 << index
            live_count += node.allocated_count - sum([not readers & pending for readers in node.reader_masks])
        return _PartialSchedule(score, order + group, window, (pending, *history), live_count)
