"""Saves the counting lines that are drawn in the viewer into an application file."""

from collections.abc import Sequence
from pathlib import Path

from mcu_det.applications.application import Application
from mcu_det.applications.config import LineConfig
from mcu_det.applications.saving import save_lines
from mcu_det.converters.errors import InputError
from mcu_det.converters.model import Model
from mcu_det.models import ZOO_DIRECTORY, load_application


class LineStore:
    """Edits the file of `model`, if that is the user's own or that of a converted directory.

    For an application of the zoo or of `--track`, it creates a file in the working directory.
    """

    def __init__(self, model: Model | None) -> None:
        self._model = model

    def save_lines(self, lines: Sequence[LineConfig]) -> Path:
        if not isinstance(self._model, Application):
            raise InputError("the board's application file is not known; start `view` with --application FILE.toml")
        path = self._model.path or Path("application.toml")
        if is_in_zoo := path.parent == ZOO_DIRECTORY:
            path = Path(path.name)
        try:
            save_lines(self._model, lines, path, keeps_model_names=is_in_zoo)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        self._model = load_application(path)
        return path
