"""The behavior of the tracker, the counters, the tiles, the motion gate and the settle stage on synthetic scenes."""

import numpy as np
import pytest

from mcu_det.applications.config import LineConfig, RegionConfig
from mcu_det.applications.counters import LineCounter, count_occupants
from mcu_det.applications.motion_gate import MotionGate
from mcu_det.applications.objects import sort_by_score, to_fraction
from mcu_det.applications.settle import SettleDetector
from mcu_det.applications.tiles import list_tiles, merge_tiles
from mcu_det.applications.tracker import Tracker
from tests.support.scenes import FRAME_BOX, THRESHOLD, make_object

FRAME_RATES = [7, 10, 25, 60]
WEAK_SCORE = 11000


def run_scene(get_objects, seconds, frame_rate, points=(0.5, 0, 0.5, 1), drop_share=0, slot_count=32):
    """Return the tracked objects of each frame, the line's counts and the tracker."""
    tracker, counter = Tracker(slot_count, 2_000_000), LineCounter([LineConfig(points=points).to_line()])
    times = np.arange(0, seconds, 1 / frame_rate)
    times = times[np.random.default_rng(0).random(len(times)) >= drop_share]
    frames = []
    for time, step in zip(times.tolist(), np.diff(times, prepend=times[0]), strict=True):
        frames.append(tracker.update_tracks(sort_by_score(get_objects(time)), THRESHOLD, round(step * 1e6), FRAME_BOX))
        counter.count_crossings([track for track in tracker.tracks if track.is_matched], FRAME_BOX)
    return frames, counter.counts[0], tracker


def list_ids(frames):
    return {detected.track for objects in frames for detected in objects}


@pytest.mark.parametrize("drop_share", [0, 0.3])
@pytest.mark.parametrize("frame_rate", FRAME_RATES)
def test_people_who_pass_each_other_keep_their_ids(frame_rate, drop_share):
    rng = np.random.default_rng(frame_rate)

    def get_objects(time):
        occluded = [make_object(280 - 60 * time + rng.normal(0, 1), 118)] * (abs(time - 2) > 0.25)
        return [make_object(40 + 60 * time + rng.normal(0, 1), 120), *occluded]

    frames, counts, _ = run_scene(get_objects, 4, frame_rate, drop_share=drop_share)
    assert counts == [1, 1]
    assert list_ids(frames) == {1, 2}
    assert max(frames[-1], key=lambda detected: detected.box.x1).track == 1


@pytest.mark.parametrize("frame_rate", FRAME_RATES)
def test_a_runner_is_counted(frame_rate):
    assert run_scene(lambda time: [make_object(10 + 170 * time, 120)] * (time > 0), 1.7, frame_rate)[1] == [1, 0]


@pytest.mark.parametrize("frame_rate", FRAME_RATES)
@pytest.mark.parametrize("width", [16, 40, 100])
def test_a_person_who_waits_on_the_line_is_counted_once(frame_rate, width):
    rng = np.random.default_rng(width)

    def get_objects(time):
        x = np.interp(time, [0, 2, 22, 24], [100, 160, 160, 220])
        return [make_object(x + rng.normal(0, 0.06 * width), 120, width, 2 * width)]

    assert run_scene(get_objects, 24, frame_rate)[1] == [1, 0]


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ((0.5, 0, 0.5, 1), [1, 0]),
        ((0.5, 1, 0.5, 0), [0, 1]),
        ((0.4, 0.3, 0.6, 0.7), [1, 0]),
        ((0.5, 0, 0.5, 0.4), [0, 0]),
        ((0, 0.5, 1, 0.5), [0, 0]),
    ],
)
def test_direction_and_extent_of_a_line(points, expected):
    assert run_scene(lambda time: [make_object(40 + 60 * time, 120)], 4, 10, points)[1] == expected


def test_weak_objects_continue_a_track_but_start_none():
    def get_objects(time):
        score = WEAK_SCORE if 1 < time < 3.5 else 26000
        return [make_object(40 + 60 * time, 60, score=score), make_object(40 + 60 * time, 180, score=WEAK_SCORE)]

    frames, counts, _ = run_scene(get_objects, 4, 10)
    assert counts == [1, 0]
    assert all([detected.track for detected in objects] == [1] for objects in frames)


def test_a_brief_false_detection_gets_no_id():
    assert not list_ids(run_scene(lambda time: [make_object(100, 100)] * (0.95 < time < 1.15), 2, 10)[0])


def test_more_objects_than_slots_drop_the_weakest():
    objects = [make_object(30 + 50 * index, 120, score=20000 + 1000 * index) for index in range(6)]
    frames, _, tracker = run_scene(lambda time: objects, 0.5, 10, slot_count=4)
    assert all([detected.score for detected in tracked] == [25000, 24000, 23000, 22000] for tracked in frames)
    assert tracker.dropped_count == 2 * len(frames)


@pytest.mark.parametrize(("late_score", "expected_ids"), [(22000, {1, 2}), (32000, {1, 3})])
def test_only_a_clearly_stronger_object_evicts_a_track(late_score, expected_ids):
    objects = [make_object(50, 120, score=21000), make_object(150, 120, score=20000)]
    late_objects = [make_object(250, 120, score=late_score), *objects]
    frames, _, _ = run_scene(lambda time: late_objects if time > 0.2 else objects, 1, 10, slot_count=2)
    assert {detected.track for detected in frames[-1]} == expected_ids


def test_occupancy_of_a_concave_region():
    polygon = RegionConfig(points=[(0, 0), (1, 0), (1, 1), (0.5, 0.3), (0, 1)]).to_polygon()
    objects = [make_object(30, 120), make_object(160, 120), make_object(290, 120), make_object(160, 40)]
    assert count_occupants(run_scene(lambda time: objects, 1, 10)[2].tracks, FRAME_BOX, polygon) == 3


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_frame_and_restore_a_cut_object(seed):
    rng = np.random.default_rng(seed)
    tiles = list_tiles((320, 240), *rng.integers(1, 5, 2).tolist(), to_fraction(rng.uniform(0.1, 0.5)))
    whole = make_object(*rng.uniform((100, 80), (220, 160)), *rng.uniform(20, 150, 2))
    parts = [whole._replace(box=whole.box.intersect(tile), score=int(rng.integers(9000, 30000))) for tile in tiles]
    [merged] = merge_tiles(tiles, [[part] * (part.box.area > 0) for part in parts])
    assert merged.box == whole.box
    assert tiles[0][:2] + tiles[-1][2:] == FRAME_BOX


def test_neighbors_in_the_overlap_stay_separate():
    tiles, objects = list_tiles((320, 240), 2, 1, to_fraction(0.25)), [make_object(150, 120), make_object(168, 120)]
    assert merge_tiles(tiles, [objects, objects]) == objects


def test_motion_gate_ignores_noise_and_accumulates_slow_motion():
    rng, gate = np.random.default_rng(0), MotionGate(12, 2, 5_000_000)

    def accept_frame(x):
        scene = np.full((240, 320, 3), 100.0)
        scene[100:130, x : x + 12] = 160
        return gate.accept_frame(rng.normal(scene, 4).astype(np.uint8), 100_000)

    assert [index for index in range(60) if accept_frame(50)] == [0, 50]
    assert any(accept_frame(x) for x in range(51, 56))


@pytest.mark.parametrize("frame_rate", FRAME_RATES)
def test_settling_is_reported_once_per_rest(frame_rate):
    settle, times = SettleDetector(300_000, 0.7), np.arange(0, 6, 1 / frame_rate)
    positions = np.interp(times, [0, 1, 3, 4], [40, 150, 150, 260])
    settle_times = [
        time
        for index, (time, x) in enumerate(zip(times, positions, strict=True))
        if settle.check_frame([make_object(x, 120, 60, 60)] * (index % 5 > 0), round(1e6 / frame_rate))
    ]
    np.testing.assert_allclose(settle_times, [1.4, 4.4], atol=0.25)
