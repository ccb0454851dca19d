"""A Renode process that runs one flash image and exposes its UART as a loopback socket."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import platformdirs

from mcu_det.boards import DEFAULT_BOARD, Board
from mcu_det.building.engines import TflmLibrary
from mcu_det.building.firmware import Firmware, build_firmware
from mcu_det.converters.errors import InputError
from mcu_det.converters.model import Model
from mcu_det.link.connection import Connection, Timeouts
from mcu_det.link.device import Device
from mcu_det.link.errors import DisconnectedError, LinkError, ResponseTimeoutError
from mcu_det.link.ports import open_port
from mcu_det.simulator.camera import SimulatedCamera
from mcu_det.simulator.chip_table import CHIP_TABLE_PATH, render_chip_table
from mcu_det.simulator.install import MANUAL_INSTALL_HINT, require_renode
from mcu_det.support.build_cache import format_code_address
from mcu_det.support.progress import show_status

# No retries: a socket loses no data, and the interrupts of a retransmission would inflate the instruction count.
SIMULATION_TIMEOUTS = Timeouts(retry_interval_seconds=60, timeout_seconds=60)
_START_TIMEOUT_SECONDS = 120
_FAST_START_ENVIRONMENT = {  # most of a short run is .NET's JIT; its numbers are hexadecimal
    "DOTNET_TieredPGO": "0",
    "DOTNET_TC_CallCountingDelayMs": "BB8",  # optimize hot methods only once no new one has run for 3 s
    "DOTNET_EnableWriteXorExecute": "0",  # W^X maps and unmaps a page for each compiled method
    "DOTNET_gcConcurrent": "0",
    "DOTNET_EnableDiagnostics": "0",
}
_STUB_MESSAGE_PREFIX = "mcu_det: "
_VIOLATION_PREFIX = "constraint violation: "  # see renode/stubs/machine.py
_SCRIPT_ERROR_PREFIXES = ("There was an error executing command", "No such command or device", "Could not find file")


class Simulation:
    """A running Renode process. Create one with `start_renode`."""

    def __init__(self, process: subprocess.Popen[str], directory: Path) -> None:
        self._process = process
        self._directory = directory
        self.stub_messages: deque[str] = deque(maxlen=100)
        """Messages logged by the register stubs, such as the core clock."""
        self._log: deque[str] = deque(maxlen=20)
        self._unhandled_access = ""
        self._camera: SimulatedCamera | None = None
        self._log_thread = threading.Thread(target=self._read_log, daemon=True)
        self._log_thread.start()

    def send_command(self, line: str) -> None:
        """Send `line` to Renode's monitor."""
        assert self._process.stdin
        with contextlib.suppress(OSError):  # Renode has exited; `check_running` reports that
            print(line, file=self._process.stdin, flush=True)

    @contextlib.contextmanager
    def attach_camera(self, camera: SimulatedCamera) -> Iterator[None]:
        """Connect `camera` to the board. Enter this context before loading the firmware."""
        self._camera = camera
        with camera.serve_frames() as port:
            flags = f"{camera.scene.is_lockstep:d} {camera.has_cached_buffers:d}"
            self.send_command(f'attach_camera "{camera.sensor}" {port} {flags}')
            yield

    def set_camera_faults(self, *faults: str) -> None:
        """Replace the injected faults of the attached camera; docs/camera.md lists them."""
        for line in [line for line in list(self.stub_messages) if line.startswith("faults ")]:
            self.stub_messages.remove(line)
        self.send_command(f'set_camera_faults "{",".join(faults)}"')
        if self._wait_for_message("faults ", _START_TIMEOUT_SECONDS) is None:
            raise LinkError(f"Renode did not apply the camera faults; end of its log: {self._get_log_tail()}")

    def load_firmware(self, firmware: Firmware) -> str:
        """Load `firmware` and return the UART's URL. Opening the URL starts the machine; closing it ends Renode."""
        shutil.copyfile(firmware.bin, self._directory / "firmware.bin")
        self.send_command("flash_image @firmware.bin")
        self.send_command("serve_uart")
        port = self._wait_for_message("port ", _START_TIMEOUT_SECONDS)
        if port is None:
            raise LinkError(
                f"Renode did not start in {_START_TIMEOUT_SECONDS} s; end of its log: {self._get_log_tail()}"
            )
        return f"socket://127.0.0.1:{port}"

    @contextlib.contextmanager
    def run_firmware(self, firmware: Firmware, timeouts: Timeouts = SIMULATION_TIMEOUTS) -> Iterator[Device]:
        """Boot `firmware` and yield the connected device."""
        with contextlib.ExitStack() as stack:
            try:
                with show_status("Starting Renode"):
                    port = stack.enter_context(open_port(self.load_firmware(firmware)))
                    device = Device(Connection(port, timeouts, on_idle=self.check_running))
                yield device
            except ResponseTimeoutError:
                raise self._create_hang_error(firmware) from None
            except DisconnectedError:
                raise LinkError("Renode stopped unexpectedly; run the command again") from None

    def check_running(self) -> None:
        """Raise LinkError if Renode has exited, a script has failed or the firmware has violated a constraint."""
        if self._camera and self._camera.error:
            raise self._camera.error
        for line in list(self.stub_messages):
            if line.startswith(_VIOLATION_PREFIX):
                raise LinkError(
                    f"the firmware would not start or run on a real chip: {line.removeprefix(_VIOLATION_PREFIX)}"
                )
        if self._process.poll() is not None or any(line.startswith(_SCRIPT_ERROR_PREFIXES) for line in list(self._log)):
            self._log_thread.join(0.5)  # wait for the rest of the error message
            raise LinkError(f"Renode stopped: {self._get_log_tail()}. If it is not version 1.16, {MANUAL_INSTALL_HINT}")

    def _create_hang_error(self, firmware: Firmware) -> ResponseTimeoutError:
        self.send_command("show_pc")
        pc = self._wait_for_message("pc ", 10)
        pc_clause = f"; its PC is {format_code_address(firmware.elf, int(pc))}" if pc else ""
        return ResponseTimeoutError(
            f"the firmware does not respond in Renode{pc_clause}; "
            f"last unhandled access: {self._unhandled_access or 'none'}"
        )

    def _wait_for_message(self, prefix: str, timeout_seconds: float) -> str | None:
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            self.check_running()
            for line in list(self.stub_messages):
                if line.startswith(prefix):
                    return line.removeprefix(prefix)
            time.sleep(0.02)
        return None

    def _get_log_tail(self) -> str:
        return " ".join(list(self._log)[-6:]) or "none"

    def _read_log(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in filter(None, map(str.strip, lines)):
                if line.startswith(_STUB_MESSAGE_PREFIX):
                    self.stub_messages.append(line.removeprefix(_STUB_MESSAGE_PREFIX))
                    continue
                if not line.startswith("at "):  # stack frames would evict the exception's message from the log
                    self._log.append(line)
                if access := re.search(r"\[WARNING\] (.*(?:non existing peripheral|Unhandled (?:read|write)).*)", line):
                    self._unhandled_access = access[1]


@contextlib.contextmanager
def start_renode(board: Board, platform_name: str | None = None) -> Iterator[Simulation]:
    """Start Renode for `board`, and kill it when the context exits.

    This does not wait for Renode to load, so the firmware can be built in the meantime. `platform_name` is the stem
    of a platform file in renode/, by default the kit's.
    """
    renode = require_renode()
    with tempfile.TemporaryDirectory(
        prefix="mcu-det-", dir=_find_temporary_root(), ignore_cleanup_errors=True
    ) as working_directory:
        # Everything is copied under fixed names, so no user-controlled path appears in a monitor command.
        with resources.as_file(resources.files("mcu_det.renode") / "board.resc") as script:
            shutil.copytree(
                script.parent, working_directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")
            )
        Path(working_directory, CHIP_TABLE_PATH).write_text(render_chip_table(), "utf-8")
        Path(working_directory, "platform.repl").write_text(
            _render_platform(board, platform_name or board.kit_name), "utf-8"
        )
        temporary_variables = dict.fromkeys(("TMPDIR", "TMP", "TEMP"), working_directory)
        process = subprocess.Popen(
            [*renode.command, "--console", "--disable-gui", "--plain", "--config", "config"],
            cwd=working_directory,
            env=_FAST_START_ENVIRONMENT | os.environ | renode.environment | temporary_variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        try:
            simulation = Simulation(process, Path(working_directory))
            # Not a command-line argument: Renode would insert the script's full path, unquoted, into a command.
            simulation.send_command("$platform=@platform.repl")
            simulation.send_command("include @board.resc")
            yield simulation
        finally:
            _stop_process(process)


def _render_platform(board: Board, platform_name: str) -> str:
    """Return the platform `platform_name` with `board`'s core, so that an instruction that it lacks faults."""
    target = board.target
    has_fpu_suffix = target.core_name == "cortex-m4" and target.float_support != "soft"
    return f'using "./{platform_name}.repl"\n\ncpu:\n    cpuType: "{target.core_name}{"f" * has_fpu_suffix}"\n'


def _find_temporary_root() -> Path:
    """Return a temporary directory without `;` in its path, which Renode would treat as a path separator."""
    for directory in (Path(tempfile.gettempdir()), platformdirs.user_cache_path("mcu-det")):
        if ";" not in str(directory.resolve()):
            directory.mkdir(parents=True, exist_ok=True)
            return directory
    raise InputError(f"Renode cannot run in {tempfile.gettempdir()}; set TMPDIR to a path without `;`")


def _stop_process(process: subprocess.Popen[str]) -> None:
    """Kill `process` and close its standard input.

    Renode exits at end of input, which also covers a Renode behind a launcher script, and the host being killed.
    """
    assert process.stdin
    process.kill()
    with contextlib.suppress(OSError):
        process.stdin.close()
    process.wait()


@contextlib.contextmanager
def simulate_model(
    model: Model, board: Board = DEFAULT_BOARD, tflm: TflmLibrary | None = None, camera: SimulatedCamera | None = None
) -> Iterator[tuple[Firmware, Device]]:
    """Build the firmware of `model` for `board`, boot it in Renode, and yield the firmware and the device.

    Without `camera`, the board's connector is empty.
    """
    with start_renode(board) as simulation, simulation.attach_camera(camera) if camera else contextlib.nullcontext():
        firmware = build_firmware(model, board, tflm)
        with simulation.run_firmware(firmware) as device:
            yield firmware, device
