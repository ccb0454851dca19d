"""Finds the frame at which the main object has come to rest, as firmware/application/mcu_det_settle.c does."""

import numpy as np

from mcu_det.applications.objects import Box, DetectedObject

MAX_GAP_MICROSECONDS = 300_000


class SettleDetector:
    def __init__(self, required_microseconds: int, min_iou: float) -> None:
        self._required_microseconds, self._min_iou = required_microseconds, np.float32(min_iou)
        self._start_rest([])

    def _start_rest(self, objects: list[DetectedObject]) -> None:
        self._reference_box = objects[0].box if objects else Box(0, 0, 0, 0)
        self._rest_microseconds = self._unseen_microseconds = 0
        self._is_reported = False

    def check_frame(self, objects: list[DetectedObject], elapsed_microseconds: int) -> bool:
        """Advance to a frame with `objects`, by descending score. Return True once per period of rest."""
        self._rest_microseconds += elapsed_microseconds
        self._unseen_microseconds += min(elapsed_microseconds, MAX_GAP_MICROSECONDS // 2)
        if any(
            4 * detected.score >= 3 * objects[0].score
            and np.float32(detected.box.compute_iou(self._reference_box)) >= self._min_iou
            for detected in objects
        ):
            has_settled = not self._is_reported and self._rest_microseconds >= self._required_microseconds
            self._is_reported |= has_settled
            self._unseen_microseconds = 0
            return has_settled
        if self._unseen_microseconds > MAX_GAP_MICROSECONDS or (objects and not self._is_reported):
            self._start_rest(objects)
        return False
