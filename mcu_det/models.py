"""Resolution of the MODEL argument: a zoo name, a converted directory, a model file or an application file."""

from pathlib import Path

from mcu_det.applications.application import Application, create_application
from mcu_det.applications.config import ModelConfig, read_config
from mcu_det.converters.errors import InputError
from mcu_det.converters.model import Model, read_model
from mcu_det.support.directory_transaction import recover_directory
from mcu_det.support.output_directory import list_generated_files

MODEL_FILE = "model.tflite"
APPLICATION_FILE = "application.toml"
MODELS_DIRECTORY = "models"
"""In a converted directory, `models/NAME/` holds each model after the first."""
ZOO_DIRECTORY = Path(__file__).parent / "zoo"

_FLOAT_SUFFIXES = (".h5", ".keras", ".onnx", ".pt", ".pth")


def list_model_directories(directory: Path) -> list[Path]:
    """Return `directory` if it contains a model, followed by the directories of the models that `convert` added."""
    recover_directory(directory)
    additional_files = sorted(directory.glob(f"{MODELS_DIRECTORY}/*/{MODEL_FILE}"))
    generated_names = list_generated_files(directory) if additional_files else set()
    return [directory] * (directory / MODEL_FILE).is_file() + [
        file.parent for file in additional_files if file.relative_to(directory).as_posix() in generated_names
    ]


def find_model(name_or_path: str | Path) -> Path:
    """Return the model file or SavedModel directory for `name_or_path`. An existing path overrides a zoo name."""
    path = Path(name_or_path)
    zoo_models = {model.parent.name: model for model in sorted(ZOO_DIRECTORY.glob(f"*/{MODEL_FILE}"))}
    model_files = [directory / MODEL_FILE for directory in list_model_directories(path)]
    if len(model_files) > 1:
        raise InputError(f"{path} contains {len(model_files)} models; specify {' or '.join(map(str, model_files))}")
    if model_files:
        return model_files[0]
    if path.is_file() or (path / "saved_model.pb").is_file():
        return path
    if str(name_or_path) in zoo_models:
        return zoo_models[str(name_or_path)]
    if path.is_dir():
        raise InputError(f"directory {path} contains no {MODEL_FILE}; specify a model file or a converted directory")
    zoo_names = f" ({', '.join([*zoo_models, *list_zoo_applications()])})" if zoo_models else ""
    raise InputError(
        f"model {name_or_path} does not exist; specify a model file, a converted directory or a zoo model{zoo_names}"
    )


def list_zoo_applications() -> dict[str, Path]:
    return {path.stem: path for path in sorted(ZOO_DIRECTORY.glob("*.toml"))}


def find_application(name_or_path: str | Path) -> Path | None:
    """Return the application file for `name_or_path`, or None if that is not an application."""
    path = Path(name_or_path)
    if path.suffix.lower() == ".toml" and not path.is_dir():
        return path
    recover_directory(path)
    if (path / APPLICATION_FILE).is_file():
        return path / APPLICATION_FILE
    is_model = path.is_file() or (path / MODEL_FILE).is_file()
    return None if is_model else list_zoo_applications().get(str(name_or_path))


def load_application(path: Path) -> Application:
    """Load the application file at `path` and the models that it names."""
    config = read_config(path)

    def load_referenced_model(table: str, model_config: ModelConfig) -> Model:
        reference, describe = model_config.model, model_config.describe
        model_path = path.parent / reference
        is_zoo_model = not model_path.exists() and (ZOO_DIRECTORY / reference / MODEL_FILE).is_file()
        try:
            return _load_int8_model(
                ZOO_DIRECTORY / reference if is_zoo_model else model_path.absolute(),
                path.parent / describe if describe else None,
            )
        except InputError as error:
            raise InputError(f"{table}.model = {reference!r}: {error}") from None

    try:
        detector = load_referenced_model("detector", config.detector)
        crop_model = load_referenced_model("crop", config.crop) if config.crop else None
        return create_application(config, detector, crop_model, path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def load_model(name_or_path: str | Path, describe: str | Path | None = None) -> Model:
    """Load the int8 model or the application `name_or_path`.

    The TOML file `describe` replaces or overrides a model's embedded description.
    """
    application_path = find_application(name_or_path)
    if application_path is None:
        return _load_int8_model(name_or_path, Path(describe) if describe else None)
    if describe:
        raise InputError(f"--describe does not apply to the application {name_or_path}; set `describe` in its file")
    return load_application(application_path)


def _load_int8_model(name_or_path: str | Path, describe: Path | None) -> Model:
    path = find_model(name_or_path)
    if path.suffix.lower() in _FLOAT_SUFFIXES or path.is_dir():
        raise InputError(
            f"{path} is a float model; first quantize it with "
            "`mcu-det convert MODEL --describe FILE.toml --calib IMAGES -o DIR`, then pass DIR here"
        )
    return read_model(path, describe)
