"""A small graph (I/O tensors only) and description for each head type and output layout."""

import numpy as np

from mcu_det.converters.detection.description import Description
from mcu_det.converters.detection.heads.thundernet import ACTIVATION_SCALE, OUTPUT_SCALE, QuantizedDense
from tests.support.detect_host import build_io_graph, make_int8_tensor


def build_thundernet_head(class_count, bins=3, channels=4, units=16, **overrides):
    rng = np.random.default_rng(0)
    input_count = bins * bins * channels
    hidden = rng.normal(0, input_count**-0.5, (input_count, units)), rng.normal(0, 0.5, units)
    output = rng.normal(0, 0.5, (units, 4 + class_count)), rng.normal(0, 0.5, 4 + class_count)
    layers = {
        "hidden": QuantizedDense.from_float(*hidden, ACTIVATION_SCALE),
        "output": QuantizedDense.from_float(*output, OUTPUT_SCALE),
    }
    return (
        {"type": "thundernet", "anchors": [[12, 20], [40, 30]], "scales": [4, 4, 2, 2], "bins": bins}
        | layers
        | overrides
    )


def _build_model(class_count, head, *outputs, resize="stretch"):
    labels = [f"class {index}" for index in range(class_count)]
    return build_io_graph((1, 48, 64, 3), *outputs), Description(labels=labels, input={"resize": resize}, head=head)


_ANCHORS = [[[8, 12], [20, 16]], [[40, 30.5]]]
_PRIORS = np.random.default_rng(0).uniform(0.05, 0.95, (50, 4)).tolist()

HEAD_MODELS = {
    "ssd": _build_model(
        3,
        {"type": "ssd", "anchors": _ANCHORS, "max_candidates": 40},
        *(
            make_int8_tensor((1, 6, 8, 8), 0.06, 9),
            make_int8_tensor((1, 6, 8, 8), 0.04),
            make_int8_tensor((1, 3, 5, 4), 0.2),
            make_int8_tensor((1, 3, 5, 4)),
        ),
        resize="letterbox-top-left",
    ),
    "ssd with priors": _build_model(
        2,
        {"type": "ssd", "priors": _PRIORS, "scores": "sigmoid", "box_order": "yxhw", "outputs": [1, 0]},
        *(make_int8_tensor((1, 50, 4), 0.05), make_int8_tensor((1, 50, 3), 0.05, 40)),
    ),
    "ssd flattened": _build_model(
        2,
        {"type": "ssd", "anchors": _ANCHORS, "strides": [16, 32]},
        *(make_int8_tensor((1, 28, 3), 0.06, 9), make_int8_tensor((1, 4, 28), 0.04)),
    ),
    "centernet": _build_model(
        2, {"type": "centernet"}, make_int8_tensor((1, 6, 8, 2), 0.05, 20), make_int8_tensor((1, 6, 8, 4), 0.01, -100)
    ),
    "centernet with peak_iou": _build_model(
        2,
        {"type": "centernet", "peak_iou": 0.5},
        make_int8_tensor((1, 6, 8, 2), 0.05, 20),
        make_int8_tensor((1, 6, 8, 4), 0.01, -100),
    ),
    "centernet with 5x5 peak window": _build_model(
        1,
        {"type": "centernet", "peak_window": 5, "distances": "exp", "nms_iou": 0.5, "max_candidates": 3},
        *(make_int8_tensor((1, 12, 16, 1), 0.05), make_int8_tensor((1, 12, 16, 4), 0.01)),
        resize="fit-width",
    ),
    "yolo": _build_model(
        2,
        {"type": "yolo", "anchors": _ANCHORS, "nms_across_classes": True},
        *(make_int8_tensor((1, 6, 8, 14), 0.03), make_int8_tensor((1, 7, 3, 4), 0.3, -20)),
    ),
    "fastestdet": _build_model(3, {"type": "fastestdet"}, make_int8_tensor((1, 5, 7, 8), 0.012, -15)),
    "fomo": _build_model(
        2, {"type": "fomo", "max_candidates": 6}, make_int8_tensor((1, 9, 11, 3), 1 / 256, -128), resize="letterbox"
    ),
    "boxes": _build_model(
        3,
        {"type": "boxes", "box_format": "cxcywh", "units": "pixels"},
        *(make_int8_tensor((1, 4, 90), 0.3, -128), make_int8_tensor((1, 3, 90), 1 / 256, -128)),
    ),
    "boxes relative to priors": _build_model(
        1,
        {"type": "boxes", "box_format": "ltrb", "units": "fractions", "priors": _PRIORS, "objectness": True},
        make_int8_tensor((50, 6), 1 / 256, -128),
    ),
    "boxes relative to cells": _build_model(
        2,
        {"type": "boxes", "box_format": "shifts", "units": "pixels", "strides": [8, 32], "origin": "corner"},
        *(make_int8_tensor((1, 52, 4), 0.02), make_int8_tensor((1, 52, 2), 1 / 256, -128)),
    ),
    "boxes with bins per stride": _build_model(
        2,
        {"type": "boxes", "box_format": "ltrb", "units": "pixels", "bins": 5, "strides": [8, 32], "origin": "center"},
        *(make_int8_tensor((1, 4, 2), 1 / 256, -128), make_int8_tensor((1, 6, 8, 20), 0.03, 7)),
        *(make_int8_tensor((1, 48, 2), 1 / 256, -128), make_int8_tensor((1, 20, 4), 0.2)),
    ),
    "boxes with key points": _build_model(
        1,
        {"type": "boxes", "box_format": "cycxhw", "units": "fractions", "keypoint_values": 6},
        *(make_int8_tensor((1, 30, 10), 1 / 256, -128), make_int8_tensor((1, 30, 1), 1 / 256, -128)),
    ),
    "ssd with key points": _build_model(
        1,
        {"type": "ssd", "anchors": _ANCHORS, "strides": [16, 32], "coding": "linear", "keypoint_values": 12},
        *(make_int8_tensor((1, 28, 2), 0.06, 9), make_int8_tensor((1, 28, 16), 0.01, -60)),
    ),
    "ssd with corner deltas": _build_model(
        2,
        {"type": "ssd", "priors": _PRIORS, "coding": "corners", "scores": "probability"},
        *(make_int8_tensor((1, 50, 3), 1 / 256, -128), make_int8_tensor((1, 50, 4), 0.005)),
    ),
    "yolo with class softmax": _build_model(
        3,
        {"type": "yolo", "anchors": _ANCHORS, "scores": "softmax"},
        *(make_int8_tensor((1, 2, 6, 8, 8), 0.03), make_int8_tensor((1, 3, 4, 8), 0.3, -20)),
    ),
    "yolo with shared classes": _build_model(
        3,
        {"type": "yolo", "anchors": _ANCHORS[:1] * 2, "coding": "v5", "shared_classes": True, "strides": [8, 16]},
        make_int8_tensor((60, 13), 0.03),
    ),
    "thundernet": _build_model(
        2,
        build_thundernet_head(2, proposals=12),
        *(
            make_int8_tensor((1, 3, 4, 2), 0.05),
            make_int8_tensor((1, 3, 4, 8), 0.03),
            make_int8_tensor((1, 3, 4, 36), 0.02, -128),
        ),
    ),
}
