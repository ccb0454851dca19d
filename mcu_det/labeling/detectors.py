"""Opens any described model for inference on the host: int8 as the firmware runs it, float in its own runtime."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mcu_det.converters.detection.decoding import Decoder, Detection
from mcu_det.converters.detection.description import Description, read_description
from mcu_det.converters.detection.preprocess import PixelArray, to_float_input
from mcu_det.converters.errors import InputError
from mcu_det.converters.importers.description_checks import check_normalization
from mcu_det.converters.importers.image_input import ImageSize
from mcu_det.converters.importers.sources import (
    is_float_source,
    open_source_model,
    read_embedded_description,
    select_head_outputs,
)
from mcu_det.converters.passes.pipelines import optimize_float_graph
from mcu_det.converters.quantize.normalization import infer_normalization
from mcu_det.models import find_application, find_model, load_model
from mcu_det.predict import Predictor
from mcu_det.support.progress import show_status


@dataclass(frozen=True)
class HostDetector:
    description: Description
    default_threshold: float
    detect: Callable[[PixelArray, float], list[Detection]]
    """Returns the detections in an RGB image that reach a threshold."""


@contextlib.contextmanager
def open_detector(
    name_or_path: str | Path, describe: Path | None = None, size: ImageSize | None = None, outputs: Sequence[str] = ()
) -> Iterator[HostDetector]:
    """Open the model `name_or_path`. `size` and `outputs` apply to a float model, as in `convert`.

    An application contributes its first detector.
    """
    path = find_application(name_or_path) or find_model(name_or_path)
    if find_application(name_or_path) or not is_float_source(path):
        if size or outputs:
            raise InputError(f"{path} is an int8 model, to which {'--size' if size else '--outputs'} does not apply")
        model = load_model(name_or_path, describe)
        threshold = Decoder.from_graph(model.description, model.graph).head.threshold
        yield HostDetector(model.description, threshold, Predictor(model).predict)
        return
    given_description = (
        read_description(describe, lambda: read_embedded_description(path, outputs)) if describe else None
    )
    with contextlib.ExitStack() as stack:
        with show_status(f"Reading {path.name}"):
            source = select_head_outputs(stack.enter_context(open_source_model(path, given_description, size, outputs)))
        description, input_shape = source.description or Description(), source.graph.inputs[0].shape
        decoder = Decoder.from_graph(description, source.graph)
        if not description.input.has_normalization:
            description, _ = infer_normalization(source.graph, description)
        check_normalization(optimize_float_graph(source.graph), description.input)

        def detect_objects(pixels: PixelArray, threshold: float) -> list[Detection]:
            float_outputs = source.run(to_float_input(pixels, description, input_shape))
            return decoder.decode(float_outputs, (pixels.shape[1], pixels.shape[0]), threshold)

        yield HostDetector(description, decoder.head.threshold, detect_objects)
