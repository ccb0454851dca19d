"""Photographs of counters whose wheels show other digits, since a few dozen meters have too few different readings.

A photograph is separated into a background and ink: image = background + contrast * ink, with one signed contrast per
wheel. A repainted wheel keeps its background and contrast, and takes the ink of a real wheel or of a synthetic one.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from mcu_det.zoo.counter_scenes import CounterScene, get_aperture
from mcu_det.zoo.digit_glyphs import (
    UNCLEAR_LABEL,
    Typeface,
    draw_wheel,
    render_font_glyph,
    render_wheel,
    sample_typeface,
    sample_wheel_style,
)
from mcu_det.zoo.synthetic_images import GrayImage, generate_smooth_noise

DISPUTED_LABEL = -1
"""A wheel whose label other photographs contradict. It is always repainted."""
_TEMPLATE_TYPEFACE = partial(render_font_glyph, font_name="DejaVuSansMono", stroke_width=1)


@dataclass(frozen=True)
class SeparatedScene:
    scene: CounterScene
    background: GrayImage
    contrasts: list[float]
    """Per wheel; positive for light ink."""
    pixel_size: float
    """The width of a pixel of the photograph, in scene pixels."""

    def get_ink(self, wheel_index: int) -> GrayImage:
        box = self.scene.boxes[wheel_index]
        difference = get_aperture(self.scene.image, box) - get_aperture(self.background, box)
        return np.asarray((difference / self.contrasts[wheel_index]).clip(0, 1.4), np.float32)


def _correlate_with_digit(aperture: GrayImage, digit: int) -> tuple[float, float]:
    """Return the best normalized correlation of `aperture` with a dark and with a light template of `digit`."""
    height, width = aperture.shape
    template = render_wheel(
        _TEMPLATE_TYPEFACE, digit, 0, (width - 4, height - 2), (width * 3 // 5, height * 3 // 4), spacing=2
    )
    padded = cv2.copyMakeBorder(aperture, 2, 2, 0, 0, cv2.BORDER_REPLICATE)
    correlation = cv2.matchTemplate(padded, cv2.GaussianBlur(template, (0, 0), 1), cv2.TM_CCOEFF_NORMED)
    return -float(correlation.min()), float(correlation.max())


def separate_ink(scene: CounterScene, pixel_size: float) -> SeparatedScene:
    correlations = np.zeros(2)
    for label, box in zip(scene.labels, scene.boxes, strict=True):
        if 0 <= label < UNCLEAR_LABEL:
            correlations += _correlate_with_digit(get_aperture(scene.image, box), label)
    polarity = -1 if correlations[0] > correlations[1] else 1
    side = int(0.6 * np.median(scene.boxes[:, 2])) | 1  # wider than a blurred stroke, so that an opening removes it
    opened = cv2.morphologyEx(polarity * scene.image, cv2.MORPH_OPEN, np.ones((side, side), np.uint8))
    background = np.asarray(polarity * cv2.GaussianBlur(opened, (0, 0), 1), np.float32)
    ink = polarity * (scene.image - background)
    contrasts = [polarity * max(0.04, float(np.percentile(get_aperture(ink, box)[2:-2], 96))) for box in scene.boxes]
    return SeparatedScene(scene, background, contrasts, pixel_size)


def _extract_glyph(ink: GrayImage, digit: int) -> GrayImage | None:
    """Return the glyph in a wheel's `ink`, if that shows one sharp, whole `digit`."""
    coverage = (1.5 * ink - 0.45).clip(0, 1)
    count, _, statistics, _ = cv2.connectedComponentsWithStats((coverage > 0.3).astype(np.uint8))
    if count == 1 or _correlate_with_digit(coverage, digit)[1] < 0.45:
        return None
    x, y, width, height, area = max(statistics[1:].tolist(), key=lambda component: component[4])
    is_whole = min(x, y) > 0 and x + width < ink.shape[1] and y + height < len(ink) and height > 0.55 * len(ink)
    if not is_whole or area < 0.85 * statistics[1:, 4].sum() or (digit != 1 and width < 0.36 * height):
        return None
    return np.asarray(coverage[y : y + height, x : x + width], np.float32)


class InkLibrary:
    """The ink of the labelled wheels of `scenes`, and the glyphs that could be isolated from it, by digit."""

    def __init__(self, scenes: Sequence[SeparatedScene]) -> None:
        self._inks: dict[tuple[int, bool], list[GrayImage]] = defaultdict(list)
        self._glyphs: dict[int, list[GrayImage]] = defaultdict(list)
        for separated in scenes:
            for index, label in enumerate(separated.scene.labels):
                contrast = abs(separated.contrasts[index])
                if 0 <= label < UNCLEAR_LABEL and contrast > 0.1:
                    ink = separated.get_ink(index)
                    self._inks[label, index == len(separated.contrasts) - 1].append(ink)
                    is_sharp = contrast > 0.2 and separated.pixel_size < 1.5
                    if is_sharp and (glyph := _extract_glyph(ink, label)) is not None:
                        self._glyphs[label].append(glyph)

    def sample_ink(self, digit: int, rng: Generator, *, is_last: bool) -> GrayImage | None:
        """Return the ink of a wheel that shows `digit`, if there is one. A counter's last wheel has its own design."""
        inks = self._inks.get((digit, is_last))
        return inks[rng.integers(len(inks))] if inks else None

    def sample_typeface(self, real_probability: float, rng: Generator) -> Typeface:
        """Return a typeface of real glyphs with `real_probability`, or else a synthetic one."""
        synthetic_typeface = sample_typeface(rng)

        def sample_real_glyph(digit: int) -> GrayImage:
            glyphs = self._glyphs.get(digit)
            return glyphs[rng.integers(len(glyphs))] if glyphs else synthetic_typeface(digit)

        return sample_real_glyph if rng.random() < real_probability else synthetic_typeface


def _paint_wheel(aperture: GrayImage, background: GrayImage, ink: GrayImage, contrast: float) -> None:
    """Replace the content of `aperture`. The ink fades where the background nears its level, as at a window's rim."""
    height, width = aperture.shape
    visibility = (1.2 - (background - np.median(background)) / contrast).clip(0.2, 1)
    opacity = np.outer(np.r_[0.6, np.ones(height - 2), 0.6], np.r_[0.4, np.ones(width - 2), 0.4])
    aperture += opacity * (background + contrast * visibility * ink - aperture)


def repaint_counter(separated: SeparatedScene, library: InkLibrary, probability: float, rng: Generator) -> CounterScene:
    """Return the scene of `separated`, with each wheel repainted with `probability`."""
    image, boxes, labels = separated.scene.image.copy(), separated.scene.boxes, list(separated.scene.labels)
    style = sample_wheel_style(library.sample_typeface(0.55, rng), rng)
    blur, real_ink_probability = separated.pixel_size * rng.uniform(0.35, 0.75), rng.choice((0.15, 0.7))
    for index, box in enumerate(boxes):
        # Annotators disagree about which wheels are unclear, so few of those are kept.
        min_probability = {DISPUTED_LABEL: 1.0, UNCLEAR_LABEL: 0.75}.get(labels[index], 0.0)
        if rng.random() >= max(probability, min_probability):
            continue
        size, is_last, digit = (int(box[2]), int(box[3])), index == len(boxes) - 1, int(rng.integers(10))
        real_ink = library.sample_ink(digit, rng, is_last=is_last and rng.random() < 0.6)
        if real_ink is not None and rng.random() < real_ink_probability:
            ink, labels[index] = cv2.resize(real_ink, size), digit
        else:
            coverage, labels[index] = draw_wheel(style, size, rng, is_last=is_last)
            blurred = cv2.GaussianBlur(coverage, (0, 0), blur)
            texture = rng.uniform(0, 0.07) * generate_smooth_noise(rng, 9, 7, size)
            ink = np.asarray(blurred / max(0.6, blurred.max()) * rng.uniform(0.75, 1) + rng.uniform(0, 0.2) + texture)
        contrast = np.copysign(max(abs(separated.contrasts[index]), 0.08), separated.contrasts[index])
        background = get_aperture(separated.background, box)
        _paint_wheel(
            get_aperture(image, box), background, np.asarray(ink, np.float32), contrast * rng.uniform(0.8, 1.25)
        )
    return CounterScene(image, boxes, labels)
