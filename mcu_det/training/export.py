"""Export of a trained detector as an int8 model and a Keras file."""

import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from mcu_det.converters.detection.description import METADATA_KEY, Description
from mcu_det.converters.detection.preprocess import to_float_input
from mcu_det.converters.model import Model, prepare_model
from mcu_det.converters.quantize.quantizer import quantize_graph
from mcu_det.datasets.training_record import ARCHIVE_ENTRY
from mcu_det.images import load_image
from mcu_det.networks.detector import Detector
from mcu_det.networks.float_graph import export_float_graph
from mcu_det.support.progress import track_progress
from mcu_det.training.float_model import sample_evenly

CALIBRATION_IMAGE_COUNT = 200


def build_int8_model(detector: Detector, description: Description, image_paths: Sequence[Path]) -> Model:
    """Quantize `detector`, calibrated on evenly spaced elements of `image_paths`."""
    graph = export_float_graph(detector.network)
    calibration_inputs = [
        to_float_input(load_image(path), description, graph.inputs[0].shape)
        for path in track_progress(sample_evenly(image_paths, CALIBRATION_IMAGE_COUNT), "Loading calibration images")
    ]
    return prepare_model(quantize_graph(graph, calibration_inputs, (0.0, 1.0), description), description)


def serialize_keras_model(detector: Detector, description: Description, training_record: bytes) -> bytes:
    """Return a .keras archive of the float network, with `description` and `training_record` for `convert`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.keras")
        detector.network.save(path)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(f"{METADATA_KEY}.json", description.to_metadata()[METADATA_KEY])
            archive.writestr(ARCHIVE_ENTRY, training_record)
        return path.read_bytes()
