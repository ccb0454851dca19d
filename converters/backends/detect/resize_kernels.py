"""Generated Thumb-2 kernels that resize a camera frame to half its width in one pass.

They compute the bytes of the two passes in firmware/detect/mcu_det_resize.h. A word holds one color channel of two
adjacent pixels in its halfwords (lanes), so one multiplication weights both. For output row y, per channel and pair:

    sum     = partial + upper * upper_weight + lower * lower_weight
    output  = ((left lane of sum >> 8) + (right lane of sum >> 8) + 1) >> 1
    partial = 128 + lower * next_weight

`partial` holds the rounding constant and, if the window of row y + 1 covers three rows, the first of them, which is the
last row of y. So no frame row is converted to RGB twice. The weights of a window sum to 256, so no lane overflows.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import batched, chain
from typing import NamedTuple

from mcu_det.converters.backends.compiled.target import CORTEX_M7
from mcu_det.converters.backends.compiled.thumb.function import FunctionBuilder, asr, lsl, lsr, ror
from mcu_det.converters.backends.compiled.thumb.instructions import VirtualRegister
from mcu_det.converters.detection.preprocess import GRAY_WEIGHTS

type _PairReader = Callable[[FunctionBuilder, VirtualRegister, int], Iterator[VirtualRegister]]

_PIXELS_PER_ITERATION = 2
_PARTIAL_SUM_BYTES = 12
_LOW_BYTES, _HIGH_BYTES = 0x00FF00FF, 0xFF00FF00
_LANE_ROUNDING = 0x00800080


class _Argument(IntEnum):
    """Word indices into `halving_arguments` of mcu_det_resize.h."""

    OUTPUT = 0
    UPPER_ROW = 1
    LOWER_ROW = 2
    PARTIAL_SUMS = 3
    PARTIAL_SUMS_END = 4
    UPPER_WEIGHT = 5
    LOWER_WEIGHT = 6
    NEXT_WEIGHT = 7
    TABLES = 8


class InputEncoding(NamedTuple):
    """How the network input stores an RGB pixel."""

    is_gray: bool
    is_bgr: bool
    table_count: int
    """The number of 256-byte quantization tables: one per channel, one for all, or 0 for the pixel value minus 128."""


def _read_rgb565(
    code: FunctionBuilder, row: VirtualRegister, offset: int, *, is_big_endian: bool
) -> Iterator[VirtualRegister]:
    """Each channel is followed by a copy of itself, and the top 8 bits of that are its value."""
    packed = code.emit_load("ldr", row, offset)
    packed = code.emit("rev16", packed) if is_big_endian else packed
    red = code.emit("and", packed, 0xF800F800)
    green = code.emit("and", packed, code.get_stack_constant(0x07E007E0))
    blue = code.emit("and", packed, 0x001F001F)
    red, green = code.emit("orr", red, lsr(red, 5)), code.emit("orr", green, lsr(green, 6))
    blue = code.emit("orr", blue, lsl(blue, 5))
    yield code.emit("uxtb16", ror(red, 8))
    yield code.emit("and", code.get_stack_constant(_LOW_BYTES), lsr(green, 3))
    yield code.emit("and", code.get_stack_constant(_LOW_BYTES), lsr(blue, 2))


def _read_xrgb8888(code: FunctionBuilder, row: VirtualRegister, offset: int) -> Iterator[VirtualRegister]:
    left, right = code.emit_load("ldr", row, offset), code.emit_load("ldr", row, offset + 4)
    red, green_and_blue = code.emit("pkhtb", right, asr(left, 16)), code.emit("pkhbt", left, lsl(right, 16))
    yield code.emit("and", red, _LOW_BYTES)
    yield code.emit("uxtb16", ror(green_and_blue, 8))
    yield code.emit("and", green_and_blue, _LOW_BYTES)


def _read_yuyv(
    code: FunctionBuilder, row: VirtualRegister, offset: int, *, is_full_range: bool
) -> Iterator[VirtualRegister]:
    """`convert_yuyv` of mcu_det_pixels.h on 256 times the centered values, so that each result is a top halfword."""
    luma_gain, black, red_v, green_u, green_v, blue_u = (
        (256, 0, 359, -88, -183, 454) if is_full_range else (298, 16, 409, -100, -208, 516)
    )
    centered = code.emit("eor", code.emit_load("ldr", row, offset), 0x80808080)
    chroma = code.emit("and", centered, _HIGH_BYTES)
    luma = code.emit("lsl", code.emit("and", centered, _LOW_BYTES), 8)
    bias = code.get_stack_constant((luma_gain * (128 - black) + 128) << 8)
    gains = code.get_stack_constant(red_v << 16 | luma_gain)
    green_gains = code.get_stack_constant(green_v << 16 | green_u & 0xFFFF)
    channels = []
    for mnemonic, chroma_gains in (("smlatt", gains), ("smlad", green_gains), ("smlabb", code.get_constant(blue_u))):
        chroma_term = code.emit(mnemonic, chroma, chroma_gains, bias)
        right, left = code.emit("smlatb", luma, gains, chroma_term), code.emit("smlabb", luma, gains, chroma_term)
        channels.append(code.emit("usat16", 8, code.emit("pkhtb", right, asr(left, 16))))
    yield from channels


_FORMATS: dict[str, tuple[int, _PairReader]] = {
    "RGB565_LE": (4, functools.partial(_read_rgb565, is_big_endian=False)),
    "RGB565_BE": (4, functools.partial(_read_rgb565, is_big_endian=True)),
    "XRGB8888": (8, _read_xrgb8888),
    "YUYV": (4, functools.partial(_read_yuyv, is_full_range=False)),
    "YUYV_FULL": (4, functools.partial(_read_yuyv, is_full_range=True)),
}
"""By `mcu_det_format`: the bytes per pixel pair, and the reader that yields its red, green and blue."""


@dataclass(frozen=True)
class _HalvingKernel:
    """Computes one output row. Precondition: its width is a positive multiple of `_PIXELS_PER_ITERATION`."""

    code: FunctionBuilder
    pixel_format: str
    encoding: InputEncoding

    def generate_code(self) -> None:
        code, (pair_bytes, _) = self.code, _FORMATS[self.pixel_format]
        pixel_bytes = 1 if self.encoding.is_gray else 3
        with code.reserve_registers(4) as pointers:
            for argument, pointer in enumerate(pointers):
                code.write_variable(pointer, code.read_argument(argument))
            output, upper, lower, partial_sums = pointers
            with code.loop_until_equal(partial_sums, code.get_argument_slot(_Argument.PARTIAL_SUMS_END)):
                sums_by_pixel = (
                    self._emit_vertical_sums(upper, lower, partial_sums, pixel)
                    for pixel in range(_PIXELS_PER_ITERATION)
                )
                if self.encoding.table_count or self.encoding.is_gray:
                    for pixel, sums in enumerate(sums_by_pixel):
                        self._emit_converted_pixel(sums, output, pixel * pixel_bytes)
                else:
                    sum_pairs = batched(chain.from_iterable(sums_by_pixel), 2, strict=True)
                    for index, (first, second) in enumerate(sum_pairs):
                        code.emit_store("strh", self._emit_offset_means(first, second), output, 2 * index)
                strides = pixel_bytes, pair_bytes, pair_bytes, _PARTIAL_SUM_BYTES
                for pointer, stride in zip(pointers, strides, strict=True):
                    code.increment_variable(pointer, _PIXELS_PER_ITERATION * stride)

    def _emit_vertical_sums(
        self, upper: VirtualRegister, lower: VirtualRegister, partial_sums: VirtualRegister, pixel: int
    ) -> list[VirtualRegister]:
        code, (pair_bytes, read_pair) = self.code, _FORMATS[self.pixel_format]
        offsets = range(pixel * _PARTIAL_SUM_BYTES, (pixel + 1) * _PARTIAL_SUM_BYTES, 4)
        upper_weight = code.read_argument(_Argument.UPPER_WEIGHT)
        sums = [
            code.emit("mla", lanes, upper_weight, code.emit_load("ldr", partial_sums, offset))
            for lanes, offset in zip(read_pair(code, upper, pixel * pair_bytes), offsets, strict=True)
        ]
        for channel, lanes in enumerate(read_pair(code, lower, pixel * pair_bytes)):
            sums[channel] = code.emit("mla", lanes, code.read_argument(_Argument.LOWER_WEIGHT), sums[channel])
            rounding = code.get_stack_constant(_LANE_ROUNDING)
            partial_sum = code.emit("mla", lanes, code.read_argument(_Argument.NEXT_WEIGHT), rounding)
            code.emit_store("str", partial_sum, partial_sums, offsets[channel])
        return sums[::-1] if self.encoding.is_bgr and not self.encoding.is_gray else sums

    def _emit_offset_means(self, first: VirtualRegister, second: VirtualRegister) -> VirtualRegister:
        """Return a halfword with the output of each of two sums, minus 128: (left - (255 - right)) >> 1."""
        code = self.code
        values = code.emit("uxtab16", code.emit("and", second, _HIGH_BYTES), ror(first, 8))
        centered = code.emit("eor", values, 0x80808080)  # UHSUB8 would not need this, but Renode emulates it wrongly
        return code.emit("shsub8", centered, code.emit("mvn", lsr(centered, 16)))

    def _emit_converted_pixel(self, sums: list[VirtualRegister], output: VirtualRegister, offset: int) -> None:
        code, table_count = self.code, self.encoding.table_count
        rounding = code.get_stack_constant(_LANE_ROUNDING)
        # The top byte of (left + 2^16 right)(128 + 2^16 128) + 2^23 is the rounded mean of the lanes.
        means = [code.emit("mla", code.emit("uxtb16", ror(total, 8)), rounding, rounding) for total in sums]
        values = [lsr(mean, 24) for mean in means]
        if self.encoding.is_gray:
            gray = code.get_constant(128)
            for value, weight in zip(values, GRAY_WEIGHTS.tolist(), strict=True):
                gray = code.emit("mla", code.emit("mov", value), code.get_constant(weight), gray)
            values = [lsr(gray, 8)]
        for channel, value in enumerate(values):
            if table_count:
                entry = code.emit("add", code.read_argument(_Argument.TABLES), value)
                result = code.emit_load("ldrb", entry, 256 * (channel % table_count))
            else:
                result = code.emit("eor", rounding, value)  # the low byte of `rounding` is 128
            code.emit_store("strb", result, output, offset + channel)


@functools.cache
def assemble_halving_kernels(encoding: InputEncoding) -> dict[str, tuple[str, ...]]:
    """Return the assembly lines of the kernel for each pixel format that has one. They run on every supported core."""
    kernels = {}
    for pixel_format in _FORMATS:
        code = FunctionBuilder(CORTEX_M7)
        _HalvingKernel(code, pixel_format, encoding).generate_code()
        kernels[pixel_format] = code.assemble().lines
    return kernels
