"""The camera models reject what would fail on hardware. These tests run without Renode."""

from types import SimpleNamespace

import pytest

from mcu_det.renode.stubs import rt1060, rt1170
from mcu_det.renode.stubs.camera import csi, lpi2c
from mcu_det.renode.stubs.camera.ports import Rt1060Port, Rt1170Port
from mcu_det.renode.stubs.camera.sensors import Mt9m114, OutputMode, Ov5640, Ov7725, SensorPins
from mcu_det.renode.stubs.chip import HardwareConstraintError

POWERED = SensorPins(has_clock=True, is_powered_down=False, is_in_reset=False)
QVGA_MODE = OutputMode(320, 240, 30, False, False, False, False)
BUFFER_ADDRESS = 0x20200000


class Clock:
    microseconds = 0

    def __call__(self):
        return self.microseconds


def create_ready_sensor(sensor_type):
    clock = Clock()
    sensor = sensor_type(clock, {})
    sensor.set_pins(POWERED.replace_fields(is_in_reset=True))
    clock.microseconds += 1000
    sensor.set_pins(POWERED)
    clock.microseconds += 100_000
    return sensor, clock


def is_acknowledging(sensor):
    return sensor.start_transfer(sensor.I2C_ADDRESS, is_read=False, is_repeated_start=False)


def write_registers(sensor, address, *values):
    assert is_acknowledging(sensor)
    for byte in (*address.to_bytes(sensor.REGISTER_ADDRESS_BYTES), *values):
        sensor.receive_byte(byte)


@pytest.mark.parametrize(
    ("sensor_type", "writes", "delay"),
    [(Mt9m114, [(0x1A, 0, 1), (0x1A, 0, 0)], 45_000), (Ov7725, [(0x12, 0x80)], 2000), (Ov5640, [(0x3008, 0x82)], 5000)],
)
def test_sensor_does_not_acknowledge_during_reset_delay(sensor_type, writes, delay):
    sensor, clock = create_ready_sensor(sensor_type)
    for write in writes:
        write_registers(sensor, *write)
    clock.microseconds += delay - 500
    assert not is_acknowledging(sensor)
    clock.microseconds += 500
    assert is_acknowledging(sensor)


def test_sensor_needs_clock_and_power_sequence():
    sensor, clock = create_ready_sensor(Mt9m114)
    sensor.set_pins(POWERED.replace_fields(has_clock=False))
    assert not is_acknowledging(sensor)
    sensor = Ov5640(clock, {})
    sensor.set_pins(POWERED)  # reset is released together with power-down
    clock.microseconds += 100_000
    assert not is_acknowledging(sensor)


def test_sccb_read_needs_stop_condition():
    sensor, _ = create_ready_sensor(Ov7725)
    with pytest.raises(HardwareConstraintError, match="without a STOP"):
        sensor.start_transfer(sensor.I2C_ADDRESS, is_read=True, is_repeated_start=True)


def test_mt9m114_rejects_window_with_more_rows_than_frame():
    sensor, clock = create_ready_sensor(Mt9m114)
    mode = {0xC806: 1295, 0xC812: 766, 0xC814: 2117, 0xC858: 640, 0xC85A: 480, 0xC868: 640, 0xC86A: 480}
    for last_row, expected_command in ((973, 0), (700, 0x8000)):
        for address, value in (mode | {0xC804: last_row}).items():
            write_registers(sensor, address, *value.to_bytes(2))
        write_registers(sensor, 0xDC00, 0x28)
        write_registers(sensor, 0x0080, 0x80, 0x02)
        clock.microseconds += 10_000
        assert sensor.is_ready()
        assert sensor.read_word(0x0080) == expected_command


@pytest.mark.parametrize(
    ("pll", "totals", "frame_rate"), [((0x14, 0x38), (1896, 984), 30), ((0x22, 0x38), (1896, 984), 15)]
)
def test_ov5640_mode_follows_registers(pll, totals, frame_rate):
    sensor, _ = create_ready_sensor(Ov5640)
    sizes = b"".join(value.to_bytes(2) for value in (640, 480, *totals))
    for write in ((0x3808, *sizes), (0x3035, *pll), (0x4300, 0x6F), (0x501F, 1)):
        write_registers(sensor, *write)
    assert sensor.get_output_mode() is None
    write_registers(sensor, 0x300E, 0x45)
    mode = sensor.get_output_mode()
    assert (mode.width, mode.height, round(mode.frame_rate)) == (640, 480, frame_rate)


def test_lpi2c_needs_gate_pins_and_slow_clock():
    chip = rt1060.Rt1060({})
    port = Rt1060Port(chip, Clock())
    master = lpi2c.Lpi2c(port, create_ready_sensor(Mt9m114)[0], {})
    with pytest.raises(HardwareConstraintError, match="clock gate"):
        master.write_register(lpi2c.MCR, 1)
    chip.registers.update({port.CCGR2: 0xC0, port.CSCDR2: 1 << 18})
    master.write_register(lpi2c.MCR, 1)
    with pytest.raises(HardwareConstraintError, match="above the sensors' limit"):
        master.write_register(lpi2c.MTDR, 0x490)
    master.write_register(lpi2c.MCCR0, 0x1B1F)
    master.write_register(lpi2c.MTDR, 0x490)
    assert master.read_register(lpi2c.MSR) & lpi2c.NACK_DETECTED

    chip.registers.update(port.I2C_PINS)
    master.write_register(lpi2c.MSR, lpi2c.NACK_DETECTED)
    for command in (0x490, 0, 0, 0x491, 0x101, 0x200):
        master.write_register(lpi2c.MTDR, command)
    assert [master.read_register(lpi2c.MRDR) for _ in range(3)] == [0x24, 0x81, lpi2c.RECEIVE_EMPTY]


def test_mipi_receiver_must_start_before_sensor():
    port = Rt1170Port(rt1170.Rt1170({}), Clock())
    port.chip.registers.update(
        {port.LANE_COUNT: 1, port.VIDEO_MUX: 1, port.PIXEL_LINK: 9, rt1170.GPR59: 0x1E56F, rt1170.GATES + 0x20 * 136: 1}
    )
    sensor = SimpleNamespace(stream_start_time=100, get_lane_count=lambda: 2)
    for port.receiver_start_time, expected in ((50, True), (150, False)):
        assert bool(port.can_receive_frame(sensor)) == expected


@pytest.fixture
def capturing_csi():
    platform = SimpleNamespace(
        is_dma_memory=lambda address, byte_count: address == BUFFER_ADDRESS,
        has_cached_buffers=lambda: True,
        watch_reads=lambda *arguments: None,
        write_memory=lambda *arguments: None,
    )
    model = csi.Csi(SimpleNamespace(IS_MIPI=False, is_csi_gate_open=lambda: True), platform, {})
    writes = {
        csi.CR1: 0x40020912,
        csi.IMAG_PARA: 0x028000F0,
        csi.FB1: BUFFER_ADDRESS,
        csi.CR3: 0x5021,
        csi.CR18: 1 << 31,
    }
    for offset, value in writes.items():
        model.write_register(offset, value)
    return model


def test_csi_reports_torn_and_stale_reads(capturing_csi):
    capturing_csi.start_frame(bytes(16))
    capturing_csi.handle_cache_invalidation()  # too early
    with pytest.raises(HardwareConstraintError, match="while the DMA was writing"):
        capturing_csi.check_cpu_read(BUFFER_ADDRESS)
    assert capturing_csi.end_frame(None)
    with pytest.raises(HardwareConstraintError, match="without a cache invalidation"):
        capturing_csi.check_cpu_read(BUFFER_ADDRESS)
    capturing_csi.handle_cache_invalidation()
    capturing_csi.check_cpu_read(BUFFER_ADDRESS)
    with pytest.raises(HardwareConstraintError, match="0x00000000 is not in OCRAM"):
        capturing_csi.start_frame(bytes(16))


def test_csi_size_must_match_sensor(capturing_csi):
    capturing_csi.check_configuration(QVGA_MODE)
    with pytest.raises(HardwareConstraintError, match="expects 320x240 pixels, but the sensor sends 640x240"):
        capturing_csi.check_configuration(QVGA_MODE.replace_fields(width=640))


def test_csi_overflow_needs_fifo_clear_and_dma_restart(capturing_csi):
    capturing_csi.start_frame(bytes(16))
    assert not capturing_csi.end_frame("overflow")
    for offset, value in ((csi.CR3, 0x5021), (csi.CR1, 0x40020972), (csi.CR1, 0x40020872)):  # only the last clears FCC
        assert not capturing_csi.is_capturing()
        capturing_csi.write_register(offset, value)
    assert capturing_csi.is_capturing()
