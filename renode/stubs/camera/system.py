"""The camera path of one boot: dispatch of register accesses, and the sensor's frame timing."""

from ..chip import MHZ, get_bits
from .csi import FRAME_FAULT_FLAGS, SR, Csi
from .lpi2c import Lpi2c

PERIPHERAL_BYTES = 0x4000
ACTIVE_FRACTION = 0.95  # of the frame period; the rest is vertical blanking
IDLE_MICROSECONDS = 5000
GPT_CR, GPT_PR, GPT_CNT = 0x00, 0x04, 0x24


class CaptureTimer(object):
    """GPT2. If `scene_microseconds` is not None, the count is that value instead of the virtual time."""

    def __init__(self, port, get_time):
        self.port, self.get_time = port, get_time
        self.registers = {}
        self.scene_microseconds = None

    def read_register(self, offset):
        if offset != GPT_CNT:
            return self.registers.get(offset, 0)
        if not (get_bits(self.registers.get(GPT_CR, 0), 0) and self.port.has_timer_clock()):
            return 0
        microseconds = self.get_time() if self.scene_microseconds is None else self.scene_microseconds
        return int(microseconds * 24 // (get_bits(self.registers.get(GPT_PR, 0), 11, 0) + 1)) & 0xFFFFFFFF

    def write_register(self, offset, value):
        self.registers[offset] = value


class CameraSystem(object):
    """`connector` is a `binding.Connector`, which outlives a reset of the chip, or None if no camera is attached."""

    def __init__(self, port, platform, connector):
        self.port, self.platform, self.connector = port, platform, connector
        self.sensor = connector and connector.sensor
        faults = connector.faults if connector else {}
        self.lpi2c = Lpi2c(port, self.sensor, faults)
        self.csi = Csi(port, platform, faults)
        self.timer = CaptureTimer(port, platform.get_time)
        self.peripherals = {port.LPI2C_BASE: self.lpi2c, port.CSI_BASE: self.csi, port.GPT2_BASE: self.timer}
        self.interrupt_levels = {port.LPI2C_IRQ: False, port.CSI_IRQ: False}
        self.idle_microseconds = IDLE_MICROSECONDS
        self.blanking_microseconds = 0  # nonzero during a frame's active period
        self.frame_microseconds = self.completed_frame_microseconds = 0
        if connector and connector.is_lockstep:
            self.timer.scene_microseconds = 0
        self.handle_chip_write(0, 0)

    def has_address(self, address):
        return address - address % PERIPHERAL_BYTES in self.peripherals

    def read_register(self, address):
        offset = address % PERIPHERAL_BYTES
        if address == self.port.CSI_BASE + SR and self.timer.scene_microseconds is not None:
            # The scene's clock advances only once the firmware handles the frame, so no gap looks like a timeout.
            self.timer.scene_microseconds = self.completed_frame_microseconds
        value = self.peripherals[address - offset].read_register(offset)
        self.update_interrupts()
        return value

    def write_register(self, address, value):
        offset = address % PERIPHERAL_BYTES
        self.peripherals[address - offset].write_register(offset, value)
        self.update_interrupts()

    def handle_chip_write(self, address, value):
        self.port.handle_chip_write(address, value)
        if self.sensor:
            self.sensor.set_pins(self.port.get_sensor_pins())

    def update_interrupts(self):
        for irq, peripheral in ((self.port.LPI2C_IRQ, self.lpi2c), (self.port.CSI_IRQ, self.csi)):
            level = peripheral.is_interrupt_pending()
            if level != self.interrupt_levels[irq]:
                self.interrupt_levels[irq] = level
                self.platform.set_interrupt(irq, level)

    def advance_frame(self):
        """Start or end a frame, and return the microseconds until the next call."""
        delay = self.end_frame() if self.blanking_microseconds else self.start_frame()
        self.update_interrupts()
        return delay

    def start_frame(self):
        is_connected = self.csi.is_capturing() and "no-frames" not in self.connector.faults
        mode = self.sensor.get_output_mode() if is_connected else None
        if mode and self.port.can_receive_frame(self.sensor):
            self.csi.check_configuration(mode)
            pixels, self.frame_microseconds = self.connector.fetch_frame(mode, *self.get_bus_format(mode))
            if pixels:
                self.csi.start_frame(pixels)
                period = int(MHZ / mode.frame_rate)
                if not self.connector.is_lockstep:  # the sensor keeps its phase while the CSI is disabled
                    self.idle_microseconds = period
                self.blanking_microseconds = period - int(ACTIVE_FRACTION * period)
                return period - self.blanking_microseconds
        return self.idle_microseconds

    def get_bus_format(self, mode):
        """Return the pixel format that the CSI stores for `mode`, and whether it samples unstable data."""
        if self.port.IS_MIPI:
            return "xrgb8888", False
        faults = self.connector.faults
        is_high_byte_first = bool(mode.is_high_byte_first) ^ ("swapped-bytes" in faults) ^ self.csi.is_byte_swapped()
        has_bit_errors = "late-data" in faults and self.csi.is_sampling_on_rising_edge()
        return "rgb565_be" if is_high_byte_first else "rgb565_le", has_bit_errors

    def end_frame(self):
        fault = self.connector.take_frame_fault(FRAME_FAULT_FLAGS) if self.csi.transfer else None
        if self.csi.end_frame(fault):
            self.connector.delivered_count += 1
            self.completed_frame_microseconds = self.frame_microseconds
        delay, self.blanking_microseconds = self.blanking_microseconds, 0
        return delay
