"""Build of a bootable flash image. Images stay in the build cache, which is also used to symbolize fault addresses."""

import contextlib
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mcu_det.applications.application import Application
from mcu_det.boards import DEFAULT_BOARD, KIB, Board
from mcu_det.building import toolchain
from mcu_det.building.applications import generate_application_engine
from mcu_det.building.engines import ModelSources, TflmLibrary, generate_engine
from mcu_det.building.frame_buffers import select_camera_mode
from mcu_det.building.placement import MemoryPlacement
from mcu_det.building.sources import generate_firmware_sources
from mcu_det.converters.detection.preprocess import PixelArray
from mcu_det.converters.model import Model
from mcu_det.images import load_image
from mcu_det.sample_image import get_sample_image_path
from mcu_det.support.build_cache import BUILD_CACHE_DIRECTORY, get_build_directory, prune_builds
from mcu_det.support.output_directory import write_files
from mcu_det.support.progress import show_status

IMAGE_FILES = ("firmware.elf", "firmware.hex", "firmware.bin")

_COMMON_FLAGS = (
    "-O2",
    "-g",
    "-ffunction-sections",
    "-fdata-sections",
    "-DMCU_DET_LAYER_HOOK",
    "-Iengine",
    "-Idetect",
    "-Ilink",
)
_C_FLAGS = ("-std=gnu99", "-Wall", "-Wextra")
_CPP_FLAGS = ("-std=c++17", "-fno-rtti", "-fno-exceptions", "-fno-threadsafe-statics", "-DTF_LITE_STATIC_MEMORY")
_LINK_FLAGS = ("-nostartfiles", "--specs=nano.specs", "--specs=nosys.specs", "-Wl,--gc-sections", "-Tfirmware.ld")


@dataclass(frozen=True)
class Firmware:
    """A built image. `directory` is its entry in the build cache."""

    directory: Path
    engine: str
    placement: MemoryPlacement
    build_id: int

    @property
    def board(self) -> Board:
        return self.placement.board

    @property
    def elf(self) -> Path:
        return self.directory / "firmware.elf"

    @property
    def hex(self) -> Path:
        return self.directory / "firmware.hex"

    @property
    def bin(self) -> Path:
        """The raw image, to be loaded at the flash base address."""
        return self.directory / "firmware.bin"

    def format_summary(self) -> str:
        placement, board = self.placement, self.board
        usage_entries = [
            f"{size / KIB:,.1f} of {board.get_capacity(name) // KIB:,} in {name}"
            for name, size in placement.used_bytes.items()
            if size
        ]
        weights = " + ".join(placement.weight_memories)
        camera = placement.frame_buffers.format_summary() if placement.frame_buffers else "off; runs the built-in image"
        return (
            f"Firmware     {self.bin.stat().st_size / KIB:,.1f} KiB for the {board.title}, {self.engine} engine\n"
            f"Memory, KiB  {', '.join(usage_entries)}\n"
            f"Placement    hot code in {placement.code_memory}, "
            f"activations in {placement.activation_memory}, weights in {weights}\n"
            f"Camera       {camera}"
        )

    def write(self, folder: str | Path) -> None:
        """Copy the ELF, HEX and binary images to the directory `folder`."""
        write_files(Path(folder), {name: (self.directory / name).read_bytes() for name in IMAGE_FILES}, owner="build")


def build_firmware(
    model: Model,
    board: Board = DEFAULT_BOARD,
    tflm: TflmLibrary | None = None,
    test_image: PixelArray | None = None,
    *,
    sources: ModelSources | None = None,
) -> Firmware:
    """Build the firmware of `model` for `board`, or return the cached build of the same sources and options.

    The engine is `compiled` unless `tflm` is given. `test_image` becomes the built-in frame that replaces a missing
    camera; it defaults to the sample image. `sources` replace the generated code of the model.
    """
    build_options = [
        toolchain.get_compiler_version(),
        board.target.compiler_flags,
        _COMMON_FLAGS,
        _C_FLAGS,
        _CPP_FLAGS,
        _LINK_FLAGS,
    ]
    if tflm:
        build_options += [repr((tflm, tflm.archive.stat().st_size, tflm.archive.stat().st_mtime_ns))]
    board = select_camera_mode(board, model)
    with show_status("Generating the code"):
        if isinstance(model, Application):
            engine = generate_application_engine(model, board, tflm, sources)
        else:
            engine = generate_engine(model.graph, board, tflm, sources)
    test_image = load_image(get_sample_image_path()) if test_image is None else test_image
    build_id, files = generate_firmware_sources(model, engine, test_image, repr(build_options))
    directory = get_build_directory(build_id)
    if all((directory / name).is_file() for name in IMAGE_FILES):
        os.utime(directory)  # mark it as recently used for prune_builds
    else:
        with show_status("Compiling the firmware"):
            _build_in_cache(directory, files, board.kit, tflm)
        prune_builds()
    return Firmware(directory, engine.name, engine.placement, build_id)


def _build_in_cache(directory: Path, files: dict[str, str], board: Board, tflm: TflmLibrary | None) -> None:
    """Build `files` in a temporary directory, then rename the result to `directory`, so no partial build is visible."""
    toolchain.check_c_library(board.target)
    BUILD_CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=BUILD_CACHE_DIRECTORY) as temporary_directory:
        build_root = Path(temporary_directory)
        for name, text in files.items():
            (build_root / name).parent.mkdir(exist_ok=True)
            (build_root / name).write_text(text, "utf-8")
        try:
            # Largest source first, which balances the parallel compilation.
            _compile_and_link(build_root, sorted(files, key=lambda name: -len(files[name])), board, tflm)
        except toolchain.ToolchainError as error:
            if not tflm:
                raise
            raise toolchain.ToolchainError(
                f"{error}\nThe library must define every symbol that it uses, so it must include CMSIS-NN if it was "
                "built for it, and its headers must be from the same TFLite Micro version."
                if "undefined reference" in str(error)
                else f"{error}\nThe library and the headers must be from the same TFLite Micro version, built with "
                f"{' '.join(board.target.compiler_flags)} and -DTF_LITE_STATIC_MEMORY."
            ) from None
        shutil.rmtree(directory, ignore_errors=True)
        with contextlib.suppress(OSError):  # a concurrent process has just built the same image
            (build_root / "image").rename(directory)


def _compile_and_link(build_root: Path, source_paths: list[str], board: Board, tflm: TflmLibrary | None) -> None:
    common_flags = [
        *_COMMON_FLAGS,
        "-Iboard",
        "-Icamera",
        f"-I{board.chip}",
        f"-DBOARD_FLASH_BASE={board.flash_base:#x}",
        f"-DBOARD_FLASH_BYTES={board.flash_bytes:#x}",
        *(["-DMCU_DET_RUNS_ONLY_IN_RENODE"] if board.target.core_name != DEFAULT_BOARD.target.core_name else []),
    ]
    includes = [f"-I{directory.absolute()}" for directory in tflm.includes] if tflm else []
    cpp_flags = [*common_flags, *_CPP_FLAGS, *includes]
    flags = {".c": [*common_flags, *_C_FLAGS], ".S": common_flags, ".cc": cpp_flags, ".cpp": cpp_flags}
    objects = toolchain.compile_sources(
        {name: flags[Path(name).suffix] for name in source_paths if Path(name).suffix in flags},
        build_root,
        board.target,
    )

    (build_root / "image").mkdir()
    elf = "image/firmware.elf"
    libraries = [str(tflm.archive.absolute()), "-lm"] if tflm else []
    link_arguments = [*board.target.compiler_flags, *_LINK_FLAGS, *objects, *libraries, "-o", elf]
    toolchain.run_tool("g++" if tflm else "gcc", link_arguments, build_root)
    toolchain.run_tool("objcopy", ["-O", "binary", elf, "image/firmware.bin"], build_root)
    # Convert from the binary, not the ELF file: drag-and-drop flashing mishandles gaps in a HEX file.
    hex_arguments = ["-I", "binary", "-O", "ihex", f"--change-addresses={board.flash_base:#x}"]
    toolchain.run_tool("objcopy", [*hex_arguments, "image/firmware.bin", "image/firmware.hex"], build_root)
