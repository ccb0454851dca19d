"""The model description: class labels, input pre-processing and the detection head.

Users write it as TOML, and `model.tflite` stores it as JSON in its metadata. Field names are keys of both formats.
"""

import tomllib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from numpy.typing import NDArray

from mcu_det.converters.detection.heads.base import (
    BoundedFloat,
    ConfigSection,
    HeadMismatchError,
    PositiveFloat,
    format_keys,
)
from mcu_det.converters.detection.heads.boxes import BoxesHead
from mcu_det.converters.detection.heads.centernet import CenterNetHead
from mcu_det.converters.detection.heads.fastestdet import FastestDetHead
from mcu_det.converters.detection.heads.fomo import FomoHead
from mcu_det.converters.detection.heads.levels import MAX_INPUT_SIDE, ModelGeometry, Shape
from mcu_det.converters.detection.heads.proposals import suggest_correction
from mcu_det.converters.detection.heads.ssd import SsdHead
from mcu_det.converters.detection.heads.thundernet import ThunderNetHead
from mcu_det.converters.detection.heads.yolo import YoloHead
from mcu_det.converters.detection.normalizations import (
    Normalization,
    ValueRange,
    get_quantization_range,
    identify_normalization,
    list_normalizations,
)
from mcu_det.converters.errors import InputError
from mcu_det.converters.ir.graph import Graph, Tensor

DESCRIPTION_VERSION = 1
METADATA_KEY = "mcu_det"
MAX_DESCRIPTION_BYTES = 8 << 20
MAX_LABEL_COUNT, MAX_LABEL_LENGTH = 4096, 200
# Plausibility limits for `mean` and `std`: of the 256 pixel values, how many stay distinct and how many saturate.
MIN_PIXEL_LEVELS, MAX_CLIPPED_LEVELS = 32, 126

AnyHead = SsdHead | CenterNetHead | YoloHead | FastestDetHead | FomoHead | BoxesHead | ThunderNetHead
ResizeMode = Literal["stretch", "letterbox", "fit-width"]
InputResizeMode = Literal[ResizeMode, "letterbox-top-left"]
"""`ResizeMode` has the modes that `train` offers."""
Label = Annotated[str, pydantic.Field(min_length=1, max_length=MAX_LABEL_LENGTH)]


def is_image_shape(shape: Shape) -> bool:
    return len(shape) == 4 and shape[0] == 1 and shape[3] in (1, 3) and max(shape) <= MAX_INPUT_SIDE and min(shape) > 0


class InputConfig(ConfigSection):
    """The `[input]` table."""

    color: Literal["rgb", "bgr", "gray"] | None = None
    """If unset, rgb or gray according to the channel count."""
    resize: InputResizeMode = "stretch"
    pad: Annotated[int, pydantic.Field(ge=0, le=255)] = 114
    mean: BoundedFloat | list[BoundedFloat] | None = None
    std: PositiveFloat | list[PositiveFloat] | None = None
    """If neither `mean` nor `std` is set, the int8 input is pixel - 128."""

    @property
    def has_normalization(self) -> bool:
        return self.mean is not None or self.std is not None

    @property
    def swapped_color(self) -> Literal["rgb", "bgr"]:
        return "rgb" if self.color == "bgr" else "bgr"

    def normalize_pixels(self, pixels: NDArray[Any]) -> NDArray[np.float64]:
        """Return `(pixels - mean) / std` for `pixels` from 0 to 255 in the network's channel order."""
        if not self.has_normalization:
            raise InputError(
                "a float model needs `mean` and `std` under [input] in its description (--describe): "
                "the network input is (pixel - mean) / std."
            )
        return np.asarray((pixels - np.array(self.mean or 0, np.float64)) / np.array(self.std or 1))

    def build_pixel_table(self, tensor: Tensor) -> NDArray[np.int8]:
        """Return the quantized value of each pixel value for the input `tensor`, as an array [256, channels]."""
        pixels = np.repeat(np.arange(256)[:, None], tensor.shape[-1], axis=1)
        if not self.has_normalization:
            return (pixels - 128).astype(np.int8)
        scaled_values = self.normalize_pixels(pixels) / tensor.scale
        return np.asarray(
            np.clip(np.trunc(scaled_values + np.copysign(0.5, scaled_values)) + tensor.zero_point, -128, 127), np.int8
        )

    def check_shape(self, shape: Shape) -> None:
        if not is_image_shape(shape):
            raise InputError(
                f"a description requires an image input, but the model's input is {list(shape)}: it must be "
                f"[1, height, width, 1 or 3], with sides up to {MAX_INPUT_SIDE}. "
                "Export the model with such an input, or omit the description."
            )
        channels = shape[3]
        if self.color and (self.color == "gray") != (channels == 1):
            hint = '"gray"' if channels == 1 else '"rgb" or "bgr"'
            raise InputError(f'the description has color = "{self.color}", but the input is {list(shape)}: use {hint}.')
        for key, value in (("mean", self.mean), ("std", self.std)):
            if isinstance(value, list) and len(value) not in (1, channels):
                raise InputError(
                    f"the description's `{key}` has {len(value)} numbers, but the input is {list(shape)}: "
                    "specify one number, or one per channel."
                )

    @property
    def value_range(self) -> ValueRange:
        """The minimum and maximum network input."""
        return Normalization(self.mean or 0, self.std or 1).value_range

    def with_normalization(self, normalization: Normalization) -> InputConfig:
        return InputConfig.model_validate(self.model_dump() | normalization.for_color(self.color)._asdict())

    def is_range_usable(self, tensor: Tensor) -> bool:
        """Return whether the quantization of the input `tensor` can represent the normalized pixels.

        Calibration may narrow the range slightly; a wrong normalization merges most pixel values or clips half of them.
        """
        histograms: list[Counter[int]] = [Counter(column) for column in self.build_pixel_table(tensor).T.tolist()]
        return all(
            len(histogram) >= MIN_PIXEL_LEVELS and histogram[-128] + histogram[127] < MAX_CLIPPED_LEVELS
            for histogram in histograms
        )

    def make_range_error(self, tensor: Tensor) -> InputError:
        """Return the error for a `mean` and `std` that contradict the input `tensor`, with the likely values."""
        low, high = get_quantization_range(tensor)
        identified = identify_normalization(tensor)
        normalizations = [
            entry
            for entry in list_normalizations(tensor.shape[-1])
            if (entry.value_range[0] < 0) == (low < 0) and self.with_normalization(entry).is_range_usable(tensor)
        ]
        likely_values = ", or ".join(
            format_keys(entry.for_color(self.color)._asdict())
            for entry in ([identified] if identified else normalizations[:2])
        )
        return InputError(
            "the description's `mean` and `std` map pixels to {:.4g} .. {:.4g}, ".format(*self.value_range)
            + f"but the model's input spans {low:.4g} .. {high:.4g}. "
            "The network input is (pixel - mean) / std, with pixels from 0 to 255."
            + f" The likely values are {likely_values}."
            * bool(likely_values)
        )


class Description(ConfigSection):
    version: Literal[1] = 1
    labels: list[Label] = pydantic.Field(default_factory=list, max_length=MAX_LABEL_COUNT)
    input: InputConfig = InputConfig()
    head: Annotated[AnyHead, pydantic.Field(discriminator="type")] | None = None

    @pydantic.field_validator("version", mode="before")
    @classmethod
    def _check_version(cls, version: object) -> object:
        if version != DESCRIPTION_VERSION:
            raise ValueError(f"this mcu-det reads version {DESCRIPTION_VERSION}, not {version!r}; upgrade it")
        return version

    @pydantic.model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.head and not self.labels:
            raise ValueError('[head] requires the class names in a top-level `labels` key, such as labels = ["person"]')
        if duplicates := [label for label, count in Counter(self.labels).items() if count > 1]:
            raise ValueError(f"label {duplicates[0]!r} is duplicated")
        return self

    def with_head(self, **head_overrides: object) -> Description:
        """Return a copy in which `head_overrides` replace fields of the head."""
        return self.model_copy(update={"head": self.head and self.head.model_copy(update=head_overrides)})

    def build_geometry(self, input_shape: Shape, output_shapes: Sequence[Shape]) -> ModelGeometry:
        self.input.check_shape(input_shape)
        output_order = (self.head and self.head.outputs) or range(len(output_shapes))
        if max(output_order, default=0) >= len(output_shapes) or len(set(output_order)) != len(output_order):
            raise InputError(
                f"the description has outputs = {list(output_order)}, but the model has {len(output_shapes)}, "
                "indexed from 0. List each index at most once."
            )
        outputs = {index: tuple(output_shapes[index]) for index in output_order}
        return ModelGeometry(input_shape[2], input_shape[1], len(self.labels), outputs)

    def check_against_graph(self, graph: Graph) -> None:
        """Raise InputError unless this matches `graph` (int8 or float). An empty description matches any graph."""
        if self.head is None and self.input == InputConfig():
            return
        geometry = self.build_geometry(graph.inputs[0].shape, [tensor.shape for tensor in graph.outputs])
        if graph.inputs[0].dtype == np.int8 and not self.input.is_range_usable(graph.inputs[0]):
            raise self.input.make_range_error(graph.inputs[0])
        if self.head:
            try:
                self.head.build_levels(geometry)
            except HeadMismatchError as error:
                all_shapes = dict(enumerate(tensor.shape for tensor in graph.outputs))
                advice = suggest_correction(self.head, geometry, replace(geometry, output_shapes=all_shapes))
                raise InputError(f"{error} {advice}") from None

    def to_metadata(self) -> dict[str, bytes]:
        return {METADATA_KEY: self.model_dump_json(exclude_none=True).encode()}

    @classmethod
    def from_metadata(cls, metadata: dict[str, bytes]) -> Description | None:
        if METADATA_KEY not in metadata:
            return None
        try:
            return cls.model_validate_json(metadata[METADATA_KEY])
        except pydantic.ValidationError as error:
            raise InputError(
                f"the description embedded in the model is invalid: {_format_validation_error(error)}"
            ) from None


def _format_validation_error(error: pydantic.ValidationError) -> str:
    """Format `error` as one message per description key, for at most 8 keys."""
    messages: dict[str, str] = {}
    for detail in error.errors(include_url=False):
        # `loc` also contains list indices and union member names, which are not keys of the file.
        path = [part for part in detail["loc"] if isinstance(part, str)]
        keys = path[:1] + path[2:3] if path[:1] == ["head"] else path[:2]
        message = {
            "extra_forbidden": "unknown key",
            "tuple_type": "expected a list of numbers, such as [10, 25], instead of a single number",
            "union_tag_not_found": "`type` is missing",
        }.get(detail["type"], detail["msg"].removeprefix("Value error, "))
        messages.setdefault(repr(".".join(keys)) + ": " if keys else "", message)
    return "; ".join(prefix + message for prefix, message in list(messages.items())[:8])


def _merge_overrides(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    table_keys = [
        key for key, value in overrides.items() if isinstance(value, dict) and isinstance(base.get(key), dict)
    ]
    return base | overrides | {key: base[key] | overrides[key] for key in table_keys}


def _find_coerced_boolean(source: object, validated: object, key: str = "") -> str | None:
    """Return the first key at which `source` has a Boolean that validation turned into a number."""
    if isinstance(source, dict) and isinstance(validated, dict):
        children = [(value, validated.get(name), f"{key}.{name}".lstrip(".")) for name, value in source.items()]
    elif isinstance(source, list) and isinstance(validated, list | tuple):
        children = [(*pair, key) for pair in zip(source, validated, strict=False)]
    else:
        return key if isinstance(source, bool) and type(validated) in (int, float) else None
    return next(filter(None, (_find_coerced_boolean(*child) for child in children)), None)


def read_description(path: Path, load_embedded: Callable[[], Description | None] = lambda: None) -> Description:
    """Read the TOML description at `path`.

    A file whose [head] has a `type` is complete, except that it may omit `labels`. Any other file overrides keys of the
    description that `load_embedded` returns, if there is one.
    """
    if not path.is_file():
        raise InputError(f"description file {path} does not exist")
    if path.stat().st_size > MAX_DESCRIPTION_BYTES:
        raise InputError(f"{path} exceeds {MAX_DESCRIPTION_BYTES >> 20} MiB, too large for a description")
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
        is_complete = isinstance(head := document.get("head"), dict) and "type" in head
        if not is_complete and (base := load_embedded()):
            document = _merge_overrides(base.model_dump(exclude_none=True), document)
        elif "labels" not in document and (base := load_embedded()):
            document["labels"] = base.labels
        description = Description.model_validate(document)
        if key := _find_coerced_boolean(document, description.model_dump()):
            raise InputError(f"{path} is not a valid description: {key!r}: expected a number, not true or false")
        return description
    except pydantic.ValidationError as error:
        raise InputError(f"{path} is not a valid description: {_format_validation_error(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None
