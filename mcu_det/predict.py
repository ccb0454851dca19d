"""Detection on the host, with the same results as the firmware."""

import functools
import threading
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mcu_det.applications.application import Application
from mcu_det.applications.pipeline import Pipeline
from mcu_det.applications.report import ApplicationReport
from mcu_det.converters.detection.decoding import MAX_BOXES, Decoder, Detection, dequantize_tensor
from mcu_det.converters.detection.preprocess import PixelArray, to_int8_input
from mcu_det.converters.ir.graph import Graph, Operator, Tensor
from mcu_det.converters.model import Model
from mcu_det.converters.runtime.fast_interpreter import FastInterpreter, create_xnnpack_interpreter
from mcu_det.converters.runtime.reference import ReferenceInterpreter
from mcu_det.support.progress import suppress_native_logs

type TensorLog = list[list[NDArray[np.int8]]]
"""For each inference, its input tensor followed by its output tensors."""

_STDERR_LOCK = threading.Lock()


@functools.cache
def _discard_xnnpack_notice() -> None:
    """Make LiteRT log its one-time notice while stderr is redirected. It has no setting that disables the notice."""
    source, result = (Tensor(name, (1,), np.dtype(np.float32)) for name in ("source", "result"))
    with _STDERR_LOCK, suppress_native_logs():
        create_xnnpack_interpreter(Graph([Operator("RELU", [source], [result])], [source], [result]))


class Predictor:
    """Detector for a `model` with a head; not thread-safe.

    `use_reference` runs TFLite Micro's reference kernels instead of the faster ones that are bit-exact with them.
    """

    def __init__(self, model: Model, *, use_reference: bool = False, tensor_log: TensorLog | None = None) -> None:
        self._model, self._tensor_log = model, tensor_log
        self._decoder = Decoder.from_graph(model.description, model.graph)
        _discard_xnnpack_notice()
        self._interpreter = (ReferenceInterpreter if use_reference else FastInterpreter)(model.graph)

    def predict(
        self, pixels: PixelArray, threshold: float | None = None, max_boxes: int = MAX_BOXES
    ) -> list[Detection]:
        """Return the detections in `pixels`, an RGB array of shape [height, width, 3], by descending score.

        Boxes are in pixel coordinates. `threshold` defaults to the value in the model's description.
        """
        graph = self._model.graph
        input_values = to_int8_input(pixels, self._model.description, graph.inputs[0])
        quantized_outputs = self._interpreter.run(input_values)
        if self._tensor_log is not None:
            self._tensor_log.append([input_values, *map(np.copy, quantized_outputs)])
        outputs = list(map(dequantize_tensor, quantized_outputs, graph.outputs, strict=True))
        return self._decoder.decode(outputs, (pixels.shape[1], pixels.shape[0]), threshold, max_boxes)


class BatchPredictor:
    """Detector for many images, with the results of `Predictor`. Threads may share it.

    Only reading and pre-processing run in parallel: inference and decoding are many short NumPy calls, which would
    contend for the GIL.
    """

    BATCH_SIZE = 8

    def __init__(self, model: Model) -> None:
        self._model, self._lock = model, threading.Lock()
        self._decoder = Decoder.from_graph(model.description, model.graph)
        _discard_xnnpack_notice()
        self._interpreter = FastInterpreter(model.graph, self.BATCH_SIZE)

    def predict_batch(self, images: Iterable[PixelArray], threshold: float | None = None) -> list[list[Detection]]:
        """Return the detections in each of `images`, of which one at a time is held in memory."""
        graph, inputs, image_sizes = self._model.graph, [], []
        for pixels in images:
            inputs.append(to_int8_input(pixels, self._model.description, graph.inputs[0]))
            image_sizes.append((pixels.shape[1], pixels.shape[0]))
        with self._lock:
            return [
                self._decoder.decode(list(map(dequantize_tensor, outputs, graph.outputs, strict=True)), size, threshold)
                for outputs, size in zip(self._interpreter.run_batch(inputs), image_sizes, strict=True)
            ]


class SequencePredictor:
    """Runs a model or an application over the frames of one video after another. An image is a video of one frame."""

    def __init__(self, model: Model) -> None:
        self._runner = Pipeline(model, Predictor) if isinstance(model, Application) else Predictor(model)

    def predict_frame(
        self, pixels: PixelArray, seconds: float = 0, threshold: float | None = None, max_boxes: int = MAX_BOXES
    ) -> tuple[list[Detection], ApplicationReport | None]:
        """Return the detections in the frame at time `seconds`, and an application's report. Time 0 starts a video."""
        if isinstance(self._runner, Predictor):
            return self._runner.predict(pixels, threshold, max_boxes), None
        if seconds == 0:
            self._runner.restart()
        detections, report = self._runner.process_image(pixels, seconds, threshold)
        return detections[:max_boxes], report
