"""Conversion of a model file to a directory with the int8 model, C for both engines and a report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mcu_det.applications.application import CROP_SUFFIX, Application, LinePoints, add_tracking
from mcu_det.boards import DEFAULT_BOARD, Board, Sdk
from mcu_det.building.applications import reserve_stage_memory
from mcu_det.building.engines import MODEL_SYMBOL_PREFIX
from mcu_det.building.frame_buffers import select_camera_mode
from mcu_det.conversion.applications import check_replacement, is_edited_source
from mcu_det.conversion.directory import DirectoryEntry, build_directory_content
from mcu_det.conversion.examples import derive_example_board
from mcu_det.conversion.planning import EngineName
from mcu_det.conversion.report import ConversionReport
from mcu_det.conversion.stored_models import REPORT_FILE, StoredModel, find_stored_model, list_stored_models
from mcu_det.converters.backends.c_source.formatting import check_symbol_prefix
from mcu_det.converters.backends.tflm.engine import ProjectLayout
from mcu_det.converters.errors import CheckFailedError, InputError
from mcu_det.converters.importers.sources import is_float_source
from mcu_det.converters.model import Model, read_model
from mcu_det.models import APPLICATION_FILE, MODEL_FILE, MODELS_DIRECTORY, find_application, find_model, load_model
from mcu_det.support.directory_transaction import lock_directory
from mcu_det.support.output_directory import check_output_directory, write_files
from mcu_det.support.progress import show_status
from mcu_det.zoo.cards import WEIGHTS_FILE

REJECTED_MODEL_FILE = "rejected.tflite"


def convert(
    source: str | Path,
    out: str | Path,
    *,
    describe: str | Path | None = None,
    calib: str | Path | None = None,
    size: tuple[int, int] | None = None,
    outputs: Sequence[str] = (),
    name: str | None = None,
    board: Board | None = None,
    layout: ProjectLayout | None = None,
    require_fit: EngineName | None = None,
    shared_arena: bool | None = None,
    estimate_speed: bool = True,
    example: Sdk | None = None,
    track: bool = False,
    lines: Sequence[LinePoints] = (),
    keep_rejected: bool = False,
) -> ConversionReport:
    """Convert `source` (a zoo name, converted directory, model file or application) into the directory `out`.

    A float model is quantized with the calibration images in `calib`; `size` is its input (width, height). Raises
    CheckFailedError, and writes nothing, if the engine `require_fit` does not fit `board`. `name` defaults to that of a
    converted `source`; `board` and `layout` default to those of `out`, then to those of a converted `source`.
    `shared_arena` makes all models of `out` use one arena, and defaults to the setting of `out`. `estimate_speed` adds
    the frame rate and the stack use to the report. `example` adds a project for that SDK, and plans a kit's memory as
    that SDK configures it. `track` and `lines` make the model an application with a tracker and those counting lines.
    With `keep_rejected`, a model that fails the int8 check is written to REJECTED_MODEL_FILE first.
    """
    out, describe, calib = Path(out), Path(describe) if describe else None, Path(calib) if calib else None
    application_path = find_application(source)
    path = application_path or find_model(source)
    stored_source = find_stored_model(path.parent if path.name == APPLICATION_FILE else path)
    if name is None:
        name = stored_source.settings.name if stored_source else MODEL_SYMBOL_PREFIX
    check_symbol_prefix(name)
    if (out / WEIGHTS_FILE).exists() and path.resolve().parent != out.resolve():
        raise InputError(f"{out} contains a trained model that would be overwritten; choose another directory with -o")
    quality, notes = None, []
    if application_path:
        if size or outputs or calib:
            raise InputError(f"--size, --outputs and --calib do not apply to the application {source}")
        model = load_model(source, describe)
    elif is_float_source(path):
        check_output_directory(out, [MODEL_FILE, "README.md", "CMakeLists.txt", REPORT_FILE])
        from mcu_det.float_models import RejectedModelError, import_model  # slow to import; int8 models do not need it

        try:
            imported = import_model(path, describe, calib, size, outputs)
        except RejectedModelError as error:
            if not keep_rejected:
                raise CheckFailedError(f"{error} To score it with `eval`, pass --keep-rejected.") from None
            write_files(out, {REJECTED_MODEL_FILE: error.model.to_bytes()}, owner="convert", keep_previous=True)
            raise CheckFailedError(f"{error} Wrote {out / REJECTED_MODEL_FILE} for `eval`.") from None
        model, quality, notes = imported.model, imported.quality.to_json(), [imported.quality.format_summary()]
    else:
        model = _read_int8_model(path, describe, size, outputs)
    if track or lines:
        model = add_tracking(model, str(source), lines)
    return write_converted_model(
        model,
        out,
        name=name,
        board=board,
        layout=layout,
        require_fit=require_fit,
        quality=quality,
        notes=notes,
        stored_source=stored_source,
        shared_arena=shared_arena,
        estimate_speed=estimate_speed,
        example=example,
    )


def write_converted_model(
    model: Model,
    output_directory: Path,
    *,
    name: str | None = None,
    board: Board | None = None,
    layout: ProjectLayout | None = None,
    require_fit: EngineName | None = None,
    quality: dict[str, Any] | None = None,
    notes: Sequence[str] = (),
    extra_files: Mapping[str, bytes | str] | None = None,
    stored_source: StoredModel | None = None,
    shared_arena: bool | None = None,
    estimate_speed: bool = False,
    example: Sdk | None = None,
) -> ConversionReport:
    """Generate code for `model` and write it to `output_directory`, with `quality` and `notes` in the report.

    It replaces the directory's model called `name`, by default its first, and `stored_source`, from which `model` was
    read. The other models are generated again, since they share source files and a board.
    `extra_files` are written under the manifest owner `train`, so a later conversion does not remove them.
    """
    check_output_directory(output_directory, extra_files or ())
    with lock_directory(output_directory):
        stored_models = list_stored_models(output_directory)
        name = name or (stored_models[0].settings.name if stored_models else MODEL_SYMBOL_PREFIX)
        index = _find_replaced_index(stored_models, name, stored_source)
        replaced_model = stored_models[index] if index < len(stored_models) else None
        is_whole_replaced = check_replacement(stored_models, index, is_application=isinstance(model, Application))
        board = board or next((stored.board for stored in (*stored_models, stored_source) if stored), DEFAULT_BOARD)
        layout = layout or next(
            (stored.settings.layout for stored in (replaced_model, stored_source) if stored), "plain"
        )
        if is_whole_replaced:
            stored_models = []
        if shared_arena is None:
            shared_arena = any(stored.settings.shared_arena for stored in stored_models)
        examples = {*(replaced_model.settings.examples if replaced_model else ()), *filter(None, [example])}
        if example:
            board = derive_example_board(board, example)
        with show_status("Generating code"):
            entries = [
                _load_directory_entry(stored, example) for stored in stored_models if stored is not replaced_model
            ]
            other_names = [entry.name for entry in entries]
            entries.insert(index, DirectoryEntry(model, name, layout, quality, notes, sorted(examples)))
            if isinstance(model, Application):
                board, shared_arena = reserve_stage_memory(select_camera_mode(board, model), model), True
                entries += [DirectoryEntry(model.crop_model, name + CROP_SUFFIX, layout)] if model.crop_model else []
            content, reports = build_directory_content(
                entries, board, shares_arena=shared_arena, estimates_speed=estimate_speed
            )
        report = reports[index]
        if require_fit and not report.engines[require_fit].fits:
            raise CheckFailedError(report.engines[require_fit].misfit)
        is_renamed = replaced_model is not None and replaced_model.settings.name != name
        if isinstance(model, Application) and not is_renamed and is_edited_source(model, output_directory):
            del content[APPLICATION_FILE]
        write_files(output_directory, content, owner="convert")
        if extra_files:
            write_files(output_directory, extra_files, owner="train", keep_previous=True)
    if replaced_model and replaced_model.settings.name != name:
        report.notes.append(f"Renamed {replaced_model.settings.name} to {name}, and removed the files of the old name.")
    if other_names:
        model_path = output_directory / (f"{MODELS_DIRECTORY}/{name}" if index else MODEL_FILE)
        report.notes.append(
            f"{output_directory} also holds {', '.join(other_names)}, generated again for the {board.name}. "
            f"As MODEL, {name} is {model_path}."
        )
    return report


def _find_replaced_index(stored_models: list[StoredModel], name: str, stored_source: StoredModel | None) -> int:
    """Return the index of the model called `name`, or else of `stored_source`, or else the length of the list."""
    names = [stored.settings.name for stored in stored_models]
    if name in names:
        return names.index(name)
    directories = [stored.directory.resolve() for stored in stored_models]
    if stored_source and stored_source.directory.resolve() in directories:
        return directories.index(stored_source.directory.resolve())
    return len(stored_models)


def _load_directory_entry(stored: StoredModel, reassigned_example: Sdk | None) -> DirectoryEntry:
    settings = stored.settings
    quality_summary = settings.notes[:1] if settings.quality else []  # the other notes are generated again
    model = load_model(stored.directory / MODEL_FILE)
    examples = [sdk for sdk in settings.examples if sdk != reassigned_example]
    return DirectoryEntry(model, settings.name, settings.layout, settings.quality, quality_summary, examples)


def _read_int8_model(path: Path, describe: Path | None, size: tuple[int, int] | None, outputs: Sequence[str]) -> Model:
    with show_status("Reading the model"):
        model = read_model(path, describe, outputs)
    shape = model.graph.inputs[0].shape
    if size and size != shape[2:0:-1]:
        raise InputError(
            f"{path} is already int8, with input shape {list(shape)}, so --size cannot "
            "change it; omit the option, or convert the float model"
        )
    return model
