import json
import tomllib

import pytest

from mcu_det.converters.errors import InputError
from mcu_det.converters.model import read_model
from mcu_det.inspection.report import inspect_model
from mcu_det.models import load_model
from tests.support.cell_detectors import (
    OBJECT_SIZE,
    build_yolo_graph,
    quantize_for_range,
    write_cell_dataset,
    write_model,
)
from tests.support.command_line import run_cli
from tests.support.float_nets import write_images, write_text


def test_output_is_a_description_with_marked_guesses(tmp_path):
    path = write_model(tmp_path / "model.tflite", quantize_for_range(build_yolo_graph(), -1, 1))
    text = run_cli("inspect", path).stdout
    for expected in ("[1, 64, 64, 3] int8", "(-1.004 .. 0.9961)", "1 CONV_2D", "0.2 M MAC", "fits the rt1060"):
        assert expected in text
    assert all("# guess" in line for line in text.splitlines() if " = " in line and not line.startswith("#"))
    description = read_model(path, write_text(tmp_path / "draft.toml", text)).description
    assert (description.head.type, description.input.mean) == ("yolo", 127.5)


@pytest.mark.parametrize("is_int8", [True, False])
def test_labels_decide_color_class_and_anchors(tmp_path, is_int8):
    path = write_model(
        tmp_path / "model.tflite", quantize_for_range(build_yolo_graph()) if is_int8 else build_yolo_graph()
    )
    lines = list(inspect_model(path, write_cell_dataset(tmp_path / "dataset")))
    draft = tomllib.loads("\n".join(lines))
    assert (draft["labels"], draft["input"]["color"]) == (["marker"], "bgr")
    assert draft["head"]["anchors"][0][0] == pytest.approx(OBJECT_SIZE, abs=0.5)
    assert any("AP50 100.0" in line for line in lines)


def test_anchors_ignore_boxes_of_classes_that_the_model_lacks(tmp_path):
    dataset = write_cell_dataset(tmp_path / "dataset")
    document = json.loads((dataset / "train.json").read_text())
    for index, box in enumerate([box for box in document["annotations"] if box["category_id"] == 1]):
        x, y, width, height = box["bbox"]
        box["bbox"] = [x + 1, y, width, height]
        radius = 1 + index % 8
        concentric_box = [x + width / 2 - radius, y + height / 2 - radius, 2 * radius, 2 * radius]
        document["annotations"].append(box | {"category_id": 2, "bbox": concentric_box})
    (dataset / "train.json").write_text(json.dumps(document))
    draft = tomllib.loads("\n".join(inspect_model(write_model(tmp_path / "model.tflite", build_yolo_graph()), dataset)))
    assert draft["labels"] == ["marker"]
    assert draft["head"]["anchors"][0][0] == pytest.approx(OBJECT_SIZE, abs=0.5)


def test_rejects_calibration_images_without_labels(tmp_path):
    with pytest.raises(InputError, match="no labelled boxes"):
        list(
            inspect_model(write_model(tmp_path / "model.tflite", build_yolo_graph()), write_images(tmp_path / "images"))
        )


def test_stored_description_is_printed_without_guesses(tmp_path):
    text = "\n".join(inspect_model("slimssd-digits"))
    draft_model = load_model("slimssd-digits", write_text(tmp_path / "draft.toml", text))
    assert "guess" not in text and draft_model.description == load_model("slimssd-digits").description
