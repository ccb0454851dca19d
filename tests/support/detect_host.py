"""A harness that builds a model's detect/ for the host, with ASan and UBSan, and runs it."""

import io
import struct
import subprocess
from pathlib import Path

import numpy as np

from mcu_det.converters.backends.c_source.interface import generate_interface_header
from mcu_det.converters.backends.detect.generator import generate_detect_sources
from mcu_det.converters.ir.graph import Graph, Quantization, Tensor

STRICT_C_FLAGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
PIXEL_FORMATS = ["RGB888", "BGR888", "RGB565_LE", "RGB565_BE", "XRGB8888", "YUYV", "YUYV_FULL", "GRAY8"]
BOX_DTYPE = np.dtype([("box", "f4", 4), ("score", "f4"), ("label", "u2")], align=True)
STUB_ENGINE_SOURCE = """
#include "{name}_detect.h"
static int8_t {name}_memory[{NAME}_INPUT_BYTES];
int8_t *{name}_input(void) {{ return {name}_memory; }}
int {name}_invoke(void) {{ for (int i = 0; i < {NAME}_INPUT_BYTES; i++) {name}_memory[i] = 127; return 0; }}
const int8_t *{name}_output(size_t index) {{ return {name}_memory + index; }}
"""


def make_int8_tensor(shape, scale=0.1, zero_point=0):
    return Tensor("tensor", shape, np.dtype(np.int8), Quantization.per_tensor(scale, zero_point))


def build_io_graph(input_shape, *outputs):
    """Return a graph without operators: detect/ depends only on the input and output tensors."""
    return Graph([], [make_int8_tensor(input_shape, 1 / 255, -128)], list(outputs) or [make_int8_tensor((1, 1))])


def write_detect_sources(directory, graph, description, name="model"):
    directory.mkdir(exist_ok=True)
    files = generate_detect_sources(graph, description, name) | {f"{name}.h": generate_interface_header(graph, name)}
    for file, text in files.items():
        (directory / file).write_text(text)
    return directory / f"{name}_detect.c"


def convert_frame_to_rgb(pixels, pixel_format):
    """Convert `pixels` [height, width, bytes] in `pixel_format` to RGB, as specified in mcu_det.h."""
    values = pixels.astype(int)
    if pixel_format.startswith("RGB565"):
        word = values @ ([1, 256] if pixel_format.endswith("LE") else [256, 1])
        red, green, blue = word >> 11, (word >> 5) & 63, word & 31
        return np.dstack([(red << 3) | (red >> 2), (green << 2) | (green >> 4), (blue << 3) | (blue >> 2)])
    if pixel_format.startswith("YUYV"):
        u, v = (np.repeat(values[:, start::2, 1] - 128, 2, axis=1) for start in (0, 1))
        if pixel_format == "YUYV":
            y, colors = 298 * (values[..., 0] - 16), [409 * v, -100 * u - 208 * v, 516 * u]
        else:
            y, colors = 256 * values[..., 0], [359 * v, -88 * u - 183 * v, 454 * u]
        return np.dstack([(y + color + 128) >> 8 for color in colors]).clip(0, 255)
    return values[..., {"RGB888": [0, 1, 2], "GRAY8": [0, 0, 0]}.get(pixel_format, [2, 1, 0])]


class DetectHarness:
    def __init__(self, directory, graph, description):
        self.graph, self.program = graph, directory / "harness"
        sources = [write_detect_sources(directory, graph, description), Path(__file__).with_name("detect_harness.c")]
        sanitizer_flags = ["-DMCU_DET_DEBUG", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        subprocess.run(
            ["gcc", *STRICT_C_FLAGS, *sanitizer_flags, "-I", directory, *sources, "-o", self.program], check=True
        )

    def _run_harness(self, blocks):
        stream = b"".join(struct.pack("I", len(block)) + block for block in blocks)
        return io.BytesIO(subprocess.run([self.program], input=stream, stdout=subprocess.PIPE, check=True).stdout)

    def preprocess_frames(self, frames):
        """Return the input tensor for each (bytes, width, height, stride, format), or None if the frame is rejected."""
        blocks = []
        for data, width, height, stride, pixel_format in frames:
            format_code = PIXEL_FORMATS.index(pixel_format) if pixel_format in PIXEL_FORMATS else pixel_format
            blocks += [struct.pack("6If", 0, width, height, stride, format_code, 0, 0), data]
        response, input_tensor = self._run_harness(blocks), self.graph.inputs[0]
        return [
            None
            if response.read(4) != bytes(4)
            else np.frombuffer(response.read(input_tensor.size), np.int8).reshape(input_tensor.shape)
            for _ in frames
        ]

    def decode_outputs(self, cases):
        """Return the boxes for each (outputs, frame size, threshold, capacity) in `cases`."""
        blocks = []
        for outputs, size, threshold, capacity in cases:
            blocks += [
                struct.pack("6If", 1, *size, 0, 0, capacity, threshold),
                *(output.tobytes() for output in outputs),
            ]
        response = self._run_harness(blocks)
        return [
            np.frombuffer(response.read(struct.unpack("i", response.read(4))[0] * BOX_DTYPE.itemsize), BOX_DTYPE)
            for _ in cases
        ]
