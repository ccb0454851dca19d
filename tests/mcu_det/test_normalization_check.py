import re

import numpy as np
import pytest
from PIL import Image

from mcu_det.converters.detection.description import Description
from mcu_det.converters.errors import InputError
from mcu_det.converters.passes.float.tensors import create_float_constant
from mcu_det.float_models import import_model
from mcu_det.normalization_check import check_normalization_on_images
from tests.support.cell_detectors import add_cell_layer, create_builder, write_cell_dataset, write_model
from tests.support.float_nets import write_text

HEAD = {"type": "yolo", "anchors": [[[20, 12]]]}
SYMMETRIC, UNIT = {"mean": 127.5, "std": 127.5}, {"mean": 0, "std": 255}


def build_deep_detector(objectness_weights=(3, -3, -3), objectness_bias=-7, layer_count=12):
    """Return a `yolo` map followed by identity layers. By default, it finds red cells in pixels from -1 to 1."""
    builder, weights = create_builder(), np.zeros((6, 3))
    weights[4] = objectness_weights
    weights[5] = 4, 0, 0
    feature_map = add_cell_layer(builder, weights, [0, 0, 0, 0, objectness_bias, 4])
    for _ in range(layer_count - 1):
        feature_map = builder.add_conv(feature_map, 6, 1)
        identity = create_float_constant("weights", np.eye(6)[:, None, None])
        builder.operators[-1].inputs[1:] = identity, create_float_constant("bias", np.zeros(6))
    graph = builder.build_graph()
    graph.operators[0].inputs[1].data[:4] = 0.1 * np.resize([1, -1], (4, 8, 8, 1))  # zero mean, and a usual norm
    return graph


def check_description(graph, dataset, label, input_keys):
    description = Description.model_validate({"labels": [label], "input": input_keys, "head": HEAD})
    check_normalization_on_images(graph, description, sorted(dataset.glob("images/*")), dataset)


@pytest.fixture
def dataset(tmp_path):
    return write_cell_dataset(tmp_path / "dataset", 40)


@pytest.mark.parametrize(
    ("label", "evidence"), [("marker", "AP50 is 0.0 with them"), ("unlabelled", "score sum of 0.0")]
)
def test_rejects_other_common_normalization(dataset, label, evidence):
    check_description(build_deep_detector(), dataset, label, SYMMETRIC)
    with pytest.raises(InputError, match=f"{evidence}.*{re.escape('values are mean = 127.5')}"):
        check_description(build_deep_detector(), dataset, label, UNIT)


@pytest.mark.parametrize("label", ["marker", "unlabelled"])
def test_accepts_right_normalization_on_low_contrast_images(dataset, label):
    for path in dataset.glob("images/*"):
        Image.open(path).point(lambda value: 64 + value // 2).save(path)
    check_description(build_deep_detector(), dataset, label, SYMMETRIC)


def test_boxes_that_ignore_the_image_are_no_evidence(dataset):
    check_description(build_deep_detector((-20, 20, -40), -2), dataset, "unlabelled", UNIT)


def test_shallow_network_is_not_judged_without_labels(dataset):
    check_description(build_deep_detector(layer_count=2), dataset, "unlabelled", UNIT)


def test_import_runs_the_check(dataset, tmp_path):
    text = 'labels = ["marker"]\n[input]\nmean = 0\nstd = 255\n[head]\ntype = "yolo"\nanchors = [[[20, 12]]]'
    path = write_model(tmp_path / "model.tflite", build_deep_detector())
    with pytest.raises(InputError, match="not this model's"):
        import_model(path, write_text(tmp_path / "model.toml", text), dataset)
