"""The host's half of the simulated camera: it renders a scene in the mode that the sensor model requests.

The models themselves are in renode/stubs/camera/, whose `binding` module describes the messages.
"""

import contextlib
import itertools
import socket
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import pydantic

from mcu_det.building.frame_buffers import encode_camera_frame
from mcu_det.camera_config import CameraFormat
from mcu_det.converters.detection.description import InputConfig
from mcu_det.converters.detection.preprocess import PixelArray, resize_and_pad
from mcu_det.video import VideoFrame, inspect_video, read_video

# White, yellow, cyan, green, magenta, red, blue and black.
COLOR_BARS = 255 * np.array(list(itertools.product((1, 0), repeat=3)), np.uint8)[:, [1, 0, 2]]

_ACCEPT_POLL_SECONDS = 0.1


class FrameRequest(pydantic.BaseModel):
    """The sensor's output mode, which the model derives from its registers, and the state of the simulation."""

    width: int
    height: int
    frame_rate: int
    pixel_format: CameraFormat
    mirror: bool
    flip: bool
    test_pattern: bool
    has_bit_errors: bool = False
    """Whether the CSI samples the parallel bus while its data lines change."""
    delivered_count: int
    """The number of frames that the CSI has completed."""
    microseconds: int
    """Virtual time."""


class Scene(Protocol):
    """What the sensor sees."""

    is_lockstep: bool
    """Whether the firmware's capture timestamps are those of the scene's frames, instead of the virtual time."""

    def get_frame(self, request: FrameRequest) -> VideoFrame | None:
        """Return the frame to expose, or None to delay the sensor. This is called on another thread."""


class LockstepScene:
    """Delivers each frame passed to `present_frame` exactly once, however long the firmware takes."""

    is_lockstep = True

    def __init__(self) -> None:
        self._current: tuple[int, VideoFrame | None] = (0, None)  # the number of frames so far, and the last

    def present_frame(self, frame: VideoFrame) -> None:
        """The previous frame must have been delivered."""
        self._current = (self._current[0] + 1, frame)

    def get_frame(self, request: FrameRequest) -> VideoFrame | None:
        presented_count, frame = self._current
        return frame if request.delivered_count < presented_count else None


class StillScene:
    is_lockstep = False

    def __init__(self, pixels: PixelArray) -> None:
        self._frame = VideoFrame(0, 0, pixels)

    def get_frame(self, request: FrameRequest) -> VideoFrame:
        return self._frame


class VideoScene:
    """Plays a video in a loop in virtual time, so the sensor repeats or skips frames according to its own rate."""

    is_lockstep = False

    def __init__(self, path: Path) -> None:
        self._frames = self._loop_frames(path, float(1 / inspect_video(path).frame_rate))
        self._current, self._next = next(self._frames), next(self._frames)
        self._previous_microseconds: int | None = None
        self._seconds = 0.0

    @staticmethod
    def _loop_frames(path: Path, frame_seconds: float) -> Iterator[VideoFrame]:
        start_seconds = 0.0
        while True:
            for frame in read_video(path):
                yield VideoFrame(frame.index, start_seconds + frame.seconds, frame.pixels)
            start_seconds += frame.seconds + frame_seconds

    def get_frame(self, request: FrameRequest) -> VideoFrame:
        if self._previous_microseconds is not None:  # the video pauses while the firmware does not capture
            self._seconds += min((request.microseconds - self._previous_microseconds) / 1e6, 4 / request.frame_rate)
        self._previous_microseconds = request.microseconds
        while self._next.seconds <= self._seconds:
            self._current, self._next = self._next, next(self._frames)
        return self._current


def _add_bit_errors(data: bytes, seed: int) -> bytes:
    """Return `data` with one bit in 16 inverted."""
    is_inverted = np.random.default_rng(seed).integers(0, 16, 8 * len(data), np.uint8) == 0
    return (np.frombuffer(data, np.uint8) ^ np.packbits(is_inverted)).tobytes()


@dataclass
class SimulatedCamera:
    """A camera module for `Simulation.attach_camera`."""

    sensor: str
    scene: Scene
    optics: InputConfig = field(default_factory=InputConfig)
    """Its `resize` and `pad` say how a scene of another aspect ratio fills the sensor."""
    has_cached_buffers: bool = True
    """Whether each frame must be preceded by a cache invalidation by set and way; False for uncached frame buffers."""
    repeat_low_bits: bool = True
    """See `encode_camera_frame`."""
    last_request: FrameRequest | None = field(default=None, init=False)
    error: Exception | None = field(default=None, init=False)
    """The exception that stopped the rendering thread."""

    def render_frame(self, rgb: PixelArray, request: FrameRequest) -> bytes:
        """Return the bytes that the CSI stores when the sensor sees `rgb` in the mode of `request`."""
        if request.test_pattern:
            row = COLOR_BARS[np.arange(request.width) * len(COLOR_BARS) // request.width]
            image = np.tile(row, (request.height, 1, 1))
        else:
            image = resize_and_pad(rgb, self.optics, (request.width, request.height))
        image = image[:: -1 if request.flip else 1, :: -1 if request.mirror else 1]
        data = encode_camera_frame(image, request.pixel_format, repeat_low_bits=self.repeat_low_bits)
        return _add_bit_errors(data, seed=request.delivered_count) if request.has_bit_errors else data

    @contextlib.contextmanager
    def serve_frames(self) -> Iterator[int]:
        """Serve one client on a background thread, and yield the loopback port. The thread ends with the client."""
        is_closing = threading.Event()
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(_ACCEPT_POLL_SECONDS)
        port = listener.getsockname()[1]
        threading.Thread(target=self._accept_client, args=(listener, is_closing), daemon=True).start()
        try:
            yield port
        finally:
            is_closing.set()

    def _accept_client(self, listener: socket.socket, is_closing: threading.Event) -> None:
        connection = None
        with listener:
            while not connection and not is_closing.is_set():
                with contextlib.suppress(TimeoutError):
                    connection, _ = listener.accept()
        if connection:
            with connection, contextlib.suppress(ConnectionError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                self._serve_requests(connection)

    def _serve_requests(self, connection: socket.socket) -> None:
        with connection.makefile("rb") as lines:
            for line in lines:
                try:
                    request = self.last_request = FrameRequest.model_validate_json(line)
                    frame = self.scene.get_frame(request)
                    pixels = self.render_frame(frame.pixels, request) if frame else b""
                except Exception as error:  # raised on the main thread, by Simulation.check_running
                    self.error = error
                    return
                microseconds = round(frame.seconds * 1e6) % 2**32 if frame else 0
                connection.sendall(struct.pack("<II", len(pixels), microseconds) + pixels)
