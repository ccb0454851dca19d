"""Multi-object tracking. firmware/application/mcu_det_tracker.c states the equations and the association rounds.

Every floating-point operation is in the same order as there, so that the results are identical.
"""

from dataclasses import dataclass

import numpy as np

from mcu_det.applications.objects import Box, DetectedObject, sort_by_score, to_min_score
from mcu_det.converters.detection.heads.levels import SCORE_ONE

MEASUREMENT_VARIANCE = 0.01
ACCELERATION_VARIANCE = 0.125
INITIAL_VELOCITY_VARIANCE = 4.0
SIZE_TIME_CONSTANT = 0.25

MARGIN_BASE = 26
MAX_MARGIN = 128
MICROSECONDS_PER_MARGIN = 4096
NEW_TRACK_MAX_MARGIN = 256
NEW_TRACK_MICROSECONDS_PER_MARGIN = 1536

STRONG_MIN_IOU = np.float32(0.2)
WEAK_MIN_IOU = np.float32(0.4)
CONFIRMATION_HITS = 3
TENTATIVE_TIMEOUT_MICROSECONDS = 300_000
RETENTION_MARGIN = SCORE_ONE // 4
MAX_ELAPSED_MICROSECONDS = 60_000_000
MAX_TRACK_ID = 0xFFFF
MAX_COORDINATE = 1 << 21


def get_weak_threshold(threshold: float) -> float:
    """Return the score threshold at which to run the detector: objects below `threshold` can still continue a track."""
    return float(np.float32(threshold) * np.float32(0.75))


@dataclass
class _Axis:
    center: float
    size: float
    velocity: float = 0.0

    def correct_state(self, start: int, end: int, gains: tuple[float, float, float]) -> None:
        innovation = (start + end) * 0.5 - self.center
        self.center += gains[0] * innovation
        self.velocity += gains[1] * innovation
        self.size += gains[2] * (end - start - self.size)


class Track:
    def __init__(self, detected: DetectedObject) -> None:
        x1, y1, x2, y2 = self.box = detected.box
        self.label, self.score = detected.label, detected.score
        self.id = 0
        """0 until the track is confirmed."""
        self.hit_count = 1
        self.unseen_microseconds = 0
        self.is_matched = True
        self._x, self._y = _Axis((x1 + x2) * 0.5, x2 - x1), _Axis((y1 + y2) * 0.5, y2 - y1)
        self._position_variance, self._covariance = MEASUREMENT_VARIANCE, 0.0
        self._velocity_variance = INITIAL_VELOCITY_VARIANCE

    @property
    def margin(self) -> int:
        """The expansion of both boxes before their IoU is taken, in 1/256 of their size."""
        if self.hit_count == 1:
            growth = self.unseen_microseconds // NEW_TRACK_MICROSECONDS_PER_MARGIN
            return min(NEW_TRACK_MAX_MARGIN, MARGIN_BASE + growth)
        return min(MAX_MARGIN, MARGIN_BASE + self.unseen_microseconds // MICROSECONDS_PER_MARGIN)

    def predict_state(self, elapsed_microseconds: int) -> None:
        seconds = elapsed_microseconds * 1e-6
        noise = ACCELERATION_VARIANCE * seconds
        self._x.center += self._x.velocity * seconds
        self._y.center += self._y.velocity * seconds
        self._position_variance += seconds * (
            2 * self._covariance + seconds * (self._velocity_variance + noise * (1 / 3))
        )
        self._covariance += seconds * (self._velocity_variance + noise * 0.5)
        self._velocity_variance += noise
        self.unseen_microseconds += elapsed_microseconds
        self.is_matched = False
        self._update_box()

    def correct_state(self, detected: DetectedObject) -> None:
        inverse_variance = 1 / (self._position_variance + MEASUREMENT_VARIANCE)
        seconds = self.unseen_microseconds * 1e-6
        position_gain, velocity_gain = self._position_variance * inverse_variance, self._covariance * inverse_variance
        gains = (position_gain, velocity_gain, seconds / (seconds + SIZE_TIME_CONSTANT))
        self._x.correct_state(detected.box.x1, detected.box.x2, gains)
        self._y.correct_state(detected.box.y1, detected.box.y2, gains)
        self._velocity_variance -= velocity_gain * self._covariance
        self._covariance *= 1 - position_gain
        self._position_variance *= 1 - position_gain
        self.score, self.unseen_microseconds, self.is_matched = detected.score, 0, True
        self.hit_count += 1
        self._update_box()

    def _update_box(self) -> None:
        x, y = self._x, self._y
        edges = (x.center - x.size * 0.5, y.center - y.size * 0.5, x.center + x.size * 0.5, y.center + y.size * 0.5)
        self.box = Box(*(int(max(-MAX_COORDINATE, min(MAX_COORDINATE, edge)) + 0.5) for edge in edges))


class Tracker:
    """Assigns stable IDs to the objects of consecutive frames. `slots` holds None where there is no track."""

    def __init__(self, max_tracks: int, max_lost_microseconds: int) -> None:
        self.slots: list[Track | None] = [None] * max_tracks
        self.dropped_count = 0
        """The total of the detections that were dropped because every slot held a stronger object."""
        self._max_lost_microseconds = max_lost_microseconds
        self._last_id = 0
        self._is_first_frame = True

    @property
    def tracks(self) -> list[Track]:
        return [track for track in self.slots if track]

    def update_tracks(
        self, objects: list[DetectedObject], threshold: float, elapsed_microseconds: int, frame_box: Box
    ) -> list[DetectedObject]:
        """Advance to a frame with `objects`, and return the confirmed tracks that they match; both by falling score."""
        min_strong_score = to_min_score(threshold)
        min_start_score = min_strong_score + (0 if self._is_first_frame else (SCORE_ONE - min_strong_score) // 8)
        strong = [detected for detected in objects if detected.score >= min_strong_score]
        weak = objects[len(strong) :]
        elapsed_microseconds = min(elapsed_microseconds, MAX_ELAPSED_MICROSECONDS)

        self._predict_tracks(elapsed_microseconds, frame_box)
        confirmed = [track for track in self.tracks if track.id]
        strong = _associate_tracks(confirmed, strong, STRONG_MIN_IOU)
        recently_matched = [
            track for track in confirmed if not track.is_matched and track.unseen_microseconds == elapsed_microseconds
        ]
        _associate_tracks(recently_matched, weak, WEAK_MIN_IOU)
        for detected in _associate_tracks([track for track in self.tracks if not track.id], strong, STRONG_MIN_IOU):
            if detected.score >= min_start_score:
                self._start_track(detected)

        tracked = []
        for track in self.tracks:
            if track.is_matched and not track.id and (track.hit_count >= CONFIRMATION_HITS or self._is_first_frame):
                track.id = self._last_id = self._last_id % MAX_TRACK_ID + 1
            if track.is_matched and track.id and (box := track.box.intersect(frame_box)).area:
                tracked.append(DetectedObject(box, track.score, track.label, track.id))
        self._is_first_frame = False
        return sort_by_score(tracked)

    def _predict_tracks(self, elapsed_microseconds: int, frame_box: Box) -> None:
        for index, track in enumerate(self.slots):
            if track:
                was_matched = track.is_matched
                timeout = self._max_lost_microseconds if track.id else TENTATIVE_TIMEOUT_MICROSECONDS
                track.predict_state(elapsed_microseconds)
                if (not was_matched and track.unseen_microseconds > timeout) or not track.box.intersect(frame_box).area:
                    self.slots[index] = None

    def _start_track(self, detected: DetectedObject) -> None:
        priority, index = min((_get_retention_priority(track), index) for index, track in enumerate(self.slots))
        self.dropped_count += priority > 0
        if priority < detected.score:
            self.slots[index] = Track(detected)


def _get_retention_priority(track: Track | None) -> int:
    if track is None:
        return -(1 << 31)
    return track.score + RETENTION_MARGIN if track.is_matched else -track.unseen_microseconds


def _expand_box(box: Box, margin: int) -> Box:
    x_margin, y_margin = (box.x2 - box.x1) * margin >> 8, (box.y2 - box.y1) * margin >> 8
    return Box(box.x1 - x_margin, box.y1 - y_margin, box.x2 + x_margin, box.y2 + y_margin)


def _associate_tracks(tracks: list[Track], objects: list[DetectedObject], min_iou: np.float32) -> list[DetectedObject]:
    """Match `tracks` with `objects` by descending IoU, and return the objects that remain."""
    pairs = []
    for track_index, track in enumerate(tracks):
        margin = track.margin
        track_box = _expand_box(track.box, margin)
        for object_index, detected in enumerate(objects):
            if detected.label == track.label:
                iou = np.float32(track_box.compute_iou(_expand_box(detected.box, margin)))
                if iou > min_iou:
                    pairs.append((-iou, track_index, object_index))
    used_indices = set()
    for _, track_index, object_index in sorted(pairs):
        if not tracks[track_index].is_matched and object_index not in used_indices:
            tracks[track_index].correct_state(objects[object_index])
            used_indices.add(object_index)
    return [detected for index, detected in enumerate(objects) if index not in used_indices]
