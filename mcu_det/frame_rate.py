"""Frame rate measurement with a board's timer. Under Renode, the profiler's estimate is reported instead."""

import csv
import io
import time
from typing import Literal

import numpy as np
import pydantic

from mcu_det.boards import BOARDS, DEFAULT_BOARD
from mcu_det.link.camera_status import CameraStatus
from mcu_det.link.device import Device
from mcu_det.link.errors import LinkError
from mcu_det.link.reports import STAGES, FrameResult
from mcu_det.profiling.results import Profile

MIN_FRAME_COUNT = 3
_FRAME_TIMEOUT_SECONDS = 60
_EMULATED_FRAME_TIMEOUT_SECONDS = 900  # allows for a large model on a loaded host
_EXTERNAL_SOURCE_HINT = "check that the sensor started, and that mcu_det_link_step receives its mcu_det_frame_source"


class LatencyStatistics(pydantic.BaseModel):
    """Median, 95th percentile and maximum latency in milliseconds."""

    median: float
    p95: float
    worst: float

    @classmethod
    def from_microseconds(cls, microseconds: list[float]) -> LatencyStatistics:
        median, p95, worst = np.percentile(microseconds, [50, 95, 100], method="higher") / 1000
        return cls(median=median, p95=p95, worst=worst)


class LayerCycles(pydantic.BaseModel):
    name: str
    measured: int | None = None
    estimated: int | None = None
    instructions: int | None = None
    """Instruction count, which Renode reports instead of `measured`."""


class FrameRate(pydantic.BaseModel):
    timing: Literal["measured", "estimated"]
    fps: float
    detector_fps: float
    """The rate that the stages alone would allow, without waiting for the sensor."""
    camera: CameraStatus
    board: str
    engine: str
    model_id: str
    frame_size: tuple[int, int]
    frames: int
    dropped_results: int
    """Number of frames whose results did not reach the host. They affect only the worst-case frame time."""
    damaged_packets: int
    clock_hz: int
    """Core clock, measured against the crystal; for an estimate, the assumed clock."""
    caches: bool
    placement: dict[str, str]
    milliseconds: dict[str, LatencyStatistics]
    """Statistics for the whole frame (key `frame`) and for each stage."""
    layers: list[LayerCycles]
    slowdowns: list[str]
    samples: list[tuple[int, list[float]]] = pydantic.Field(exclude=True)
    """Per frame, its number and its durations in microseconds, in the key order of `milliseconds`."""

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["number", "timing", *(f"{stage}_ms" for stage in self.milliseconds)])
        writer.writerows(
            [number, self.timing, *(f"{duration / 1000:.3f}" for duration in times)] for number, times in self.samples
        )
        return text.getvalue()


def get_estimated_microseconds(estimate: Profile, core_hz: int, *, uses_camera: bool = False) -> dict[str, float]:
    """Return the duration of a frame and of each stage. With `uses_camera`, the former includes the sensor wait."""
    frame_cycles = core_hz / estimate.camera_fps if uses_camera and estimate.camera_fps else estimate.frame_cycles
    cycles = (frame_cycles, estimate.preprocess_cycles, estimate.inference_cycles, estimate.decode_cycles)
    return {stage: count / core_hz * 1e6 for stage, count in zip(("frame", *STAGES), cycles, strict=True)}


def measure_frame_rate(
    device: Device, seconds: float = 5, *, layers: bool = False, estimate: Profile | None = None
) -> FrameRate:
    """Run `device` on its camera for `seconds` and return its timing, per layer too if `layers` is set.

    For a device in Renode, the times come from `estimate`.
    """
    manifest, is_simulated = device.manifest, device.status.is_emulated
    if is_simulated and not estimate:
        raise LinkError("the device is Renode, which is not cycle-accurate; specify --model to get the estimate")
    if layers and not device.status.can_time_layers:
        raise LinkError(
            "this firmware cannot time layers: --layers requires the compiled engine, built with -DMCU_DET_LAYER_HOOK"
        )
    device.pause_camera()  # also drains packets corrupted by a receive buffer overflow before this call
    initial_corrupt_count = device.corrupt_packet_count
    frames = _collect_frames(device, seconds)
    core_hz = estimate.core_hz if is_simulated and estimate else BOARDS.get(manifest.board, DEFAULT_BOARD).core_hz
    if is_simulated and estimate:
        uses_camera = device.status.camera.source == "sensor"
        times = [list(get_estimated_microseconds(estimate, core_hz, uses_camera=uses_camera).values()) for _ in frames]
    else:
        times = [[frame.period_microseconds, *frame.microseconds.values()] for frame in frames]
    latencies = {
        stage: LatencyStatistics.from_microseconds([durations[index] for durations in times])
        for index, stage in enumerate(("frame", *STAGES))
    }
    if not is_simulated:
        latencies["frame"].worst = max(frame.worst_microseconds for frame in frames) / 1000
    if latencies["frame"].median <= 0:
        raise LinkError("the firmware's microsecond timer does not advance; check mcu_det_port.microseconds")
    return FrameRate(
        timing="estimated" if is_simulated else "measured",
        fps=1000 / latencies["frame"].median,
        detector_fps=1000 / (sum(latencies[stage].median for stage in STAGES) or latencies["frame"].median),
        camera=device.status.camera,
        board=manifest.board,
        engine=manifest.engine,
        model_id=manifest.model_id,
        frame_size=frames[-1].size,
        frames=len(frames),
        dropped_results=_count_dropped_frames([frame.number for frame in frames]),
        damaged_packets=max(0, device.corrupt_packet_count - initial_corrupt_count),
        clock_hz=core_hz if is_simulated else device.status.clock_hz,
        caches=device.status.has_caches,
        placement=device.status.placement,
        milliseconds=latencies,
        layers=_measure_layer_cycles(device, estimate, is_simulated) if layers else [],
        slowdowns=device.status.list_slowdowns(core_hz),
        samples=[(frame.number, durations) for frame, durations in zip(frames, times, strict=True)],
    )


def _collect_frames(device: Device, seconds: float, *, time_layers: bool = False) -> list[FrameResult]:
    device.start_camera(max_boxes=0, time_layers=time_layers)
    frames: list[FrameResult] = []
    timeout_seconds = _EMULATED_FRAME_TIMEOUT_SECONDS if device.status.is_emulated else _FRAME_TIMEOUT_SECONDS
    start_time = time.monotonic()
    while (elapsed := time.monotonic() - start_time) < seconds or len(frames) < MIN_FRAME_COUNT:
        if elapsed > seconds + timeout_seconds:
            camera = device.status.camera
            raise LinkError(
                f"the firmware responds, but its camera delivered {len(frames)} frames in {elapsed:.0f} s; "
                + (_EXTERNAL_SOURCE_HINT if camera.source == "external" else f"it counts {camera.format_counters()}")
            )
        frames += [report for report in device.poll_reports() if isinstance(report, FrameResult)]
    device.pause_camera()
    return frames


def _count_dropped_frames(frame_numbers: list[int]) -> int:
    """Sum the gaps in `frame_numbers`, modulo 2^32. A backward jump is a device reset and is not counted."""
    gaps = (np.diff(frame_numbers) - 1) % 2**32
    return int(gaps[gaps < 2**31].sum())


def _measure_layer_cycles(device: Device, estimate: Profile | None, is_simulated: bool) -> list[LayerCycles]:
    """Time the layers in a separate run, so that the counter reads do not affect the measured frame rate."""
    _collect_frames(device, 0, time_layers=True)
    names = device.manifest.layers
    has_matching_layers = estimate is not None and len(estimate.layers) == len(names)
    estimates = (
        [round(layer.cycles) for layer in estimate.layers] if estimate and has_matching_layers else [None] * len(names)
    )
    return [
        LayerCycles(name=name, estimated=estimated, **{"instructions" if is_simulated else "measured": round(count)})
        for name, count, estimated in zip(names, device.read_layer_cycles(), estimates, strict=True)
    ]
