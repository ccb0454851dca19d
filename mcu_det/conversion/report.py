"""The report of one conversion, as `report.json` and as text. Field names are the JSON keys."""

import json
from collections import Counter
from typing import Any, Literal

import pydantic

from mcu_det.boards import KIB, MEMORIES, SDK_TITLES, Memory, Sdk
from mcu_det.building.placement import MemoryPlacement
from mcu_det.building.toolchain import COMPILER, has_c_toolchain
from mcu_det.camera_config import FrameSize
from mcu_det.conversion.planning import DirectoryPlan, EngineName, EnginePlan
from mcu_det.converters.backends.compiled.engine import CompiledModel
from mcu_det.converters.backends.tflm.engine import ProjectLayout, TflmModel
from mcu_det.converters.ir.graph import Graph, Tensor
from mcu_det.converters.model import Model
from mcu_det.converters.passes.validation.score_resolution import count_score_levels
from mcu_det.profiling.formatting import format_frame_rate, format_kib
from mcu_det.profiling.stages import find_tracing_limit_error

_MIN_SCORE_LEVELS = 100


class TensorReport(pydantic.BaseModel):
    name: str
    shape: tuple[int, ...]
    scale: float
    zero_point: int


class MemoryReport(pydantic.BaseModel):
    used: int
    """By all models of the directory."""
    capacity: int
    """The bytes available to the models, after the firmware's or the application's own."""


class PlacementReport(pydantic.BaseModel):
    fits: bool
    shortfall: str
    code_in: Memory
    activations_in: list[Memory]
    weights_in: list[Memory]
    memories: dict[Memory, MemoryReport]
    estimated_fps: float | None = None
    """As `profile` estimates it; only for the compiled engine, and only if the estimate was requested."""


class EngineReport(PlacementReport):
    ram_bytes: int
    """The RAM without which the model cannot run. `memories` also counts what is copied to RAM for speed."""
    flash_bytes: int
    peak_layer: str
    misfit: str
    """If `fits` is false, the cause and the suggested fixes."""
    sections: dict[str, Any]
    """The fields of `ModelSections`."""
    projects: dict[Sdk, PlacementReport]
    """For a kit, what `linker/` achieves with each SDK's default FlexRAM partition. Else it implements this plan."""


class ConversionReport(pydantic.BaseModel):
    version: Literal[1] = 1
    name: str
    board: str
    board_settings: dict[str, Any] | None = None
    """The content of the board file, if `board` names one."""
    frame_size: FrameSize | None = None
    """The (width, height) that a board file or an example sets for the estimate."""
    layout: ProjectLayout = "plain"
    shared_arena: bool = False
    examples: list[Sdk] = []
    planned_with: list[str] = []
    """The other models of the directory."""
    input: TensorReport
    outputs: list[TensorReport]
    labels: list[str]
    head: str | None
    macs: int
    operators: dict[str, int]
    engines: dict[EngineName, EngineReport]
    stack_bytes: int | None = None
    """Of pre-processing, the compiled engine and decoding; measured together with `estimated_fps`."""
    camera: str | None = None
    """For a kit, the frame buffers of mcu-det's firmware beside the compiled engine."""
    quality: dict[str, Any] | None
    """The error of the int8 model against its float source, if this conversion quantized it."""
    notes: list[str]
    memory_labels: dict[Memory, str] = pydantic.Field({}, exclude=True)

    def build_table(self) -> list[list[str]]:
        """Return a header row, then one row per engine, with sizes in KiB."""
        rows = [["engine", "RAM needed", *self.memory_labels.values(), "weights run from", f"fits {self.board}"]]
        for name, engine in self.engines.items():
            usage_cells = [
                f"{format_kib(memory.used)} of {memory.capacity // KIB:,}"
                for memory in map(engine.memories.__getitem__, self.memory_labels)
            ]
            weights = self.format_memories(engine.weights_in)
            rows.append([name, format_kib(engine.ram_bytes), *usage_cells, weights, "yes" if engine.fits else "NO"])
        return rows

    def format_memories(self, memories: list[Memory]) -> str:
        return " + ".join(self.memory_labels.get(memory, memory) for memory in memories)

    def format_summary(self) -> list[str]:
        """Return the sentences that say whether the compiled engine fits, how fast it is and what it needs."""
        engine = self.engines["compiled"]
        subject = f"{self.name}, with {', '.join(self.planned_with)}," if self.planned_with else self.name
        if not engine.fits:
            return [f"Does not fit: {subject} is too large for the {self.board}; {engine.shortfall}."]
        speed = f" at {format_frame_rate(engine.estimated_fps)} fps, estimated" if engine.estimated_fps else ""
        if speed and self.frame_size:
            speed += " for {}x{} frames".format(*self.frame_size)
        lines = [f"Fits: {subject} runs on the {self.board}{speed}."]
        for sdk, project in engine.projects.items():
            speed = f"{format_frame_rate(project.estimated_fps)} fps, with " if project.estimated_fps else ""
            outcome = f"{speed}activations in {self.format_memories(project.activations_in)}"
            outcome += f" and weights in {self.format_memories(project.weights_in)}"
            outcome = outcome if project.fits else f"does not fit; {project.shortfall}"
            lines.append(f"  In {SDK_TITLES[sdk]}, with its default FlexRAM partition: {outcome}.")
            if project.activations_in != engine.activations_in or project.code_in != engine.code_in:
                lines[-1] += f" To plan the code for that partition, pass --board {self.board}-{sdk}."
        stack = f"; one frame uses {self.stack_bytes:,} bytes of stack, measured" if self.stack_bytes else ""
        ram_kib, flash_kib = format_kib(engine.ram_bytes), format_kib(engine.flash_bytes)
        lines.append(f"It needs {ram_kib} KiB of RAM and {flash_kib} KiB of flash{stack}.")
        if self.camera:
            lines.append(f"The firmware's camera: {self.camera}.")
        if engine.weights_in != ["flash"] or engine.code_in != "flash":
            lines.append("The table shows more RAM in use, because code and weights are copied to free RAM for speed.")
        return lines

    def format_text(self) -> str:
        outputs = ", ".join(str(list(output.shape)) for output in self.outputs)
        rows = self.build_table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            *self.format_summary(),
            "",
            f"KiB used of available{', by all models of the directory' if self.planned_with else ''}:",
            *("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows),
            "",
            f"{list(self.input.shape)} -> {outputs}; {self.macs / 1e6:,.1f} M MAC.",
            *(f"Note: {engine.misfit}." for engine in self.engines.values() if not engine.fits),
            *self.notes,
        ]
        return "\n".join(lines)


def build_report(
    model: Model, name: str, plan: DirectoryPlan, quality: dict[str, Any] | None, *, estimates_speed: bool
) -> ConversionReport:
    """Return the report of the model `name` of `plan`. With `estimates_speed`, also trace one frame of it."""
    compiled, tflm = plan.compiled[name], plan.tflm[name]
    graph, head, board = model.graph, model.description.head, compiled.placement.board
    tflm_ram_bytes = tflm.code.arena_bytes + tflm.code.shared_arena_bytes
    report = ConversionReport(
        name=name,
        board=board.name,
        board_settings=json.loads(board.definition) if board.definition else None,
        frame_size=board.project_frame_size,
        shared_arena=plan.shared_arena is not None,
        planned_with=[other_name for other_name in plan.compiled if other_name != name],
        input=_build_tensor_report(graph.inputs[0]),
        outputs=[_build_tensor_report(tensor) for tensor in graph.outputs],
        labels=model.description.labels,
        head=head.type if head else None,
        macs=sum(layer.macs for layer in compiled.code.layers),
        operators=dict(sorted(Counter(operator.kind for operator in graph.operators).items())),
        engines={
            "compiled": _build_engine_report("compiled", compiled.code.ram_bytes, compiled, compiled_fits=False),
            "tflm": _build_engine_report("tflm", tflm_ram_bytes, tflm, compiled_fits=compiled.placement.fits),
        },
        camera=buffers.format_summary() if (buffers := compiled.placement.frame_buffers) else None,
        quality=quality,
        notes=_build_score_notes(graph) + ([] if head else [_NO_HEAD_NOTE]),
        memory_labels={memory: board.get_memory_label(memory) for memory in _list_memories(compiled.placement)},
    )
    if estimates_speed and compiled.placement.fits:
        _add_speed_estimates(report, model, compiled)
    return report


_NO_HEAD_NOTE = (
    "No [head] is described, so the outputs are raw tensors and there are no boxes; add one with --describe."
)


def find_estimate_obstacle(plan: EnginePlan[CompiledModel]) -> str:
    """Return why the frame rate of `plan` cannot be estimated, or else ""."""
    if not has_c_toolchain(plan.placement.board.target):
        return f"it needs {COMPILER}; see `mcu-det doctor`"
    return find_tracing_limit_error(plan.code)


def _add_speed_estimates(report: ConversionReport, model: Model, plan: EnginePlan[CompiledModel]) -> None:
    from mcu_det.profiling.estimate import profile_placements

    if obstacle := find_estimate_obstacle(plan):
        report.notes.append(f"The frame rate is not estimated: {obstacle}.")
        return
    engine = report.engines["compiled"]
    placements = [plan.placement, *(plan.sdk_placements[sdk] for sdk in engine.projects)]
    profiles = profile_placements(model, plan.code, placements)
    for placement_report, result in zip((engine, *engine.projects.values()), profiles, strict=True):
        placement_report.estimated_fps = result.estimated_fps if placement_report.fits else None
    report.stack_bytes = profiles[0].stack_bytes


def _build_tensor_report(tensor: Tensor) -> TensorReport:
    return TensorReport(name=tensor.name, shape=tensor.shape, scale=tensor.scale, zero_point=tensor.zero_point)


def _list_memories(placement: MemoryPlacement) -> list[Memory]:
    """Return the memories to report: a core's SRAM and flash, or a chip's memories with SDRAM only if it has some."""
    board = placement.board
    if not board.has_memory_map:
        return ["DTCM", "flash"]
    return [memory for memory in MEMORIES if memory != "SDRAM" or board.get_capacity(memory)]


def _build_placement_report(placement: MemoryPlacement, has_bulk_arena: bool) -> PlacementReport:
    return PlacementReport(
        fits=placement.fits,
        shortfall=placement.format_memory_overflow(),
        code_in=placement.code_memory,
        activations_in=list(dict.fromkeys([placement.activation_memory, *[placement.bulk_memory] * has_bulk_arena])),
        weights_in=placement.weight_memories,
        memories={
            memory: MemoryReport(used=placement.used_bytes[memory], capacity=placement.board.get_capacity(memory))
            for memory in _list_memories(placement)
        },
    )


def _build_engine_report(
    name: EngineName, ram_bytes: int, plan: EnginePlan[CompiledModel] | EnginePlan[TflmModel], *, compiled_fits: bool
) -> EngineReport:
    placement, has_bulk_arena = plan.placement, plan.sections.bulk_arena > 0
    return EngineReport(
        **dict(_build_placement_report(placement, has_bulk_arena)),
        ram_bytes=ram_bytes,
        flash_bytes=plan.sections.flash,
        peak_layer=plan.code.peak_layer,
        misfit=placement.format_overflow_error(name, plan.code.peak_layer, compiled_fits=compiled_fits),
        sections=plan.sections._asdict(),
        projects={
            sdk: _build_placement_report(sdk_placement, has_bulk_arena)
            for sdk, sdk_placement in plan.sdk_placements.items()
            if not placement.board.budget
        },
    )


def _build_score_notes(graph: Graph) -> list[str]:
    return [
        f"Scores in output {index} have only {level_count} level{'s' * (level_count > 1)} from 0 to 1, "
        "because they share a quantization scale with larger values. "
        "Converting from the float model, with a [head] described, keeps 256."
        for index, level_count in count_score_levels(graph).items()
        if level_count < _MIN_SCORE_LEVELS
    ]
