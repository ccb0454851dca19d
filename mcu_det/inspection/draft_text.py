"""A draft description as TOML, in which a comment marks every key that is a guess."""

from collections.abc import Iterator

import tomlkit

from mcu_det.converters.detection.description import Description
from mcu_det.inspection.model_file import ModelFile

_FILE_ONLY_KEYS = {"type", "priors", "hidden", "output"}
"""Omitted from a head that the file supplies, so that the draft overrides that head and stays short."""
_ALWAYS_SHOWN_KEYS = {"type", "color", "resize", "scores", "threshold", "coding"}
_GUESS_HINTS = {
    "labels": "use the training set's names, in its order",
    "color": 'models trained with OpenCV often need "bgr"',
    "resize": '"stretch", "letterbox" or "letterbox-top-left", as in training',
    "mean": "as in training, for pixels from 0 to 255",
    "anchors": "the file does not store them; copy the training configuration's",
    "origin": '"center" or "corner"',
    "threshold": "`mcu-det eval` suggests one",
}


def format_draft(description: Description, model_file: ModelFile) -> Iterator[str]:
    """Yield the lines of a description file for `description`, whose `outputs` index those of `model_file.graph`."""
    known, head = model_file.description, description.head
    if description.labels:
        yield _format_key("labels", description.labels, description.labels != known.labels)
    if head or description.input.has_normalization:
        yield from ("", "[input]")
    for key, value in (
        description.input.model_dump(exclude_none=True).items() if head or description.input.has_normalization else ()
    ):
        is_known = bool(known.head) or (key in ("mean", "std") and known.input.has_normalization) or value == "gray"
        if key != "pad" or description.input.resize != "stretch":
            yield _format_key(key, value, not is_known)
    if not head:
        return
    yield from ("", "[head]")
    keys = head.model_dump(exclude_none=True, exclude_defaults=True)
    keys = {
        key: value
        for key, value in head.model_dump(exclude_none=True).items()
        if key in keys or key in _ALWAYS_SHOWN_KEYS
    }
    if known.head:
        yield f'# type = "{head.type}"'
        keys = {key: value for key, value in keys.items() if key not in _FILE_ONLY_KEYS}
    elif keys.pop("priors", None):
        yield "# The priors are read from the model's constant output."
    if not known.head and (order := keys.pop("outputs", None)) and order != sorted(order):
        keys["outputs"] = [model_file.output_indices[index] for index in order]
    yield from (_format_key(key, value, not known.head) for key, value in keys.items())


def _format_key(key: str, value: object, is_guess: bool) -> str:
    hint = f": {_GUESS_HINTS[key]}" if key in _GUESS_HINTS else ""
    return f"{key} = {tomlkit.item(_simplify_numbers(value)).as_string()}" + f"  # guess{hint}" * is_guess


def _simplify_numbers(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_simplify_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
