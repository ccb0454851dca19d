"""Device loop of the viewer: applies the page's settings and converts device reports to events."""

import base64
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NoReturn

from mcu_det.applications.config import ApplicationConfig, LineConfig, parse_config
from mcu_det.boards import BOARDS, DEFAULT_BOARD
from mcu_det.capture import capture_frame, encode_png
from mcu_det.converters.detection.preprocess import PixelArray
from mcu_det.converters.errors import InputError
from mcu_det.images import load_image
from mcu_det.link.device import Device
from mcu_det.link.errors import LinkError
from mcu_det.link.protocol import BASE_BAUD
from mcu_det.link.reports import FrameResult
from mcu_det.viewer.controls import LineRequest, PageClient, Upload, ViewerControls
from mcu_det.viewer.events import (
    CaptureReply,
    DeviceEvent,
    Event,
    FrameEvent,
    FrameSource,
    ImageEvent,
    LineReply,
    NoticeEvent,
    UploadReply,
    ViewerBox,
)
from mcu_det.viewer.line_store import LineStore

_RECONNECT_INTERVAL_SECONDS = 0.5
_BAUD_RENEGOTIATION_INTERVAL_SECONDS = 10
_MIN_WIDE_PREVIEW_BAUD = 460_800
_NARROW_PREVIEW_WIDTH, _WIDE_PREVIEW_WIDTH = 80, 160


class ViewerSession:
    def __init__(
        self,
        publish_event: Callable[[Event], None],
        controls: ViewerControls,
        line_store: LineStore,
        estimate: dict[str, float] | None = None,
    ) -> None:
        """For a simulated device, `estimate` gives the duration in microseconds of the frame and of each stage."""
        self._publish_event = publish_event
        self._controls = controls
        self._line_store = line_store
        self._estimate = estimate
        self._drawn_lines: list[LineConfig] | None = None
        self._webcam_start_time: float | None = None
        self._threshold: float | None = None
        self._uploaded_image: PixelArray | None = None
        self._source: FrameSource = "camera"
        self._waiting_client: PageClient | None = None
        self._has_connected = False

    def run_with_reconnect(self, connect: Callable[[], AbstractContextManager[Device]]) -> NoReturn:
        """Stream events indefinitely, calling `connect` again after each LinkError, once it has succeeded."""
        reported_error = ""
        while True:
            try:
                with connect() as device:
                    reported_error = ""
                    self.stream_events(device)
            except LinkError as error:
                if not self._has_connected:
                    raise
                if not reported_error:  # report only the root cause, not the failed reconnects after it
                    reported_error = str(error)
                    self._publish_event(NoticeEvent(text=f"Waiting for the board: {reported_error}", is_offline=True))
                time.sleep(_RECONNECT_INTERVAL_SECONDS)

    def stream_events(self, device: Device) -> NoReturn:
        if device.status.is_emulated and not self._estimate:
            raise LinkError("the device is Renode, which is not cycle-accurate; specify --model to show the estimate")
        self._has_connected = True
        max_baud = BASE_BAUD if self._estimate else device.speed_up()
        negotiation_time = time.monotonic()
        if self._drawn_lines is not None and device.application_config and device.application_config.tracker:
            device.restart_application(self._drawn_lines)
        self._publish_event(self._build_device_event(device))
        self._publish_event(NoticeEvent(text=""))
        self._start_detection(device, publish_image=True)
        camera_warnings = device.status.camera.list_warnings()
        while True:
            if camera_warnings != (camera_warnings := device.status.camera.list_warnings()):
                self._publish_event(self._build_device_event(device))
            # A device reset restores the base baud rate.
            if device.baud < max_baud and time.monotonic() - negotiation_time > _BAUD_RENEGOTIATION_INTERVAL_SECONDS:
                max_baud, negotiation_time = device.speed_up([max_baud]), time.monotonic()
                self._start_detection(device, publish_image=False)
            if line_request := self._controls.pop_line_request():
                line_request.client.send_reply(LineReply(text=self._apply_lines(device, line_request)))
            if capture_clients := self._controls.pop_capture_clients():
                reply = self._capture_frame(device)
                for client in capture_clients:
                    client.send_reply(reply)
            self._apply_requests(device)
            for report in device.poll_reports():
                if self._uploaded_image is None and isinstance(report, FrameResult):
                    self._publish_event(self._build_frame_event(device, report, "camera"))
                elif self._uploaded_image is None and not isinstance(report, FrameResult):
                    self._publish_event(ImageEvent.from_pixels(report, "camera"))

    def _capture_frame(self, device: Device) -> CaptureReply:
        if device.status.camera.source == "built-in":
            return CaptureReply(error=f"There is no camera to capture from: {device.status.camera.failure}.")
        png = encode_png(capture_frame(device, threshold=self._threshold))
        self._start_detection(device, publish_image=False)
        return CaptureReply(png_base64=base64.b64encode(png).decode())

    def _apply_lines(self, device: Device, request: LineRequest) -> str:
        """Send the lines of `request` to `device`, or save them. Return the message for the page."""
        config = device.application_config
        if not (config and config.tracker):
            return "The firmware has no tracker."
        existing_lines = {line.points: line for line in config.line}  # keeps the dead band of an unchanged line
        tables = [existing_lines.get(points, {"points": points}) for points in request.lines]
        try:
            lines = parse_config(ApplicationConfig, config.to_document() | {"line": tables}).line
            if request.should_save:
                return (
                    f"Saved in {self._line_store.save_lines(lines)}. Flash that file to keep the lines after a reset."
                )
        except InputError as error:
            return f"The lines were not {'saved' if request.should_save else 'changed'}: {error}"
        device.pause_camera()
        device.restart_application(lines)
        self._drawn_lines = lines
        self._publish_event(self._build_device_event(device))
        self._start_detection(device, publish_image=False)
        return ""

    def _get_upload_seconds(self) -> float:
        """Return the upload's time in the webcam's sequence. It is 0, which resets an application, for a file."""
        if self._source != "webcam":
            return 0
        now = time.monotonic()
        self._webcam_start_time = self._webcam_start_time or now
        return now - self._webcam_start_time

    def _apply_requests(self, device: Device) -> None:
        threshold, request = self._controls.pop_requests()
        if threshold is not None:
            self._threshold = threshold
        if isinstance(request, Upload):
            try:
                self._uploaded_image, self._source = _decode_image(request.content), request.source
                self._waiting_client = request.client
            except InputError as error:
                request.client.send_reply(UploadReply(error=str(error)))
                request = None
        elif request == "camera":
            self._uploaded_image, self._source = None, request
        if self._source != "webcam":
            self._webcam_start_time = None
        if request is None and self._source == "webcam":  # its next frame gets the new threshold
            return
        if threshold is not None or request is not None:
            self._start_detection(device, publish_image=request is not None)

    def _start_detection(self, device: Device, *, publish_image: bool) -> None:
        if self._uploaded_image is None:
            is_fast = self._estimate or device.baud >= _MIN_WIDE_PREVIEW_BAUD
            device.start_camera(
                self._threshold, preview_width=_WIDE_PREVIEW_WIDTH if is_fast else _NARROW_PREVIEW_WIDTH
            )
            return
        frame = device.detect(self._uploaded_image, self._threshold, self._get_upload_seconds())
        if publish_image:
            self._publish_event(ImageEvent.from_pixels(self._uploaded_image, self._source))
        self._publish_event(self._build_frame_event(device, frame, self._source))
        if self._waiting_client:
            self._waiting_client.send_reply(UploadReply())
            self._waiting_client = None

    def _build_device_event(self, device: Device) -> DeviceEvent:
        manifest, config = device.manifest, device.application_config
        board = BOARDS.get(manifest.board, DEFAULT_BOARD)
        head_warnings = [] if manifest.has_head else ["the description has no [head], so the model gives no boxes"]
        return DeviceEvent(
            state="simulated" if self._estimate else "live",
            board=board.title,
            engine=manifest.engine,
            input_shape=manifest.input_shape,
            labels=manifest.labels,
            threshold=manifest.threshold if self._threshold is None else self._threshold,
            timing="estimated" if self._estimate else "measured",
            clock_hz=board.core_hz if self._estimate else device.status.clock_hz,
            placement=device.status.placement,
            has_tracker=bool(config and config.tracker),
            lines=[line.points for line in config.line] if config else [],
            regions=[region.points for region in config.region] if config else [],
            warnings=device.status.list_slowdowns(board.core_hz) + head_warnings + device.status.camera.list_warnings(),
        )

    def _build_frame_event(self, device: Device, frame: FrameResult, source: FrameSource) -> FrameEvent:
        microseconds = self._estimate or {"frame": frame.period_microseconds, **frame.microseconds}
        width, height = (max(1, side) for side in frame.size)
        return FrameEvent(
            source=source,
            boxes=[
                ViewerBox(
                    label=detection.label,
                    score=detection.score,
                    track=detection.track,
                    corners=(x1 / width, y1 / height, x2 / width, y2 / height),
                )
                for detection in frame.detections
                for x1, y1, x2, y2 in [detection.box]
            ],
            milliseconds={stage: duration / 1000 for stage, duration in microseconds.items()},
            baud=device.baud,
            damaged_packets=device.corrupt_packet_count,
            report=frame.report.to_json() if frame.report else {},
        )


def _decode_image(content: bytes) -> PixelArray:
    """Decode `content` with `load_image`, so that the detections equal those of `predict`."""
    with tempfile.TemporaryDirectory(prefix="mcu-det-") as directory:
        path = Path(directory, "image")
        path.write_bytes(content)
        try:
            return load_image(path)
        except InputError as error:
            raise InputError(str(error).replace(f"the image {path}", "it").replace(str(path), "it")) from None
