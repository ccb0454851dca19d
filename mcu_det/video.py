"""Video files: decoding to upright 8-bit RGB frames with timestamps, and encoding to H.264."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from mcu_det.converters.errors import InputError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv", ".mpg", ".mpeg", ".ts", ".mts"}
    | {".m2ts", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".mjpg", ".y4m"}
)
MAX_VIDEO_SIDE = 8192
# Demuxers that read only the named file. A playlist saved under a video's name could refer to other files or URLs.
_DEMUXERS = "mov,matroska,avi,asf,flv,ogg,mpeg,mpegvideo,mpegts,h264,hevc,mjpeg,jpeg_pipe,yuv4mpegpipe"
_DEMUXERS_WITH_STATED_DURATION = ("mov", "matroska")
_DURATION_TOLERANCE_SECONDS = 0.5
_DEFAULT_FRAME_RATE = Fraction(25)
_OUTPUT_TIME_BASE = Fraction(1, 90_000)


@dataclass(frozen=True)
class VideoFrame:
    index: int
    seconds: float
    """Presentation time relative to the first frame; strictly increasing."""
    pixels: NDArray[np.uint8]
    """RGB, [height, width, 3], with the display rotation applied."""


@dataclass(frozen=True)
class VideoInfo:
    size: tuple[int, int]
    """Width and height after applying the display rotation."""
    frame_rate: Fraction
    """Mean frames per second."""
    frame_count: int
    pixel_aspect_ratio: Fraction = Fraction(1)
    """Displayed width / height of a pixel, after applying the display rotation."""


def is_video_file(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


@contextlib.contextmanager
def _open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open the video stream of `path`, converting FFmpeg's errors to InputError."""
    if not path.is_file():
        raise InputError(f"video {path} does not exist")
    try:
        with av.open(path, container_options={"format_whitelist": _DEMUXERS}) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise InputError(f"{path} has no video stream")
            if (codec := stream.cctx) is None:
                raise InputError(f"{path} uses a video codec for which there is no decoder; re-encode it as H.264")
            if max(codec.width, codec.height) > MAX_VIDEO_SIDE:
                raise InputError(f"{path} is {codec.width}x{codec.height}; the limit is {MAX_VIDEO_SIDE} per side")
            yield container, stream
    except av.FFmpegError as error:
        raise InputError(f"{path} is truncated, corrupt or not a video ({error.strerror})") from None


def _get_frame_rate(stream: av.VideoStream) -> Fraction:
    rate = stream.average_rate or stream.guessed_rate
    return Fraction(rate.numerator, rate.denominator) if rate else _DEFAULT_FRAME_RATE


def inspect_video(path: Path) -> VideoInfo:
    """Validate `path` and return its metadata. Reads every packet, but decodes only the first frame."""
    with _open_video(path) as (container, stream):
        frame_count, end_seconds, is_truncated = 0, 0.0, False
        for packet in container.demux():
            if packet.size and packet.stream is stream:
                frame_count += not packet.is_discard
                is_truncated = packet.is_corrupt  # the demuxer flags a packet that ends early
            if packet.pts is not None and packet.time_base:
                end_seconds = max(end_seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        frame_rate, stored_width = _get_frame_rate(stream), stream.cctx.width
        ratio = stream.sample_aspect_ratio or Fraction(1)
        if container.format.name.startswith(_DEMUXERS_WITH_STATED_DURATION) and container.duration:
            tolerance = max(_DURATION_TOLERANCE_SECONDS, 2 / float(frame_rate))
            is_truncated |= end_seconds < container.duration / av.time_base - tolerance
    if is_truncated:
        raise InputError(f"{path} is truncated: its data ends after {frame_count} frames; copy or export it again")
    for frame in read_video(path, max_frame_count=1):
        height, width, _ = frame.pixels.shape
        pixel_aspect_ratio = Fraction(ratio.numerator, ratio.denominator) ** (1 if width == stored_width else -1)
        return VideoInfo((width, height), frame_rate, frame_count, pixel_aspect_ratio)
    raise InputError(f"{path} contains no frames")


def _get_orientation(frame: av.VideoFrame) -> tuple[int, int]:
    """Return the counterclockwise quarter turns of `frame`, and -1 if its rows must be reversed first, otherwise 1.

    The rotation of the display matrix omits a reflection, which a front camera can store.
    """
    side_data = frame.side_data.get("DISPLAYMATRIX")
    is_reflected = side_data is not None and np.linalg.det(np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2]) < 0
    return round(frame.rotation / 90), -1 if is_reflected else 1


def read_video(path: str | Path, max_frame_count: int | None = None) -> Iterator[VideoFrame]:
    """Yield the frames of `path` one at a time, all with the size of the first. Call `inspect_video` first."""
    with _open_video(Path(path)) as (container, stream):
        frame_period = float(1 / _get_frame_rate(stream))
        seconds, time_origin = -frame_period, None
        for index, frame in enumerate(itertools.islice(container.decode(stream), max_frame_count)):
            if index == 0:
                width, height, (quarter_turns, row_step) = frame.width, frame.height, _get_orientation(frame)
            if (time := frame.time) is None:  # a raw stream
                seconds += frame_period
            else:
                if time_origin is None or time - time_origin <= seconds:  # the first timestamp, or a reset
                    time_origin = time - (seconds + frame_period)
                seconds = time - time_origin
            pixels = frame.to_ndarray(width=width, height=height, format="rgb24", threads=1)
            yield VideoFrame(
                index, seconds, np.ascontiguousarray(np.rot90(pixels[::row_step], quarter_turns), np.uint8)
            )


class VideoEncoder:
    """Writes frames with their timestamps to an H.264 MP4 file. An odd side gains a pixel, as 4:2:0 requires."""

    def __init__(self, path: Path, info: VideoInfo) -> None:
        self._container = av.open(path, "w", format="mp4")
        self._stream = self._container.add_stream(
            "libx264", info.frame_rate.limit_denominator(1001), {"preset": "superfast", "crf": "22"}
        )
        codec = self._stream.cctx
        codec.width, codec.height = (side + side % 2 for side in info.size)
        codec.pix_fmt = "yuv420p"
        codec.sample_aspect_ratio = info.pixel_aspect_ratio
        codec.time_base = _OUTPUT_TIME_BASE
        self._last_pts = -1

    def add_frame(self, pixels: NDArray[np.uint8], seconds: float) -> None:
        padding = ((0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0))
        frame = av.VideoFrame.from_ndarray(np.pad(pixels, padding, "edge"), "rgb24")
        frame.pts = self._last_pts = max(round(seconds / _OUTPUT_TIME_BASE), self._last_pts + 1)
        frame.time_base = _OUTPUT_TIME_BASE
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())
