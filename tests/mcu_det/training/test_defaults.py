"""The settings that `train` derives from a dataset, and its conclusions from validation scores."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mcu_det.converters.detection.decoding import Detection
from mcu_det.datasets.samples import Sample
from mcu_det.networks.catalog import ARCHITECTURES
from mcu_det.networks.network_config import NetworkConfig
from mcu_det.networks.weights import get_named_weights
from mcu_det.scoring import ClassScores, compute_scores
from mcu_det.training.checkpoint import HistoryEntry, TrainingState
from mcu_det.training.defaults import resolve_defaults
from mcu_det.training.diagnosis import diagnose_poor_classes
from mcu_det.training.frame_rate_search import find_largest_candidate, list_candidates
from mcu_det.training.recipe import Recipe
from mcu_det.training.sampling import ImageSampler, compute_class_loss_weights
from mcu_det.training.schedule import Schedule
from mcu_det.training.thresholds import add_class_offsets, find_class_offsets
from mcu_det.training.training_set import TrainingSet

CLASSES = ["common", "rare"]


def make_recipe(**settings):
    return Recipe(architecture="slimssd", datasets=["unread"], **settings)


def make_samples(counts=(90, 10), sides=(200, 200), image_size=(640, 480)):
    """Return `counts[i]` images that each have one square box of class i and `sides[i]` pixels."""
    return [
        Sample(
            Path(name, "image.png"), *image_size, np.float32([[0, 0, side, side]]), np.array([label]), np.zeros(1, bool)
        )
        for label, (name, count, side) in enumerate(zip(CLASSES, counts, sides, strict=True))
        for _ in range(count)
    ]


def make_training_set(**settings):
    return TrainingSet.from_samples(make_samples(**settings), CLASSES)


@pytest.mark.parametrize(
    ("rare_side", "image_size", "expected"),
    [
        (200, (640, 480), (160, 128)),
        (50, (640, 480), (192, 160)),
        (10, (640, 480), (256, 192)),
        (10, (480, 640), (192, 256)),
        (4, (160, 120), (160, 128)),
    ],
)
def test_input_grows_for_the_smallest_class_up_to_the_image_resolution(rare_side, image_size, expected):
    training_set = make_training_set(sides=(100, rare_side), image_size=image_size)

    assert resolve_defaults(make_recipe(), training_set).size == expected
    assert resolve_defaults(make_recipe(size=(64, 48)), training_set).size == (64, 48)
    assert resolve_defaults(make_recipe(version=1), training_set).input_size == (160, 128)


def test_schedule_is_independent_of_input_size():
    assert make_recipe(size=(256, 192)).compute_step_count(200) == make_recipe().compute_step_count(200) == 1500


@pytest.mark.parametrize(
    ("settings", "expected_count"), [({}, 25), ({"balance": 0}, 10), ({"balance": 0, "oversample": {"rare": 9}}, 50)]
)
def test_rare_images_are_sampled_more_often(settings, expected_count):
    sampler = ImageSampler(make_training_set(), make_recipe(batch=20, **settings))

    epoch_images = np.concatenate([sampler.get_step_images(step) for step in range(5)])

    assert (epoch_images >= 90).sum() == expected_count


@pytest.mark.parametrize(("common_count", "balance", "expected"), [(9, 0.5, 3), (9, 0, 1), (100, 0.5, 4)])
def test_rare_class_in_every_image_gets_a_larger_loss_weight(common_count, balance, expected):
    labels = np.array([0] * common_count + [1])
    sample = Sample(Path("image.png"), 64, 64, np.tile(np.float32([0, 0, 9, 9]), (len(labels), 1)), labels, labels < 0)

    weights = compute_class_loss_weights(TrainingSet.from_samples([sample], CLASSES), make_recipe(balance=balance))

    assert weights.tolist() == pytest.approx([1, expected])


@pytest.mark.parametrize(
    ("epochs", "last_gain_step", "expected"), [(None, 0, 1000), (None, 600, 1300), (None, 9999, 1450), (5, 9999, 1000)]
)
def test_default_schedule_extends_while_validation_improves(epochs, last_gain_step, expected):
    state = TrainingState(recipe=make_recipe(epochs=epochs), fingerprint="")
    schedule = Schedule(state, 1000)
    positions = []

    while state.step < schedule.step_count:
        positions += map(schedule.get_position, range(state.step, state.step + schedule.checkpoint_interval))
        state.rounds.append(HistoryEntry(step=len(positions), loss=1))
        if schedule.is_scoring_due():
            state.rounds[-1].ap50 = min(state.step, last_gain_step) / 2000
            schedule.extend_if_improving()

    assert state.step == expected
    assert positions == sorted(positions)
    assert set(positions) == set(range(1000))


def test_class_with_low_scores_gets_an_offset_that_equalizes_thresholds():
    samples = make_samples(counts=(20, 20))
    hit_and_miss_scores = {"common": (0.8, 0.4), "rare": (0.15, 0.06)}
    detections = [
        [
            Detection(label=name, score=score, box=(left, 0, left + 200, 200))
            for left, score in zip((0, 300), hit_and_miss_scores[name], strict=True)
        ]
        for name in (CLASSES[sample.labels[0]] for sample in samples)
    ]
    scores = compute_scores(samples, detections, CLASSES)

    offsets = find_class_offsets(samples, detections, CLASSES, scores)

    for name, (hit, miss) in hit_and_miss_scores.items():
        hit_odds, miss_odds = (score / (1 - score) * math.exp(offsets.get(name, 0)) for score in (hit, miss))
        assert miss_odds < scores.threshold / (1 - scores.threshold) <= hit_odds


@pytest.mark.parametrize(
    ("architecture", "name", "expected"),
    [
        ("slimssd", "p3_scores_out/bias", [0, 0, 2] * 3),
        ("centernet", "p3_scores_out/bias", [0, 2]),
        ("thundernet", "rcnn_out/bias", [0, 0, 0, 0, 0, 2]),
    ],
)
def test_offset_changes_only_the_logits_of_its_class(architecture, name, expected):
    config = NetworkConfig((32, 32), len(CLASSES), width_multiplier=0.25)
    detector = ARCHITECTURES[architecture].detector_class(config, np.empty((0, 2), np.float32))
    before = get_named_weights(detector)

    add_class_offsets(detector, CLASSES, {"rare": 2})

    np.testing.assert_allclose(get_named_weights(detector)[name] - before[name], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("rare_count", "rare_side", "training_ap50", "expected"),
    [
        (10, 200, 0.9, "only 10 training boxes"),
        (50, 20, 0.9, "5 input pixels"),
        (50, 200, 0.9, "overfits"),
        (50, 200, 0.3, "does not fit"),
    ],
)
def test_summary_names_only_the_poor_class_and_its_cause(rare_count, rare_side, training_ap50, expected):
    def make_scores(rare_ap50):
        return SimpleNamespace(
            per_class={"common": ClassScores(0, 0.9, 0, 20), "rare": ClassScores(0, rare_ap50, 0, 20)}
        )

    training_set = make_training_set(counts=(90, rare_count), sides=(200, rare_side))
    job = SimpleNamespace(recipe=make_recipe(), training_set=training_set)

    causes = diagnose_poor_classes(job, make_scores(0.3), make_scores(0.3), lambda: make_scores(training_ap50))

    assert list(causes) == ["rare"]
    assert expected in causes["rare"]


@pytest.mark.parametrize("max_cost", [10, 1500, 30_000, 150_000, 10**7])
@pytest.mark.parametrize("max_pixels", [40_000, 10**7])
def test_frame_rate_search_finds_the_largest_candidate_that_fits(max_cost, max_pixels):
    candidates = list_candidates(make_recipe(start="scratch"), make_training_set())

    def estimate_headroom(candidate):
        pixel_count = math.prod(candidate[0])
        return max_cost / (500 + pixel_count * candidate[1] ** 2) * (pixel_count <= max_pixels)

    passing = [candidate for candidate in candidates if estimate_headroom(candidate) >= 1]

    assert find_largest_candidate(candidates, estimate_headroom) == (passing[-1] if passing else None)
