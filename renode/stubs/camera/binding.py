"""Binding of the camera models to Renode's machine, and to the host, which renders the frames.

For each frame the host receives a line of JSON with the mode, and replies with the byte count and the timestamp as
32-bit integers, then the pixels. A count of 0 means that it has no frame yet.
"""

import clr
import System
from Antmicro.Renode.Peripherals.Bus import Access, BusHookDelegate, SysbusAccessWidth
from Antmicro.Renode.Peripherals.Timers import LimitTimer
from Antmicro.Renode.Time import Direction

from ..chip import MHZ
from .sensors import SENSOR_MODELS
from .system import IDLE_MICROSECONDS

clr.AddReference("System")  # which assembly has sockets depends on the runtime

DCISW, DCCISW = 0xE000EF60, 0xE000EF74
ACCESS_WIDTHS = (SysbusAccessWidth.Byte, SysbusAccessWidth.Word, SysbusAccessWidth.DoubleWord)


class Platform(object):
    """The services that the models need from the machine. `board` has the current `chip` and `camera`."""

    def __init__(self, board):
        self.board, self.machine, self.bus = board, board.machine, board.machine.SystemBus
        self.watched_addresses = set()

    def get_time(self):
        return int(self.machine.ElapsedVirtualTime.TimeElapsed.TotalMicroseconds)

    def set_interrupt(self, irq, level):
        self.machine["sysbus.nvic"].OnGPIO(irq, level)

    def has_cached_buffers(self):
        return self.board.connector.has_cached_buffers

    def is_dma_memory(self, address, byte_count):
        names = ("ocram", "sdram") if self.board.chip.is_sdram_ready() else ("ocram",)
        first, last = (self.bus.WhatPeripheralIsAt(end) for end in (address, address + byte_count - 1))
        return first == last and any(first == self.machine["sysbus." + name] for name in names)

    def write_memory(self, address, data, start, count):
        memory = self.bus.WhatIsAt(address)
        offset = address - int(memory.RegistrationPoint.Range.StartAddress)
        memory.Peripheral.WriteBytes(offset + start, data, start, count)

    def add_hook(self, address, width, access, action):
        hook = BusHookDelegate(lambda cpu, address, width, value: self.board.run_checked(action))
        self.bus.AddWatchpointHook(address, width, access, hook)

    def watch_reads(self, address, byte_count):
        """Report the CPU's reads of the first and the last word of a frame buffer."""
        if address not in self.watched_addresses:
            self.watched_addresses.add(address)
            for word_address in (address, address + byte_count - 4):
                for width in ACCESS_WIDTHS:
                    self.add_hook(
                        word_address, width, Access.Read, lambda: self.board.camera.csi.check_cpu_read(address)
                    )

    def start_camera_events(self):
        def invalidate_cache():
            self.board.camera.csi.handle_cache_invalidation()

        def advance_frame():
            self.timer.Limit = self.board.camera.advance_frame()

        for register in (DCISW, DCCISW):
            self.add_hook(register, SysbusAccessWidth.DoubleWord, Access.Write, invalidate_cache)
        self.timer = LimitTimer(
            self.machine.ClockSource,
            MHZ,
            self.machine["sysbus.stubs"],
            "camera",
            limit=IDLE_MICROSECONDS,
            direction=Direction.Ascending,
            enabled=True,
            eventEnabled=True,
        )
        self.timer.LimitReached += lambda: self.board.run_checked(advance_frame)


class Connector(object):
    """An attached camera module: its sensor, its injected faults, and the host's socket."""

    def __init__(self, platform, sensor_name, port, is_lockstep, has_cached_buffers):
        self.get_time = platform.get_time
        self.is_lockstep, self.has_cached_buffers = is_lockstep, has_cached_buffers
        self.faults = {}  # shared with the models
        self.sensor = SENSOR_MODELS[sensor_name](platform.get_time, self.faults)
        self.delivered_count = self.transfer_count = 0
        client = System.Net.Sockets.TcpClient("127.0.0.1", port)
        client.NoDelay = True
        self.reader = System.IO.BinaryReader(client.GetStream())
        self.writer = System.IO.StreamWriter(client.GetStream())

    def set_faults(self, fault_list):
        """`fault_list` has comma-separated entries "name" or "name@N", where N counts DMA transfers from now."""
        self.faults.clear()
        self.faults.update(entry.partition("@")[::2] for entry in fault_list.split(",") if entry)
        self.transfer_count = 0

    def take_frame_fault(self, names):
        """Count a transfer, and return which of the faults in `names` applies to it, or None."""
        self.transfer_count += 1
        return next((name for name in names if self.faults.get(name) == str(self.transfer_count - 1)), None)

    def fetch_frame(self, mode, pixel_format, has_bit_errors):
        """Return the pixels, or None if there is no frame, and the timestamp. Virtual time stops during the wait."""
        fields = dict(vars(mode), delivered_count=self.delivered_count, microseconds=self.get_time())
        fields["has_bit_errors"] = int(has_bit_errors)
        pairs = "".join('"%s": %d, ' % (name, round(value)) for name, value in fields.items())
        try:
            self.writer.Write('{%s"pixel_format": "%s"}\n' % (pairs, pixel_format))
            self.writer.Flush()
            byte_count, microseconds = int(self.reader.ReadUInt32()), int(self.reader.ReadUInt32())
            return self.reader.ReadBytes(byte_count) if byte_count else None, microseconds
        except System.IO.IOException:  # the host has disconnected
            return None, 0
