"""Invocation of the Arm GNU toolchain."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from mcu_det.converters.backends.compiled.target import Target
from mcu_det.converters.errors import InputError
from mcu_det.support.parallel import map_in_parallel
from mcu_det.support.result_cache import load_or_compute

COMPILER = "arm-none-eabi-gcc"
INSTALL_HINT = {
    "linux": "`sudo apt install gcc-arm-none-eabi libnewlib-arm-none-eabi libstdc++-arm-none-eabi-newlib`",
    "darwin": "`brew install --cask gcc-arm-embedded`",
}.get(sys.platform, "the Arm GNU Toolchain from developer.arm.com, with its bin directory on PATH")

_MAX_ERROR_LINES = 12
_MAX_CACHED_SOURCE_BYTES = 2**17  # larger sources are arrays, which take as long to preprocess as to compile


class ToolchainError(InputError):
    """A toolchain program exited with an error."""


def find_compiler() -> Path:
    path = shutil.which(COMPILER)
    if not path:
        raise InputError(f"{COMPILER} is not on PATH; install it: {INSTALL_HINT}")
    return Path(path)


def get_compiler_version() -> str:
    return run_tool("gcc", ["--version"]).splitlines()[0]


def get_compiler_identity() -> tuple[str, int]:
    """Return a cache key that changes when the compiler is upgraded or another one comes first on PATH."""
    path = find_compiler().resolve()
    return f"{path} {get_compiler_version()}", path.stat().st_mtime_ns


def has_c_toolchain(target: Target) -> bool:
    return bool(shutil.which(COMPILER)) and _has_c_library(target)


def _has_c_library(target: Target) -> bool:
    return Path(run_tool("gcc", [*target.compiler_flags, "-print-file-name=libc_nano.a"]).strip()).is_absolute()


def check_c_library(target: Target) -> None:
    """Raise InputError if newlib is missing for `target`. Debian packages it separately from the compiler."""
    if not _has_c_library(target):
        raise InputError(f"{COMPILER} has no C library (newlib); install it: {INSTALL_HINT}")


def run_tool(tool: str, arguments: Sequence[str], working_directory: Path | None = None) -> str:
    """Run `arm-none-eabi-<tool>` with `arguments` and return its standard output."""
    compiler = find_compiler()
    program = compiler.with_name(f"arm-none-eabi-{tool}{compiler.suffix}")
    result = subprocess.run(
        [program, *arguments], cwd=working_directory, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise ToolchainError("\n".join([f"{program.name} failed:", *result.stderr.splitlines()[:_MAX_ERROR_LINES]]))
    return result.stdout


def compile_sources(sources: dict[str, Sequence[str]], working_directory: Path, target: Target) -> list[str]:
    """Compile `sources`, a mapping of path to flags, in parallel for `target`, and return the object file paths.

    All paths are relative to `working_directory`. Object files are cached by their preprocessed source, which covers
    every header.
    """
    compiler_identity = get_compiler_identity()

    def compile_source(source: str) -> str:
        source_path, object_name = working_directory / source, f"{source}.o"
        flags = [*target.compiler_flags, *sources[source]]

        def run_compiler() -> bytes:
            prefix_flag = f"-ffile-prefix-map={working_directory}=."
            run_tool("gcc", [*flags, prefix_flag, "-c", source, "-o", object_name], working_directory)
            return (working_directory / object_name).read_bytes()

        if source_path.suffix == ".S" or source_path.stat().st_size > _MAX_CACHED_SOURCE_BYTES:
            run_compiler()
        else:
            preprocessed = run_tool("gcc", [*flags, "-E", "-fno-working-directory", source], working_directory)
            key = ["object file", compiler_identity, flags, source_path.read_bytes(), preprocessed]
            (working_directory / object_name).write_bytes(load_or_compute(key, run_compiler))
        return object_name

    return map_in_parallel(compile_source, list(sources), os.cpu_count() or 1)
