"""Commands for Renode's monitor, which finds them by the prefix `mc_`. Renode runs this in IronPython 2.7."""

import sys

sys.dont_write_bytecode = True
sys.path.insert(0, __file__[: -len("/commands.py")])  # IronPython would take long to compile `os`

import stubs.machine  # noqa: E402
import stubs.uart_socket  # noqa: E402


def mc_flash_image(path):
    """Write the binary image at `path` to the start of the flash, and boot from it."""
    stubs.machine.write_flash(monitor.Machine, path)
    stubs.machine.boot_from_flash(monitor.Machine)


def mc_boot_from_flash():
    stubs.machine.boot_from_flash(monitor.Machine)


def mc_stick_bits(address, mask, value):
    """Force the bits in `mask` of the stubbed register at `address` to read as in `value`.

    This simulates a fuse, or a status bit that never becomes ready.
    """
    stubs.machine.stuck_bits[int(address)] = int(mask), int(value)


def mc_attach_camera(sensor_name, port, is_lockstep, has_cached_buffers):
    """Attach the sensor `sensor_name` before `flash_image`. Its frames come from the host's loopback `port`."""
    flags = bool(int(is_lockstep)), bool(int(has_cached_buffers))
    stubs.machine.attach_camera(monitor.Machine, str(sensor_name), int(port), *flags)


def mc_set_camera_faults(fault_list):
    stubs.machine.set_camera_faults(str(fault_list))


def mc_serve_uart():
    stubs.uart_socket.serve_uart(monitor.Machine)


def mc_show_pc():
    stubs.machine.log_pc(monitor.Machine)
