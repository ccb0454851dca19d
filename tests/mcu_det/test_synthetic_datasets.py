import json
import shutil

import numpy as np
import pytest

from mcu_det.datasets.loading import load_dataset
from mcu_det.evaluation import evaluate
from mcu_det.images import load_image
from mcu_det.models import load_model
from mcu_det.predict import Predictor
from mcu_det.zoo import digit_glyphs
from mcu_det.zoo.counter_scenes import render_crop
from mcu_det.zoo.drawn_counters import draw_counter
from mcu_det.zoo.drawn_digits import CLASSES, draw_counters
from mcu_det.zoo.drawn_meters import draw_meters
from mcu_det.zoo.meter_crops import check_labels, write_meter_crops
from mcu_det.zoo.repainted_counters import DISPUTED_LABEL
from mcu_det.zoo.synthetic_images import write_coco_dataset


def test_synthetic_digit_labels_match_zoo_predictions(tmp_path):
    write_coco_dataset(tmp_path / "drawn", draw_counters(12), CLASSES)
    dataset, predictor = load_dataset([tmp_path / "drawn"]), Predictor(load_model("slimssd-digits"))
    label_matches = []
    for sample in dataset.train:
        detections = predictor.predict(load_image(sample.path), 0.05)
        for box, label in zip(sample.boxes, sample.labels, strict=True):
            best = next(detection for detection in detections if np.abs(detection.box - box).max() < 10)
            label_matches.append(best.label == dataset.classes[label])

    assert dataset.classes == CLASSES
    assert np.mean(label_matches) > 0.9


def test_synthetic_meter_boxes_match_zoo_predictions(shared_directory, tmp_path):
    write_coco_dataset(
        tmp_path / "drawn", draw_meters(shared_directory / "data/water-meter/train.json", 12), ["window"]
    )

    assert evaluate(load_model("slimssd-meter"), tmp_path / "drawn").scores.ap50 > 0.9


def test_synthetic_counter_labels_match_zoo_predictions(tmp_path):
    rng = np.random.default_rng(0)
    scenes = [draw_counter(digit_glyphs.sample_typeface(rng), rng) for _ in range(20)]
    crops = [render_crop(scene, np.eye(3), 0.3, rng) for scene in scenes]
    write_coco_dataset(tmp_path / "drawn", crops, digit_glyphs.CLASSES)

    assert evaluate(load_model("slimssd-wheels"), tmp_path / "drawn").scores.ap50 > 0.7


def test_meter_crops_have_boxes_on_their_wheels(shared_directory, tmp_path):
    source = shared_directory / "data/water-meter-vga"
    for split in ("train", "val"):
        document = json.loads((source / f"{split}.json").read_text())
        # load_dataset requires a box of every class, so keep the first image that has each.
        first_image_ids = {box["category_id"]: box["image_id"] for box in reversed(document["annotations"])}
        document["images"] = [image for image in document["images"] if image["id"] in first_image_ids.values()]
        image_ids = {image["id"] for image in document["images"]}
        document["annotations"] = [box for box in document["annotations"] if box["image_id"] in image_ids]
        (tmp_path / f"{split}.json").write_text(json.dumps(document))
        for image in document["images"]:
            shutil.copy(source / "images" / image["file_name"], tmp_path)

    write_meter_crops(tmp_path, tmp_path / "crops", image_count=80)

    assert len(list((tmp_path / "crops/train").iterdir())) == 80
    assert evaluate(load_model("slimssd-wheels"), tmp_path / "crops/train.json").scores.ap50 > 0.5


@pytest.mark.parametrize(
    ("reading", "expected"),
    [
        ("0355036", "0355036"),
        ("0255036", "0x55036"),  # the other photographs show a 3
        ("0355037", "0355037"),  # the last wheel has turned
        ("0?55036", "0?55036"),
        ("0071113", "0071113"),  # another meter
        ("355036", None),  # the first wheel has no label
    ],
)
def test_check_labels_compares_images_of_one_meter(reading, expected):
    def parse_labels(text):
        special_labels = {"?": digit_glyphs.UNCLEAR_LABEL, "x": DISPUTED_LABEL}
        return [special_labels.get(character) or int(character) for character in text]

    readings = [parse_labels(text) for text in ("0355036", "0355036", reading)]

    assert check_labels(parse_labels(reading), readings) == (expected and parse_labels(expected))
