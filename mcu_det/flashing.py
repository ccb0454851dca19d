"""Flash programming through a board's debug probe, with pyOCD."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mcu_det.boards import Board
from mcu_det.converters.errors import InputError, format_install_hint
from mcu_det.link.connection import Timeouts
from mcu_det.link.device import connect
from mcu_det.link.errors import LinkError

_MPU_CTRL, _CCR = 0xE000_ED94, 0xE000_ED14
_CCR_CACHE_ENABLES = 0b11 << 16
_CSI_ENABLE = 1 << 31
_FLEXRAM_BANK_SELECT = 1 << 2
_CORE_RESET_REQUEST_MASK = 0b11 << 12  # pyOCD sets it, which confines SYSRESETREQ to the core
_VECTOR_TABLE_POINTER_OFFSET = 0x1004
_THUMB_STATE = 1 << 24
_BOOT_ROM_SECONDS = 0.2
_BOOT_TIMEOUTS = Timeouts(timeout_seconds=5)


def _clear_bits(target: Any, address: int, mask: int) -> None:
    target.write32(address, target.read32(address) & ~mask)


def prepare_target(target: Any, board: Board) -> None:
    """Halt the pyOCD `target` in a state in which the flash algorithm can run, whatever firmware it was running.

    pyOCD resets only the core, if at all. The algorithm runs from DTCM, which this firmware's MPU makes execute-never,
    and on the RT1170 its page buffers are in the OCRAM that the camera's DMA writes to.
    """
    registers = board.debug_registers
    target.reset_and_halt()
    target.write32(_MPU_CTRL, 0)
    _clear_bits(target, _CCR, _CCR_CACHE_ENABLES)
    if target.read32(registers.csi_clock_gate) & registers.csi_clock_mask:  # access to a gated peripheral can hang
        _clear_bits(target, registers.csi_control, _CSI_ENABLE)


def start_image(target: Any, board: Board) -> None:
    """Reset the whole chip of the pyOCD `target`, and run the image in its flash."""
    registers = board.debug_registers
    target.halt()
    _clear_bits(target, registers.flexram_select, _FLEXRAM_BANK_SELECT)  # the partition survives a reset
    if registers.reset_mode:
        _clear_bits(target, registers.reset_mode, _CORE_RESET_REQUEST_MASK)
    target.reset(target.ResetType.SYSRESETREQ)
    if registers.reset_mode:  # the ROM configures the flash and then spins, so the image is entered from here
        time.sleep(_BOOT_ROM_SECONDS)
        target.halt()
        vector_table = target.read32(board.flash_base + _VECTOR_TABLE_POINTER_OFFSET)
        target.write_core_register("xpsr", _THUMB_STATE)
        target.write_core_register("pc", target.read32(vector_table + 4) & ~1)  # the reset handler sets the stack
        target.resume()


def confirm_image(build_id: int, port: str | None = None) -> None:
    """Raise LinkError unless the board on `port` responds with the firmware `build_id`."""
    try:
        with connect(port, _BOOT_TIMEOUTS) as device:
            running_id = device.status.build_id
    except LinkError as error:
        raise LinkError(
            f"the image was written, but it could not be confirmed that it runs: {error}. "
            "Press the board's reset button, then run `mcu-det selftest`"
        ) from None
    if running_id != build_id:
        raise LinkError(
            f"the image {build_id:08x} was written, but the board on the serial port runs {running_id:08x}; "
            "press its reset button, or specify the flashed board's port with --port"
        )


def flash(
    hex_file: str | Path, board: Board, probe: str | None = None, progress: Callable[[float], None] | None = None
) -> None:
    """Program `hex_file` into the flash of `board`, then start it. `confirm_image` checks that it runs.

    `probe` is a substring of a probe's unique ID. `progress` is called with the completed fraction, from 0 to 1.
    """
    manual_hint = (
        f"copy {hex_file} to the board's {board.probe_drive} drive"
        if board.probe_drive
        else f"load {hex_file} with NXP's LinkServer or a J-Link"
    )
    try:
        from pyocd.core.exceptions import Error
        from pyocd.core.helpers import ConnectHelper
        from pyocd.core.session import Session
        from pyocd.flash.file_programmer import FileProgrammer
    except ImportError:
        raise InputError(f"flashing needs pyOCD: {format_install_hint('flash')}. Or {manual_hint}") from None

    probes = ConnectHelper.get_all_connected_probes(blocking=False, unique_id=probe)
    if not probes:
        id_clause = f" with the ID {probe!r}" if probe else ""
        raise InputError(f"no debug probe{id_clause} was found; plug in the board's debug USB port. Or {manual_hint}")
    if len(probes) > 1:
        probe_list = ", ".join(f"{candidate.unique_id} ({candidate.description})" for candidate in probes)
        raise InputError(f"found several debug probes: {probe_list}; choose one with --probe ID. Or {manual_hint}")

    # pyOCD would otherwise execute pyocd_user.py and load pyocd.yaml from the working directory.
    options = {"target_override": board.pyocd_target, "no_config": True, "project_dir": str(Path(__file__).parent)}
    is_programmed = False
    try:
        with Session(probes[0], options=options) as session:
            prepare_target(session.target, board)
            FileProgrammer(session, progress=progress or (lambda fraction: None)).program(
                str(hex_file), file_format="hex"
            )
            is_programmed = True
            start_image(session.target, board)
    except Error as error:
        if is_programmed:  # a system reset can drop the debug connection
            return
        raise InputError(
            f"pyOCD could not flash the {board.title}: {error}. Check --board; if a faulty image blocks the probe, set "
            f"the boot switches to the serial downloader (0001) and try again. Or {manual_hint}"
        ) from None
