import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcu_det.converters.detection.description import Description, InputConfig
from mcu_det.converters.detection.preprocess import (
    compute_resize_region,
    resize_and_pad,
    resize_image,
    resize_to_region,
    to_float_input,
    to_int8_input,
)
from tests.support.detect_host import make_int8_tensor

image_sizes = st.tuples(st.integers(1, 90), st.integers(1, 90))
quick_settings = settings(max_examples=60, derandomize=True, deadline=None)


def generate_random_image(size):
    return np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)


def compute_filter_weights(source, target):
    """Return [target, source] weights: the area average, or linear interpolation if `target` is larger."""
    if target > source:
        centers = np.clip((np.arange(target) + 0.5) * source / target - 0.5, 0, source - 1)
        return np.maximum(1 - np.abs(centers[:, None] - np.arange(source)), 0)
    edges = np.arange(target + 1) * source / target
    return np.diff(np.clip(edges[:, None] - np.arange(source), 0, 1), axis=0) * target / source


@quick_settings
@given(image_sizes, image_sizes)
def test_resize_approximates_area_average_and_linear_interpolation(source, target):
    pixels = generate_random_image(source)
    row_weights, column_weights = map(compute_filter_weights, source[::-1], target[::-1], strict=True)
    exact = np.einsum("yh,hwc,xw->yxc", row_weights, pixels, column_weights, optimize=True)
    assert np.abs(resize_image(pixels, target) - exact).max() < 4
    assert (resize_image(np.full_like(pixels, 255), target) == 255).all()


def test_upscaling_interpolates():
    pixels = np.array([[[0], [200]]], np.uint8)
    assert resize_image(pixels, (8, 1)).ravel().tolist() == [0, 0, 25, 75, 125, 175, 200, 200]


def test_fine_stripes_do_not_alias():
    stripes = np.zeros((8, 1000, 3), np.uint8)
    stripes[:, ::2] = 255
    assert np.abs(resize_image(stripes, (37, 4)) - 127.5).max() < 8


@quick_settings
@given(image_sizes, image_sizes, st.sampled_from(["stretch", "letterbox", "letterbox-top-left", "fit-width"]))
def test_resize_to_region_preserves_network_input(source, target, resize):
    input_config, pixels = InputConfig(resize=resize), generate_random_image(source)
    assert np.array_equal(
        resize_and_pad(resize_to_region(pixels, input_config, target), input_config, target),
        resize_and_pad(pixels, input_config, target),
    )


def test_letterbox_centers_image_in_padding():
    padded = resize_and_pad(np.full((10, 40, 3), 200, np.uint8), InputConfig(resize="letterbox", pad=7), (16, 8))
    assert padded[:, 5, 0].tolist() == [7, 7, 200, 200, 200, 200, 7, 7]
    box = compute_resize_region((40, 10), (16, 8), "letterbox").map_boxes_to_image(np.array([[4.0, 0, 8, 4]]), (40, 10))
    assert box.tolist() == [[10, 0, 20, 5]]


def test_letterbox_top_left_pads_right_or_bottom():
    input_config = InputConfig(resize="letterbox-top-left", pad=7)
    wide, tall = (
        resize_and_pad(np.full((*shape, 3), 200, np.uint8), input_config, (8, 4)) for shape in ((2, 8), (8, 8))
    )
    assert wide[:, 5, 0].tolist() == [200, 200, 7, 7]
    assert tall[1, :, 0].tolist() == [200] * 4 + [7] * 4
    region = compute_resize_region((40, 10), (16, 8), input_config.resize)
    assert region.map_boxes_to_image(np.array([[4.0, 0, 8, 6]]), (40, 10)).tolist() == [[10, 0, 20, 10]]


def test_fit_width_crops_tall_image_and_pads_wide_image():
    input_config, tall, wide = (
        InputConfig(resize="fit-width"),
        generate_random_image((32, 40)),
        generate_random_image((40, 10)),
    )
    assert np.array_equal(resize_and_pad(tall, input_config, (16, 8)), resize_image(tall[12:28], (16, 8)))
    assert np.array_equal(
        resize_and_pad(wide, input_config, (16, 8)), resize_and_pad(wide, InputConfig(resize="letterbox"), (16, 8))
    )
    box = compute_resize_region((32, 40), (16, 8), "fit-width").map_boxes_to_image(
        np.array([[4.0, -3, 8, 4]]), (32, 40)
    )
    assert box.tolist() == [[8, 12, 16, 20]]


@pytest.mark.parametrize(
    ("input_config", "scale", "zero_point", "expected"),
    [
        ({}, 0.5, 3, [-128, -1, 0, 127]),
        ({"std": 255}, 1 / 255, -128, [-128, -1, 0, 127]),
        ({"mean": 127, "std": 128}, 1 / 128, -1, [-128, -1, 0, 127]),
        ({"mean": 127.5, "std": 127.5}, 0.01, 5, [-95, 5, 5, 105]),
    ],
)
def test_input_applies_normalization_and_quantization(input_config, scale, zero_point, expected):
    pixels = np.repeat(np.array([[[0], [127], [128], [255]]], np.uint8), 3, axis=-1)
    quantized = to_int8_input(
        pixels, Description(input=input_config), make_int8_tensor((1, 1, 4, 1), scale, zero_point)
    )
    assert quantized.ravel().tolist() == expected


def test_mean_and_std_use_network_channel_order():
    description = Description(input={"color": "bgr", "mean": [1, 2, 3], "std": [1, 2, 4]})
    assert to_float_input(np.array([[[11, 22, 33]]], np.uint8), description, (1, 1, 1, 3)).ravel().tolist() == [
        32,
        10,
        2,
    ]
