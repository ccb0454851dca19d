"""A level view of a meter's counter, and the simulated camera that turns it into training crops.

Every scene has `SCENE_SIZE`, with its row of wheels centered at the scale of a levelled crop of `water-meter`. A view
is a 3x3 homography from scene pixels to crop pixels, both measured from the center.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from mcu_det.zoo.synthetic_images import GrayImage, LabelledImage, generate_smooth_noise

SCENE_SIZE = (512, 192)
INPUT_SIZE = (256, 64)
CROP_SIZE = (256, 80)  # higher than the model's input, so that augmentation can rotate and shift it

type View = NDArray[np.float64]


@dataclass(frozen=True)
class CounterScene:
    image: GrayImage
    boxes: NDArray[np.int64]
    """(x, y, width, height) of each wheel's aperture, from left to right."""
    labels: list[int]


def get_aperture(image: GrayImage, box: NDArray[np.int64]) -> GrayImage:
    x, y, width, height = box
    return image[y : y + height, x : x + width]


def build_view(factor: complex, offset: complex = 0) -> View:
    """Return the similarity transform z -> `factor` * z + `offset`, with points as x + iy."""
    return np.array([[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag], [0, 0, 1]])


def sample_view(window_views: list[View], rng: Generator) -> View:
    """Return a levelled view, one of the `window_views` that the first stage gave, or a strongly tilted one."""
    kind = rng.random()
    if kind < 0.16:
        view = window_views[rng.integers(len(window_views))]
    elif kind < 0.24:
        view = build_view(rng.uniform(0.42, 0.8) * np.exp(1j * rng.uniform(-0.6, 0.6)))
    else:
        view = np.eye(3)
    jitter = build_view(np.exp(complex(rng.normal(0, 0.06), rng.normal(0, 0.02))), complex(*rng.normal(0, (7, 2))))
    perspective = np.array([[1, rng.normal(0, 0.08), 0], [0, 1, 0], [rng.normal(0, 0.0005), 0, 1]])
    return np.asarray(jitter @ view @ perspective)


def _generate_noise(rng: Generator, rows: int, columns: int) -> GrayImage:
    return generate_smooth_noise(rng, rows, columns, CROP_SIZE)


def _add_dirt(image: GrayImage, rng: Generator) -> GrayImage:
    """Add specks and scratches on the glass."""
    mask = (_generate_noise(rng, *rng.integers((10, 30), (30, 90))) - rng.uniform(1.5, 2.4)).clip(0, 0.5) * 2
    for start, end in rng.uniform(0, CROP_SIZE, (rng.integers(4), 2, 2)).astype(int).tolist():
        cv2.line(mask, start, end, rng.uniform(0.2, 0.7))
    return np.asarray(image + mask * rng.uniform(0.4, 1) * (rng.random() - image), np.float32)


def _add_lighting(image: GrayImage, strength: float, rng: Generator) -> GrayImage:
    """Add uneven illumination, and at random a shadow, haze and a reflection."""
    lit = image * np.exp(0.25 * strength * _generate_noise(rng, 2, 5))
    if rng.random() < 0.3 * strength:
        lit *= 1 - rng.uniform(0.25, 0.65) * (_generate_noise(rng, 2, 4) * rng.uniform(2, 12)).clip(0, 1)
    if rng.random() < 0.7 * strength:
        haze = rng.uniform(0, 0.5) + rng.uniform(0, 0.25) * _generate_noise(rng, 3, 7)
        lit += haze.clip(0, 0.8) * (rng.uniform(0.4, 1) - lit)
    if rng.random() < 0.3 * strength:
        reflection = ((_generate_noise(rng, 4, 9) - 0.9) * rng.uniform(1, 6)).clip(0, 1)
        lit += rng.uniform(0.3, 0.8) * reflection * (1 - lit)
    return np.asarray(lit / max(1.0, 0.9 * float(lit[::4, ::4].max())), np.float32)


def _simulate_sensor(image: GrayImage, scale: float, strength: float, rng: Generator) -> NDArray[np.uint8]:
    """Blur `image`, and record it at `scale` times its resolution with noise, sharpening and JPEG artifacts."""
    blur_x, blur_y = 0.3 + strength * rng.uniform(0, 1.1) * rng.uniform(0.5, 1.4, 2)
    blurred = cv2.GaussianBlur(image, (0, 0), blur_x, sigmaY=blur_y)
    recorded = np.asarray(cv2.resize(blurred, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), np.float32)
    recorded += rng.uniform(0, 0.02) * strength * rng.standard_normal(recorded.shape, np.float32)
    if rng.random() < 0.3:
        recorded += rng.uniform(0, 1.2) * (recorded - cv2.GaussianBlur(recorded, (0, 0), 1.5))
    pixels = (255 * recorded.clip(0, 1) ** rng.uniform(0.75, 1.35)).astype(np.uint8)
    encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 98))])[1]
    return np.asarray(cv2.resize(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)), CROP_SIZE), np.uint8)


def _transform_boxes(boxes: NDArray[np.int64], transform: View) -> NDArray[np.float64]:
    """Return boxes through the transformed edge midpoints of `boxes`, which do not grow when a row is tilted."""
    midpoints = boxes[:, None, :2] + boxes[:, None, 2:] * np.array([(0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1)])
    points = np.asarray(cv2.perspectiveTransform(midpoints, transform), np.float64)
    sizes = np.linalg.norm(points[:, 1::2] - points[:, ::2], axis=2)
    return np.hstack([points.mean(axis=1) - sizes / 2, sizes])


def render_crop(scene: CounterScene, view: View, strength: float, rng: Generator) -> LabelledImage:
    """Return `scene` as seen through `view`, degraded with a `strength` from 0 (not at all) to 1."""
    transform = build_view(1, complex(*CROP_SIZE) / 2) @ view @ build_view(1, -complex(*SCENE_SIZE) / 2)
    pixel_transform = build_view(1, -0.5 - 0.5j) @ transform @ build_view(1, 0.5 + 0.5j)  # between pixel centers
    image = np.asarray(
        cv2.warpPerspective(scene.image, pixel_transform, CROP_SIZE, borderMode=cv2.BORDER_REPLICATE), np.float32
    )
    boxes = _transform_boxes(scene.boxes, transform)
    centers = boxes[:, :2] + boxes[:, 2:] / 2
    visible_indices = np.flatnonzero(((centers > 0) & (centers < CROP_SIZE)).all(axis=1))
    objects = [(scene.labels[index], boxes[index].round().astype(int).tolist()) for index in visible_indices]
    if not strength:
        return (255 * image).round().astype(np.uint8), objects
    if rng.random() < 0.5 * strength:
        image = _add_dirt(image, rng)
    zoom = min(1.0, float(np.hypot(*view[0, :2])))  # a small row is degraded less, so that it stays legible
    scale = min(1.0, rng.uniform(1 - 0.62 * strength, 1.2) / zoom)
    return _simulate_sensor(_add_lighting(image, strength, rng), scale, strength * zoom, rng), objects
