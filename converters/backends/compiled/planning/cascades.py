"""Schedules a cascade, a run of steps interleaved stripe by stripe, and sizes its ring buffers.

No row is computed twice. A feature map that is written and last read within the cascade is a ring buffer of R rows,
with row y at index y % R. All other feature maps are stored whole.

Every call has a virtual time. Calls run in order of time, and in step order at equal times. Call k of a step with H
output rows computes rows [start(k), end(k)) at

    time(k) = end(k) / H - lead                                                                   (1)

so all steps advance through their outputs at the same relative rate. `lead` is constant per step, and 0 if no step of
the cascade reads its output. Otherwise let j range over the calls of its consumers, let j read rows low(j) to high(j),
and let k(y) be the call that writes row y:

    lead = max over j of  end(k(high(j))) / H - time(j)                                           (2)

This is the smallest lead with which every row is written before it is read. With written(t) the end row of the last
call at or before time t, the ring buffer has

    R = max(rows per call, max over j of  written(time(j)) - low(j))                              (3)

Invariant: when j runs, the ring holds rows written(time(j)) - R to written(time(j)) - 1, and by (2) and (3) these
include low(j) to high(j). `plan_check` verifies this independently. A step's schedule depends only on later steps, so
extending a cascade backward by one step leaves the rest unchanged.

Example: step A writes 8 rows, one per call. Step B has a 3x3 window with stride 2, and writes 4 rows. Times are in
units of 1/8.

    j, a row of B             0      1      2      3
    time(j)                   2      4      6      8
    low(j) to high(j)         0-2    2-4    4-6    6-7
    end(k(high)) - time(j)    1      1      1      0      lead = 1, so A writes row y at time y
    written(time(j))          3      5      7      8
    written - low(j)          3      3      3      2      R = 3

The calls are A[0:3] B[0:1] A[3:5] B[1:2] A[5:7] B[2:3] A[7:8] B[3:4].
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcu_det.converters.backends.compiled.lowering.steps import (
    ALIGNMENT,
    FeatureMap,
    KernelStep,
    LoweredProgram,
    StepInput,
)
from mcu_det.converters.backends.compiled.target import Target
from mcu_det.converters.ir.fixed_point import Int64Array
from mcu_det.converters.ir.integer_math import divide_up, round_up

_MAX_CASCADE_STEPS = 48
_MAX_CANDIDATE_COUNT = 12_000  # per stripe config; bounds planning time by shortening the cascades of deep networks
_FRAME_TICKS = 2**40  # the duration of a cascade on the virtual time axis
_WEIGHT_CACHE_FRACTION = 0.75  # of the data cache: the weights that stay cached between calls
_CALL_CYCLES = 60


class StripeConfig(NamedTuple):
    row_count: int | None
    """Output rows per call of a narrow convolution; other steps compute one. None: a single step in a single call."""
    im2col_bytes: int
    """Budget for im2col tiles. A convolution always gets the minimum that amortizes its tile loop."""


class StripeCall(NamedTuple):
    step_index: int
    first_row: int
    end_row: int


class InputAlias(NamedTuple):
    """A feature map that is written in place over the rows of the network input that have already been consumed."""

    feature_map: FeatureMap
    input_offset: int
    """Byte offset of the network input from the start of `feature_map`."""


@dataclass(frozen=True)
class Cascade:
    steps: range
    calls: list[StripeCall]
    ring_rows: dict[FeatureMap, int]
    """The row count of each feature map that is stored as a ring buffer."""
    scratch_bytes: int
    """The minimum that achieves the estimated cycle count."""
    max_useful_scratch_bytes: int
    """The size at which every call needs only one pass."""
    live_bytes: int
    input_alias: InputAlias | None


class LivenessAnalysis:
    """The last reader of each feature map, and the rows that each reader needs. Outputs stay live to the end."""

    def __init__(self, program: LoweredProgram, includes_input: bool) -> None:
        self.steps = program.steps
        self.input = program.input if includes_input else None
        self.last_read = {program.input: 0}
        self.readers: defaultdict[FeatureMap, list[tuple[int, Int64Array, Int64Array]]] = defaultdict(list)
        """For each consumer: its step index, and the first and last input row of each of its output rows."""
        for index, step in enumerate(self.steps):
            self.last_read[step.output] = index
            for source in step.sources:
                if not source.feature_map.constant:
                    self.last_read[source.feature_map] = index
                    self.readers[source.feature_map].append((index, *_get_row_bounds(source)))
        self.last_read |= dict.fromkeys(program.outputs, len(self.steps))
        if not includes_input:
            del self.last_read[program.input]
        self.freed_bytes = [0] * (len(self.steps) + 1)
        """For each step, the size of the feature maps that it is the last to read."""
        for feature_map, index in self.last_read.items():
            self.freed_bytes[index] += feature_map.nbytes
        written_bytes = np.cumsum([step.output.nbytes for step in self.steps]) + includes_input * program.input.nbytes
        self.live_out_bytes: list[int] = (written_bytes - np.cumsum(self.freed_bytes[:-1])).tolist()
        """For each step, the size of the whole feature maps that are live after it."""


def _get_row_bounds(source: StepInput) -> tuple[Int64Array, Int64Array]:
    """Return the first and the last input row of each output row, excluding padding."""
    rows = np.clip(source.get_input_rows(), 0, source.feature_map.height - 1)
    return rows.min(axis=1), rows.max(axis=1)


class _StepSchedule(NamedTuple):
    """The start row, end row and virtual time of each call of one step."""

    starts: Int64Array
    ends: Int64Array
    times: Int64Array


class _StepCost(NamedTuple):
    cycles: float
    weight_bytes: int
    refetched_bytes_within_calls: int
    refetched_bytes_between_calls: int
    scratch_bytes: int


class StepTable:
    """Memoized results about single steps and pairs of steps under one `stripe_config`.

    By equations (1) to (3), a pair interacts only through the difference of its leads. All candidate cascades therefore
    share these results, and prepending a step takes a few lookups. Steps are given by their indices.
    """

    def __init__(self, liveness: LivenessAnalysis, target: Target, stripe_config: StripeConfig) -> None:
        self.liveness, self.stripe_config = liveness, stripe_config
        self.cached_weight_bytes = int(_WEIGHT_CACHE_FRACTION * target.data_cache_bytes)
        self.rows_per_call = [self._get_rows_per_call(step) for step in liveness.steps]
        self.schedules = list(map(_build_schedule, liveness.steps, self.rows_per_call, strict=True))
        """With a lead of 0."""
        self.costs = list(map(self._estimate_step_cost, liveness.steps, self.rows_per_call, strict=True))
        self.find_min_lead = functools.cache(self._find_min_lead)
        self.count_ring_rows = functools.cache(self._count_ring_rows)
        self.find_input_offset = functools.cache(self._find_input_offset)

    def _find_min_lead(self, writer: int, read_index: int) -> int:
        """Return equation (2) for entry `read_index` of the readers of `writer`, relative to that reader's lead."""
        reader, _, max_rows = self.liveness.readers[self.liveness.steps[writer].output][read_index]
        last_calls = max_rows[self.schedules[reader].ends - 1] // self.rows_per_call[writer]
        return int((self.schedules[writer].times[last_calls] - self.schedules[reader].times).max())

    def _count_ring_rows(self, writer: int, read_index: int, relative_lead: int) -> int:
        """Return equation (3) for that reader, if `writer` leads it by `relative_lead`."""
        reader, min_rows, _ = self.liveness.readers[self.liveness.steps[writer].output][read_index]
        writes, reads = self.schedules[writer], self.schedules[reader]
        written_rows = writes.ends[np.searchsorted(writes.times - relative_lead, reads.times, "right") - 1]
        return int((written_rows - min_rows[reads.starts]).max())

    def _find_input_offset(self, writer: int, read_index: int, relative_lead: int) -> int:
        """Return by how many bytes the output of `writer` gets ahead of the network input that one reader needs."""
        source = self.liveness.input
        assert source
        reader, min_rows, _ = self.liveness.readers[source][read_index]
        writes, reads = self.schedules[writer], self.schedules[reader]
        next_reads = np.searchsorted(reads.times, writes.times - relative_lead)
        first_required_rows = np.append(min_rows[reads.starts], source.height)[next_reads]
        row_bytes = self.liveness.steps[writer].output.row_bytes
        return int((writes.ends * row_bytes - first_required_rows * source.row_bytes).max())

    def _get_rows_per_call(self, step: KernelStep) -> int:
        if self.stripe_config.row_count is None:
            return step.height
        if not step.tiling:
            return 1
        # One narrow row has too few tiles to amortize a pass over the filters, more so if its last tile is partial.
        is_narrow = step.output.width < (64 if step.output.width % step.tiling.lane_count else 24)
        return min(self.stripe_config.row_count, step.height) if is_narrow else 1

    def _estimate_step_cost(self, step: KernelStep, rows_per_call: int) -> _StepCost:
        """Return the cycles, weight traffic and scratch size of `step`. A pass fills and multiplies the tile buffer."""
        call_count = divide_up(step.height, rows_per_call)
        weight_bytes, passes_per_call, pass_count = len(step.parameters), 1, call_count
        exceeds_cache = weight_bytes > self.cached_weight_bytes
        if tiling := step.tiling:
            full_call_count, remaining_rows = divmod(step.height, rows_per_call)
            tile_count, last_tile_count = tiling.count_tiles(rows_per_call), tiling.count_tiles(remaining_rows)
            budget_tile_count = self.stripe_config.im2col_bytes // tiling.tile_bytes
            if not exceeds_cache:
                budget_tile_count = min(budget_tile_count, tiling.sufficient_pass_tile_count)
            passes_per_call = divide_up(tile_count, max(tiling.min_pass_tile_count, budget_tile_count))
            tiles_per_pass = divide_up(tile_count, passes_per_call)
            pass_count = full_call_count * passes_per_call + divide_up(last_tile_count, tiles_per_pass)
            cycles: float = (full_call_count * tile_count + last_tile_count) * tiling.tile_cycles
            cycles += pass_count * tiling.pass_cycles
        else:
            cycles = step.output.nbytes * (2 + weight_bytes / step.output.pixel_bytes / 4)
        return _StepCost(
            cycles + _CALL_CYCLES * call_count,
            weight_bytes,
            weight_bytes * (pass_count - call_count) * exceeds_cache,
            weight_bytes * (call_count - 1),
            step.get_scratch_bytes(rows_per_call, passes_per_call),
        )


def _build_schedule(step: KernelStep, rows_per_call: int) -> _StepSchedule:
    starts = np.arange(0, step.height, rows_per_call)
    ends = np.minimum(starts + rows_per_call, step.height)
    return _StepSchedule(starts, ends, ends * _FRAME_TICKS // step.height)


class CascadeBuilder:
    """Builds the cascades that end at `last_step`, incrementally from the shortest to the longest."""

    def __init__(self, table: StepTable, last_step: int) -> None:
        self._table, self._liveness, self._last_step = table, table.liveness, last_step
        self.first_step = last_step + 1
        self.cycles = 0.0
        """A coarse estimate without cache misses, only for comparing candidates."""
        self._leads: dict[int, int] = {}
        self._ring_rows: dict[FeatureMap, int] = {}
        self._input_alias: InputAlias | None = None
        self._map_bytes = table.liveness.live_out_bytes[last_step]
        self._scratch_bytes = self._weight_bytes = 0
        self._refetched_bytes_within_calls = self._refetched_bytes_between_calls = 0

    @property
    def live_bytes(self) -> int:
        return self._map_bytes + self._scratch_bytes

    @property
    def refetched_bytes(self) -> int:
        """Weight bytes that are fetched again because the data cache has evicted them."""
        if self._weight_bytes <= self._table.cached_weight_bytes:
            return self._refetched_bytes_within_calls
        return self._refetched_bytes_within_calls + self._refetched_bytes_between_calls

    def extend_backward(self) -> Iterator[CascadeBuilder]:
        """Prepend one step at a time, and yield this builder, modified in place, after each."""
        liveness, is_striped = self._liveness, self._table.stripe_config.row_count is not None
        max_step_count = min(max(_MAX_CANDIDATE_COUNT // len(liveness.steps), 8), _MAX_CASCADE_STEPS)
        min_first_step = max(self._last_step + 1 - max_step_count, 0) if is_striped else self._last_step
        while self.first_step > min_first_step:
            if is_striped and liveness.steps[self.first_step - 1].is_single_call:
                return
            self.first_step -= 1
            self._prepend_step(liveness.steps[self.first_step])
            if self.first_step == 0 and liveness.input and liveness.last_read[liveness.input] <= self._last_step:
                self._alias_input(liveness.input)
            yield self

    def build_cascade(self) -> Cascade:
        """Order all calls by time, and merge consecutive calls of the same step."""
        events = sorted(
            (time - lead, index, start, end)
            for index, lead in self._leads.items()
            for start, end, time in zip(*(column.tolist() for column in self._table.schedules[index]), strict=True)
        )
        calls: list[StripeCall] = []
        for _, index, start, end in events:
            is_continuation = bool(calls) and calls[-1].step_index == index and self._can_merge_calls(index)
            calls.append(StripeCall(index, calls.pop().first_row if is_continuation else start, end))
        steps = range(self.first_step, self._last_step + 1)
        max_useful_bytes = max(
            self._liveness.steps[call.step_index].get_scratch_bytes(call.end_row - call.first_row, 1) for call in calls
        )
        return Cascade(
            steps, calls, self._ring_rows, self._scratch_bytes, max_useful_bytes, self.live_bytes, self._input_alias
        )

    def _can_merge_calls(self, step_index: int) -> bool:
        """Return False if a merged call would write rows early, over bytes that an earlier row still needs."""
        step = self._liveness.steps[step_index]
        is_aliased = self._input_alias is not None and self._input_alias.feature_map is step.output
        overwrites_rows = is_aliased or step.output in self._ring_rows
        return not overwrites_rows or self._table.rows_per_call[step_index] % step.concurrent_row_count == 0

    def _list_reader_leads(self, source: FeatureMap) -> list[tuple[int, int]]:
        """Return the index among the readers of `source`, and the lead, of each reader in the cascade."""
        return [
            (read_index, self._leads[reader])
            for read_index, (reader, _, _) in enumerate(self._liveness.readers[source])
            if reader <= self._last_step
        ]

    def _prepend_step(self, step: KernelStep) -> None:
        """Schedule `step` as the new first step, size the buffer of its output, and add its cost."""
        table, index, readers = self._table, self.first_step, self._list_reader_leads(step.output)
        lead = self._leads[index] = max(
            [reader_lead + table.find_min_lead(index, read_index) for read_index, reader_lead in readers], default=0
        )

        # Every feature map whose last reader is in the cascade counts whole, unless it becomes a ring buffer.
        self._map_bytes += self._liveness.freed_bytes[index]
        if readers and self._liveness.last_read[step.output] <= self._last_step:
            ring_row_count = self._ring_rows[step.output] = max(
                table.rows_per_call[index],
                *[table.count_ring_rows(index, read_index, lead - reader_lead) for read_index, reader_lead in readers],
            )
            self._map_bytes -= (step.height - ring_row_count) * step.output.row_bytes

        cost = table.costs[index]
        self.cycles += cost.cycles
        self._weight_bytes += cost.weight_bytes
        self._refetched_bytes_within_calls += cost.refetched_bytes_within_calls
        self._refetched_bytes_between_calls += cost.refetched_bytes_between_calls
        self._scratch_bytes = max(self._scratch_bytes, cost.scratch_bytes)

    def _alias_input(self, source: FeatureMap) -> None:
        """Overlap the network input `source` with the whole feature map that saves the most bytes.

        The input starts `offset` bytes after that feature map, where `offset` is the smallest aligned value that keeps
        the end of every written stripe at or below the first input row that is still to be read.
        """
        saved_bytes = 0
        for index, lead in self._leads.items():
            output = self._liveness.steps[index].output
            if output in self._ring_rows or self._liveness.steps[index].is_single_call:
                continue
            lead_bytes = max(
                self._table.find_input_offset(index, read_index, lead - reader_lead)
                for read_index, reader_lead in self._list_reader_leads(source)
            )
            offset = round_up(max(lead_bytes, 0), ALIGNMENT)
            if (shared_bytes := min(output.nbytes - offset, source.nbytes)) > saved_bytes:
                saved_bytes, self._input_alias = shared_bytes, InputAlias(output, offset)
        self._map_bytes -= saved_bytes
