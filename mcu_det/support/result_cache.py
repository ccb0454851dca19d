"""The per-user cache of results that are slow to compute: compiled models, object files and frame traces.

An entry is a pickle file, named by the SHA-256 of the caller's key, the Python version and the package's own sources.
It is written under a temporary name and then renamed, so concurrent processes see it whole or not at all. The entries
are spread over 16 directories by their first hex digit, and a write prunes only its own directory.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib import resources
from pathlib import Path
from typing import cast

import platformdirs

RESULT_CACHE_DIRECTORY = platformdirs.user_cache_path("mcu-det") / "results"
MAX_SHARD_BYTES = 32 * 2**20
MAX_SHARD_ENTRIES = 256

_SOURCE_PACKAGES = ("mcu_det", "mcu_det.converters", "mcu_det.firmware")
_SOURCE_SUFFIXES = (".py", ".j2", ".c", ".h")


def load_or_compute[Result](key: Iterable[object], compute: Callable[[], Result]) -> Result:
    """Return the cached result for `key`, or call `compute` and cache its result.

    `key` must cover every input of `compute`, including the versions of the libraries and tools that it uses. An item
    is bytes, or has a `repr` that shows its whole value. A corrupt entry or an unwritable cache only costs time.
    """
    digest = _compute_digest([_compute_source_digest(), sys.version, *key])
    path = RESULT_CACHE_DIRECTORY / digest[0] / digest
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        checksum, payload = content[:32], content[32:]
        if hashlib.sha256(payload).digest() == checksum:
            os.utime(path)  # mark it as recently used for `_prune_shard`
            return cast(Result, pickle.loads(payload))
    result = compute()
    payload = pickle.dumps(result)
    with contextlib.suppress(OSError):
        # After an edit or an upgrade, this process may run a mix of old and new code.
        if len(payload) < MAX_SHARD_BYTES and _are_sources_unchanged():
            _write_entry(path, hashlib.sha256(payload).digest() + payload)
            _prune_shard(path.parent)
    return result


def _compute_digest(items: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(hashlib.sha256(item if isinstance(item, bytes) else ascii(item).encode()).digest())
    return digest.hexdigest()


def _list_source_files() -> dict[Path, int]:
    """Return the modification time of each source file of the package, by path, in a fixed order."""
    times = {}
    for package in _SOURCE_PACKAGES:
        for directory, subdirectories, names in os.walk(str(resources.files(package))):
            subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
            for name in sorted(names):
                if name.endswith(_SOURCE_SUFFIXES) and not name.startswith("."):  # editors' lock files are hidden
                    path = Path(directory, name)
                    times[path] = path.stat().st_mtime_ns
    return times


_SOURCE_FILES_AT_IMPORT = _list_source_files()


def _are_sources_unchanged() -> bool:
    return all(path.stat().st_mtime_ns == time for path, time in _SOURCE_FILES_AT_IMPORT.items())


@functools.cache
def _compute_source_digest() -> str:
    """Hash the installed sources. The version number is not enough, because an editable installation changes."""
    return _compute_digest(path.read_bytes() if path.exists() else None for path in _SOURCE_FILES_AT_IMPORT)


def _write_entry(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix="unfinished-", dir=path.parent, delete_on_close=False) as file:
        file.write(content)
        file.close()
        Path(file.name).replace(path)


def _prune_shard(directory: Path) -> None:
    """Delete the least recently used entries of `directory` beyond MAX_SHARD_BYTES and MAX_SHARD_ENTRIES."""
    statuses = {}
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # a concurrent process has renamed or deleted it
            statuses[path] = path.stat()
    total_bytes = 0
    for index, path in enumerate(sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns)):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_SHARD_BYTES or index >= MAX_SHARD_ENTRIES:
            path.unlink(missing_ok=True)
