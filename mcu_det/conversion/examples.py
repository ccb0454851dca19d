"""The example projects of `convert --example`: firmware/examples/, plus the files that name the model and the board."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from importlib.resources.abc import Traversable

from mcu_det.boards import BOARDS, KIB, SDK_TITLES, Board, Sdk, derive_project_board
from mcu_det.camera_config import QVGA
from mcu_det.converters.backends.c_source.formatting import render_template
from mcu_det.converters.errors import InputError

EXAMPLES_DIRECTORY = "examples"

_PACKAGE = "mcu_det.conversion"
_FRAME_SIZES = {"rt1060": (480, 272), "rt1170": QVGA}  # neither SDK has a smaller mode for the RT1060's MT9M114


def derive_example_board(board: Board, sdk: Sdk) -> Board:
    """Return `board` with the memory and the frame size of the example for `sdk`, or raise InputError."""
    board = derive_project_board(board, sdk)
    _check_example_board(board, sdk)
    return replace(board, project_frame_size=_FRAME_SIZES[board.chip])


def _check_example_board(board: Board, sdk: Sdk) -> None:
    """Raise InputError if the example, which keeps the SDK's default FlexRAM partition, cannot provide `board`."""
    if not board.has_memory_map:
        raise InputError(f"--example {sdk} needs a board that is based on one of {', '.join(BOARDS)}, not {board.name}")
    for memory in ("ITCM", "DTCM") if board.budget else ():
        if board.get_capacity(memory) > board.default_tcm_bytes:
            raise InputError(
                f"--example {sdk} keeps {SDK_TITLES[sdk]}'s default FlexRAM partition, but {board.name} has "
                f"memory.{memory.lower()}_kib = {board.get_capacity(memory) / KIB:g}; "
                f"expected a number from 0 to {board.default_tcm_bytes // KIB}"
            )


def generate_example(sdk: Sdk, name: str, board: Board) -> dict[str, str]:
    """Return the example for `sdk` that runs the model `name`, by path in the output directory."""
    _check_example_board(board, sdk)
    firmware = resources.files("mcu_det.firmware")
    files = dict(_read_tree(firmware / EXAMPLES_DIRECTORY / sdk))
    files["model.cmake"] = render_template(_PACKAGE, "example_model.cmake.j2", name=name, board=board)
    if sdk == "zephyr":
        files["app.overlay"] = render_template(_PACKAGE, "example_app.overlay.j2", board=board)
    else:
        files["tflm_log.c"] = (firmware / "board" / "tflm_log.c").read_text("utf-8")
    return {f"{EXAMPLES_DIRECTORY}/{sdk}/{path}": text for path, text in files.items()}


def _read_tree(directory: Traversable, prefix: str = "") -> Iterator[tuple[str, str]]:
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _read_tree(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry.read_text("utf-8")
