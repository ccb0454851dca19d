"""Estimates the cycles of one frame of an application: that of a frame on which every stage runs in full.

Each network is traced once and multiplied by its number of runs. Everything else is traced through the application's
own entry point, with the networks replaced by the outputs that the host computed for the same frame.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from mcu_det.applications.application import CROP_LAYER_PREFIX, Application
from mcu_det.applications.c_sources import compute_code_bytes, compute_state_bytes, generate_detect_directory
from mcu_det.applications.config import FrameConfig
from mcu_det.applications.frames import prepare_frame
from mcu_det.applications.objects import to_microseconds
from mcu_det.applications.pipeline import Pipeline
from mcu_det.boards import Board
from mcu_det.building.applications import combine_placements, get_graphs, reserve_stage_memory
from mcu_det.building.engines import MODEL_SYMBOL_PREFIX
from mcu_det.building.frame_buffers import encode_camera_frame
from mcu_det.building.placement import MemoryPlacement
from mcu_det.building.planning import get_shared_arena_name, plan_compiled_models
from mcu_det.converters.backends.c_source.formatting import render_template
from mcu_det.converters.backends.c_source.interface import generate_interface_header
from mcu_det.converters.backends.compiled.engine import CompiledModel
from mcu_det.converters.detection.heads.levels import SCORE_ONE
from mcu_det.converters.detection.preprocess import ImageSize, PixelArray
from mcu_det.converters.model import Model
from mcu_det.images import load_image
from mcu_det.predict import Predictor, TensorLog
from mcu_det.profiling.caches import CacheModel
from mcu_det.profiling.cycle_model import CycleCause, estimate_core_cycles
from mcu_det.profiling.elf_image import link_image
from mcu_det.profiling.emulator import Emulator
from mcu_det.profiling.estimate import StageCost, build_camera_fields, profile_placements
from mcu_det.profiling.results import BufferProfile, LayerProfile, Profile
from mcu_det.profiling.tracing import trace_call
from mcu_det.profiling.traffic import record_accesses
from mcu_det.sample_image import get_sample_image_path

_PREPROCESSING, _INFERENCE, _DECODING, _FRAME_UNUSED = range(4)  # values of mcu_det_event
_MAX_EVENT_COUNT = 8192
_FRAME_PERIOD_MICROSECONDS = 100_000
_WARM_UP_FRAME_COUNT = 1  # starts the tracks, so that the traced frame associates them


class _StageTrace(NamedTuple):
    preprocess_cost: StageCost
    decode_cost: StageCost
    instruction_count: int
    stack_bytes: int


def _count_runs(application: Application) -> list[int]:
    """Return the largest number of inferences in one frame, for each model."""
    tiles, crop = application.config.tiles, application.config.crop
    return [tiles.columns * tiles.rows if tiles else 1, *([crop.count * crop.passes] if crop else [])]


def profile_application(application: Application, board: Board, image_pixels: PixelArray | None = None) -> Profile:
    """Like `profile`; `layers` has totals over all runs. In a user's project, the application sets the frame size."""
    board, name = reserve_stage_memory(board, application), MODEL_SYMBOL_PREFIX
    plans = plan_compiled_models(get_graphs(application, name), board, get_shared_arena_name(name))
    return profile_planned_application(application, list(plans.values()), image_pixels)


def profile_planned_application(
    application: Application, plans: list[tuple[CompiledModel, MemoryPlacement]], image_pixels: PixelArray | None = None
) -> Profile:
    """Return the profile of `application`, whose models are compiled and placed as `plans` says."""
    board, run_counts = plans[0][1].board, _count_runs(application)
    profiles = [
        profile_placements(model, compiled, [placement])[0]
        for model, (compiled, placement) in zip(application.get_models("").values(), plans, strict=True)
    ]
    placement = combine_placements([placement for _, placement in plans])
    frame_config = None if placement.frame_buffers or board.project_frame_size else application.frame_config
    size = frame_config.size if frame_config else board.frame_size
    stages = _trace_stages(
        application, placement, load_image(get_sample_image_path()) if image_pixels is None else image_pixels, size
    )
    layers, buffers = _combine_layers(profiles, run_counts)

    preprocess_cycles, decode_cycles = (cost.estimate_cycles(board).sum(axis=0) for cost in stages[:2])
    inference_causes = sum((Counter(layer.causes) for layer in layers), Counter[CycleCause]())
    causes = {
        cause: inference_causes[cause] + round(cycles)
        for cause, cycles in zip(CycleCause, preprocess_cycles + decode_cycles, strict=True)
    }
    stage_cycles = round(preprocess_cycles.sum()), sum(layer.cycles for layer in layers), round(decode_cycles.sum())
    inference_instructions = sum(
        result.inference_instructions * count for result, count in zip(profiles, run_counts, strict=True)
    )
    fps, detector = board.core_hz / sum(stage_cycles), profiles[0]
    # The networks dominate, so the whole frame has the detector's relative uncertainty.
    min_fps, max_fps = (round(fps * bound / detector.estimated_fps, 3) for bound in detector.fps_range)
    # Without a crop stage, the frame is released before the last inference.
    held_cycles = sum(stage_cycles[:2]) - (0 if application.crop_model else detector.inference_cycles)
    return Profile(
        board=board.name,
        core_hz=board.core_hz,
        frame_size=size,
        **build_camera_fields(placement, held_cycles, sum(stage_cycles)),
        macs=sum(layer.macs for layer in layers),
        instructions=stages.instruction_count + inference_instructions,
        inference_instructions=inference_instructions,
        frame_cycles=sum(stage_cycles),
        preprocess_cycles=stage_cycles[0],
        inference_cycles=stage_cycles[1],
        decode_cycles=stage_cycles[2],
        inference_issue_cycles=inference_causes[CycleCause.ISSUE],
        causes=causes,
        estimated_fps=round(fps, 3),
        fps_range=(min_fps, max_fps),
        ram_bytes=max(result.ram_bytes for result in profiles) + compute_state_bytes(application),
        stack_bytes=stages.stack_bytes + max(compiled.stack_bytes for compiled, _ in plans),
        flash_bytes=sum(result.flash_bytes for result in profiles) + compute_code_bytes(application),
        shortfall=placement.format_memory_overflow(),
        code_in=placement.code_memory,
        weights_in=placement.weight_memories,
        layers=layers,
        buffers=buffers,
    )


def _combine_layers(profiles: list[Profile], run_counts: list[int]) -> tuple[list[LayerProfile], list[BufferProfile]]:
    layers: list[LayerProfile] = []
    buffers: list[BufferProfile] = []
    for index, (result, count) in enumerate(zip(profiles, run_counts, strict=True)):
        layer_offset, buffer_offset = len(layers), len(buffers)
        for layer in result.layers:
            fields = {
                "name": CROP_LAYER_PREFIX * index + layer.name,
                "macs": count * layer.macs,
                "cycles": count * layer.cycles,
                "causes": {cause: count * cycles for cause, cycles in layer.causes.items()},
                "output": buffer_offset + layer.output,
            }
            layers.append(layer.model_copy(update=fields))
        for buffer in result.buffers:
            lifetime = {
                "first_layer": layer_offset + buffer.first_layer,
                "last_layer": layer_offset + buffer.last_layer,
            }
            buffers.append(buffer.model_copy(update=lifetime))
    return layers, buffers


def _record_outputs(application: Application, frame: PixelArray) -> tuple[float, list[TensorLog]]:
    """Return a threshold at which a crop stage has an object to work on, and each model's tensors for `frame`."""
    logs: list[TensorLog] = []

    def create_detector(model: Model) -> Predictor:
        logs.append([])
        return Predictor(model, tensor_log=logs[-1])

    threshold = application.threshold
    if application.crop_model:
        probe = replace(application, crop_model=None)
        objects, _ = Pipeline(probe, Predictor).process_frame(frame, 0, 0)
        threshold = min(threshold, objects[0].score / SCORE_ONE) if objects else threshold
    Pipeline(application, create_detector).process_frame(frame, 0, threshold)
    return threshold, logs


def _load_stages(application: Application, board: Board, frame: PixelArray) -> Emulator:
    """Return an emulator in which the application has started and processed `frame`."""
    name, gate = MODEL_SYMBOL_PREFIX, application.config.motion_gate
    models = application.get_models(name)
    threshold, logs = _record_outputs(application, frame)
    files = generate_detect_directory(application, name)
    files |= {f"{prefix}.h": generate_interface_header(model.graph, prefix) for prefix, model in models.items()}
    files["stages.c"] = render_template(
        "mcu_det.profiling",
        "application_stages.c.j2",
        name=name,
        models=models,
        run_counts=dict(zip(models, map(len, logs), strict=True)),
        size=(frame.shape[1], frame.shape[0]),
        camera_port=board.camera_port,
        threshold=threshold,
        max_event_count=_MAX_EVENT_COUNT,
        period_microseconds=to_microseconds(gate.refresh_seconds) if gate else _FRAME_PERIOD_MICROSECONDS,
    )
    emulator = Emulator(link_image(files, ("-O2",), board.target))
    symbols = emulator.image.symbols
    emulator.write_memory(symbols["frame_pixels"].address, encode_camera_frame(frame, board.camera_port.pixel_format))
    for prefix, log in zip(models, logs, strict=True):
        for run_index, (_, *outputs) in enumerate(log):
            for output_index, output in enumerate(outputs):
                symbol = symbols[f"{prefix}_recorded_{output_index}"]
                emulator.write_memory(symbol.address + run_index * symbol.size // len(log), output.tobytes())
    for function in ("start_application", *["process_frame"] * _WARM_UP_FRAME_COUNT):
        emulator.call_function(function)
    return emulator


def _trace_stages(
    application: Application, placement: MemoryPlacement, image_pixels: PixelArray, size: ImageSize
) -> _StageTrace:
    board = placement.board
    padded = np.asarray(ImageOps.pad(Image.fromarray(image_pixels), size, Image.Resampling.BOX))
    frame = prepare_frame(padded, FrameConfig(size=size), application.description.input, size)
    emulator = _load_stages(application, board, frame)
    image, target = emulator.image, board.target
    cache = CacheModel(target.data_cache_bytes, target.cache_line_bytes, image.end_address)
    cached_ranges = image.symbols["frame_pixels"].addresses, image.sections[".rodata"].addresses
    cache.map_range(cached_ranges[0], placement.frame_memory)
    cache.map_range(cached_ranges[1], "flash")
    event_array = image.symbols["events"].addresses
    with record_accesses(emulator, [*cached_ranges, event_array]) as accesses:
        trace = trace_call(emulator, "process_frame")

    # A segment runs from one event to the next.
    segment_starts = np.append(0, trace.find_visits(image.symbols["record_event"].address))
    core_cycles = np.column_stack(
        [np.add.reduceat(cycles, segment_starts) for _, cycles in estimate_core_cycles(trace, target.timing)]
    )
    addresses = np.array(accesses, np.intp)[:, 0]
    traffic = []
    for segment in np.split(addresses, np.flatnonzero(np.isin(addresses, event_array))):
        cache.access_lines(segment // target.cache_line_bytes)
        traffic.append(cache.drain_traffic())
    events = [_PREPROCESSING, *emulator.read_memory(event_array.start, len(segment_starts) - 1)]
    stages = np.array(events)
    for index in np.flatnonzero(stages > _DECODING):  # these events continue the current stage
        stages[index] = stages[index - 1]
    weights = _compute_segment_weights(application, events)[:, None]
    preprocess_cost, decode_cost = (
        StageCost((core_cycles * weights)[mask], (np.array(traffic) * weights)[mask])
        for mask in (stages == _PREPROCESSING, stages != _PREPROCESSING)
    )
    return _StageTrace(preprocess_cost, decode_cost, trace.instruction_count, emulator.measure_stack_bytes())


def _compute_segment_weights(application: Application, events: list[int]) -> np.typing.NDArray[np.float64]:
    """Return a factor for each segment, which scales the crop passes that ran to the most that can run."""
    weights = np.ones(len(events))
    detector_run_count, *crop_run_counts = _count_runs(application)
    inferences = [index for index, event in enumerate(events) if event == _INFERENCE]
    if traced_crop_count := len(inferences) - detector_run_count:
        start = events.index(_PREPROCESSING, inferences[detector_run_count - 1])
        weights[start : events.index(_FRAME_UNUSED)] = crop_run_counts[0] / traced_crop_count
    return weights
