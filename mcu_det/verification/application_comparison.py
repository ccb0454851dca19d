"""Comparison of an application on a device with the host: every tensor, box and report of a sequence of frames."""

import functools
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from mcu_det.applications.application import Application
from mcu_det.applications.pipeline import Pipeline
from mcu_det.converters.detection.preprocess import PixelArray
from mcu_det.link.device import Device
from mcu_det.predict import Predictor, TensorLog
from mcu_det.verification.comparison import InputComparison
from mcu_det.video import VideoFrame

_PAN_FRAME_COUNT = 3
_PAN_SECONDS = 0.1
_PAN_DIVISOR = 25


def generate_panning_frames(rgb: PixelArray) -> Iterator[VideoFrame]:
    """Yield a short video in which the image `rgb` moves to the right, so that it exercises the tracker."""
    for index in range(_PAN_FRAME_COUNT):
        yield VideoFrame(index, index * _PAN_SECONDS, np.roll(rgb, index * rgb.shape[1] // _PAN_DIVISOR, axis=1))


class ApplicationComparator:
    def __init__(self, application: Application) -> None:
        self._tensor_log: TensorLog = []
        self._pipeline = Pipeline(
            application, functools.partial(Predictor, use_reference=True, tensor_log=self._tensor_log)
        )

    def compare_frames(self, device: Device, name: str, frames: Iterable[VideoFrame]) -> InputComparison:
        """Run `frames` as one video on `device` and on the host, up to the first that differs."""
        self._pipeline.restart()
        output_bytes = box_count = 0
        for frame in frames:
            self._tensor_log.clear()
            detections, report = self._pipeline.process_image(frame.pixels, frame.seconds)
            result = device.detect(frame.pixels, seconds=frame.seconds)
            tensors = [tensor.tobytes() for run in self._tensor_log for tensor in run]
            output_bytes += sum(tensor.nbytes for run in self._tensor_log for tensor in run[1:])
            box_count += len(result.detections)
            assert result.report
            has_equal_tensors = result.input_crc == zlib.crc32(b"".join(tensors))
            difference = ""
            if not has_equal_tensors:
                difference = "the input or output tensors differ from the host's"
            elif result.detections != detections:
                difference = f"the tensors are equal, but the device gives {result.detections}, the host {detections}"
            elif (actual := result.report.to_json()) != report.to_json():
                difference = f"the boxes are equal, but the device reports {actual}, the host {report.to_json()}"
            if difference:
                difference = f"frame {frame.index}: {difference}"
                return InputComparison(name, output_bytes, box_count, difference, not has_equal_tensors)
        return InputComparison(name, output_bytes, box_count, "")
