"""The driver of the compiled engine: lowering, linking, cascade planning, allocation, verification and rendering.

docs/compiler.md describes the stages.
"""

import functools
import sys
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace

from mcu_det.converters.backends.c_source.interface import generate_interface_header
from mcu_det.converters.backends.compiled.kernels.unroll_config import FASTEST_UNROLL_CONFIG, UNROLL_CONFIGS
from mcu_det.converters.backends.compiled.linking import ConstantPool, LinkedProgram
from mcu_det.converters.backends.compiled.lowering.registry import lower_graph
from mcu_det.converters.backends.compiled.lowering.steps import FusedLayer, LoweredProgram
from mcu_det.converters.backends.compiled.planning.arena import MemoryPlan, plan_memory
from mcu_det.converters.backends.compiled.planning.plan_check import check_plan
from mcu_det.converters.backends.compiled.planning.streaming import plan_cascades
from mcu_det.converters.backends.compiled.source_files import SourceRenderer
from mcu_det.converters.backends.compiled.target import CORTEX_M7, Target
from mcu_det.converters.backends.tflm.engine import estimate_tflm_flash_bytes
from mcu_det.converters.ir.graph import Graph
from mcu_det.converters.operators.registry import check_operators

_TYPICAL_CALLS_PER_STEP = 16  # sizes the call table before the cascades are planned
# The estimate of TFLite Micro's code counts what its kernels share once per operator kind.
_FLASH_MARGIN_BYTES_PER_KIND = 2304


@dataclass(frozen=True)
class PlannedLayer(FusedLayer):
    live_bytes: int
    """Total size of the buffers that are live during the layer's cascade."""


@dataclass(frozen=True)
class CompiledModel:
    """The generated files and their memory requirements. Code and stack sizes are upper bounds; the rest is exact."""

    files: dict[str, str]
    linked: LinkedProgram
    plan: MemoryPlan

    @property
    def program(self) -> LoweredProgram:
        return self.linked.program

    @property
    def code_bytes(self) -> int:
        return self.linked.get_code_bytes()

    @property
    def hot_code_bytes(self) -> int:
        return self.linked.get_code_bytes(hot_only=True)

    @property
    def weight_section_sizes(self) -> list[int]:
        """The size in bytes of each constant section: the schedule tables first, then the weight arrays."""
        call_count = sum(len(cascade.calls) for cascade in self.plan.cascades)
        return [self.linked.get_schedule_bytes(call_count), *map(len, self.linked.constants.sections)]

    @property
    def stack_bytes(self) -> int:
        return self.linked.stack_bytes

    @property
    def fast_bytes(self) -> int:
        return self.plan.get_region_bytes("fast")

    @property
    def bulk_bytes(self) -> int:
        return self.plan.get_region_bytes("bulk")

    @property
    def ram_bytes(self) -> int:
        return self.fast_bytes + self.bulk_bytes + self.stack_bytes

    @property
    def flash_bytes(self) -> int:
        return self.code_bytes + sum(self.weight_section_sizes)

    @property
    def layers(self) -> list[PlannedLayer]:
        live_bytes_by_layer = {
            self.program.steps[step_index].layer_index: cascade.live_bytes
            for cascade in self.plan.cascades
            for step_index in cascade.steps
        }
        return [
            PlannedLayer(**vars(layer), live_bytes=live_bytes_by_layer[index])
            for index, layer in enumerate(self.program.layers)
        ]

    @property
    def peak_layer(self) -> str:
        layers = sorted(self.layers, key=lambda layer: -layer.live_bytes)
        return layers[0].name if layers else self.program.input.name


def _link_fastest_fitting_program(graph: Graph, name: str, target: Target) -> LinkedProgram:
    """Link the fastest variant whose code fits in ITCM and that needs no more flash than TFLite Micro.

    Code is taken from the kernels that do the least work first: a kernel gets the next smaller `UnrollConfig` for each
    factor of 2 by which its work falls short of a threshold, and bisection finds the lowest threshold that fits.
    If none does, all kernels get the smallest. The bisection may link unscheduled code, so its result is checked again.
    """
    program = lower_graph(graph)
    kind_count = len({operator.kind for operator in graph.operators})
    flash_limit = estimate_tflm_flash_bytes(graph) - _FLASH_MARGIN_BYTES_PER_KIND * kind_count
    work_by_kernel: Counter[object] = Counter()
    for step in program.steps:
        work_by_kernel[step.kernel] += step.output.height * step.output.width * len(step.parameters)
    work_bits = [work_by_kernel[step.kernel].bit_length() for step in program.steps]
    unroll_configs = UNROLL_CONFIGS

    @functools.lru_cache(maxsize=2)
    def link_program(threshold_bits: int, is_unscheduled: bool) -> LinkedProgram:
        steps = [
            step.apply_unroll_config(unroll_configs[min(max(threshold_bits - bits, 0), len(unroll_configs) - 1)])
            for step, bits in zip(program.steps, work_bits, strict=True)
        ]
        return LinkedProgram.from_program(replace(program, steps=steps), name, target, is_unscheduled)

    def fits_in_flash(linked: LinkedProgram) -> bool:
        schedule_bytes = linked.get_schedule_bytes(_TYPICAL_CALLS_PER_STEP * len(program.steps))
        return linked.get_code_bytes() + linked.constants.nbytes + schedule_bytes <= flash_limit

    def is_within_limits(threshold_bits: int, is_unscheduled: bool) -> bool:
        linked = link_program(threshold_bits, is_unscheduled)
        return fits_in_flash(linked) and linked.get_code_bytes() == linked.get_code_bytes(hot_only=True)

    # If the flash has room for a full ITCM of code, few variants are discarded, and unscheduled probes only add time.
    probes_unscheduled = ConstantPool(program).nbytes + target.hot_kernel_bytes > flash_limit
    if is_within_limits(0, probes_unscheduled) and is_within_limits(0, False):
        return link_program(0, False)
    if fits_in_flash(
        link_program(0, probes_unscheduled)
    ):  # only the ITCM overflows, and 8-bit depthwise weights need more code
        max_taps = FASTEST_UNROLL_CONFIG.max_int16_weight_taps
        unroll_configs = tuple(replace(config, max_int16_weight_taps=max_taps) for config in UNROLL_CONFIGS)
    max_threshold_bits = max(work_bits, default=0) + len(UNROLL_CONFIGS) - 1
    threshold_bits = bisect_left(
        range(max_threshold_bits), True, key=lambda bits: is_within_limits(bits, probes_unscheduled)
    )
    while threshold_bits < max_threshold_bits and not is_within_limits(threshold_bits, False):
        threshold_bits += 1
    return link_program(threshold_bits, False)


def _estimate_miss_cycles_per_byte(weight_bytes: int, fast_bytes: int, weight_ram_bytes: int) -> float:
    """Return the cost of refetching one weight byte from the memory that probably holds it: DTCM, OCRAM or flash."""
    if weight_bytes <= fast_bytes / 2:
        return 0.2
    return 1.0 if weight_bytes <= weight_ram_bytes else 10.0


def compile_graph(
    graph: Graph,
    name: str = "model",
    *,
    target: Target = CORTEX_M7,
    fast_bytes: int = sys.maxsize,
    weight_ram_bytes: int = sys.maxsize,
    shared_arena: str | None = None,
) -> CompiledModel:
    """Compile the prepared int8 `graph` for `target`, with `name` as the prefix of its files and symbols.

    Activations beyond `fast_bytes` go to the bulk region. Weights larger than `weight_ram_bytes` are assumed to stay
    in flash, so the plan spends more RAM to fetch them less often. With `shared_arena`, the activations are in the
    arrays that `generate_shared_arena_source` defines under that name.
    """
    header = generate_interface_header(graph, name)
    check_operators(graph)
    linked = _link_fastest_fitting_program(graph, name, target)
    program = linked.program
    miss_cycles = _estimate_miss_cycles_per_byte(linked.constants.nbytes, fast_bytes, weight_ram_bytes)
    plan = plan_memory(program, plan_cascades(program, target, fast_bytes, miss_cycles), fast_bytes)
    check_plan(program, plan)
    files = SourceRenderer(name, linked, plan).render_files(shared_arena)
    return CompiledModel({f"{name}.h": header} | files, linked, plan)
