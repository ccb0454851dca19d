"""Register-level models of the three sensors. They derive the output mode from the registers that were written.

Times are in microseconds. A sensor that is unpowered, or still inside a start-up delay, does not acknowledge.
"""

from ..chip import MHZ, get_bits, require_constraint

NEVER = float("inf")
TIME_RESOLUTION = 200  # Renode's clock advances in quanta, so a delay can appear this much shorter than it was


class _Record(object):
    """A value with the attributes `FIELDS`. IronPython would take long to compile `collections` for a namedtuple."""

    def __init__(self, *values, **named_values):
        self.__dict__.update(zip(self.FIELDS, values), **named_values)  # noqa: B905

    def __eq__(self, other):
        return type(other) is type(self) and vars(other) == vars(self)

    def __ne__(self, other):
        return not self == other

    def replace_fields(self, **changes):
        return type(self)(**dict(vars(self), **changes))


class OutputMode(_Record):
    FIELDS = ("width", "height", "frame_rate", "is_high_byte_first", "mirror", "flip", "test_pattern")


class SensorPins(_Record):
    FIELDS = ("has_clock", "is_powered_down", "is_in_reset")


class Sensor(object):
    """An I2C register file. Subclasses define the constants, `handle_write` and `get_output_mode`."""

    def __init__(self, get_time, faults):
        self.get_time = get_time
        self.faults = faults
        self.pins = SensorPins(False, True, True)
        self.ready_time = NEVER
        self.stream_start_time = NEVER
        self.register_address = 0
        self.received_count = 0  # in the current transfer
        self.reset_registers()

    def reset_registers(self):
        self.registers = dict(self.REGISTERS_AT_RESET)
        self.write_word(self.ID_REGISTER, self.ID)
        self.stream_start_time = NEVER

    def __getitem__(self, address):
        return self.registers.get(address, 0)

    def read_word(self, address):
        return self[address] << 8 | self[address + 1]

    def write_word(self, address, value):
        self.registers[address], self.registers[address + 1] = value >> 8, value & 0xFF

    def start_delay(self, microseconds):
        self.ready_time = self.get_time() + microseconds - TIME_RESOLUTION

    def is_ready(self):
        return self.get_time() >= self.ready_time

    def is_powered(self, pins):
        return pins.has_clock and not pins.is_powered_down

    def set_pins(self, pins):
        was_powered, self.pins = self.is_powered(self.pins), pins
        if not self.is_powered(pins):
            self.ready_time = NEVER
        elif not was_powered:
            self.start_delay(self.POWER_UP_MICROSECONDS)

    def start_transfer(self, address, is_read, is_repeated_start):
        """Return whether the sensor acknowledges the 7-bit `address`."""
        if address != self.I2C_ADDRESS or "missing-sensor" in self.faults or not self.is_ready():
            return False
        require_constraint(
            not (self.IS_SCCB and is_read and is_repeated_start), "an SCCB sensor was read without a STOP"
        )
        self.received_count = 0
        return True

    def receive_byte(self, byte):
        self.received_count += 1
        if self.received_count <= self.REGISTER_ADDRESS_BYTES:
            self.register_address = byte if self.received_count == 1 else self.register_address << 8 | byte
            return
        require_constraint(
            self.HAS_AUTO_INCREMENT or self.received_count == self.REGISTER_ADDRESS_BYTES + 1,
            "several registers were written in one transfer to a sensor without auto-increment",
        )
        address = self.register_address
        self.register_address += 1
        previous_byte, self.registers[address] = self[address], byte
        self.handle_write(address, previous_byte)

    def send_byte(self):
        byte = self[self.register_address]
        if "wrong-id" in self.faults and self.register_address == self.ID_REGISTER:
            byte ^= 0xFF
        self.register_address += self.HAS_AUTO_INCREMENT
        return byte


class Mt9m114(Sensor):
    """Its firmware applies the mode variables only on a Change-Config command, which also starts streaming."""

    I2C_ADDRESS, REGISTER_ADDRESS_BYTES, IS_SCCB, HAS_AUTO_INCREMENT = 0x48, 2, False, True
    ID_REGISTER, ID = 0x0000, 0x2481
    REGISTERS_AT_RESET = {0x0080: 0x80}
    POWER_UP_MICROSECONDS = 45000
    COMMAND_MICROSECONDS = 3000
    RESET_CONTROL, COMMAND, NEXT_STATE, CURRENT_STATE = 0x001A, 0x0080, 0xDC00, 0xDC01
    CHANGE_CONFIG, STREAMING, START_STREAMING, ENTER_SUSPEND, SUSPENDED = 0x28, 0x31, 0x34, 0x40, 0x41

    def reset_registers(self):
        Sensor.reset_registers(self)
        self.command_end_time = NEVER
        self.applied_registers = None

    def is_powered(self, pins):
        return pins.has_clock

    def handle_write(self, address, previous_byte):
        if address == self.RESET_CONTROL + 1 and get_bits(previous_byte & ~self[address], 0):
            self.reset_registers()
            self.start_delay(self.POWER_UP_MICROSECONDS)
        elif address == self.COMMAND + 1 and get_bits(self[address], 1):
            require_constraint(not get_bits(previous_byte, 1), "the MT9M114 got a command while another was pending")
            self.command_end_time = self.get_time() + self.COMMAND_MICROSECONDS

    def is_ready(self):
        if self.get_time() >= self.command_end_time and "stuck-handshake" not in self.faults:
            self.command_end_time = NEVER
            self.write_word(self.COMMAND, 0x8000 if self.run_command(self[self.NEXT_STATE]) else 0)
        return Sensor.is_ready(self)

    def run_command(self, state):
        if state == self.CHANGE_CONFIG and self.has_valid_geometry():
            self.applied_registers = dict(self.registers)
        elif state not in (self.START_STREAMING, self.ENTER_SUSPEND):
            return False
        self.registers[self.CURRENT_STATE] = self.SUSPENDED if state == self.ENTER_SUSPEND else self.STREAMING
        return True

    def has_valid_geometry(self):
        word = self.read_word
        column_step, row_step = (1 + bool(get_bits(word(0xC834), bit + 1, bit)) for bit in (4, 8))
        column_count = (word(0xC806) - word(0xC802) + 1) // column_step
        row_count = (word(0xC804) - word(0xC800) + 1) // row_step
        has_valid_width = 0 < word(0xC868) <= word(0xC858) <= column_count <= word(0xC814)
        return has_valid_width and 0 < word(0xC86A) <= word(0xC85A) <= row_count <= word(0xC812)

    def get_output_mode(self):
        if not (self.is_ready() and self.applied_registers and self[self.CURRENT_STATE] == self.STREAMING):
            return None
        applied = self.applied_registers

        def get_word(address):
            return applied.get(address, 0) << 8 | applied.get(address + 1, 0)

        output_format, divider = get_word(0xC86C), get_word(0xC980)
        require_constraint(output_format & 0x3300 == 0x0100, "the MT9M114's format is not RGB565, which is modelled")
        require_constraint(applied.get(0xC97E) == 1, "the MT9M114's PLL is off")
        require_constraint(get_word(0xC984) & 0x8007 == 0x8000, "the MT9M114's output is not its parallel port")
        dividers = (get_bits(divider, 13, 8) + 1) * (get_bits(get_word(0xC982), 13, 8) + 1)
        pixel_hz = 24.0 * MHZ * get_bits(divider, 7, 0) / dividers
        frame_rate = min(pixel_hz / (get_word(0xC812) * get_word(0xC814)), get_word(0xC88C) / 256.0 or NEVER)
        return OutputMode(
            width=get_word(0xC868),
            height=get_word(0xC86A),
            frame_rate=frame_rate,
            is_high_byte_first=not get_bits(output_format, 1),
            mirror=get_bits(get_word(0xC834), 0),
            flip=get_bits(get_word(0xC834), 1),
            test_pattern=applied.get(0xC84C) == 2,
        )


class Ov7725(Sensor):
    I2C_ADDRESS, REGISTER_ADDRESS_BYTES, IS_SCCB, HAS_AUTO_INCREMENT = 0x21, 1, True, False
    ID_REGISTER, ID = 0x0A, 0x7721
    REGISTERS_AT_RESET = {0x09: 0x01, 0x0C: 0x10, 0x0D: 0x41, 0x29: 0xA0, 0x2C: 0xF0}
    POWER_UP_MICROSECONDS = RESET_MICROSECONDS = 2000
    COM2, COM3, COM4, CLKRC, COM7 = 0x09, 0x0C, 0x0D, 0x11, 0x12
    CLOCKS_PER_LINE, LINES_PER_FRAME = 2 * 784, 510

    def handle_write(self, address, previous_byte):
        if address == self.COM7 and get_bits(self[address], 7):
            self.reset_registers()
            self.start_delay(self.RESET_MICROSECONDS)

    def get_output_mode(self):
        if not self.is_ready() or get_bits(self[self.COM2], 4):
            return None
        require_constraint(get_bits(self[self.COM7], 3, 0) == 6, "the OV7725's format is not RGB565, which is modelled")
        clock_hz = 12.0 * MHZ * (1, 4, 6, 8)[get_bits(self[self.COM4], 7, 6)] / (get_bits(self[self.CLKRC], 5, 0) + 1)
        line_count = self.LINES_PER_FRAME + (self[0x34] << 8 | self[0x33])
        return OutputMode(
            width=self[0x29] << 2 | get_bits(self[0x2A], 1, 0),
            height=self[0x2C] << 1 | get_bits(self[0x2A], 2),
            frame_rate=clock_hz / (self.CLOCKS_PER_LINE * line_count),
            is_high_byte_first=get_bits(self[self.COM3], 4),
            mirror=get_bits(self[self.COM3], 6),
            flip=get_bits(self[self.COM3], 7),
            test_pattern=get_bits(self[self.COM3], 0),
        )


class Ov5640(Sensor):
    I2C_ADDRESS, REGISTER_ADDRESS_BYTES, IS_SCCB, HAS_AUTO_INCREMENT = 0x3C, 2, True, True
    ID_REGISTER, ID = 0x300A, 0x5640
    REGISTERS_AT_RESET = {0x3008: 0x02, 0x300E: 0x58, 0x4814: 0x2A}
    POWER_UP_MICROSECONDS, POWER_TO_RESET_MICROSECONDS, RESET_MICROSECONDS = 20000, 1000, 5000
    SYSTEM_CONTROL, MIPI_CONTROL = 0x3008, 0x300E

    power_up_time = NEVER

    def is_powered(self, pins):
        return not (pins.is_powered_down or pins.is_in_reset)

    def set_pins(self, pins):
        if self.pins.is_powered_down and not pins.is_powered_down:
            self.power_up_time = self.get_time()
        if pins.is_in_reset and not self.pins.is_in_reset:
            self.reset_registers()
        is_leaving_reset = self.pins.is_in_reset and self.is_powered(pins)
        Sensor.set_pins(self, pins)
        elapsed = self.get_time() - self.power_up_time
        if is_leaving_reset and elapsed < self.POWER_TO_RESET_MICROSECONDS - TIME_RESOLUTION:
            self.ready_time = NEVER

    def handle_write(self, address, previous_byte):
        if address == self.SYSTEM_CONTROL and get_bits(self[address], 7):
            self.reset_registers()
            self.start_delay(self.RESET_MICROSECONDS)
        elif address in (self.SYSTEM_CONTROL, self.MIPI_CONTROL):
            is_streaming = not get_bits(self[self.SYSTEM_CONTROL], 6) and self[self.MIPI_CONTROL] & 0x1C == 0x04
            self.stream_start_time = min(self.stream_start_time, self.get_time()) if is_streaming else NEVER

    def get_lane_count(self):
        return get_bits(self[self.MIPI_CONTROL], 7, 5)

    def get_output_mode(self):
        if not self.is_ready() or self.stream_start_time == NEVER:
            return None
        is_rgb565 = (self[0x4300], self[0x501F]) == (0x6F, 0x01)
        require_constraint(is_rgb565, "the OV5640's format is not RGB565, which is modelled")
        divisor = get_bits(self[0x3035], 7, 4) * self.read_word(0x380C) * self.read_word(0x380E)
        require_constraint(divisor and self[0x3036], "the OV5640 streams without a valid PLL and frame size")
        return OutputMode(
            width=self.read_word(0x3808),
            height=self.read_word(0x380A),
            frame_rate=float(MHZ) * self[0x3036] / divisor,
            is_high_byte_first=False,
            mirror=not get_bits(self[0x3821], 2, 1),
            flip=bool(get_bits(self[0x3820], 2, 1)),
            test_pattern=get_bits(self[0x503D], 7),
        )


SENSOR_MODELS = {"mt9m114": Mt9m114, "ov7725": Ov7725, "ov5640": Ov5640}
