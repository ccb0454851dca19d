import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner
from PIL import Image

from mcu_det.cli.main import cli
from mcu_det.convert import convert
from mcu_det.converters.errors import InputError
from mcu_det.evaluation import evaluate
from mcu_det.models import load_model
from mcu_det.networks.labels import IGNORED_LABEL
from mcu_det.training.box_checks import check_cropped_boxes
from mcu_det.training.checkpoint import Checkpoint
from mcu_det.training.initial_weights import find_closest_zoo_model
from mcu_det.training.recipe import Recipe, find_split_seed, load_recipe
from mcu_det.training.training_set import TrainingSet
from mcu_det.zoo.cards import find_card


def invoke_train(*arguments):
    return CliRunner().invoke(cli, ["train", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def finished_run(shapes_directory, tmp_path_factory, unoptimized_xla):
    output_directory = tmp_path_factory.mktemp("runs") / "première course"
    options = ["--size", "64x48", "--epochs", 80, "--batch", 8, "--no-flip"]
    result = invoke_train("slimssd", shapes_directory, "-o", output_directory, *options)
    assert result.exit_code == 0, result.output
    return output_directory, result


def test_fine_tuning_reaches_high_ap50(finished_run, shapes_directory):
    assert evaluate(load_model(finished_run[0]), shapes_directory).scores.ap50 > 0.9


def test_fine_tuning_writes_converted_output_directory(finished_run):
    output_directory, result = finished_run
    scores = json.loads((output_directory / "scores.json").read_text())

    assert "starting from slimssd-person" in result.stderr
    assert "boxes that no anchor covers" in result.stderr
    assert f"{100 * scores['float']['ap50']:8.1f}{100 * scores['int8']['ap50']:8.1f}" in result.stdout
    assert (output_directory / "compiled/model.h").is_file()
    assert (
        Image.open(output_directory / "curves.png").format
        == Image.open(output_directory / "predictions.png").format
        == "PNG"
    )
    assert (
        load_recipe(str(output_directory)) == Checkpoint.load(output_directory / "checkpoint.safetensors").state.recipe
    )
    assert not load_recipe(str(output_directory)).augment.flip


def test_fine_tuning_updates_only_unfrozen_layers(finished_run):
    before, after = (
        safetensors.numpy.load_file(directory / "weights.safetensors")
        for directory in (find_card("slimssd-person").directory, finished_run[0])
    )
    changed = {name.split("_")[0] for name, value in after.items() if not np.array_equal(value, before[name])}

    assert changed == {"stage3", "stage4", "top", "p3", "p4", "p5"}


def test_keras_file_has_trained_weights_in_builtin_layers(finished_run):
    import keras

    model = keras.saving.load_model(finished_run[0] / "model.keras")

    assert all(type(layer).__module__.startswith("keras.") for layer in model.layers)
    stem = safetensors.numpy.load_file(finished_run[0] / "weights.safetensors")["stem/kernel"]
    np.testing.assert_array_equal(model.get_layer("stem").kernel, stem)


def test_convert_rejects_overwriting_trained_model(finished_run):
    with pytest.raises(InputError, match="contains a trained model"):
        convert("slimssd-person", finished_run[0])


def test_split_seed_is_found_only_for_training_dataset(finished_run, shapes_directory, tmp_path):
    assert find_split_seed(finished_run[0], shapes_directory) == 0
    assert find_split_seed(finished_run[0], tmp_path) is None


def test_from_option_inherits_network_config_unless_overridden(shapes_directory, tmp_path, monkeypatch):
    def capture_recipe(recipe, *_, **__):
        raise StopIteration(recipe)

    monkeypatch.setattr("mcu_det.training.run.train", capture_recipe)
    with pytest.raises(StopIteration) as raised:
        invoke_train("slimssd", shapes_directory, "-o", tmp_path, "--from", "slimssd-digits", "--size", "64x48")

    recipe = raised.value.value
    assert (recipe.gray, recipe.without, recipe.size, recipe.epochs) == (True, ("coarse",), (64, 48), None)


def test_rejects_overwriting_run_or_resuming_with_changed_inputs(finished_run, shapes_directory, tmp_path):
    output_directory, _ = finished_run
    before = (output_directory / "checkpoint.safetensors").read_bytes()
    changed = shutil.copytree(shapes_directory, tmp_path / "changed")
    labels = json.loads((changed / "train.json").read_text())
    (changed / "train.json").write_text(json.dumps(labels | {"annotations": labels["annotations"][10:]}))

    with pytest.raises(InputError, match="contains a previous run"):
        invoke_train("slimssd", shapes_directory, "-o", output_directory)
    with pytest.raises(InputError, match="epochs = 80, not 81"):
        invoke_train("-o", output_directory, "--resume", "--epochs", 81)
    with pytest.raises(InputError, match="have changed"):
        invoke_train("slimssd", changed, "-o", output_directory, "--resume")
    assert (output_directory / "checkpoint.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--size", "160"], "size"),
        (["--size", "8x8"], "size: .* 32"),
        (["--resize", "crop"], "resize: .*'letterbox'"),
        (["--learning-rate", "nan"], "learning_rate"),
        (["--classes", "red,green"], "'green'"),
        (["--from", "slimssd-cat"], "unknown model slimssd-cat.*slimssd-person"),
        (["--backbone", __file__], "not a valid .safetensors file"),
        (["--recipe", __file__], "not valid UTF-8 TOML"),
        (["--scratch", "--freeze"], "freeze requires pretrained layers"),
        (["--resume"], "no checkpoint"),
    ],
)
def test_rejects_invalid_options_before_writing_output(shapes_directory, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        invoke_train("slimssd", shapes_directory, "-o", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_rejects_invalid_dataset_before_importing_jax(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "mcu_det",
        "train",
        "slimssd",
        tmp_path,
        "-o",
        tmp_path / "out",
    ]

    stderr = subprocess.run(command, capture_output=True, text=True).stderr

    assert "found no labelled images" in stderr
    assert not {"jax", "keras", "tensorflow"} & set(stderr.split())


def test_resume_resolves_datasets_against_stored_root(finished_run, shapes_directory, tmp_path):
    checkpoint = Checkpoint.load(finished_run[0] / "checkpoint.safetensors")
    assert checkpoint.state.root == Path.cwd()
    checkpoint.state.recipe = checkpoint.state.recipe.model_copy(update={"datasets": [shapes_directory.name]})
    checkpoint.state.root, checkpoint.state.fingerprint = shapes_directory.parent, "different"
    checkpoint.save(tmp_path / "checkpoint.safetensors")

    with pytest.raises(InputError, match="have changed"):  # proves that the dataset was found and read
        invoke_train("-o", tmp_path, "--resume")


def test_counts_boxes_cropped_by_fit_width_and_rejects_if_all():
    boxes = np.float32([[0.2, 0.02, 0.4, 0.15], [0.2, 0.4, 0.4, 0.6]])
    recipe = Recipe(architecture="slimssd", datasets=["unread"], size=(256, 80), resize="fit-width")

    def check_labels(labels):
        return check_cropped_boxes(
            TrainingSet(["a"], [Path()], np.array([[320, 240]]), np.array([0, 2]), boxes, labels), recipe
        )

    assert check_labels(np.array([0, 0]))[0].endswith("1 of 2")
    assert check_labels(np.array([IGNORED_LABEL, 0])) == []
    with pytest.raises(InputError, match="every box"):
        check_labels(np.array([0, IGNORED_LABEL]))


def test_rejects_truncated_checkpoint(finished_run, tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes((finished_run[0] / "checkpoint.safetensors").read_bytes()[:-100])

    with pytest.raises(InputError, match="not a valid"):
        invoke_train("-o", tmp_path, "--resume")


@pytest.mark.parametrize(
    ("architecture", "without", "classes", "expected"),
    [
        ("slimssd", [], ["head"], "slimssd-person"),
        ("slimssd", ["coarse"], list("0123456789"), "slimssd-digits"),
        ("slimssd", [], list("0123456789"), "slimssd-person"),
        ("slimssd", ["coarse"], ["0"], "slimssd-person"),
        ("centernet", [], ["Person"], "centernet-person"),
        ("centernet", [], ["raccoon"], "centernet-objectness"),
        ("thundernet", [], ["raccoon"], "thundernet-person"),
    ],
)
def test_selects_closest_zoo_model_by_architecture_and_classes(architecture, without, classes, expected):
    recipe = Recipe(architecture=architecture, without=without, datasets=["unread"])

    assert find_closest_zoo_model(recipe, classes).name == expected
