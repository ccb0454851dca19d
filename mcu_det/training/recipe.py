"""Training settings. They are stored as `recipe.toml` in each run directory and zoo model directory."""

import math
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from mcu_det.converters.detection.description import InputConfig, ResizeMode
from mcu_det.converters.detection.heads.base import ConfigSection, UnitInterval
from mcu_det.converters.errors import InputError
from mcu_det.networks.catalog import ARCHITECTURES
from mcu_det.networks.network_config import HeadStyle, NetworkConfig
from mcu_det.zoo.cards import RECIPE_FILE, load_cards

START_FROM_ZOO, START_FROM_SCRATCH = "zoo", "scratch"
DEFAULT_SAMPLE_COUNT = 24_000  # training samples in a default schedule, for any input size
VERSION_1_PIXEL_COUNT = 500_000_000  # input pixels in the default schedule of a version 1 recipe
MIN_DEFAULT_EPOCHS, MAX_DEFAULT_EPOCHS = 10, 400

SideLength = Annotated[int, Field(ge=32, le=1024)]
ZoomFactor = Annotated[float, Field(ge=0.1, le=10)]


class Augmentation(ConfigSection):
    flip: bool | None = None
    """Horizontal flip. None enables it unless mirroring changes a class."""
    mosaic: UnitInterval = 0.5
    zoom: tuple[ZoomFactor, ZoomFactor] = (0.65, 1.5)
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    color: Annotated[float, Field(ge=0, le=2)] = 1.0
    invert: UnitInterval = 0.0
    swap: UnitInterval = 0.0
    """Probability of replacing an object with another (copy-paste), which decorrelates neighboring classes."""
    window: tuple[SideLength, SideLength] | None = None
    """Size of the crops around objects to train on, at the input scale. Faster for sparse, small objects."""


class Recipe(ConfigSection):
    version: Literal[1, 2] = 2
    """Version 1 has fixed defaults for `size` and `freeze`. Version 2 derives them from the dataset."""
    architecture: str
    datasets: Annotated[list[str], Field(min_length=1)]
    classes: tuple[str, ...] = ()
    objectness: bool = False
    size: tuple[SideLength, SideLength] | None = None
    gray: bool = False
    resize: ResizeMode = "stretch"
    width: Annotated[float, Field(ge=0.25, le=4)] = 1.0
    head: HeadStyle = "plain"
    without: tuple[str, ...] = ()
    start: str = START_FROM_ZOO
    """Initial weights: `zoo` (the closest zoo model), a zoo model name, `scratch`, or a .safetensors file."""
    freeze: bool | None = None
    """Freeze the layers down to stride 8."""
    epochs: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    batch: Annotated[int, Field(ge=2, le=1024)] = 16
    learning_rate: Annotated[float, Field(gt=0)] = 0.002
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.05
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    balance: UnitInterval = 0.5
    """The exponent of (largest class's box count / a class's box count) in image sampling and in the loss."""
    oversample: dict[str, Annotated[float, Field(gt=0, le=1000)]] = Field(default_factory=dict)
    """Factors for the sampling frequency of the images below the directories that have these names."""
    augment: Augmentation = Augmentation()
    decoding: dict[str, bool | int | float] = Field(default_factory=dict)
    """Keys for the description's [head], such as `nms_iou`. They do not affect training."""

    @pydantic.model_validator(mode="after")
    def _validate_architecture_options(self) -> Self:
        if self.architecture not in ARCHITECTURES:
            raise ValueError(f"unknown architecture {self.architecture!r}; choose from {', '.join(ARCHITECTURES)}")
        architecture_info = ARCHITECTURES[self.architecture]
        if self.head not in architecture_info.heads:
            raise ValueError(
                f"{self.architecture} has no {self.head} head; choose from {', '.join(architecture_info.heads)}"
            )
        if unknown := set(self.without) - set(architecture_info.optional_modules):
            raise ValueError(f"{self.architecture} has no optional module {unknown.pop()!r} for --without")
        if self.freeze and (self.start == START_FROM_SCRATCH or self.width != 1):
            raise ValueError(
                f"freeze requires pretrained layers, but start = {self.start!r} and width = {self.width:g}; "
                "pass --no-freeze with --scratch or --width"
            )
        return self

    @property
    def is_frozen(self) -> bool:
        return self.start == START_FROM_ZOO and self.width == 1 if self.freeze is None else self.freeze

    @property
    def input_size(self) -> tuple[int, int]:
        return self.size or ARCHITECTURES[self.architecture].default_size

    @property
    def input_config(self) -> InputConfig:
        return InputConfig(color="gray" if self.gray else "rgb", resize=self.resize, pad=0, mean=0, std=255)

    @property
    def training_size(self) -> tuple[int, int]:
        return self.augment.window or self.input_size

    def with_flip(self, flip: bool | None) -> Self:
        return self.model_copy(update={"augment": self.augment.model_copy(update={"flip": flip})})

    def build_network_config(self, class_count: int, *, training: bool = False) -> NetworkConfig:
        size = self.training_size if training else self.input_size
        return NetworkConfig(size, class_count, 1 if self.gray else 3, self.width, self.head, self.without)

    def compute_step_count(self, image_count: int) -> int:
        """Return the length of the schedule, without any extension."""
        sample_count = (
            VERSION_1_PIXEL_COUNT // math.prod(self.training_size) if self.version == 1 else DEFAULT_SAMPLE_COUNT
        )
        epochs = self.epochs or min(max(sample_count // image_count, MIN_DEFAULT_EPOCHS), MAX_DEFAULT_EPOCHS)
        return math.ceil(epochs * image_count / self.batch)


def parse_recipe(settings: dict[str, Any], source: str = "settings") -> Recipe:
    try:
        return Recipe.model_validate(settings)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(part for part in first_error["loc"] if isinstance(part, str))
        message = first_error["msg"].removeprefix("Value error, ")
        raise InputError(f"invalid {source}: {f'{key}: ' if key else ''}{message}") from None


def load_recipe(name: str) -> Recipe:
    """Load the recipe `name`, which is a file path, a run directory or a zoo model name."""
    candidate_paths = [
        Path(name),
        Path(name, RECIPE_FILE),
        *(card.directory / RECIPE_FILE for card in load_cards().values() if card.name == name),
    ]
    if not (path := next(filter(Path.is_file, candidate_paths), None)):
        raise InputError(f"recipe {name} not found; pass a file, a run directory or one of {', '.join(load_cards())}")
    try:
        return parse_recipe(tomllib.loads(path.read_text("utf-8-sig")), f"recipe {path}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None


def find_split_seed(run_directory: Path, dataset: Path) -> int | None:
    """Return the seed with which the run in `run_directory` split `dataset`, or None if it did not use `dataset`."""
    if not (run_directory / RECIPE_FILE).is_file():
        return None
    recipe = load_recipe(str(run_directory))
    dataset_paths = [Path(name).resolve() for name in recipe.datasets]
    # Several annotation files are split as one dataset, so a single one of them does not reproduce the splits.
    is_complete_dataset = dataset.is_dir() or sum(map(Path.is_file, dataset_paths)) == 1
    return recipe.seed if dataset.resolve() in dataset_paths and is_complete_dataset else None
