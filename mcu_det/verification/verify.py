"""Verification of firmware, in Renode or on a board, against TFLite Micro's reference kernels on the host."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mcu_det.applications.application import Application
from mcu_det.boards import BOARDS, DEFAULT_BOARD, Board
from mcu_det.building.engines import MemoryOverflowError, ModelSources, TflmLibrary
from mcu_det.building.firmware import build_firmware
from mcu_det.building.toolchain import ToolchainError
from mcu_det.conversion.stored_models import StoredModel
from mcu_det.converters.detection.description import Description
from mcu_det.converters.detection.preprocess import PixelArray
from mcu_det.converters.errors import CheckFailedError, InputError
from mcu_det.converters.ir.graph import Graph
from mcu_det.converters.model import Model
from mcu_det.converters.runtime.reference import HAS_TFLITE_MICRO
from mcu_det.images import inspect_image, load_image
from mcu_det.link.device import Device, connect
from mcu_det.link.errors import DeviceFaultError
from mcu_det.sample_image import get_sample_image_path
from mcu_det.simulator.renode import simulate_model, start_renode
from mcu_det.support.progress import show_status, track_progress
from mcu_det.verification.application_comparison import ApplicationComparator, generate_panning_frames
from mcu_det.verification.bisection import find_first_mismatching_operators
from mcu_det.verification.comparison import InputComparison, ReferenceComparator
from mcu_det.video import inspect_video, is_video_file, read_video

_NOISE_INPUT_NAME = "noise"
_BOARD_CAUSE = "In Renode this model's firmware matches, so the cause is in the board's build, memory or clock."
_SOURCES_CAUSE = "Freshly generated code matches, so the cause is in the directory's files."
_ROUNDING_HINT = (
    "Upstream TFLite Micro defaults to single rounding since December 2026, which changes values by one step in each "
    "layer. If that is your library, build it with TFLITE_SINGLE_ROUNDING=0."
)


@dataclass(frozen=True)
class VerificationResult:
    subject: str
    """Description of the engine and board under test."""
    comparisons: list[InputComparison]
    cause: str = ""
    hint: str = ""
    """A possible cause that was not tested."""

    @property
    def passed(self) -> bool:
        return not any(comparison.difference for comparison in self.comparisons)

    def format_lines(self) -> list[str]:
        reference = "TFLite Micro" if HAS_TFLITE_MICRO else "LiteRT's reference kernels"
        return [
            *(comparison.format_line() for comparison in self.comparisons),
            *filter(None, [self.cause, self.hint]),
            f"PASSED: {self.subject} matches {reference}"
            if self.passed
            else f"FAILED: {self.subject} differs from {reference}",
        ]


def _name_inputs(images: Sequence[Path]) -> dict[str, Path | None]:
    return {str(path): path for path in images} or {"sample image": get_sample_image_path(), _NOISE_INPUT_NAME: None}


def compare_inputs(device: Device, model: Model, images: Sequence[Path] = ()) -> list[InputComparison]:
    """Run `images`, by default the sample image and noise, on `device` and on the host."""
    comparator = ApplicationComparator(model) if isinstance(model, Application) else ReferenceComparator(model)
    inputs = _name_inputs(images)
    return [_compare_input(comparator, device, name, inputs[name]) for name in track_progress(inputs, "Comparing")]


def verify(
    model: Model,
    images: Sequence[str | Path] = (),
    board: Board = DEFAULT_BOARD,
    tflm: TflmLibrary | None = None,
    port: str | None = None,
    *,
    sources: ModelSources | None = None,
) -> VerificationResult:
    """Verify `model` in Renode, or on the board at `port`, which must already run it.

    If `images` is empty, the inputs are the sample image and noise. `sources` replace the generated code. For an
    application, `images` may include videos.
    """
    paths = list(map(Path, images))
    for path in track_progress(paths, "Checking the images"):
        # Reject invalid files before building the firmware.
        (inspect_video if isinstance(model, Application) and is_video_file(path) else inspect_image)(path)
    with _open_device(model, board, tflm, port, sources) as device:
        comparisons = compare_inputs(device, model, paths)
        manifest = device.manifest
    subject = f"the {manifest.engine} engine on the {manifest.board if port else board.name}" + (
        f" at {port}" if port else " in Renode"
    )
    mismatch = next((comparison for comparison in comparisons if comparison.is_network_mismatch), None)
    if mismatch is None:
        return VerificationResult(subject, comparisons)
    result = VerificationResult(subject, comparisons, hint=_ROUNDING_HINT if manifest.engine == "tflm" else "")
    if isinstance(model, Application):
        return replace(result, cause="To find the layer, verify each of its models alone.")
    if port and manifest.engine == "tflm" and not tflm:
        return replace(result, cause="To find the layer in Renode, add --engine tflm and specify the board's library.")
    external_cause = _BOARD_CAUSE if port else _SOURCES_CAUSE if sources else ""
    board = BOARDS.get(manifest.board, board) if port else board
    try:
        cause = _diagnose_mismatch(
            model, _load_test_input(_name_inputs(paths)[mismatch.name]), board, tflm, external_cause
        )
    except InputError as error:
        cause = f"The layer could not be found: {error}"
    return replace(result, cause=cause)


def verify_directory(
    stored_model: StoredModel,
    model: Model,
    images: Sequence[Path] = (),
    board: Board | None = None,
    tflm: TflmLibrary | None = None,
    *,
    include_detect: bool = True,
) -> VerificationResult:
    """Verify the C of a converted directory, as it is on disk, against `model`. `board` defaults to the directory's.

    Without `include_detect`, `detect/` is generated from the description of `model`. Raise CheckFailedError if the
    files do not compile.
    """
    engine = "tflm" if tflm else "compiled"
    sources = stored_model.read_sources(engine, include_detect=include_detect)
    modified_files = ", ".join(map(str, stored_model.list_modified_sources(engine)))
    modification_note = f"Changed since the conversion: {modified_files}." if modified_files else ""
    try:
        result = verify(model, images, board or stored_model.board, tflm, sources=sources)
    except ToolchainError as error:
        if tflm and not modified_files:  # the cause is the user's library, not the directory
            raise
        raise CheckFailedError(
            f"the code in {stored_model.root} does not build. {modification_note}\n{error}"
        ) from None
    return replace(
        result,
        subject=f"{result.subject}, built from {stored_model.root / engine} as {sources.symbol_prefix},",
        cause=f"{result.cause} {modification_note}".strip(),
    )


def _compare_input(
    comparator: ReferenceComparator | ApplicationComparator, device: Device, name: str, path: Path | None
) -> InputComparison:
    if isinstance(comparator, ReferenceComparator):
        return comparator.compare_input(device, name, _load_test_input(path))
    frames = read_video(path) if path and is_video_file(path) else generate_panning_frames(_load_test_input(path))
    return comparator.compare_frames(device, name, frames)


def _load_test_input(path: Path | None) -> PixelArray:
    """Load the image at `path`, or generate noise if it is None."""
    if path:
        return load_image(path)
    # Low resolution, so that downscaling does not average it to gray; only 0 and 255, so that layers saturate.
    return np.asarray(np.random.default_rng(0).integers(0, 2, (48, 64, 3), np.uint8) * 255, np.uint8)


@contextlib.contextmanager
def _open_device(
    model: Model, board: Board, tflm: TflmLibrary | None, port: str | None, sources: ModelSources | None
) -> Iterator[Device]:
    if port:
        with connect(port) as device:
            device.manifest.check_model(model)
            device.speed_up()
            yield device
    else:
        with (
            start_renode(board) as simulation,
            simulation.run_firmware(build_firmware(model, board, tflm, sources=sources)) as device,
        ):
            yield device


def _diagnose_mismatch(
    model: Model, rgb: PixelArray, board: Board, tflm: TflmLibrary | None, external_cause: str
) -> str:
    """Bisect `model` in Renode on the input `rgb`, and return a sentence that locates the mismatch.

    If other code than a fresh build was verified, `external_cause` is the result when a fresh build matches.
    """
    largest_board = replace(max(BOARDS.values(), key=lambda candidate: candidate.ocram_bytes), target=board.target)

    def matches_reference(graph: Graph) -> bool | None:
        submodel = Model(graph, Description(input=model.description.input))
        # A prefix that ends inside a cascade stores whole feature maps, which may fit only on the largest board.
        for candidate in dict.fromkeys((board, largest_board)):
            with contextlib.suppress(MemoryOverflowError):
                try:
                    with simulate_model(submodel, candidate, tflm) as (_, device):
                        return not ReferenceComparator(submodel).compare_input(device, "", rgb).difference
                except DeviceFaultError:
                    return False
        return None

    with show_status("Finding the first layer that differs"):
        if external_cause and matches_reference(model.graph):
            return external_cause
        layers = find_first_mismatching_operators(model.graph, matches_reference)
    first, last = (model.graph.operators[index] for index in (layers[0], layers[-1]))
    location = f"operator {layers[-1]} of {len(model.graph.operators)}, {last.kind} {last.output.name!r}"
    if len(layers) > 1:
        location = f"between operator {layers[0]}, {first.kind} {first.output.name!r}, and {location}"
    return f"The first layer that differs is {location}."
