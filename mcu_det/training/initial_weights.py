"""Selection and loading of the initial weights of a run."""

from pathlib import Path

from mcu_det.converters.errors import InputError
from mcu_det.networks.weights import Weights, convert_pytorch_weights
from mcu_det.training.checkpoint import read_safetensors
from mcu_det.training.recipe import START_FROM_SCRATCH, START_FROM_ZOO, Recipe, load_recipe
from mcu_det.zoo.cards import WEIGHTS_FILE, ModelCard, load_cards

GENERAL_MODELS = ("centernet-objectness", "slimssd-person", "centernet-person", "thundernet-person")
"""The models trained on large general-purpose datasets, from the most to the least varied classes."""


def load_initial_weights(recipe: Recipe, classes: list[str], root: Path) -> tuple[str, Weights]:
    """Return the source name and the weights that `recipe.start` selects. A path is relative to `root`."""
    if recipe.start == START_FROM_SCRATCH:
        return START_FROM_SCRATCH, {}
    zoo_cards = load_cards()
    if recipe.start == START_FROM_ZOO or recipe.start in zoo_cards:
        card = zoo_cards.get(recipe.start) or find_closest_zoo_model(recipe, classes)
        return card.name, read_safetensors(card.directory / WEIGHTS_FILE)[0]
    path = root / recipe.start
    if path.is_dir():
        path /= WEIGHTS_FILE
    elif not path.exists() and not path.suffix:
        raise InputError(f"unknown model {recipe.start}; pass a run directory or one of {', '.join(zoo_cards)}")
    arrays, _ = read_safetensors(path)
    if "stem/kernel" in arrays:
        return str(path), arrays
    try:
        return str(path), convert_pytorch_weights(arrays)
    except KeyError, IndexError, ValueError:
        raise InputError(
            f"{path} contains neither a ShuffleNetV2 x0.5 with the layers first_conv and stage2 to stage4, nor the "
            f"{WEIGHTS_FILE} of an earlier run"
        ) from None


def find_closest_zoo_model(recipe: Recipe, classes: list[str]) -> ModelCard:
    """Return the zoo model of the same architecture that shares most of `classes`, or else the most general one."""
    requested_labels = {name.casefold() for name in classes}

    def rank_card(card: ModelCard) -> tuple[bool, bool, list[bool]]:
        same_architecture = card.architecture == recipe.architecture
        shares_labels = (
            len(requested_labels.intersection(card.labels)) > max(len(requested_labels), len(card.labels)) / 2
        )
        is_reusable = shares_labels and (
            card.name in GENERAL_MODELS or (same_architecture and load_recipe(card.name).without == recipe.without)
        )
        return same_architecture, is_reusable, [card.name == name for name in GENERAL_MODELS]

    return max(load_cards().values(), key=rank_card)
