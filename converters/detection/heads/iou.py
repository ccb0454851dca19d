"""Intersection over union (IoU) in integer arithmetic. Rows start with (x1, y1, x2, y2), and operands broadcast."""

import numpy as np
from numpy.typing import NDArray

from mcu_det.converters.detection.heads.levels import SCORE_ONE, Int64Array

type BoxArray = NDArray[np.int32] | Int64Array


def compute_intersection_and_union(first: BoxArray, second: BoxArray) -> tuple[Int64Array, Int64Array]:
    (x1, y1, x2, y2), (left, top, right, bottom) = ([boxes[..., i] for i in range(4)] for boxes in (first, second))
    widths, heights = np.minimum(x2, right) - np.maximum(x1, left), np.minimum(y2, bottom) - np.maximum(y1, top)
    intersection = np.maximum(widths, 0) * np.maximum(heights, 0)
    return intersection, (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - intersection


def to_fixed_iou(iou: float) -> int:
    return round(iou * SCORE_ONE)


def is_iou_above(iou_threshold: float, first: BoxArray, second: BoxArray) -> NDArray[np.bool_]:
    intersection, union = compute_intersection_and_union(first, second)
    return intersection * np.int64(SCORE_ONE) > union * np.int64(to_fixed_iou(iou_threshold))
