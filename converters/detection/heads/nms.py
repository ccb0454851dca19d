"""Ranking and non-maximum suppression (NMS): the host reference for `firmware/detect/mcu_det_candidates.h`."""

import numpy as np

from mcu_det.converters.detection.heads.candidates import CLASS_COLUMN, SCORE_COLUMN, Candidates
from mcu_det.converters.detection.heads.iou import is_iou_above

_BLOCK_ROWS = 48  # candidates that are compared with the rest at once; suppressed ones never reach a later block


def rank_candidates(candidates: Candidates, max_count: int) -> Candidates:
    """Return the top `max_count` non-empty `candidates` by descending score. Ties keep their original order."""
    non_empty = candidates[(candidates[:, 2] > candidates[:, 0]) & (candidates[:, 3] > candidates[:, 1])]
    top_candidates: Candidates = non_empty[np.argsort(-non_empty[:, SCORE_COLUMN], kind="stable")[:max_count]]
    return top_candidates


def apply_nms(candidates: Candidates, iou_threshold: float, across_classes: bool, max_count: int) -> Candidates:
    """Keep up to `max_count` ranked `candidates`, dropping any whose IoU with a kept one exceeds `iou_threshold`."""
    # Corners fit int16, so the sum of two areas fits int32, which is faster, as are contiguous columns.
    pending = np.asfortranarray(candidates, np.int32)
    kept_rows: list[Candidates] = []
    while len(pending) and len(kept_rows) < max_count:
        block = pending[:_BLOCK_ROWS]
        survives = ~is_iou_above(iou_threshold, block[:, None], pending)
        if not across_classes:
            survives |= block[:, None, CLASS_COLUMN] != pending[:, CLASS_COLUMN]
        is_alive = np.ones(len(pending), bool)
        for index in range(len(block)):
            if is_alive[index]:
                kept_rows.append(block[index])
                is_alive &= survives[index]
        is_alive[:_BLOCK_ROWS] = False
        pending = np.asfortranarray(pending[is_alive])
    return np.array(kept_rows[:max_count], np.int64).reshape(-1, candidates.shape[1])
