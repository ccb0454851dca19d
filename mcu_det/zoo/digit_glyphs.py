"""Digit shapes and rolling wheels for the synthetic counters. A glyph is a coverage image cropped to its ink.

Most counters use a condensed engineering typeface that no bundled font resembles, so glyphs are also drawn from
randomized stroke skeletons. Skeleton coordinates run from 0 to 1, with y down.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from mcu_det.zoo.synthetic_images import FONTS, GrayImage, generate_smooth_noise, load_font

CLASSES = [*"0123456789", "unclear", *(f"{digit}/{(digit + 1) % 10}" for digit in range(10))]
"""`3/4` is a wheel halfway from 3 to 4."""
UNCLEAR_LABEL = CLASSES.index("unclear")
_GLYPH_HEIGHT = 64
_SKELETON_PROBABILITY = 0.65
_STROKE_TYPEFACE_COUNT = 1000

type Typeface = Callable[[int], GrayImage]
"""Returns the glyph of a digit."""
type Stroke = NDArray[np.float64]


def _crop_to_ink(image: NDArray[np.uint8]) -> GrayImage:
    x, y, width, height = cv2.boundingRect(image)
    return np.asarray(image[y : y + height, x : x + width] / 255, np.float32)


@cache
def render_font_glyph(digit: int, font_name: str, stroke_width: int) -> GrayImage:
    image = Image.new("L", (128, 128))
    ImageDraw.Draw(image).text((20, 10), str(digit), 255, load_font(font_name, 84), stroke_width=stroke_width)
    return _crop_to_ink(np.array(image))


def _build_skeleton(digit: int, squareness: float, rng: Generator) -> list[Stroke]:
    """Return the strokes of a random variant of `digit`. A `squareness` below 1 turns ellipses into superellipses."""

    def trace_arc(top: float, bottom: float, start: float = 0, end: float = 360, inset: float = 0) -> Stroke:
        angles = np.radians(np.linspace(start, end, 24))
        unit = np.stack([np.cos(angles), -np.sin(angles)], axis=1)
        radii = np.array([0.5 - inset, (bottom - top) / 2])
        return np.asarray(np.sign(unit) * np.abs(unit) ** squareness * radii + (0.5, (top + bottom) / 2))

    waist, is_variant, jitter = rng.uniform(0.42, 0.5), rng.random() < 0.5, rng.uniform(-1, 1)
    if digit in (6, 9):
        bowl_top = waist - 0.05
        straight_stem = np.vstack([(0.68 + 0.15 * jitter, 0), (0.3, 0.22), trace_arc(bowl_top, 1, 165, 180)])
        curved_stem = np.vstack([trace_arc(0, 0.7, 55 + 25 * jitter, 180), (0, (1 + bowl_top) / 2)])
        strokes = [trace_arc(bowl_top, 1), straight_stem if is_variant else curved_stem]
        return strokes if digit == 6 else [1 - stroke for stroke in strokes]
    stem_x, bar_y = 0.75 + 0.05 * jitter, rng.uniform(0.66, 0.78)
    lower_bowl = trace_arc(waist, 1, 100, -150 + 20 * jitter)
    variants: dict[int, list[list[list[tuple[float, float]] | Stroke]]] = {
        0: [[trace_arc(0, 1)], [np.vstack([trace_arc(0, 0.55, 0, 180), trace_arc(0.45, 1, 180, 360), (1, 0.27)])]],
        1: [
            [[(0.15 + 0.1 * jitter, rng.uniform(0.12, 0.3)), (0.6, 0), (0.6, 1)]],
            [[(0.5, 0), (0.5, 1)]] if jitter < 0 else [[(0.15, 0.15), (0.5, 0), (0.5, 1)], [(0.1, 1), (0.9, 1)]],
        ],
        2: [
            [np.vstack([trace_arc(0, 0.5, 160 + 20 * jitter, -30), (0, 1), (1, 1)])],
            [np.vstack([trace_arc(0, 0.55, 170, -50), trace_arc(0.55, 1.45, 130, 180), (1, 1)])],
        ],
        3: [
            [trace_arc(0, waist, 150 + 20 * jitter, -100, 0.04), lower_bowl],
            [np.vstack([(0.05, 0), (0.92, 0), lower_bowl])]
            if jitter < 0
            else [trace_arc(0, waist, 125, -110), lower_bowl],
        ],
        4: [
            [[(stem_x, 1), (stem_x, 0), (0, bar_y), (1, bar_y)]],
            [[(0.5 + 0.1 * jitter, 0), (0, bar_y), (1, bar_y)], [(stem_x, rng.uniform(0.35, 0.55)), (stem_x, 1)]],
        ],
        5: [[np.vstack([(0.9, 0), (0.15, 0), trace_arc(waist - 0.08, 1, 145, -140 + 20 * jitter)])]] * 2,
        7: [
            [[(0, 0), (1, 0), (0.33 + 0.1 * jitter, 1)]],
            [[(0, 0.1 + 0.08 * jitter), (0, 0), (1, 0), (0.58 + 0.05 * jitter, 0.5), (0.33, 1)]],
        ],
        8: [[trace_arc(0, waist, inset=0.05 + 0.04 * jitter), trace_arc(waist, 1)]] * 2,
    }
    return [np.array(stroke) for stroke in variants[digit][int(is_variant)]]


@cache
def _render_stroke_glyph(digit: int, seed: int) -> GrayImage:
    """Return the glyph of `digit` in the random typeface that `seed` selects."""
    typeface_rng = np.random.default_rng(seed)
    squareness, thickness = typeface_rng.uniform(0.55, 1), int(typeface_rng.integers(5, 13))
    image = np.zeros((_GLYPH_HEIGHT + 32, _GLYPH_HEIGHT), np.uint8)
    strokes = _build_skeleton(digit, squareness, np.random.default_rng([seed, digit]))
    points = [((stroke * (0.52, 1) * _GLYPH_HEIGHT + 15) * 16).astype(np.int32) for stroke in strokes]
    cv2.polylines(image, points, isClosed=False, color=255, thickness=thickness, lineType=cv2.LINE_AA, shift=4)
    return _crop_to_ink(image)


def sample_typeface(rng: Generator) -> Typeface:
    """Return a bundled font or a random stroke typeface. Glyphs of full width are about 0.6 of their height."""
    if rng.random() < _SKELETON_PROBABILITY:
        return partial(_render_stroke_glyph, seed=int(rng.integers(_STROKE_TYPEFACE_COUNT)))
    return partial(render_font_glyph, font_name=str(rng.choice(FONTS)), stroke_width=int(rng.integers(3)))


def render_wheel(
    typeface: Typeface, digit: int, rotation: float, size: tuple[int, int], glyph_size: tuple[int, int], spacing: float
) -> GrayImage:
    """Return the ink coverage in an aperture of `size`, whose digits are `spacing` glyph heights apart."""
    (width, height), (glyph_width, glyph_height) = size, glyph_size
    pitch = round(spacing * glyph_height)
    strip = np.zeros((3 * pitch + 2 * height, width), np.float32)
    for index in range(3):
        top = height + index * pitch + (pitch - glyph_height) // 2
        if abs(index - 1 - rotation) * pitch < (height + glyph_height) / 2:
            glyph = typeface((digit + index - 1) % 10)
            scaled_width = max(1, round(glyph_width * min(1, glyph.shape[1] / len(glyph) / 0.55)))
            left = (width - scaled_width) // 2
            strip[top : top + glyph_height, left : left + scaled_width] = cv2.resize(
                glyph, (scaled_width, glyph_height), interpolation=cv2.INTER_AREA
            )
    return strip[round(height / 2 + (1.5 + rotation) * pitch) :][:height]


@dataclass(frozen=True)
class WheelStyle:
    """What the wheels of one counter have in common."""

    typeface: Typeface
    glyph_scale: NDArray[np.float64]
    """Width and height of a glyph, as fractions of the aperture."""
    spacing: float
    """The distance between two digits of a wheel, in glyph heights."""
    rotation_offset: float
    """The apparent rotation of all wheels, in digits, when the counter is seen from above or below."""


def sample_wheel_style(typeface: Typeface, rng: Generator) -> WheelStyle:
    glyph_scale = rng.uniform((0.45, 0.6), (0.76, 0.92))
    return WheelStyle(typeface, glyph_scale, rng.uniform(1.12, 1.45), float(np.clip(rng.normal(0, 0.1), -0.25, 0.25)))


def draw_wheel(style: WheelStyle, size: tuple[int, int], rng: Generator, *, is_last: bool) -> tuple[GrayImage, int]:
    """Return the ink coverage and the class label of a random wheel in an aperture of `size`.

    A counter's last wheel turns continuously, and may have graduation marks beside a narrower digit.
    """
    digit, kind = int(rng.integers(10)), rng.random()
    if kind < 0.07:
        rotation, label = rng.uniform(0.45, 0.55), UNCLEAR_LABEL + 1 + digit
    elif kind < (0.8 if is_last else 0.22):
        rotation, label = rng.uniform(-0.41, 0.41), digit
    else:
        rotation, label = style.rotation_offset + rng.normal(0, 0.04), digit
    has_graduation = rng.random() < (0.6 if is_last else 0.04)
    glyph_width, glyph_height = (size * style.glyph_scale * (0.85 if has_graduation else 1, 1)).round().astype(int)
    ink = render_wheel(style.typeface, digit, rotation, size, (glyph_width, glyph_height), style.spacing)
    ink = np.roll(ink, round(size[0] * (rng.normal(0, 0.04) - 0.08 * has_graduation)), axis=1)
    if has_graduation:
        period = style.spacing * glyph_height / rng.choice((2, 5, 5))
        is_mark = (np.arange(size[1]) + rng.uniform(0, period)) % period < rng.uniform(1, 2)
        ink[is_mark, round(size[0] * rng.uniform(0.7, 0.85)) :] = rng.uniform(0.4, 1)
    if rng.random() < 0.012:  # an illegible wheel must still be detected, or the reading would be too short
        return np.asarray(rng.uniform(0, 0.3) * generate_smooth_noise(rng, 4, 3, size), np.float32), UNCLEAR_LABEL
    if rng.random() < (0.25 if is_last else 0.06):  # the window's frame hides one side
        hidden_columns = slice(round(size[0] * rng.uniform(0.52, 0.75)), None)
        (ink if is_last or rng.random() < 0.5 else ink[:, ::-1])[:, hidden_columns] *= rng.uniform(0, 0.4)
    fading = (1 + rng.uniform(0, 0.3) * generate_smooth_noise(rng, 3, 2, size)).clip(0.2, 1)
    return np.asarray(ink * fading, np.float32), label
