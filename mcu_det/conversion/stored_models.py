"""Reads back what `convert` stored in an output directory: each model's name, board and generated code."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pydantic

from mcu_det.board_file import build_board
from mcu_det.boards import Board, Sdk, find_board
from mcu_det.building.engines import ModelSources, compile_for_board
from mcu_det.building.placement import MemoryPlacement, ModelSections
from mcu_det.camera_config import FrameSize
from mcu_det.conversion.planning import plan_directory
from mcu_det.converters.backends.compiled.engine import CompiledModel
from mcu_det.converters.backends.tflm.engine import ProjectLayout
from mcu_det.converters.errors import InputError
from mcu_det.converters.model import Model
from mcu_det.models import MODEL_FILE, MODELS_DIRECTORY, list_model_directories, load_model
from mcu_det.support.directory_transaction import recover_directory
from mcu_det.support.output_directory import list_generated_files, list_modified_files

REPORT_FILE = "report.json"
SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".S")


class _StoredEngine(pydantic.BaseModel):
    sections: dict[str, Any] | None = None


class _StoredSettings(pydantic.BaseModel):
    """The keys of `report.json` that are needed to generate the same files again."""

    name: str = pydantic.Field(pattern=r"^\w+$")
    board: str
    board_settings: dict[str, Any] | None = None
    frame_size: FrameSize | None = None
    shared_arena: bool = False
    examples: list[Sdk] = []
    engines: dict[str, _StoredEngine] = {}
    layout: ProjectLayout = "plain"
    quality: dict[str, Any] | None = None
    notes: list[str] = []


@dataclass(frozen=True)
class StoredModel:
    directory: Path
    """Contains `model.tflite` and `report.json`."""
    root: Path
    """The output directory, which contains the generated code of all its models."""
    settings: _StoredSettings

    @property
    def board(self) -> Board:
        name, board_settings = self.settings.board, self.settings.board_settings
        board = build_board(name, board_settings) if board_settings else find_board(name)
        return replace(board, project_frame_size=self.settings.frame_size)

    def read_sources(self, engine: str, *, include_detect: bool = True) -> ModelSources:
        """Return the code of `engine` as it is on disk, with any edits."""
        sections = self.settings.engines.get(engine, _StoredEngine()).sections
        return ModelSources(
            self.settings.name,
            self._read_source_directory(engine),
            self._read_source_directory("detect") if include_detect else None,
            ModelSections(**sections) if sections else None,
        )

    def list_modified_sources(self, engine: str) -> list[Path]:
        """Return the files of `engine` and `detect/` that were edited or deleted since `convert` wrote them."""
        return [self.root / name for name in list_modified_files(self.root, (f"{engine}/", "detect/"))]

    def _read_source_directory(self, name: str) -> dict[str, str]:
        files = [file for file in sorted((self.root / name).glob("[!.]*")) if file.suffix in (*SOURCE_SUFFIXES, ".h")]
        if not files:
            raise InputError(f"{self.root / name} contains no source files; run `mcu-det convert` on it again")
        return {file.name: file.read_text("utf-8-sig", "replace") for file in files}


def find_stored_model(name_or_path: str | Path) -> StoredModel | None:
    """Return the converted model at `name_or_path`, a directory or its `model.tflite`. None for any other MODEL."""
    path = Path(name_or_path)
    directory = path.parent if path.name == MODEL_FILE else path
    recover_directory(directory)
    if not (directory / MODEL_FILE).is_file() or not (directory / REPORT_FILE).is_file():
        return None
    is_generated = REPORT_FILE in list_generated_files(directory)
    try:
        settings = _StoredSettings.model_validate_json((directory / REPORT_FILE).read_text("utf-8-sig", "replace"))
    except pydantic.ValidationError:
        if is_generated:
            raise InputError(f"{directory / REPORT_FILE} is corrupt; delete it and run `mcu-det convert`") from None
        return None  # another tool's report
    is_additional = not is_generated and directory.resolve().parts[-2:] == (MODELS_DIRECTORY, settings.name)
    return StoredModel(directory, directory.resolve().parents[1] if is_additional else directory, settings)


def list_stored_models(output_directory: Path) -> list[StoredModel]:
    """Return the converted models of `output_directory`, starting with the one at its root."""
    return list(filter(None, map(find_stored_model, list_model_directories(output_directory))))


def compile_as_stored(
    model: Model, stored_model: StoredModel | None, board: Board
) -> tuple[CompiledModel, MemoryPlacement]:
    """Compile and place `model` for `board`, together with the other models in the directory of `stored_model`."""
    stored_models = list_stored_models(stored_model.root) if stored_model else []
    if not stored_model or len(stored_models) < 2:
        return compile_for_board(model.graph, board)
    name = stored_model.settings.name
    graphs = {stored.settings.name: load_model(stored.directory / MODEL_FILE).graph for stored in stored_models}
    plan = plan_directory(
        graphs | {name: model.graph},
        dict.fromkeys(graphs, "plain"),
        board,
        shares_arena=stored_model.settings.shared_arena,
    ).compiled[name]
    return plan.code, plan.placement
