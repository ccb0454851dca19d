"""Partitions the step sequence into cascades, trading peak RAM against cycles.

A candidate c is a run of steps first(c)..last(c) with one `StripeConfig`. Its live bytes B(c) and its cycles T(c) do
not depend on how the other steps are partitioned, because every feature map that crosses a cascade boundary is stored
whole. The peak of a partition is max B(c) and its time is sum T(c), so both have optimal substructure over prefixes.

1. `_compute_min_peak_bytes` finds P[n], the lowest peak of any partition of the first n steps:

       P[0] = 0,   P[n] = min over c with last(c) = n - 1 of  max(P[first(c)], B(c))

2. `_find_fastest_partitions` finds C[n], the fewest cycles for the first n steps under a limit L on live bytes:

       C[0] = 0,   C[n] = min over c with last(c) = n - 1 and B(c) <= L of  C[first(c)] + T(c)

   For N steps, C[N] is finite exactly if L >= P[N]. It is solved for 32 values of L at once, spaced geometrically
   upward from P[N], which samples the Pareto front of RAM against cycles.

3. `_compute_partition_cost` selects one of these partitions. With U the peak when no steps are cascaded:

       cost = ln(peak) + 2 * max(ln(peak / (0.7 * U)), 0) + 6 * ln(1 + cycles)

Example, with three steps and U = 60:

    candidate   [0]   [1]   [2]   [0-1]   [1-2]   [0-2]
    B            40    60    30      25      45      35
    T           100   100   100     230     220     380

    P[1] = 40,   P[2] = min(max(40, 60), 25) = 25,   P[3] = min(max(25, 30), max(40, 45), 35) = 30

    L    C[1]  C[2]  C[3]   partition     cost
    30   inf   230   330    [0-1] [2]     38.21   selected
    45   100   230   320    [0] [1-2]     38.57
    60   100   200   300    [0] [1] [2]   39.05
"""

import math
from typing import NamedTuple

import numpy as np

from mcu_det.converters.backends.compiled.lowering.steps import LoweredProgram
from mcu_det.converters.backends.compiled.planning.cascades import (
    Cascade,
    CascadeBuilder,
    LivenessAnalysis,
    StepTable,
    StripeConfig,
)
from mcu_det.converters.backends.compiled.target import Target

_KIB = 1024
_STRIPE_CONFIGS = (
    *(StripeConfig(None, size * _KIB) for size in (0, 4, 8, 16, 32, 64, 128)),
    *(StripeConfig(1, 0), StripeConfig(1, 6 * _KIB), *(StripeConfig(3, size * _KIB) for size in (3, 10, 32))),
)
_BYTE_LIMIT_COUNT = 32
_CYCLE_COST_WEIGHT = 6  # 1 % more cycles costs as much as this many percent more RAM
_TARGET_RAM_RATIO = 0.7  # RAM above this fraction of the peak without cascades has three times the weight
_FRAGMENTATION_FACTOR = 1.02  # expected arena size over live bytes


class _CascadeCandidate(NamedTuple):
    first_step: int
    last_step: int
    step_table: StepTable
    live_bytes: int
    cycles: float


type _CandidateTable = list[list[_CascadeCandidate]]
"""For each step, the candidates that end with it."""
type _Partition = list[_CascadeCandidate]


def plan_cascades(
    program: LoweredProgram, target: Target, fast_bytes: int, miss_cycles_per_byte: float
) -> list[Cascade]:
    """Return the cascades of `program` in execution order.

    A partition that fits in `fast_bytes` is preferred to any that does not. `miss_cycles_per_byte` is the cost of
    fetching a weight byte again after the data cache has evicted it.
    """
    liveness = LivenessAnalysis(program, includes_input=True)
    unstreamed_bytes = max(map(sum, zip(liveness.live_out_bytes, liveness.freed_bytes, strict=False)), default=1)
    candidate_table = _list_candidates(liveness, target, miss_cycles_per_byte)
    if not _fits_in(_compute_min_peak_bytes(candidate_table), fast_bytes) and 2 * program.input.nbytes > fast_bytes:
        # The allocator will move the input to the bulk region, so it does not compete for fast memory.
        liveness = LivenessAnalysis(program, includes_input=False)
        candidate_table = _list_candidates(liveness, target, miss_cycles_per_byte)
    min_peak_bytes = _compute_min_peak_bytes(candidate_table)

    def rank_partition(partition: _Partition) -> tuple[bool, float]:
        has_avoidable_spill = _fits_in(min_peak_bytes, fast_bytes) and not _fits_in(_get_peak(partition), fast_bytes)
        return has_avoidable_spill, _compute_partition_cost(partition, unstreamed_bytes)

    max_byte_limit = max(unstreamed_bytes, 2 * min_peak_bytes + 1)
    byte_limits = np.geomspace(min_peak_bytes + 1, max_byte_limit, _BYTE_LIMIT_COUNT).tolist()
    best_partition = min(_find_fastest_partitions(candidate_table, byte_limits), key=rank_partition)
    return [_build_cascade(candidate) for candidate in best_partition]


def _fits_in(live_bytes: int, memory_bytes: int) -> bool:
    return live_bytes * _FRAGMENTATION_FACTOR <= memory_bytes


def _get_peak(partition: _Partition) -> int:
    return max((candidate.live_bytes for candidate in partition), default=1)


def _compute_partition_cost(partition: _Partition, unstreamed_bytes: int) -> float:
    peak_bytes = _get_peak(partition)
    ram_cost = math.log(peak_bytes) + 2 * max(math.log(peak_bytes / (_TARGET_RAM_RATIO * unstreamed_bytes)), 0)
    return ram_cost + _CYCLE_COST_WEIGHT * math.log(1 + sum(candidate.cycles for candidate in partition))


def _list_candidates(liveness: LivenessAnalysis, target: Target, miss_cycles_per_byte: float) -> _CandidateTable:
    step_tables = [StepTable(liveness, target, stripe_config) for stripe_config in _STRIPE_CONFIGS]
    return [
        [
            _CascadeCandidate(
                builder.first_step,
                last_step,
                step_table,
                builder.live_bytes,
                builder.cycles + miss_cycles_per_byte * builder.refetched_bytes,
            )
            for step_table in step_tables
            for builder in CascadeBuilder(step_table, last_step).extend_backward()
        ]
        for last_step in range(len(liveness.steps))
    ]


def _build_cascade(candidate: _CascadeCandidate) -> Cascade:
    """Recompute the schedule of `candidate`, which keeps only its totals."""
    builders = CascadeBuilder(candidate.step_table, candidate.last_step).extend_backward()
    return next(builder for builder in builders if builder.first_step == candidate.first_step).build_cascade()


def _compute_min_peak_bytes(candidate_table: _CandidateTable) -> int:
    """Return P[N] of the module docstring."""
    min_peaks = [0]
    for candidates in candidate_table:
        min_peaks.append(min(max(min_peaks[candidate.first_step], candidate.live_bytes) for candidate in candidates))
    return min_peaks[-1]


def _find_fastest_partitions(candidate_table: _CandidateTable, byte_limits: list[float]) -> list[_Partition]:
    """Return the partition with the fewest cycles under each of `byte_limits`, none of which may be below P[N]."""
    min_cycles = np.zeros((len(candidate_table) + 1, len(byte_limits)))  # row n is C[n], one column per limit
    best_indices = np.zeros((len(candidate_table), len(byte_limits)), np.intp)
    for last_step, candidates in enumerate(candidate_table):
        first_steps, _, _, live_bytes, cycles = zip(*candidates, strict=True)
        total_cycles = min_cycles[list(first_steps)] + np.array(cycles)[:, None]
        total_cycles[np.array(live_bytes)[:, None] > byte_limits] = np.inf
        min_cycles[last_step + 1], best_indices[last_step] = total_cycles.min(axis=0), total_cycles.argmin(axis=0)
    return [_reconstruct_partition(candidate_table, column) for column in best_indices.T.tolist()]


def _reconstruct_partition(candidate_table: _CandidateTable, best_indices: list[int]) -> _Partition:
    """Backtrack from the last step. `best_indices[i]` selects the best candidate that ends with step i."""
    partition, last_step = [], len(candidate_table) - 1
    while last_step >= 0:
        partition.append(candidate_table[last_step][best_indices[last_step]])
        last_step = partition[-1].first_step - 1
    return partition[::-1]
