import json

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

from mcu_det.boards import DEFAULT_BOARD
from mcu_det.building.engines import compile_for_board
from mcu_det.cli.main import cli
from mcu_det.converters.errors import InputError
from mcu_det.datasets.loading import load_split
from mcu_det.evaluation import CLASS_AGNOSTIC_LABEL, evaluate
from mcu_det.images import load_image
from mcu_det.models import MODEL_FILE, load_model
from mcu_det.networks.catalog import ARCHITECTURES
from mcu_det.predict import Predictor
from mcu_det.scoring import compute_scores
from mcu_det.training.recipe import load_recipe
from mcu_det.zoo.cards import WEIGHTS_FILE, ZOO_DIRECTORY, find_card, load_cards

parametrize_cards = pytest.mark.parametrize("card", load_cards().values(), ids=load_cards())


@parametrize_cards
def test_int8_scores_match_card(card, shared_directory):
    per_class = evaluate(load_model(card.name), shared_directory / "data" / card.scored_on).scores.per_class

    for key in ("ap50", "ap75", "ap"):
        measured = np.mean([getattr(per_class[label], key) for label in card.scored_labels])
        assert measured == pytest.approx(getattr(card, key), abs=0.002)


@parametrize_cards
@pytest.mark.usefixtures("unoptimized_xla")
def test_quantization_loses_at_most_one_ap50_point(card, shared_directory):
    """The float AP50 is recomputed from the shipped weights. `test_int8_scores_match_card` verifies `card.ap50`."""
    from mcu_det.networks.weights import transfer_weights
    from mcu_det.training.float_model import FloatModel

    description = load_model(card.name).description
    merge_as = CLASS_AGNOSTIC_LABEL if card.labels == [CLASS_AGNOSTIC_LABEL] else None
    dataset, _ = load_split(shared_directory / "data" / card.scored_on, card.labels, "test", merge_as=merge_as)
    # Decoding uses the anchors of the shipped description, so the detector needs no boxes to fit its own.
    config = load_recipe(card.name).build_network_config(len(card.labels))
    detector = ARCHITECTURES[card.architecture].detector_class(config, np.empty((0, 2), np.float32))
    assert transfer_weights(load_file(card.directory / WEIGHTS_FILE), detector) == 1

    detections = FloatModel(detector, load_recipe(card.name), card.labels).detect_samples(dataset.test, description)
    per_class = compute_scores(dataset.test, detections, dataset.classes).per_class
    float_ap50 = np.mean([per_class[label].ap50 for label in card.scored_labels])

    assert float_ap50 == pytest.approx(card.float_ap50, abs=0.002)
    assert card.ap50 >= float_ap50 - 0.01


@parametrize_cards
def test_card_recipe_and_model_are_consistent(card):
    model, recipe = load_model(card.name), load_recipe(card.name)

    assert card.labels == model.description.labels
    assert card.size == recipe.input_size == model.graph.inputs[0].shape[2:0:-1]
    assert card.architecture == recipe.architecture
    assert card.macs == sum(layer.macs for layer in compile_for_board(model.graph, DEFAULT_BOARD)[0].layers)
    assert card.file_bytes == (card.directory / MODEL_FILE).stat().st_size
    assert not {"TRANSPOSE", "GATHER"} & {operator.kind for operator in model.graph.operators}


def test_full_reading_accuracy_matches_card(shared_directory):
    card, model = find_card("slimssd-digits"), load_model("slimssd-digits")
    dataset, _ = load_split(shared_directory / "data" / card.scored_on, card.labels)
    predictor, correct_count = Predictor(model), 0
    for sample in dataset.test:
        detections = sorted(predictor.predict(load_image(sample.path)), key=lambda detection: detection.box[0])
        expected_labels = [dataset.classes[label] for label in sample.labels[np.argsort(sample.boxes[:, 0])]]
        correct_count += [detection.label for detection in detections] == expected_labels

    assert f"{correct_count} of the {len(dataset.test)} test readings" in card.text


def test_documented_scores_match_cards(pytestconfig):
    page = (pytestconfig.rootpath / "docs/zoo.md").read_text("utf-8")

    for card in load_cards().values():
        row = next(line for line in page.splitlines() if line.startswith(f"| `{card.name}` "))
        assert " | ".join(f"{100 * value:.1f}" for value in (card.ap50, card.float_ap50, card.ap75, card.ap)) in row


def test_label_override_preserves_head(tmp_path):
    (tmp_path / "labels.toml").write_text('labels = ["visitor"]')

    changed = load_model("slimssd-person", tmp_path / "labels.toml").description

    assert changed == load_model("slimssd-person").description.model_copy(update={"labels": ["visitor"]})


def test_zoo_meets_size_budgets():
    assert sum(path.stat().st_size for path in ZOO_DIRECTORY.glob("*/*")) < 15e6
    assert find_card("centernet-objectness").file_bytes <= 436e3
    assert max(find_card(name).macs for name in ("slimssd-meter", "slimssd-digits")) <= 15e6


def test_zoo_command_lists_models_and_prints_card():
    def invoke_zoo(*arguments):
        return CliRunner().invoke(cli, ["zoo", *arguments], catch_exceptions=False).stdout

    assert [line.split()[0] for line in invoke_zoo().splitlines()[1:]] == [
        *load_cards(),
        "people-counter",
        "water-meter",
    ]
    assert "[[line]]" in invoke_zoo("people-counter")
    assert [json.loads(line)["ap50"] for line in invoke_zoo("--json").splitlines()] == [
        card.ap50 for card in load_cards().values()
    ]
    assert "Flickr" in invoke_zoo("slimssd-person")
    with pytest.raises(InputError, match=r"no model 'cat'.*slimssd-person"):
        invoke_zoo("cat")
