"""Synthetic counters for `slimssd-wheels`, whose real training images cover few makes of meter."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from mcu_det.zoo.counter_scenes import INPUT_SIZE, SCENE_SIZE, CounterScene, get_aperture
from mcu_det.zoo.digit_glyphs import Typeface, draw_wheel, sample_wheel_style
from mcu_det.zoo.synthetic_images import FONTS, GrayImage, generate_smooth_noise, load_font

_WIDTH, _HEIGHT = SCENE_SIZE
_LETTERS = "ABCDEFGHIKLMNOPQRSTUVWZaehlmnrtx"
_UNITS = ("m³", "m³", "m³", "m3", "M³", "m", "ft³", "gal", "L", "kWh")


def _sample_text(characters: str, max_length: int, rng: Generator) -> str:
    return "".join(rng.choice(list(characters), rng.integers(1, max_length + 1)))


def _draw_dial(window: NDArray[np.int64], rng: Generator) -> GrayImage:
    """Return a dial with arcs, and text on each side of the corners `window`; these are hard negatives."""
    level = int(rng.uniform(110, 245) if rng.random() < 0.85 else rng.uniform(20, 90))
    image = Image.new("L", SCENE_SIZE, level)
    draw, ink = ImageDraw.Draw(image), int(level * rng.uniform(0.05, 0.6)) if level > 100 else 200
    left, top, right, bottom = window.tolist()
    for _ in range(rng.integers(4)):
        center = (_WIDTH / 2 + rng.uniform(-30, 30), _HEIGHT / 2 + rng.uniform(-40, 90))
        draw.circle(center, rng.uniform(125, 200), outline=int(rng.integers(256)), width=int(rng.integers(1, 25)))
    characters = _LETTERS + "0123456789" * 3 + "    -."
    unit = str(rng.choice(_UNITS)) if rng.random() < 0.8 else _sample_text(_LETTERS, 3, rng)
    for text, position, anchor in (
        (_sample_text(characters, 12, rng), (rng.uniform(left, right), top - rng.uniform(2, 20)), "ms"),
        (_sample_text(characters, 12, rng), (rng.uniform(left, right), bottom + rng.uniform(2, 20)), "mt"),
        (_sample_text(_LETTERS, 2, rng), (left - rng.uniform(2, 22), _HEIGHT / 2 + rng.normal(0, 5)), "rm"),
        (unit, (right + rng.uniform(1, 16), _HEIGHT / 2 + rng.normal(0, 4)), "lm"),
    ):
        if rng.random() < 0.7:
            draw.text(position, text, ink, load_font(str(rng.choice(FONTS)), int(rng.integers(12, 36))), anchor)
    if rng.random() < 0.3:
        gap, line_width = rng.integers((2, 1), (9, 5)).tolist()
        draw.rounded_rectangle((left - gap, top - gap, right + gap, bottom + gap), gap, None, ink, line_width)
    return np.asarray(image, np.float32) / np.float32(255)


def _sample_apertures(rng: Generator) -> NDArray[np.int64]:
    wheel_count = int(rng.choice((4, 5, 5, 5, 6, 6, 7, 7, 8, 8, 8, 9)))
    relative_size = rng.uniform((0.62, 0.95), (0.97, 1.55))
    pitch = min(0.75 * INPUT_SIZE[0] / wheel_count, 0.53 * INPUT_SIZE[1] / relative_size[1])
    size = pitch * relative_size
    centers = _WIDTH / 2 + (np.arange(wheel_count) - (wheel_count - 1) / 2) * pitch
    return np.array([(x - size[0] / 2, (_HEIGHT - size[1]) / 2, *size) for x in centers]).round().astype(np.int64)


def draw_counter(typeface: Typeface, rng: Generator) -> CounterScene:
    boxes = _sample_apertures(rng)
    border = rng.integers(1, (20 if rng.random() < 0.4 else 6, 5))
    left, top, right, bottom = window = np.r_[boxes[0, :2] - border, boxes[-1, :2] + boxes[-1, 2:] + border]
    image = _draw_dial(window, rng)
    background, foreground = rng.permutation([rng.uniform(0.03, 0.35), rng.uniform(0.55, 0.95)])
    frame_kind = rng.random()
    if frame_kind < 0.8:  # otherwise each wheel has its own opening in the dial
        image[top:bottom, left:right] = background + rng.uniform(-0.15, 0.1) if frame_kind < 0.4 else rng.random() ** 2
    if rng.random() < 0.4:  # the wheels' rims, which resemble a 1
        rim_level, rim_width = rng.random(), rng.integers(1, 4)
        for x in (boxes[:-1, 0] + boxes[:-1, 2] + boxes[1:, 0] - rim_width) // 2:
            image[top:bottom, x : x + rim_width] = rim_level

    rows = np.linspace(-1, 1, boxes[0, 3])[:, None]
    shading = 1 - rng.uniform(0, 0.35) * (rows + rng.uniform(-0.6, 0.3)) ** 2  # the wheel is a recessed cylinder
    first_fraction_wheel = len(boxes) - int(rng.integers(4))  # red wheels, which are mid-gray here
    style, labels = sample_wheel_style(typeface, rng), []
    for index, box in enumerate(boxes):
        if index == first_fraction_wheel:
            background, foreground = (rng.uniform(0.25, 0.5), 0.9) if background < foreground else (background, 0.35)
        ink, label = draw_wheel(style, (box[2], box[3]), rng, is_last=index == len(boxes) - 1)
        get_aperture(image, box)[:] = (background + (foreground - background) * rng.uniform(0.6, 1) * ink) * shading
        labels.append(label)

    # Elastic distortion emulates a wider range of fonts.
    y, x_grid = np.mgrid[top:bottom, left:right].astype(np.float32)
    distortion, size = rng.uniform(0, 0.6), (right - left, bottom - top)
    x_grid += distortion * generate_smooth_noise(rng, 6, 32, size)
    y += distortion * generate_smooth_noise(rng, 6, 32, size)
    image[top:bottom, left:right] = cv2.remap(image, x_grid, y, cv2.INTER_LINEAR)
    return CounterScene(image, boxes, labels)
