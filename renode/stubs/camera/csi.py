"""Model of the CSI and its DMA, and of the hazards between the DMA and the CPU.

The DMA reads a slot's address when a frame starts, and writes half of the frame then and the rest when the frame ends.
Renode has no cache, so the model tracks which buffers the CPU may still see stale lines of.
"""

from ..chip import get_bits, require_constraint

CR1, CR2, CR3, SR, FB1, FB2, FBUF_PARA, IMAG_PARA, CR18 = 0x00, 0x04, 0x08, 0x18, 0x28, 0x2C, 0x30, 0x34, 0x48
BUS_ERROR, START_OF_FRAME, FB1_DONE, FB2_DONE, OVERFLOW, SHORT_FRAME = (1 << bit for bit in (7, 16, 19, 20, 24, 28))
FIFO_CLEAR_BITS = 0x60
SIGNAL_MASK = SIGNAL_BITS = 0x40000810  # external VSYNC, HSYNC active high, gated clock
SELF_CLEARING_CR3_BITS = 0xE000
FRAME_FAULT_FLAGS = {
    "overflow": OVERFLOW,
    "bus-error": BUS_ERROR,
    "short-frame": SHORT_FRAME,
    "both-done-flags": FB1_DONE | FB2_DONE,
}


class Csi(object):
    """`port` gives the clock gate. `platform` gives the memory and the CPU's cache state; see `binding.Platform`."""

    def __init__(self, port, platform, faults):
        self.port, self.platform, self.faults = port, platform, faults
        self.registers = {CR1: 0x40000800, CR18: 0xD000}
        self.next_slot = 0
        self.is_fifo_overflowed = False
        self.is_dma_loaded = False  # by a reflash since the last error
        self.transfer = None  # (address, pixels) of the frame in progress
        self.stale_addresses = set()

    def __getitem__(self, offset):
        return self.registers.get(offset, 0)

    def is_enabled(self):
        return get_bits(self[CR18], 31) and get_bits(self[CR3], 12)

    def is_capturing(self):
        return self.is_enabled() and self.is_dma_loaded and not self.is_fifo_overflowed

    def is_interrupt_pending(self):
        enabled_flags = self[CR1] & (START_OF_FRAME | FB1_DONE | FB2_DONE | OVERFLOW) | self[CR3] & BUS_ERROR
        return bool(self[SR] & (enabled_flags | (SHORT_FRAME if get_bits(self[CR18], 9) else 0)))

    def read_register(self, offset):
        return self[offset]

    def write_register(self, offset, value):
        require_constraint(self.port.is_csi_gate_open(), "the CSI was written before its clock gate was opened")
        if offset == SR:
            value = self[SR] & ~value
        elif offset == CR1 and not get_bits(value, 8) and "stuck-fifo" not in self.faults:
            self.is_fifo_overflowed &= not get_bits(value, 5)
            value &= ~FIFO_CLEAR_BITS
        elif offset == CR3:
            if get_bits(value, 14):
                self.next_slot, self.is_dma_loaded, self.transfer = 0, True, None
            value &= ~SELF_CLEARING_CR3_BITS
        elif offset in (FB1, FB2):
            require_constraint(value % 8 == 0, "frame buffer address 0x%08X is not aligned to 8 bytes" % value)
        self.registers[offset] = value
        if not self.is_enabled():
            self.transfer = None

    def get_pixel_bytes(self):
        return 4 if get_bits(self[CR18], 3) else 2

    def is_byte_swapped(self):
        return bool(get_bits(self[CR1], 7) and get_bits(self[CR1], 31))

    def is_sampling_on_rising_edge(self):
        return bool(get_bits(self[CR1], 1))

    def check_configuration(self, mode):
        is_24_bit_bus = get_bits(self[CR18], 3)
        require_constraint(is_24_bit_bus == self.port.IS_MIPI, "the CSI's bus width does not match its input")
        require_constraint(self[CR1] & SIGNAL_MASK == SIGNAL_BITS, "the CSI's clock mode or sync polarity is wrong")
        require_constraint(self[FBUF_PARA] == 0, "the CSI has line padding, which is not modelled")
        size = get_bits(self[IMAG_PARA], 31, 16) // (1 if is_24_bit_bus else 2), get_bits(self[IMAG_PARA], 15, 0)
        require_constraint(
            size == (mode.width, mode.height),
            "the CSI expects %dx%d pixels, but the sensor sends %dx%d" % (size[0], size[1], mode.width, mode.height),
        )
        burst_bytes = (64, 32, 64, 128)[get_bits(self[CR2], 31, 30)]
        require_constraint(
            mode.width * self.get_pixel_bytes() % burst_bytes == 0, "a line is not a whole number of DMA bursts"
        )

    def start_frame(self, pixels):
        address = self[(FB1, FB2)[self.next_slot]]
        require_constraint(
            self.platform.is_dma_memory(address, len(pixels)),
            "frame buffer 0x%08X is not in OCRAM or in initialized SDRAM" % address,
        )
        self.platform.watch_reads(address, len(pixels))
        self.registers[SR] = self[SR] | START_OF_FRAME
        self.transfer = address, pixels
        self.platform.write_memory(address, pixels, 0, len(pixels) // 2)
        self.stale_addresses.add(address)

    def end_frame(self, fault):
        """Finish the frame in progress, or fail it with `fault`, a key of FRAME_FAULT_FLAGS. Return True on success."""
        if not self.transfer:
            return False
        (address, pixels), self.transfer = self.transfer, None
        if fault:
            self.registers[SR] = self[SR] | FRAME_FAULT_FLAGS[fault]
            self.is_fifo_overflowed = fault == "overflow"
            self.is_dma_loaded = fault == "both-done-flags"
            return False
        self.platform.write_memory(address, pixels, len(pixels) // 2, len(pixels) - len(pixels) // 2)
        self.stale_addresses.add(address)
        self.registers[SR] = self[SR] | (FB1_DONE, FB2_DONE)[self.next_slot]
        self.registers[CR3] = (self[CR3] + 0x10000) & 0xFFFFFFFF
        self.next_slot ^= 1
        return True

    def handle_cache_invalidation(self):
        self.stale_addresses.clear()

    def check_cpu_read(self, buffer_address):
        require_constraint(
            not self.transfer or self.transfer[0] != buffer_address,
            "frame buffer 0x%08X was read while the DMA was writing it" % buffer_address,
        )
        require_constraint(
            buffer_address not in self.stale_addresses or not self.platform.has_cached_buffers(),
            "frame buffer 0x%08X was read without a cache invalidation after its DMA transfer" % buffer_address,
        )
