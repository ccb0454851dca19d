"""The `train` entry point: from a labelled dataset to a converted model directory."""

from pathlib import Path

from mcu_det.boards import DEFAULT_BOARD, Board
from mcu_det.converters.errors import InputError
from mcu_det.datasets.loading import load_dataset
from mcu_det.datasets.mirroring import decide_flip
from mcu_det.datasets.samples import Dataset
from mcu_det.datasets.splitting import SPLIT_VERSION
from mcu_det.evaluation import CLASS_AGNOSTIC_LABEL
from mcu_det.training.box_checks import check_box_sizes, check_cropped_boxes
from mcu_det.training.checkpoint import Checkpoint, TrainingState
from mcu_det.training.defaults import resolve_defaults
from mcu_det.training.job import TrainingJob, TrainingResult, log_message
from mcu_det.training.process_setup import import_keras, retain_freed_memory
from mcu_det.training.recipe import Recipe
from mcu_det.training.run_directory import validate_run_directory
from mcu_det.training.training_set import TrainingSet


def train(
    recipe: Recipe,
    out: str | Path,
    *,
    root: str | Path | None = None,
    resume: bool = False,
    board: Board | None = None,
    min_fps: float | None = None,
) -> TrainingResult:
    """Train the detector of `recipe`, and write the model for `board` and the run's files to the directory `out`.

    `root` is the base of the recipe's relative paths. It defaults to the working directory or, with `resume`, to the
    root stored in the checkpoint. With `min_fps`, a new run takes the largest network that reaches it on `board`.
    The settings and the dataset are validated before JAX is imported.
    """
    retain_freed_memory()
    out = Path(out)
    checkpoint = validate_run_directory(out, recipe, resume=resume)
    root = Path(root or (checkpoint.state.root if checkpoint else "."))
    dataset = _load_dataset(recipe, root, checkpoint.state.split_version if checkpoint else SPLIT_VERSION)
    training_set = TrainingSet.from_samples(dataset.train, dataset.classes)
    if checkpoint:
        if checkpoint.state.fingerprint != training_set.compute_fingerprint():
            raise InputError(f"the training images or their boxes have changed since the run in {out}; start a new run")
        recipe = checkpoint.state.recipe.model_copy(update={"datasets": recipe.datasets, "decoding": recipe.decoding})
    if recipe.augment.flip is None:
        decision = decide_flip(dataset)
        recipe = recipe.with_flip(decision.is_enabled)
        log_message(decision.reason)

    import_keras()
    from mcu_det.training.finalization import finalize_run
    from mcu_det.training.frame_rate_search import fit_to_frame_rate
    from mcu_det.training.initial_weights import load_initial_weights
    from mcu_det.training.trainer import train_detector

    if checkpoint:
        weight_source = f"the checkpoint at step {checkpoint.state.step}"
    else:
        weight_source, weights = load_initial_weights(recipe, dataset.classes, root)
        if min_fps is not None:
            recipe = fit_to_frame_rate(recipe, training_set, min_fps, board or DEFAULT_BOARD)
        recipe = resolve_defaults(recipe, training_set)
        fingerprint = training_set.compute_fingerprint()
        state = TrainingState(recipe=recipe, fingerprint=fingerprint, root=root.absolute(), split_version=SPLIT_VERSION)
        checkpoint = Checkpoint(state, weights, [])
    frozen_layers = "the layers down to stride 8 are frozen" if recipe.is_frozen else "all layers are trained"
    log_message("input size {}x{}; ".format(*recipe.input_size) + frozen_layers)
    log_message(*check_box_sizes(training_set, recipe), *check_cropped_boxes(training_set, recipe))
    job = TrainingJob(recipe, dataset, training_set, out)
    return finalize_run(job, train_detector(job, checkpoint, weight_source), checkpoint.state, board)


def _load_dataset(recipe: Recipe, root: Path, split_version: int) -> Dataset:
    paths, merge_as = [root / name for name in recipe.datasets], CLASS_AGNOSTIC_LABEL if recipe.objectness else None
    dataset = load_dataset(paths, recipe.classes, merge_as=merge_as, seed=recipe.seed, split_version=split_version)
    counts = f"{len(dataset.train)} training and {len(dataset.val)} validation images"
    log_message(f"{counts}; classes: {str(dataset.classes)[1:-1]}", *dataset.format_notes())
    for name in recipe.oversample:
        if not any(name in sample.path.parts for sample in dataset.train):
            raise InputError(f"oversample has the key {name!r}, but no training image is in a directory of that name")
    return dataset
