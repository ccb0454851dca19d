"""Traces one frame on an emulated core and estimates its cycles on a board."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import capstone
import numpy as np
import PIL
import unicorn

from mcu_det.applications.application import Application
from mcu_det.boards import DEFAULT_BOARD, Board, Memory
from mcu_det.building.engines import compile_for_board
from mcu_det.building.frame_buffers import select_camera_mode
from mcu_det.building.placement import MemoryPlacement
from mcu_det.building.toolchain import get_compiler_identity
from mcu_det.converters.backends.compiled.engine import CompiledModel, PlannedLayer
from mcu_det.converters.backends.compiled.lowering.steps import FeatureMap
from mcu_det.converters.detection.preprocess import PixelArray
from mcu_det.converters.errors import InputError
from mcu_det.converters.model import Model
from mcu_det.converters.tflite_file.writer import compute_graph_digest
from mcu_det.profiling.caches import Traffic
from mcu_det.profiling.cycle_model import CycleArray, CycleCause, estimate_core_cycles
from mcu_det.profiling.emulator import Emulator
from mcu_det.profiling.results import BufferProfile, LayerProfile, Profile
from mcu_det.profiling.stages import DECODE, INVOKE, LAYER_HOOK, PREPROCESS, find_tracing_limit_error, link_stages
from mcu_det.profiling.tracing import trace_call
from mcu_det.profiling.traffic import TrafficModel, record_accesses
from mcu_det.sample_image import get_sample_image_path
from mcu_det.support.result_cache import load_or_compute

_FAST, _CENTRAL, _SLOW = range(3)  # field indices of `EstimateRange`


@dataclass(frozen=True)
class StageCost:
    """Core cycles and memory traffic of one stage, with one row per segment (for inference, per call of the plan)."""

    core_cycles: CycleArray
    traffic: Traffic

    def estimate_cycles(self, board: Board, case: int = _CENTRAL) -> CycleArray:
        """Return the cycles on `board` in the fast, central or slow `case`, with one column per `CycleCause`."""
        speeds = board.speeds
        peaks = np.array([speeds.ocram_peak, speeds.sdram_peak, speeds.flash_peak])
        rates = peaks * [speeds.ocram_share[case], speeds.sdram_share[case], speeds.flash_share[case]]
        return np.hstack([self.core_cycles * speeds.core_factor[case], self.traffic * board.core_hz / rates])


class _FrameTrace(NamedTuple):
    stage_costs: list[list[StageCost]]
    """For each placement, the costs of pre-processing, inference and decoding."""
    instruction_counts: list[int]
    stack_bytes: int


def profile(model: Model, board: Board = DEFAULT_BOARD, photo: PixelArray | None = None) -> Profile:
    """Estimate the cycles and memory use of one frame of `model` on `board`, with the compiled engine.

    The frame has the size and the format of the board's camera. It shows `photo`, or by default the sample image.
    """
    board = select_camera_mode(board, model)
    if isinstance(model, Application):
        from mcu_det.profiling.applications import profile_application  # which builds on this module

        return profile_application(model, board, photo)
    compiled, placement = compile_for_board(model.graph, board)
    return profile_placements(model, compiled, [placement], photo)[0]


def profile_placements(
    model: Model, compiled: CompiledModel, placements: Sequence[MemoryPlacement], photo: PixelArray | None = None
) -> list[Profile]:
    """Trace `compiled` once, and return its profile under each of `placements`, whose boards have the same core."""
    if limit_error := find_tracing_limit_error(compiled):
        raise InputError(limit_error)
    key = [
        "frame trace",
        compute_graph_digest(model.graph),
        model.description.model_dump_json(),
        compiled.files,
        placements,
        get_sample_image_path().read_bytes() if photo is None else photo.tobytes(),
        None if photo is None else photo.shape,
        get_compiler_identity(),
        [library.__version__ for library in (capstone, np, PIL, unicorn)],
    ]
    frame = load_or_compute(key, lambda: _trace_frame(model, compiled, placements, photo))
    return [
        _build_profile(compiled, placement, stage_costs, frame)
        for placement, stage_costs in zip(placements, frame.stage_costs, strict=True)
    ]


def build_camera_fields(placement: MemoryPlacement, held_cycles: int, frame_cycles: int) -> dict[str, Any]:
    """Return the camera's fields of `Profile`, for a frame whose buffer is borrowed for `held_cycles`."""
    board, buffers = placement.board, placement.frame_buffers
    camera_fps = buffers.estimate_fps(held_cycles / board.core_hz, frame_cycles / board.core_hz) if buffers else None
    return {
        "frame_format": board.camera_port.format_name,
        "frame_memory": placement.frame_memory,
        "frame_buffers": buffers,
        "camera_fps": camera_fps and round(camera_fps, 3),
    }


def _build_profile(
    compiled: CompiledModel, placement: MemoryPlacement, stage_costs: list[StageCost], frame: _FrameTrace
) -> Profile:
    board = placement.board
    preprocess_cycles, call_cycles, decode_cycles = (cost.estimate_cycles(board) for cost in stage_costs)
    stage_cycles = [round(cycles.sum()) for cycles in (preprocess_cycles, call_cycles, decode_cycles)]
    slowest, fastest = (sum(cost.estimate_cycles(board, case).sum() for cost in stage_costs) for case in (_SLOW, _FAST))
    return Profile(
        board=board.name,
        core_hz=board.core_hz,
        frame_size=board.frame_size,
        **build_camera_fields(placement, stage_cycles[0], sum(stage_cycles)),
        macs=sum(layer.macs for layer in compiled.layers),
        instructions=sum(frame.instruction_counts),
        inference_instructions=frame.instruction_counts[1],
        frame_cycles=sum(stage_cycles),
        preprocess_cycles=stage_cycles[0],
        inference_cycles=stage_cycles[1],
        decode_cycles=stage_cycles[2],
        inference_issue_cycles=_sum_by_cause(call_cycles)[CycleCause.ISSUE],
        causes=_sum_by_cause(np.vstack([preprocess_cycles, call_cycles, decode_cycles])),
        estimated_fps=round(board.core_hz / sum(stage_cycles), 3),
        fps_range=(round(board.core_hz / slowest, 3), round(board.core_hz / fastest, 3)),
        ram_bytes=compiled.ram_bytes,
        stack_bytes=frame.stack_bytes,
        flash_bytes=compiled.flash_bytes,
        shortfall=placement.format_memory_overflow(),
        code_in=placement.code_memory,
        weights_in=placement.weight_memories,
        layers=_build_layer_profiles(compiled, call_cycles),
        buffers=_build_buffer_profiles(compiled, placement),
    )


def _trace_frame(
    model: Model, compiled: CompiledModel, placements: Sequence[MemoryPlacement], frame_image: PixelArray | None
) -> _FrameTrace:
    board = placements[0].board
    target = board.target
    image = link_stages(model, compiled, target, frame_image, board.frame_size, board.camera_port.pixel_format)
    emulator, traffic_models = Emulator(image), [TrafficModel(image, compiled, placement) for placement in placements]
    cached_ranges = {addresses for traffic_model in traffic_models for addresses in traffic_model.cached_ranges}
    stage_costs: list[list[StageCost]] = [[] for _ in placements]
    instruction_counts = []
    for stage in (PREPROCESS, INVOKE, DECODE):
        if stage == INVOKE:
            trace = trace_call(emulator, stage)
            segment_starts = np.append(0, trace.find_visits(image.symbols[LAYER_HOOK].address)[:-1])
            traffic = [
                traffic_model.estimate_network_traffic(trace, segment_starts) for traffic_model in traffic_models
            ]
        else:
            with record_accesses(emulator, cached_ranges) as accesses:
                trace = trace_call(emulator, stage)
            segment_starts, access_array = np.array([0]), np.array(accesses, np.intp)
            traffic = [traffic_model.estimate_access_traffic(access_array) for traffic_model in traffic_models]
        core_cycles = np.column_stack(
            [np.add.reduceat(cycles, segment_starts) for _, cycles in estimate_core_cycles(trace, target.timing)]
        )
        for costs, stage_traffic in zip(stage_costs, traffic, strict=True):
            costs.append(StageCost(core_cycles, stage_traffic))
        instruction_counts.append(trace.instruction_count)
    return _FrameTrace(stage_costs, instruction_counts, emulator.measure_stack_bytes())


def _sum_by_cause(cycles: CycleArray) -> dict[CycleCause, int]:
    return {cause: round(total) for cause, total in zip(CycleCause, cycles.sum(axis=0), strict=True)}


def _build_layer_profiles(compiled: CompiledModel, call_cycles: CycleArray) -> list[LayerProfile]:
    steps, plan = compiled.program.steps, compiled.plan
    call_layer_indices = np.array(
        [steps[call.step_index].layer_index for cascade in plan.cascades for call in cascade.calls]
    )
    buffer_indices = {key: buffer_index for buffer_index, key in enumerate(plan.buffers)}
    outputs = {step.layer_index: buffer_indices[step.output] for step in steps}
    return [
        _build_layer_profile(layer, call_cycles[call_layer_indices == index], outputs[index])
        for index, layer in enumerate(compiled.layers)
    ]


def _build_layer_profile(layer: PlannedLayer, call_cycles: CycleArray, output: int) -> LayerProfile:
    cycles = round(call_cycles.sum())
    per_mac = round(cycles / layer.macs, 3) if layer.macs else None
    return LayerProfile(
        **vars(layer), cycles=cycles, cycles_per_mac=per_mac, causes=_sum_by_cause(call_cycles), output=output
    )


def _build_buffer_profiles(compiled: CompiledModel, placement: MemoryPlacement) -> list[BufferProfile]:
    steps = compiled.program.steps
    layers = [[steps[index].layer_index for index in cascade.steps] for cascade in compiled.plan.cascades] or [[0]]
    memories: dict[str, Memory] = {"fast": placement.activation_memory, "bulk": placement.bulk_memory}
    return [
        BufferProfile(
            name=buffer.name,
            kind="scratch" if not isinstance(key, FeatureMap) else "ring" if buffer.row_count < key.height else "map",
            memory=memories[buffer.region],
            offset=buffer.offset,
            nbytes=buffer.nbytes,
            first_layer=min(layers[buffer.lifetime[0]]),
            last_layer=max(layers[: buffer.lifetime.stop][-1]),
        )
        for key, buffer in compiled.plan.buffers.items()
    ]
