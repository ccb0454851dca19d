"""The supported boards and their chips' parameters. The CLI imports this at start-up, so it must not import NumPy."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from mcu_det.camera_config import MIPI_PORT, PARALLEL_PORT, CameraConfig, CameraPort, FrameSize
from mcu_det.converters.backends.compiled.target import CORTEX_M4, CORTEX_M7, CORTEX_M33, Target
from mcu_det.converters.errors import InputError

KIB = 1024
MIB = 1024 * KIB

type Memory = Literal["ITCM", "DTCM", "OCRAM", "SDRAM", "flash"]
MEMORIES: tuple[Memory, ...] = ("ITCM", "DTCM", "OCRAM", "SDRAM", "flash")

type Sdk = Literal["mcuxpresso", "zephyr"]
SDK_TITLES: dict[Sdk, str] = {"mcuxpresso": "MCUXpresso SDK", "zephyr": "Zephyr"}

FLEXRAM_BYTES, FLEXRAM_BANK_BYTES = 512 * KIB, 32 * KIB
_SDRAM_WINDOW_BYTES = 512 * MIB

# Reserved for the firmware: its code, the stack, the link's queues, detect/ and the built-in test frame.
FIRMWARE_RESERVED_BYTES: dict[Memory, int] = {"ITCM": 32 * KIB, "DTCM": 24 * KIB, "OCRAM": 0, "flash": 256 * KIB}


class EstimateRange(NamedTuple):
    """An assumed parameter that has not been measured on hardware: its best-case, central and worst-case values."""

    fast: float
    central: float
    slow: float


class Speeds(NamedTuple):
    """The assumptions of `profile` beyond the core's timing table. The TCMs have no wait states."""

    ocram_peak: float  # peak bandwidth in bytes per second
    flash_peak: float
    sdram_peak: float
    # The core stalls on each cache miss, and the line fill runs at this fraction of the peak bandwidth.
    ocram_share: EstimateRange = EstimateRange(1.0, 0.5, 0.25)
    flash_share: EstimateRange = EstimateRange(1.0, 0.8, 0.5)
    sdram_share: EstimateRange = EstimateRange(0.8, 0.5, 0.25)
    core_factor: EstimateRange = EstimateRange(0.9, 1.0, 1.15)  # real cycles per timing table cycle
    ocram_follows_core: bool = False  # whether OCRAM's clock is divided from the core's


class DebugRegisters(NamedTuple):
    """The registers that `flash` accesses through the debug probe."""

    flexram_select: int  # IOMUXC_GPR16; bit 2 selects the firmware's FlexRAM partition instead of the fuses'
    csi_clock_gate: int
    csi_clock_mask: int
    csi_control: int  # CSI_CR18; bit 31 enables capture
    # SRC_SRMR of a chip whose boot ROM does not start the image after a debugger's reset; else None.
    reset_mode: int | None = None


class MemoryBudget(NamedTuple):
    """The bytes of each memory that an application leaves to its models, in the order of `MEMORIES`."""

    itcm: int
    dtcm: int
    ocram: int
    sdram: int
    flash: int


@dataclass(frozen=True)
class Board:
    """An evaluation kit: its chip's clock and memory map, its flash chip and its debug probe.

    A board with a `budget` describes a user's project instead of mcu-det's firmware, and is derived from a kit.
    """

    name: str
    kit_name: str  # the kit that runs its code under `sim` and `verify`; the stem of the platform file in renode/
    title: str
    chip: str  # the directory of the start-up code in firmware/
    core_hz: int
    speeds: Speeds
    default_tcm_bytes: int  # size of ITCM, and of DTCM, with the FlexRAM partition of unprogrammed fuses
    ocram_base: int
    ocram_bytes: int
    sdram_bytes: int
    flash_base: int
    flash_bytes: int
    flash_chip: str  # the stem of its configuration block in firmware/flash/
    flash_config_offset: int  # offset at which the boot ROM reads the FlexSPI configuration block
    uart_count: int
    zephyr_ocram_region: str  # the linker region that starts at `ocram_base` in Zephyr's devicetree
    camera_port: CameraPort
    pyocd_target: str
    debug_registers: DebugRegisters
    probe_drive: str | None  # the drag-and-drop drive of the on-board debug probe
    target: Target = CORTEX_M7
    itcm_base: int = 0
    dtcm_base: int = 0x2000_0000
    sdram_base: int = 0x8000_0000  # this firmware uses it only for frame buffers that do not fit OCRAM
    # Both chips have 16 FlexRAM banks of 32 KiB; the start-up code assigns 4 to ITCM and 12 to DTCM.
    dtcm_bytes: int = 384 * KIB
    budget: MemoryBudget | None = None
    stage_bytes: MemoryBudget | None = None  # taken by an application's stages, so not available to its models
    has_memory_map: bool = True  # False for a core, whose one RAM is planned as DTCM and whose code stays in flash
    frame_memory: Memory = "OCRAM"  # where `profile` assumes the frame of a user's project
    project_frame_size: FrameSize | None = None  # of a user's project, if it is known
    camera: CameraConfig = field(default_factory=CameraConfig)
    uart_index: int = 1  # of the LPUART that carries the link
    definition: str | None = None  # the settings of a board file, as JSON

    def get_capacity(self, memory: Memory) -> int:
        """Return the bytes of `memory` that are available to a model: the budget, or what the firmware leaves."""
        if self.stage_bytes:
            return replace(self, stage_bytes=None).get_capacity(memory) - self.stage_bytes[MEMORIES.index(memory)]
        if self.budget:
            return self.budget[MEMORIES.index(memory)]
        if memory == "SDRAM":
            return 0
        sizes = {"ITCM": self.itcm_bytes, "DTCM": self.dtcm_bytes, "OCRAM": self.ocram_bytes, "flash": self.flash_bytes}
        return sizes[memory] - FIRMWARE_RESERVED_BYTES[memory]

    def get_memory_label(self, memory: Memory) -> str:
        """Return the name that the user knows `memory` by."""
        return "SRAM" if memory == "DTCM" and not self.has_memory_map else memory

    @property
    def frame_size(self) -> FrameSize:
        """The frame that `profile` assumes: the project's if it is known, else that of the firmware's camera."""
        return self.project_frame_size or self.camera.frame_size

    @property
    def has_flash_wait_states(self) -> bool:
        return math.isfinite(self.speeds.flash_peak)

    @property
    def kit(self) -> Board:
        """The kit on which mcu-det's firmware runs this board's code, compiled for this board's core."""
        return replace(BOARDS[self.kit_name], target=self.target, camera=self.camera) if self.budget else self

    @property
    def itcm_bytes(self) -> int:
        return self.target.itcm_bytes

    @property
    def memory_bases(self) -> dict[str, int]:
        """The base address of each memory, by name."""
        return {
            "ITCM": self.itcm_base,
            "DTCM": self.dtcm_base,
            "OCRAM": self.ocram_base,
            "flash": self.flash_base,
            "SDRAM": self.sdram_base,
        }

    @property
    def address_ranges(self) -> dict[Memory, range]:
        """The addresses that each RAM can have under any FlexRAM partition; empty for a core."""
        sizes: dict[Memory, int] = {
            "ITCM": FLEXRAM_BYTES,
            "DTCM": FLEXRAM_BYTES,
            "OCRAM": self.ocram_bytes + FLEXRAM_BYTES,
            "SDRAM": _SDRAM_WINDOW_BYTES,
        }
        bases = self.memory_bases if self.has_memory_map else {}
        return {memory: range(bases[memory], bases[memory] + size) for memory, size in sizes.items() if bases}

    @property
    def fast_bytes(self) -> int:
        """The DTCM bytes that are available to a model."""
        return self.get_capacity("DTCM")


def _create_rt1170_board(name: str, title: str, flash_bytes: int, flash_chip: str, probe_drive: str | None) -> Board:
    return Board(
        name=name,
        kit_name=name,
        title=title,
        chip="rt1170",
        core_hz=996_000_000,
        # 64 bits at 240 MHz; 4 bits at 133 MHz; 32 bits at 198 MHz
        speeds=Speeds(ocram_peak=8 * 240e6, flash_peak=133e6 / 2, sdram_peak=4 * 198e6),
        default_tcm_bytes=256 * KIB,
        ocram_base=0x2024_0000,
        ocram_bytes=1280 * KIB,  # OCRAM1, OCRAM2 and the ECC storage, which is plain RAM while the ECC fuses are unset
        sdram_bytes=64 * MIB,
        flash_base=0x3000_0000,
        flash_bytes=flash_bytes,
        flash_chip=flash_chip,
        flash_config_offset=0x400,
        uart_count=12,
        zephyr_ocram_region="OCRAM1",
        camera_port=MIPI_PORT,
        pyocd_target="mimxrt1170_cm7",
        debug_registers=DebugRegisters(0x400E_4040, 0x40CC_70A0, 0b1, 0x4080_0048, reset_mode=0x40C0_4004),
        probe_drive=probe_drive,
    )


BOARDS = {
    board.name: board
    for board in (
        Board(
            name="rt1060",
            kit_name="rt1060",
            title="MIMXRT1060-EVK(B)",
            chip="rt1060",
            core_hz=600_000_000,
            # 64 bits at 150 MHz; 4 bits at 120 MHz; 16 bits at 164 MHz
            speeds=Speeds(ocram_peak=8 * 150e6, flash_peak=120e6 / 2, sdram_peak=2 * 164e6, ocram_follows_core=True),
            default_tcm_bytes=128 * KIB,
            ocram_base=0x2020_0000,
            ocram_bytes=512 * KIB,
            sdram_bytes=32 * MIB,
            flash_base=0x6000_0000,
            flash_bytes=8 * MIB,
            flash_chip="is25wp",
            flash_config_offset=0,
            uart_count=8,
            zephyr_ocram_region="OCRAM2",
            camera_port=PARALLEL_PORT,
            pyocd_target="mimxrt1060",
            debug_registers=DebugRegisters(0x400A_C040, 0x400F_C070, 0b1100, 0x402B_C048),
            probe_drive="RT1060-EVK",
        ),
        _create_rt1170_board("rt1170", "MIMXRT1170-EVK", 16 * MIB, "is25wp", "RT1170-EVK"),
        _create_rt1170_board("rt1170-evkb", "MIMXRT1170-EVKB", 64 * MIB, "w25q512nw", None),
    )
}
DEFAULT_BOARD = BOARDS["rt1060"]

# What each SDK's application keeps of ITCM and DTCM. Zephyr's data and stacks are in SDRAM by default.
_APPLICATION_TCM_BYTES: dict[Sdk, tuple[int, int]] = {"mcuxpresso": (16 * KIB, 16 * KIB), "zephyr": (16 * KIB, 4 * KIB)}
_SDK_OCRAM_BYTES = 512 * KIB  # the size of the largest OCRAM region that both SDKs declare on both chips


def derive_project_board(board: Board, sdk: Sdk) -> Board:
    """Return what a project of `sdk` offers: a kit with its default FlexRAM partition, or `board`'s own budget."""
    if board.budget:
        return board
    itcm_bytes, dtcm_bytes = (board.default_tcm_bytes - size for size in _APPLICATION_TCM_BYTES[sdk])
    return replace(
        board,
        name=f"{board.name}-{sdk}",
        title=f"{board.title} with {SDK_TITLES[sdk]}",
        budget=MemoryBudget(itcm_bytes, dtcm_bytes, _SDK_OCRAM_BYTES, 0, board.get_capacity("flash")),
        stage_bytes=board.stage_bytes and board.stage_bytes._replace(itcm=0, ocram=0),
        frame_memory="SDRAM",  # as in both SDKs' camera examples
    )


def _create_core_board(name: str, target: Target, core_mhz: int) -> Board:
    """Return an unspecified chip with the core `target`, whose RAM and flash have no wait states."""
    return replace(
        DEFAULT_BOARD,
        name=name,
        title=target.core_name.title() + (" without an FPU" if target.float_support == "soft" else ""),
        target=target,
        core_hz=core_mhz * 10**6,
        speeds=Speeds(math.inf, math.inf, math.inf),
        budget=MemoryBudget(itcm=0, dtcm=512 * KIB, ocram=0, sdram=0, flash=2 * MIB),
        has_memory_map=False,
        frame_memory="DTCM",
    )


# The clocks are those of the RT1170's second core, of the MCX N and of the RT1060.
_CORES = ((CORTEX_M4, 400), (CORTEX_M33, 150), (CORTEX_M7.with_float_support("single"), 600))
NAMED_BOARDS = {
    board.name: board
    for board in (
        *BOARDS.values(),
        *(derive_project_board(kit, sdk) for kit in BOARDS.values() for sdk in SDK_TITLES),
        *(_create_core_board(core.core_name, core, mhz) for core, mhz in _CORES),
        *(_create_core_board(f"{core.core_name}-soft", core.with_float_support("soft"), mhz) for core, mhz in _CORES),
    )
}
"""Every name that `--board` accepts: the kits, the kits as each SDK configures them, and the cores."""


def find_memory_name(address: int) -> str:
    """Return the name of the memory with the highest base at or below `address`.

    The address maps of all boards are mutually consistent, so the result does not depend on the board.
    """
    names_by_base = {base: name for board in BOARDS.values() for name, base in board.memory_bases.items()}
    return names_by_base[max(base for base in names_by_base if base <= address)]


def find_board(name: str) -> Board:
    """Return the board called `name`, or raise InputError."""
    if name not in NAMED_BOARDS:
        raise InputError(f"unknown board {name!r}; pass a FILE.toml, or one of {', '.join(NAMED_BOARDS)}")
    return NAMED_BOARDS[name]
