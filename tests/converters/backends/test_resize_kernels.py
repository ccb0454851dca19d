"""Pre-processing on an emulated core, where the generated kernels replace the C code for half-width frames."""

import struct

import numpy as np
import pytest

from mcu_det.converters.backends.c_source.interface import generate_interface_header
from mcu_det.converters.backends.detect.generator import generate_detect_sources
from mcu_det.converters.detection.description import Description, InputConfig
from mcu_det.converters.detection.preprocess import to_int8_input
from mcu_det.profiling.cycle_counter import count_cycles
from mcu_det.profiling.elf_image import link_image
from mcu_det.profiling.emulator import Emulator
from tests.support.detect_host import (
    PIXEL_FORMATS,
    STRICT_C_FLAGS,
    STUB_ENGINE_SOURCE,
    build_io_graph,
    convert_frame_to_rgb,
)

CAMERA_PIXEL_BYTES = {"RGB565_LE": 2, "RGB565_BE": 2, "XRGB8888": 4, "YUYV": 2, "YUYV_FULL": 2}
CAMERA_SOURCE = """
uint32_t pixels[240 * 320];
mcu_det_frame frame = {pixels, 320, 240, 0, MCU_DET_%s};
int preprocess(void) { return model_preprocess(&frame); }
uint32_t __stack_chk_guard = 1;
void __stack_chk_fail(void) { for (;;) {} }
"""
INPUTS = {
    "rgb": ((1, 16, 20, 3), InputConfig()),
    "bgr letterbox": ((1, 9, 14, 3), InputConfig(color="bgr", resize="letterbox")),
    "gray fit-width": ((1, 7, 6, 1), InputConfig(resize="fit-width")),
    "gray with a table": ((1, 5, 2, 1), InputConfig(mean=20, std=200)),
    "one table": ((1, 5, 4, 3), InputConfig(mean=20, std=200)),
    "a table for each channel": ((1, 6, 8, 3), InputConfig(color="bgr", mean=[0, 10, 40], std=[255, 300, 200])),
    "widest": ((1, 3, 340, 3), InputConfig()),
    "too wide": ((1, 3, 342, 3), InputConfig()),
}


def link_preprocessing(graph, description, flags="-O2", pixel_format="RGB565_LE"):
    files = generate_detect_sources(graph, description, "model") | {
        "model.h": generate_interface_header(graph, "model"),
        "main.c": STUB_ENGINE_SOURCE.format(name="model", NAME="MODEL") + CAMERA_SOURCE % pixel_format,
    }
    return link_image(files, [*flags.split(), *STRICT_C_FLAGS])


def assert_preprocessing_bit_exact(emulator, graph, description, pixels, pixel_format, row_padding=0):
    height, width, _ = pixels.shape
    rows, symbols = np.pad(pixels.reshape(height, -1), ((0, 0), (0, row_padding))), emulator.image.symbols
    emulator.write_memory(symbols["pixels"].address, rows.tobytes())
    fields = symbols["pixels"].address, width, height, rows.shape[1], PIXEL_FORMATS.index(pixel_format)
    emulator.write_memory(symbols["frame"].address, struct.pack("<5I", *fields))
    assert emulator.call_function("preprocess") == 0
    expected = to_int8_input(convert_frame_to_rgb(pixels, pixel_format).astype(np.uint8), description, graph.inputs[0])
    actual = emulator.read_memory(emulator.call_function("model_input"), expected.size)
    assert actual == expected.tobytes(), (pixel_format, pixels.shape)


@pytest.mark.parametrize("name", INPUTS)
def test_half_width_frames_match_host(name):
    (_, height, width, _), rng = INPUTS[name][0], np.random.default_rng(0)
    graph, description = build_io_graph(INPUTS[name][0]), Description(input=INPUTS[name][1])
    emulator = Emulator(link_preprocessing(graph, description))
    sizes = [(2 * width, frame_height) for frame_height in range(1, 2 * height + 2)] + [(2 * width - 4, 2 * height)]
    for pixel_format, pixel_bytes in CAMERA_PIXEL_BYTES.items():
        for frame_width, frame_height in [size for size in sizes if size[0]]:
            # A third of the bytes are 0 or 255, which saturates YUYV and fills the lanes.
            pixels = rng.integers(-64, 320, (frame_height, frame_width, pixel_bytes)).clip(0, 255).astype(np.uint8)
            assert_preprocessing_bit_exact(emulator, graph, description, pixels, pixel_format, rng.choice([0, 1, 8]))


@pytest.mark.parametrize(
    ("input_size", "pixel_format", "flags", "max_cycles"),
    [
        ((160, 224), "RGB565_LE", "-O0", 1_450_000),
        ((160, 224), "RGB565_LE", "-Os", 1_450_000),
        ((128, 160), "RGB565_LE", "-O0 -fstack-protector-all", 600_000),
        ((128, 160), "XRGB8888", "-O2 -mno-unaligned-access", 500_000),
        ((128, 160), "YUYV", "-Os", 1_000_000),
    ],
)
def test_qvga_frame_is_bit_exact_within_cycle_budget(input_size, pixel_format, flags, max_cycles):
    graph, description = build_io_graph((1, *input_size, 3)), Description()
    image = link_preprocessing(graph, description, flags, pixel_format)
    pixels = np.random.default_rng(0).integers(0, 256, (240, 320, CAMERA_PIXEL_BYTES[pixel_format]), np.uint8)
    assert_preprocessing_bit_exact(Emulator(image), graph, description, pixels, pixel_format)
    assert count_cycles(image, "preprocess") < max_cycles
