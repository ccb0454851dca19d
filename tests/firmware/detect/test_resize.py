import numpy as np
import pytest

from mcu_det.converters.detection.description import Description, InputConfig
from mcu_det.converters.detection.preprocess import to_int8_input
from tests.support.detect_host import PIXEL_FORMATS, DetectHarness, build_io_graph, convert_frame_to_rgb

INPUTS = {
    "shifted bgr": ((1, 30, 200, 3), InputConfig(color="bgr")),
    "gray letterbox": ((1, 24, 17, 1), InputConfig(resize="letterbox", mean=0, std=255)),
    "letterbox-top-left": ((1, 12, 14, 3), InputConfig(resize="letterbox-top-left")),
    "fit-width": ((1, 10, 32, 3), InputConfig(resize="fit-width")),
    "a table for each channel": (
        (1, 9, 12, 3),
        InputConfig(resize="letterbox", pad=0, mean=[0, 10, 40], std=[255, 300, 200]),
    ),
}
PIXEL_BYTES = dict(zip(PIXEL_FORMATS, [3, 3, 2, 2, 4, 2, 2, 1], strict=True))


@pytest.fixture(scope="module", params=INPUTS)
def harness_and_description(request, tmp_path_factory):
    shape, input_config = INPUTS[request.param]
    description = Description(input=input_config)
    return DetectHarness(tmp_path_factory.mktemp("detect"), build_io_graph(shape), description), description


def pack_frame(pixels, pixel_format, padding=0):
    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (0, padding)))
    return rows.tobytes()[: rows.size - padding], width, height, rows.shape[1] if padding else 0, pixel_format


def test_c_preprocess_matches_host_for_all_formats(harness_and_description):
    harness, description = harness_and_description
    input_tensor, rng = harness.graph.inputs[0], np.random.default_rng(0)
    _, input_height, input_width, _ = input_tensor.shape
    halved_frame_heights = [1, 3, input_height, *range(2 * input_height - 3, 2 * input_height + 2)]
    sizes = [
        *[(2 * input_width, height) for height in halved_frame_heights],
        (2 * input_width - 4, 2 * input_height),
        (input_width, input_height - 2),
        (input_width, input_height + 2),
        input_tensor.shape[2:0:-1],
        (1, 1),
        (2, 3),
        (7, 5),
        (16, 23),
        (2, 290),
        (320, 240),
        (3001, 7),
        (337, 31),
        *rng.integers(1, 500, (9, 2)),
    ]
    cases = []
    for pixel_format in PIXEL_FORMATS:
        for width, height in sizes:
            shape = (height, width + width % 2 * pixel_format.startswith("YUYV"), PIXEL_BYTES[pixel_format])
            cases.append((rng.integers(0, 256, shape, np.uint8), pixel_format, rng.choice([0, 1, 7])))
    for (pixels, pixel_format, _), actual in zip(
        cases, harness.preprocess_frames([pack_frame(*case) for case in cases]), strict=True
    ):
        expected = to_int8_input(convert_frame_to_rgb(pixels, pixel_format).astype(np.uint8), description, input_tensor)
        assert np.array_equal(actual, expected), (pixel_format, pixels.shape)


RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
PURE_COLORS = {
    "RGB888": ["ff0000ff0000", "00ff0000ff00", "0000ff0000ff", "ffffffffffff"],
    "BGR888": ["0000ff0000ff", "00ff0000ff00", "ff0000ff0000", "ffffffffffff"],
    "RGB565_LE": ["00f800f8", "e007e007", "1f001f00", "ffffffff"],
    "RGB565_BE": ["f800f800", "07e007e0", "001f001f", "ffffffff"],
    "XRGB8888": ["0000ff000000ff77", "00ff000000ff0077", "ff000000ff000077", "ffffff00ffffff77"],
    "YUYV": ["515a51f0", "91369122", "29f0296e", "eb80eb80"],
    "YUYV_FULL": ["4c554cff", "962c9615", "1dff1d6b", "ff80ff80"],
}


@pytest.mark.parametrize("pixel_format", PURE_COLORS)
def test_converts_primary_colors_and_white(harness_and_description, pixel_format):
    harness, description = harness_and_description
    actual = harness.preprocess_frames(
        [(bytes.fromhex(pair), 2, 1, 0, pixel_format) for pair in PURE_COLORS[pixel_format]]
    )
    for color, values in zip((RED, GREEN, BLUE, WHITE), actual, strict=True):
        expected = to_int8_input(np.full((1, 2, 3), color, np.uint8), description, harness.graph.inputs[0])
        assert np.abs(values.astype(int) - expected).max() <= (pixel_format.startswith("YUYV") and color != WHITE)


def test_rejects_invalid_frame(harness_and_description):
    frames = [
        (b"xxx", 0, 1, 0, "RGB888"),
        (b"xxx", 1, 65536, 0, "RGB888"),
        (b"xxx", 2, 2, 5, "RGB888"),
        (b"xxx", 3, 1, 0, "YUYV"),
        (b"xxx", 1, 1, 0, 99),
        (b"xxx", 65535, 1, 0, "GRAY8"),
    ]
    assert harness_and_description[0].preprocess_frames(frames) == [None] * len(frames)
