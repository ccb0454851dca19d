"""The worked examples in the docstrings of planning/cascades.py and planning/streaming.py, and allocation."""

from itertools import combinations

import numpy as np
import pytest

from mcu_det.converters.backends.compiled.lowering.registry import lower_graph
from mcu_det.converters.backends.compiled.planning import arena, streaming
from mcu_det.converters.backends.compiled.planning.cascades import (
    CascadeBuilder,
    LivenessAnalysis,
    StepTable,
    StripeConfig,
)
from mcu_det.converters.backends.compiled.target import CORTEX_M7
from tests.support.graph_builder import GraphBuilder

ONE_ROW = StripeConfig(row_count=1, im2col_bytes=0)


def test_ring_buffer_example():
    builder = GraphBuilder((1, 8, 8, 4))
    program = lower_graph(builder.build_graph(builder.add_depthwise(builder.add_conv(builder.input, 4), stride=2)))
    step_table = StepTable(LivenessAnalysis(program, includes_input=True), CORTEX_M7, ONE_ROW)
    *_, longest = CascadeBuilder(step_table, 1).extend_backward()
    cascade = longest.build_cascade()
    assert cascade.ring_rows == {program.steps[0].output: 3}
    calls = " ".join(f"{'AB'[call.step_index]}[{call.first_row}:{call.end_row}]" for call in cascade.calls)
    assert calls == "A[0:3] B[0:1] A[3:5] B[1:2] A[5:7] B[2:3] A[7:8] B[3:4]"


def test_partition_example():
    bytes_and_cycles = {
        (0, 0): (40, 100),
        (1, 1): (60, 100),
        (2, 2): (30, 100),
        (0, 1): (25, 230),
        (1, 2): (45, 220),
        (0, 2): (35, 380),
    }
    candidates = [streaming._CascadeCandidate(*steps, ONE_ROW, *costs) for steps, costs in bytes_and_cycles.items()]
    table = [[candidate for candidate in candidates if candidate.last_step == step] for step in range(3)]
    assert [streaming._compute_min_peak_bytes(table[:step_count]) for step_count in (1, 2, 3)] == [40, 25, 30]

    partitions = streaming._find_fastest_partitions(table, [30, 45, 60])
    assert [[candidate[:2] for candidate in partition] for partition in partitions] == [
        [(0, 1), (2, 2)],
        [(0, 0), (1, 2)],
        [(0, 0), (1, 1), (2, 2)],
    ]
    costs = [streaming._compute_partition_cost(partition, unstreamed_bytes=60) for partition in partitions]
    assert costs == pytest.approx([38.21, 38.57, 39.05], abs=0.005)


def test_stacked_orders_close_gaps_of_first_fit(monkeypatch):
    def pack_random_buffers(seed):
        rng = np.random.default_rng(seed)
        buffers = {
            index: arena.ArenaBuffer("", 8 * int(size), range(start, start + length))
            for index, (size, start, length) in enumerate(rng.integers(1, [99, 8, 5], (12, 3)).tolist())
        }
        peak_bytes = max(
            sum(buffer.nbytes for buffer in buffers.values() if time in buffer.lifetime) for time in range(12)
        )
        packed = arena._pack_buffers(buffers, {})
        for first, second in combinations(packed.values(), 2):
            is_apart = first.offset + first.nbytes <= second.offset or second.offset + second.nbytes <= first.offset
            assert is_apart or set(first.lifetime).isdisjoint(second.lifetime)
        return arena._get_extent(packed) - peak_bytes

    gaps = np.array([pack_random_buffers(seed) for seed in range(100)])
    monkeypatch.setattr(arena, "_MAX_ORDER_COUNT", 0)
    gaps_by_size = np.array([pack_random_buffers(seed) for seed in range(100)])
    assert np.all(gaps <= gaps_by_size)
    assert gaps.sum() < gaps_by_size.sum() / 4
