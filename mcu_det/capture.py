"""Downloads full-size frames from a device's camera, without loss."""

import io
import itertools
import re
import time
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from mcu_det.converters.detection.preprocess import PixelArray
from mcu_det.converters.errors import InputError
from mcu_det.link.device import Device, HoldCondition
from mcu_det.support.output_directory import check_output_directory

_FILE_PATTERN = re.compile(r"frame-(\d+)\.png", re.IGNORECASE)


def capture_frame(device: Device, condition: HoldCondition = "any", threshold: float | None = None) -> PixelArray:
    """Run the camera until a frame meets `condition`, and return that frame. The device then waits for a new run."""
    config = device.application_config
    if condition == "settled" and not (config and config.settle):
        raise InputError("--on settled needs firmware with a [settle] stage, such as centernet-objectness with --track")
    if condition == "detection" and not device.manifest.has_head:
        raise InputError("--on detection needs a model whose description has a [head]")
    device.start_camera(threshold, max_boxes=0, hold=condition)
    return device.read_held_frame()


def encode_png(frame: PixelArray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG")
    return buffer.getvalue()


def capture(
    device: Device,
    output_directory: str | Path,
    condition: HoldCondition = "any",
    interval_seconds: float = 0,
    threshold: float | None = None,
) -> Iterator[Path]:
    """Save the frames that meet `condition` as PNG files, at least `interval_seconds` apart, and yield their paths.

    The numbering continues after the frames that `output_directory` already has.
    """
    output_directory = Path(output_directory)
    check_output_directory(output_directory)
    matches = (_FILE_PATTERN.fullmatch(path.name) for path in output_directory.glob("*"))
    for number in itertools.count(1 + max((int(match[1]) for match in matches if match), default=0)):
        start_time = time.monotonic()
        content = encode_png(capture_frame(device, condition, threshold))
        path = output_directory / f"frame-{number:06}.png"
        output_directory.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:  # outside any manifest: these are the user's data, and are never replaced
            file.write(content)
        yield path
        next_time = (start_time if condition == "any" else time.monotonic()) + interval_seconds
        if time.monotonic() < next_time:
            device.start_camera(threshold, max_boxes=0)  # an application keeps tracking between captures
        while time.monotonic() < next_time:
            device.poll_reports()
