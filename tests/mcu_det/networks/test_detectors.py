"""Each loss is minimized directly over the raw outputs, which must then decode to the ground-truth boxes."""

from functools import partial

import jax
import numpy as np
import pytest

from mcu_det.converters.detection.decoding import Decoder
from mcu_det.converters.detection.description import Description
from mcu_det.networks.catalog import ARCHITECTURES
from mcu_det.networks.detector import GroundTruth
from mcu_det.networks.labels import IGNORED_LABEL, PADDING_LABEL
from mcu_det.networks.network_config import NetworkConfig

SIZE = (100, 68)  # gives odd feature map sizes at every level
BOXES = np.float32([[8, 10, 30, 50], [50, 5, 95, 40], [40, 46, 100, 68], [0, 0, 0, 0]])
LABELS = np.int32([1, 0, IGNORED_LABEL, PADDING_LABEL])
UNIT_WEIGHTS = np.ones(len(BOXES), np.float32)


@pytest.fixture(scope="module", params=["slimssd", "centernet"])
def detector(request):
    config = NetworkConfig(SIZE, class_count=2, input_channels=1, width_multiplier=0.5, head="tscode")
    return ARCHITECTURES[request.param].detector_class(config, np.tile(BOXES[:2, 2:] - BOXES[:2, :2], (4, 1)))


def create_output_variables(detector):
    return [np.array(output) for output in detector.network(np.zeros((1, SIZE[1], SIZE[0], 1), np.float32))]


@partial(jax.jit, static_argnums=0)
def compute_gradients(detector, outputs, labels, loss_weights=UNIT_WEIGHTS):
    ground_truth = GroundTruth(BOXES[None], labels[None], loss_weights[None])
    return jax.grad(detector.compute_detection_loss)(outputs, ground_truth, {})


def test_minimizing_loss_decodes_to_ground_truth(detector):
    outputs = create_output_variables(detector)

    for learning_rate in np.geomspace(0.3, 0.003, 200, dtype=np.float32):
        for output, gradient in zip(outputs, compute_gradients(detector, outputs, LABELS), strict=True):
            output -= learning_rate * np.sign(gradient)
    description = Description.model_validate({"labels": ["a", "b"], "head": detector.describe_head()})
    decoder = Decoder(description, (1, SIZE[1], SIZE[0], 1), [tuple(output.shape) for output in outputs])
    detections = sorted(decoder.decode(outputs, SIZE), key=lambda detection: detection.box)

    assert [detection.label for detection in detections] == ["b", "a"]
    np.testing.assert_allclose([detection.box for detection in detections], BOXES[:2], atol=1)


def test_loss_weight_scales_the_gradients_of_one_object(detector):
    outputs = create_output_variables(detector)

    unweighted, weighted = (
        np.concatenate([np.ravel(boxes) for boxes in compute_gradients(detector, outputs, LABELS, weights)[1::2]])
        for weights in (UNIT_WEIGHTS, np.float32([4, 1, 1, 1]))
    )

    is_significant = np.abs(unweighted) > 1e-6
    ratios = weighted[is_significant] / unweighted[is_significant]
    assert ratios.max() / ratios.min() == pytest.approx(4, rel=0.01)


def test_ignored_boxes_mask_background_gradients(detector):
    outputs = create_output_variables(detector)

    background_gradients = compute_gradients(detector, outputs, np.int32([PADDING_LABEL] * 4))
    ignored_gradients = compute_gradients(detector, outputs, np.int32([IGNORED_LABEL] * 3 + [PADDING_LABEL]))

    assert all(np.isfinite(gradient).all() for gradient in background_gradients)
    assert not any(np.any(boxes) for boxes in background_gradients[1::2])
    assert any(
        ((before != 0) & (after == 0)).any()
        for before, after in zip(background_gradients, ignored_gradients, strict=True)
    )
