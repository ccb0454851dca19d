"""Assigns every buffer a static offset in the fast region, or in the bulk region if the fast one overflows.

1. Lifetimes are measured in cascades. Two buffers may share bytes only if their lifetimes are disjoint, except for the
   `InputAlias` pair, whose offsets are pinned.
2. First-fit allocation runs for one order of the buffers after another, until the result is no larger than the peak of
   live bytes, and the smallest result is kept. The first order is by size; the others come from `_stack_buffers`.
3. While that exceeds `fast_bytes`, the largest buffers of the overflowing cascades move to the bulk region.
4. Scratch buffers grow into the gaps that remain.
"""

import heapq
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from mcu_det.converters.backends.compiled.lowering.steps import ALIGNMENT, FeatureMap, LoweredProgram
from mcu_det.converters.backends.compiled.planning.cascades import Cascade
from mcu_det.converters.ir.integer_math import divide_up, round_up

REGIONS = ("fast", "bulk")
"""The arena's two linker sections, meant for DTCM and OCRAM."""

_MAX_ORDER_COUNT, _MAX_ORDERED_BUFFER_COUNT = 40, 8000  # the second bounds the time for deep networks
_TOLERATED_FRAGMENTATION = 1.005


@dataclass(frozen=True)
class ArenaBuffer:
    name: str
    nbytes: int
    lifetime: range
    """Indices of the cascades during which the buffer is live."""
    row_count: int = 0
    """Less than the height of the feature map for a ring buffer, and 0 for scratch."""
    region: str = "fast"
    offset: int = 0


type BufferKey = FeatureMap | int
"""A feature map, or the index of a cascade for its scratch buffer."""


@dataclass(frozen=True)
class MemoryPlan:
    cascades: list[Cascade]
    buffers: dict[BufferKey, ArenaBuffer]

    def get_region_bytes(self, region: str) -> int:
        return max(
            (buffer.offset + buffer.nbytes for buffer in self.buffers.values() if buffer.region == region), default=0
        )


def plan_memory(program: LoweredProgram, cascades: list[Cascade], fast_bytes: int) -> MemoryPlan:
    fast_buffers, bulk_buffers = _create_buffers(program, cascades), dict[BufferKey, ArenaBuffer]()
    pinned_offsets: dict[BufferKey, int] = {}
    if cascades and (input_alias := cascades[0].input_alias):
        pinned_offsets = {input_alias.feature_map: 0, program.input: input_alias.input_offset}
    while _get_extent(packed := _pack_buffers(fast_buffers, pinned_offsets)) > fast_bytes:
        evicted = _select_evictions(packed, fast_bytes)
        bulk_buffers |= {key: replace(fast_buffers.pop(key), region="bulk") for key in packed if key in evicted}
    return MemoryPlan(
        cascades, _enlarge_scratch_buffers(packed, cascades) | _pack_buffers(bulk_buffers, pinned_offsets)
    )


def _enlarge_scratch_buffers(
    packed: dict[BufferKey, ArenaBuffer], cascades: list[Cascade]
) -> dict[BufferKey, ArenaBuffer]:
    """Move each cascade's scratch buffer to its largest gap and enlarge it, which reduces the number of passes."""
    extent = _get_extent(packed)
    occupied: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for key, buffer in packed.items():
        for index in buffer.lifetime if isinstance(key, FeatureMap) else ():
            occupied[index].append((buffer.offset, buffer.offset + buffer.nbytes))
    enlarged = dict(packed)
    for index, cascade in enumerate(cascades):
        if index in packed:
            size, offset = max((end - start, start) for start, end in _iterate_gaps(occupied[index], extent))
            size = min(size, round_up(cascade.max_useful_scratch_bytes, ALIGNMENT))
            enlarged[index] = replace(packed[index], offset=offset, nbytes=size)
    return enlarged


def _iterate_gaps(occupied: Iterable[tuple[int, int]], limit: int) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) gaps between the `occupied` intervals up to `limit`. A gap may have end <= start."""
    gap_start = 0
    for start, end in sorted(occupied):
        yield gap_start, start
        gap_start = max(gap_start, end)
    yield gap_start, limit


def _select_evictions(packed: dict[BufferKey, ArenaBuffer], fast_bytes: int) -> set[BufferKey]:
    """Select the largest buffer of each overflowing cascade, if it exceeds half the size of the largest of them.

    Large buffers are whole feature maps, which have far fewer accesses per byte than ring buffers.
    """
    overflowing = {
        cascade
        for buffer in packed.values()
        if buffer.offset + buffer.nbytes > fast_bytes
        for cascade in buffer.lifetime
    }
    largest: dict[int, BufferKey] = {}
    for key, buffer in sorted(packed.items(), key=lambda item: item[1].nbytes):
        largest |= dict.fromkeys(overflowing.intersection(buffer.lifetime), key)
    threshold = max(packed[key].nbytes for key in largest.values()) // 2
    return {key for key in largest.values() if packed[key].nbytes > threshold}


def _create_buffers(program: LoweredProgram, cascades: list[Cascade]) -> dict[BufferKey, ArenaBuffer]:
    first_write, last_read = {program.input: 0}, dict[FeatureMap, int]()
    ring_rows: dict[FeatureMap, int] = {}
    buffers: dict[BufferKey, ArenaBuffer] = {}
    for index, cascade in enumerate(cascades):
        ring_rows |= cascade.ring_rows
        for step in program.steps[cascade.steps.start : cascade.steps.stop]:
            first_write[step.output] = index
            last_read |= dict.fromkeys((source.feature_map for source in step.sources), index)
        buffers[index] = ArenaBuffer("scratch", round_up(cascade.scratch_bytes, ALIGNMENT), range(index, index + 1))
    last_read |= dict.fromkeys(program.outputs, len(cascades))
    for feature_map, first in first_write.items():
        rows = ring_rows.get(feature_map, feature_map.height)
        lifetime = range(first, last_read.get(feature_map, first) + 1)
        buffers[feature_map] = ArenaBuffer(
            feature_map.name, round_up(rows * feature_map.row_bytes, ALIGNMENT), lifetime, rows
        )
    return buffers


def _pack_buffers(
    buffers: dict[BufferKey, ArenaBuffer], pinned_offsets: dict[BufferKey, int]
) -> dict[BufferKey, ArenaBuffer]:
    """Return the smallest allocation found. `pinned_offsets` applies only if all its keys are in `buffers`."""
    pinned_offsets = pinned_offsets if all(key in buffers for key in pinned_offsets) else {}
    pinned = {key: replace(buffers[key], offset=offset) for key, offset in pinned_offsets.items()}
    live_bytes: Counter[int] = Counter()
    for buffer in buffers.values():
        live_bytes.update(dict.fromkeys(buffer.lifetime, buffer.nbytes))
    # A buffer is hard to place if it is live for long, and while much else is.
    priorities = {
        key: max(live_bytes[cascade] for cascade in buffer.lifetime) * len(buffer.lifetime) ** 0.3
        for key, buffer in buffers.items()
        if key not in pinned
    }
    best = _allocate_first_fit(buffers, pinned, sorted(priorities, key=lambda key: -buffers[key].nbytes))
    live_bytes[0] -= sum(buffer.nbytes for buffer in pinned.values()) - _get_extent(pinned)
    rng = random.Random(0)
    for _ in range(min(_MAX_ORDER_COUNT, divide_up(_MAX_ORDERED_BUFFER_COUNT, len(buffers) + 1))):
        if _get_extent(best) <= _TOLERATED_FRAGMENTATION * max(live_bytes.values()):
            break
        perturbed = {key: priority * rng.uniform(0.7, 1) for key, priority in priorities.items()}
        order = _stack_buffers(buffers, pinned, sorted(perturbed, key=perturbed.__getitem__, reverse=True))
        best = min(best, _allocate_first_fit(buffers, pinned, order), key=_get_extent)
    return best


def _stack_buffers(
    buffers: dict[BufferKey, ArenaBuffer], pinned: dict[BufferKey, ArenaBuffer], keys: list[BufferKey]
) -> Iterator[BufferKey]:
    """Stack the buffers of `keys` on `pinned`, and yield each in turn: the one that lies lowest, or the first such.

    The height of a cascade is the end of its topmost buffer, and a buffer lies on the greatest height in its lifetime.
    Heights only grow, so the offset in a heap entry is a lower bound, which is updated when the entry is popped.
    """
    heights: defaultdict[int, int] = defaultdict(int)
    for buffer in sorted(pinned.values(), key=lambda buffer: buffer.offset + buffer.nbytes):
        heights |= dict.fromkeys(buffer.lifetime, buffer.offset + buffer.nbytes)
    heap = [(0, index) for index in range(len(keys))]
    while heap:
        min_offset, index = heapq.heappop(heap)
        buffer = buffers[keys[index]]
        if (offset := max(heights[cascade] for cascade in buffer.lifetime)) > min_offset:
            heapq.heappush(heap, (offset, index))
        else:
            heights |= dict.fromkeys(buffer.lifetime, offset + buffer.nbytes)
            yield keys[index]


def _get_extent(buffers: dict[BufferKey, ArenaBuffer]) -> int:
    return max((buffer.offset + buffer.nbytes for buffer in buffers.values()), default=0)


def _allocate_first_fit(
    buffers: dict[BufferKey, ArenaBuffer], pinned: dict[BufferKey, ArenaBuffer], order: Iterable[BufferKey]
) -> dict[BufferKey, ArenaBuffer]:
    """Give each buffer of `order`, which lists all but the `pinned` ones, the lowest free offset."""
    occupied: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    allocated = buffers | pinned
    for key in (*pinned, *order):
        buffer = allocated[key]
        if key not in pinned:
            gaps = _iterate_gaps({span for cascade in buffer.lifetime for span in occupied[cascade]}, sys.maxsize)
            offset = next(start for start, end in gaps if end - start >= buffer.nbytes)
            buffer = allocated[key] = replace(buffer, offset=offset)
        for cascade in buffer.lifetime:
            occupied[cascade].append((buffer.offset, buffer.offset + buffer.nbytes))
    return allocated
