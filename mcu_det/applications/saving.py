"""Writes application files."""

import os
from collections.abc import Sequence
from pathlib import Path

import tomlkit

from mcu_det.applications.application import Application
from mcu_det.applications.config import ApplicationConfig, LineConfig, parse_config
from mcu_det.converters.errors import InputError


def format_application_file(application: Application, model_references: dict[str, str]) -> str:
    """Return `application` as TOML. `model_references` maps a table's name to its new `model`, which is described."""
    document = application.config.to_document()
    for table, reference in model_references.items():
        document[table].pop("describe", None)
        document[table]["model"] = reference
    return tomlkit.dumps(document)


def save_lines(
    application: Application, lines: Sequence[LineConfig], path: Path, *, keeps_model_names: bool = False
) -> None:
    """Store `lines` as the counting lines of the application file at `path`.

    If that is the file of `application`, its other content and its comments are kept. Otherwise `path` must not exist,
    and `application` is written to it. Its model paths are made relative to `path`, unless `keeps_model_names`.
    """
    line_tables = [line.model_dump(mode="json", exclude_defaults=True) for line in lines]
    parse_config(ApplicationConfig, application.config.to_document() | {"line": line_tables})
    path = path.resolve()
    if path.exists():
        if not (application.path and application.path.exists() and path.samefile(application.path)):
            raise InputError(
                f"{path} exists and is not this application's file; move it, or open that application instead"
            )
        document = tomlkit.parse(path.read_text("utf-8-sig"))
    else:
        document = tomlkit.parse(format_application_file(application, {}))
        if not keeps_model_names:
            _rebase_paths(document, application.path.parent if application.path else Path(), path.parent)
    if line_tables:
        document["line"] = line_tables
    else:
        document.pop("line", None)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary_path.write_text(tomlkit.dumps(document), "utf-8")
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _rebase_paths(document: tomlkit.TOMLDocument, old_directory: Path, new_directory: Path) -> None:
    """Make the paths in `document` relative to `new_directory`. A zoo name is not a path, so it stays."""
    for table in filter(None, map(document.get, ("detector", "crop"))):
        for key in ("model", "describe"):
            if key in table and (target := old_directory / table[key]).exists():
                table[key] = Path(os.path.relpath(target.resolve(), new_directory)).as_posix()
