"""Board files: a user's own board, and the memory that their application leaves to its models, as TOML."""

import json
import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from mcu_det.boards import (
    FLEXRAM_BANK_BYTES,
    FLEXRAM_BYTES,
    KIB,
    MEMORIES,
    NAMED_BOARDS,
    Board,
    MemoryBudget,
    find_board,
)
from mcu_det.camera_config import FrameSize
from mcu_det.converters.errors import InputError
from mcu_det.converters.ir.integer_math import round_up
from mcu_det.converters.text import sanitize_text

BOARD_FILE_VERSION = 1
MAX_BOARD_FILE_BYTES = 64 * KIB

_MAX_EXTERNAL_KIB = 512 * 1024
_MAX_CORE_MHZ = 2000
_MAX_FRAME_SIZE = (1280, 1024)


class _TableReader:
    """Reads the keys of one TOML table. Each error names the key, its value and the allowed values."""

    def __init__(self, values: dict[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix
        self._known_keys: list[str] = []
        self._subtables: list[_TableReader] = []

    def has_key(self, key: str) -> bool:
        return key in self._values

    def read_table(self, key: str) -> _TableReader:
        values = self._read_value(key, {})
        if not isinstance(values, dict):
            raise self._create_error(key, f"a table, written as [{key}]")
        self._subtables.append(_TableReader(values, f"{key}."))
        return self._subtables[-1]

    def read_number(self, key: str, default: float, minimum: int, maximum: float, reason: str = "") -> float:
        value = self._read_value(key, default)
        if key in self._values and (type(value) not in (int, float) or not minimum <= value <= maximum):
            raise self._create_error(key, f"a number from {minimum} to {maximum:g}{reason}")
        return float(value)

    def read_integer(self, key: str, minimum: int, maximum: int) -> int:
        """Read a required integer."""
        value = self._read_value(key, None)
        if type(value) is not int or not minimum <= value <= maximum:
            raise self._create_error(key, f"an integer from {minimum} to {maximum}")
        return value

    def read_size(self, key: str, default_bytes: int, max_bytes: int, reason: str = "") -> int:
        """Read a size in KiB and return it in bytes. The default is limited to `max_bytes`."""
        return int(KIB * self.read_number(key, min(default_bytes, max_bytes) / KIB, 0, max_bytes / KIB, reason))

    def read_choice[Choice](self, key: str, default: Choice | None, choices: list[Choice]) -> Choice:
        """Read one of `choices`, ignoring case. The key is required if `default` is None."""
        value = self._read_value(key, default)
        for choice in choices:
            if repr(choice).lower() == repr(value).lower():
                return choice
        raise self._create_error(key, f"one of {', '.join(map(json.dumps, choices))}")

    def check_unknown_keys(self) -> None:
        for key in self._values:
            if key not in self._known_keys:
                known_keys = ", ".join(self._prefix + known_key for known_key in self._known_keys)
                raise InputError(f"{self._format_setting(key)} is an unknown key; for this base, expected {known_keys}")
        for subtable in self._subtables:
            subtable.check_unknown_keys()

    def _read_value(self, key: str, default: Any) -> Any:
        self._known_keys.append(key)
        return self._values.get(key, default)

    def _format_setting(self, key: str) -> str:
        return f"{self._prefix}{sanitize_text(key)} = {json.dumps(self._values[key], default=str):.80}"

    def _create_error(self, key: str, expected: str) -> InputError:
        problem = (
            f"{self._format_setting(key)} is invalid" if key in self._values else f"{self._prefix}{key} is missing"
        )
        return InputError(f"{problem}; expected {expected}")


def load_board(name_or_path: str | Path) -> Board:
    """Return the board with this name, or the one that the TOML file at this path describes."""
    path = Path(name_or_path)
    if str(name_or_path) in NAMED_BOARDS or not (path.suffix.lower() == ".toml" or path.is_file()):
        return find_board(str(name_or_path))
    if not path.is_file():
        raise InputError(f"board file {path} does not exist")
    if path.stat().st_size > MAX_BOARD_FILE_BYTES:
        raise InputError(f"{path} exceeds {MAX_BOARD_FILE_BYTES // KIB} KiB, too large for a board file")
    content = path.read_bytes()
    try:
        # Windows PowerShell writes UTF-16 when output is redirected to a file.
        settings = tomllib.loads(content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None
    try:
        return build_board(path.name, settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def build_board(name: str, settings: dict[str, Any]) -> Board:
    """Return the board `name` for the `settings` of a board file. An omitted key keeps the value of its `base`."""
    root = _TableReader(settings)
    root.read_choice("version", BOARD_FILE_VERSION, [BOARD_FILE_VERSION])
    base = NAMED_BOARDS[root.read_choice("base", None, list(NAMED_BOARDS))]
    base_mhz = base.core_hz // 10**6
    core_hz = round(
        10**6 * root.read_number("clock_mhz", base_mhz, 1, base_mhz if base.has_memory_map else _MAX_CORE_MHZ)
    )
    float_support = root.read_choice("float", base.target.float_support, ["soft", *dict(base.target.fpu_names)])
    memory = root.read_table("memory")
    board = _read_chip_settings(root, memory, base) if base.has_memory_map else _read_core_settings(memory, base)
    speeds = base.speeds._replace(
        flash_peak=1e6 * memory.read_number("flash_mb_per_s", base.speeds.flash_peak / 1e6, 1, 10_000),
        ocram_peak=base.speeds.ocram_peak * (core_hz / base.core_hz if base.speeds.ocram_follows_core else 1),
    )
    frame_size = _read_frame_size(root)
    root.check_unknown_keys()
    safe_name = re.sub(r"[^\w .+-]", "_", name)  # the name appears in generated C, CMake and linker scripts
    return replace(
        board,
        name=safe_name,
        title=safe_name,
        core_hz=core_hz,
        speeds=speeds,
        project_frame_size=frame_size,
        target=base.target.with_float_support(float_support),
        definition=json.dumps(settings),
    )


def _read_frame_size(root: _TableReader) -> FrameSize | None:
    frame = root.read_table("frame")
    if not root.has_key("frame"):
        return None
    return frame.read_integer("width", 1, _MAX_FRAME_SIZE[0]), frame.read_integer("height", 1, _MAX_FRAME_SIZE[1])


def _read_core_settings(memory: _TableReader, base: Board) -> Board:
    ram_bytes = memory.read_size("ram_kib", base.get_capacity("DTCM"), _MAX_EXTERNAL_KIB * KIB)
    flash_bytes = memory.read_size("flash_kib", base.get_capacity("flash"), _MAX_EXTERNAL_KIB * KIB)
    return replace(base, budget=MemoryBudget(0, ram_bytes, 0, 0, flash_bytes))


def _read_chip_settings(root: _TableReader, memory: _TableReader, base: Board) -> Board:
    """Read the budget of an i.MX RT board, and check that one FlexRAM partition can provide it."""
    defaults = MemoryBudget(*map(base.get_capacity, MEMORIES))
    flexram = root.read_table("flexram")
    bank_sizes_kib = list(range(0, FLEXRAM_BYTES // KIB + 1, FLEXRAM_BANK_BYTES // KIB))
    tcm_sizes: dict[str, int] = {}
    budgets: dict[str, int] = {}
    has_partition = root.has_key("flexram")
    # A key that is present is read first, so that it limits the default of the other and not the reverse.
    for key in sorted(("itcm_kib", "dtcm_kib"), key=lambda key: not memory.has_key(key)):
        free_bytes = FLEXRAM_BYTES - sum(tcm_sizes.values())
        reason = f", because ITCM and DTCM share {FLEXRAM_BYTES // KIB} KiB of FlexRAM in banks of 32 KiB"
        if has_partition:
            choices = [size for size in bank_sizes_kib if size * KIB <= free_bytes]
            free_bytes, reason = KIB * flexram.read_choice(key, None, choices), f", the value of flexram.{key}"
        budgets[key] = memory.read_size(key, getattr(defaults, key.removesuffix("_kib")), free_bytes, reason)
        tcm_sizes[key] = free_bytes if has_partition else round_up(budgets[key], FLEXRAM_BANK_BYTES)
    max_ocram_bytes = base.ocram_bytes + FLEXRAM_BYTES - sum(tcm_sizes.values())
    budget = MemoryBudget(
        itcm=budgets["itcm_kib"],
        dtcm=budgets["dtcm_kib"],
        ocram=memory.read_size("ocram_kib", defaults.ocram, max_ocram_bytes, ", with the FlexRAM that the TCMs leave"),
        sdram=memory.read_size("sdram_kib", defaults.sdram, _MAX_EXTERNAL_KIB * KIB),
        flash=memory.read_size("flash_kib", defaults.flash, _MAX_EXTERNAL_KIB * KIB),
    )
    return replace(
        base,
        budget=budget,
        frame_memory=memory.read_choice("frame_in", base.frame_memory, ["DTCM", "OCRAM", "SDRAM"]),
        uart_index=root.read_choice("lpuart", base.uart_index, list(range(1, base.uart_count + 1))),
    )
