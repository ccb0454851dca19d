"""Augmented training batches. Each depends only on the seed and the step, so a resumed run gets the same batches.

A sample is one tile or a mosaic of four. A tile is a window on one zoomed, rotated and flipped image. This module
samples the geometry on the host, vectorized over the batch, and `rendering.py` computes the pixels.
"""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.random import Generator
from numpy.typing import NDArray

from mcu_det.converters.detection.preprocess import GRAY_WEIGHTS
from mcu_det.networks.detector import GroundTruth
from mcu_det.networks.labels import IGNORED_LABEL, PADDING_LABEL
from mcu_det.training.image_store import ImageStore
from mcu_det.training.recipe import Recipe
from mcu_det.training.rendering import SampleLayout
from mcu_det.training.sampling import ImageSampler, compute_class_loss_weights
from mcu_det.training.training_set import MIN_OBJECT_SIZE, TrainingSet

MIN_VISIBLE_FRACTION = 0.25
MOSAIC_ZOOM = 0.7
RANDOM_WINDOW_PROBABILITY = 0.1
MAX_OBJECTS_PER_SAMPLE = 256

type Float64Array = NDArray[np.float64]


class TileLayout(NamedTuple):
    """Per tile: sample index, image index, window corners, and the 2x3 transform from normalized to canvas pixels."""

    sample_indices: NDArray[np.int64]
    image_indices: NDArray[np.int64]
    windows: NDArray[np.int64]
    transforms: Float64Array


class BatchGenerator:
    def __init__(self, training_set: TrainingSet, image_store: ImageStore, recipe: Recipe) -> None:
        self.training_set, self.image_store, self.recipe = training_set, image_store, recipe
        self._sampler = ImageSampler(training_set, recipe)
        self._class_loss_weights = compute_class_loss_weights(training_set, recipe)
        self._size = np.array(recipe.training_size)
        self._extents = training_set.compute_scaled_sizes(recipe.input_size, recipe.resize)
        counts = training_set.box_counts
        self._max_objects = int(min(np.percentile(counts, 99) + 3 * counts.mean() + 2, MAX_OBJECTS_PER_SAMPLE))

    @cached_property
    def _source_box_cumulative_weights(self) -> Float64Array:
        """Cumulative sampling weights of the copy-paste source boxes, inversely proportional to class frequency."""
        _, class_indices, frequencies = np.unique(self.training_set.labels, return_inverse=True, return_counts=True)
        return np.cumsum(
            self.training_set.find_trainable_boxes(self.recipe.input_size, self.recipe.resize)
            / frequencies[class_indices]
        )

    def get_batch(
        self, step: int, *, is_cooldown: bool = False, sharding: Sharding | None = None
    ) -> tuple[jax.Array, GroundTruth]:
        """Return the uint8 images and the targets of `step`. A cooldown batch has no mosaic and half the zoom."""
        rng = np.random.default_rng([self.recipe.seed, 1, step])
        tiles = self._sample_tile_layout(self._sampler.get_step_images(step), rng, is_cooldown=is_cooldown)
        boxes, labels = self._transform_annotations(tiles)
        if self.recipe.augment.swap:
            tiles = self._swap_objects(tiles, boxes, labels, rng)
        images = self.image_store.render_samples(
            self._build_sample_layout(tiles, rng), self.recipe.training_size, sharding
        )
        loss_weights = self._class_loss_weights[np.maximum(labels, 0)]
        return images, jax.device_put(GroundTruth(boxes, labels, loss_weights), sharding)

    def _sample_tile_layout(self, images: NDArray[np.int64], rng: Generator, *, is_cooldown: bool) -> TileLayout:
        augment, size = self.recipe.augment, self._size
        is_mosaic = rng.random(len(images)) < (0 if is_cooldown else augment.mosaic)
        split_points = np.where(is_mosaic[:, None], rng.uniform(0.3, 0.7, (len(images), 2)) * size, size).astype(int)
        samples, quadrants = np.nonzero(is_mosaic[:, None] | (np.arange(4) == 0))
        is_after_split = np.stack([quadrants % 2, quadrants // 2], axis=1) == 1
        low = np.where(is_after_split, split_points[samples], 0)
        high = np.where(is_after_split, size, split_points[samples])
        tile_count = len(samples)
        images = np.where(quadrants == 0, images[samples], self._sampler.sample_images(rng, tile_count))

        min_log_zoom, max_log_zoom = np.log(sorted(augment.zoom))
        zoom = np.exp(rng.uniform(min_log_zoom, max_log_zoom, tile_count) * (0.5 if is_cooldown else 1))
        zoom *= np.where(is_mosaic[samples], MOSAIC_ZOOM, 1)
        extents = self._extents[images] * zoom[:, None] * np.exp(rng.uniform(-0.15, 0.15, (tile_count, 2)))
        visible_extents = extents * np.minimum(1, self.recipe.input_size / self._extents[images])
        max_offsets = np.abs(visible_extents - (high - low)) / 2 + 0.05 * (high - low)
        centers = (low + high) / 2 + rng.uniform(-1, 1, (tile_count, 2)) * max_offsets

        linear = self._sample_linear_transforms(images, extents, rng)
        targets: Float64Array = np.full((tile_count, 2), 0.5)
        if augment.window:
            centers, targets = rng.uniform(low, high), self._sample_focus_points(images, rng)
        return TileLayout(
            samples, images, np.concatenate([low, high], axis=1), _build_affine_transforms(linear, targets, centers)
        )

    def _sample_linear_transforms(
        self, images: NDArray[np.int64], extents: Float64Array, rng: Generator
    ) -> Float64Array:
        """Return 2x2 matrices that randomly rotate and flip `images`, and scale them to `extents`."""
        angles = np.radians(self.recipe.augment.rotation) * rng.uniform(-1, 1, len(images))
        aspect_ratios = np.divide(*self.training_set.image_sizes[images].T)
        rotations = np.array(
            [[np.cos(angles), -np.sin(angles) / aspect_ratios], [np.sin(angles) * aspect_ratios, np.cos(angles)]]
        )
        rotations[0] *= np.where(bool(self.recipe.augment.flip) & (rng.random(len(images)) < 0.5), -1, 1)
        return np.asarray(extents[:, :, None] * rotations.transpose(2, 0, 1))

    def _swap_objects(
        self, tiles: TileLayout, boxes: NDArray[np.float32], labels: NDArray[np.int32], rng: Generator
    ) -> TileLayout:
        """Append tiles that paste class-balanced objects over randomly selected `boxes`. Update `labels` in place."""
        is_inside_image = (boxes[..., :2] > 0).all(axis=-1) & (boxes[..., 2:] < self._size).all(axis=-1)
        samples, slots = np.nonzero(
            is_inside_image & (labels >= 0) & (rng.random(labels.shape) < self.recipe.augment.swap)
        )
        source_box_indices = np.searchsorted(
            self._source_box_cumulative_weights,
            rng.random(len(samples)) * self._source_box_cumulative_weights[-1],
            side="right",
        )
        labels[samples, slots] = self.training_set.labels[source_box_indices]
        target_boxes = boxes[samples, slots]
        source_boxes = self.training_set.boxes[source_box_indices]
        images = self.training_set.image_indices[source_box_indices]
        extents = (
            (target_boxes[:, 2:] - target_boxes[:, :2])
            / (source_boxes[:, 2:] - source_boxes[:, :2])
            * rng.uniform(0.85, 1.1, (len(target_boxes), 2))
        )
        transforms = _build_affine_transforms(
            self._sample_linear_transforms(images, extents, rng),
            _compute_centers(source_boxes),
            _compute_centers(target_boxes),
        )
        pasted_tiles = (samples, images, target_boxes.round().astype(np.int64), transforms)
        return TileLayout._make(np.concatenate(pair) for pair in zip(tiles, pasted_tiles, strict=True))

    def _sample_focus_points(self, images: NDArray[np.int64], rng: Generator) -> Float64Array:
        """Return one point per image: a box center or, to cover the background, occasionally a uniform point."""
        starts, counts = self.training_set.box_offsets[images], self.training_set.box_counts[images]
        points = rng.random((len(images), 2))
        is_object_centered = (counts > 0) & (rng.random(len(images)) > RANDOM_WINDOW_PROBABILITY)
        boxes = self.training_set.boxes[starts[is_object_centered] + rng.integers(counts[is_object_centered])]
        points[is_object_centered] = _compute_centers(boxes)
        return points

    def _build_sample_layout(self, tiles: TileLayout, rng: Generator) -> SampleLayout:
        """Pad `tiles` to a constant count per sample, invert their transforms, and sample the colors."""
        augment, batch = self.recipe.augment, self.recipe.batch
        tile_count = (4 if augment.mosaic else 1) + (self._max_objects if augment.swap else 0)
        order = np.argsort(tiles.sample_indices, kind="stable")
        samples = tiles.sample_indices[order]
        slots = _rank_within_groups(samples)

        def pad_tiles(values: NDArray[Any], dtype: type) -> NDArray[Any]:
            padded: NDArray[Any] = np.zeros((batch, tile_count, *values.shape[1:]), dtype)
            padded[samples, slots] = values[order]
            return padded

        inverses = np.linalg.inv(tiles.transforms[..., :2])
        transforms = np.concatenate([inverses, -inverses @ tiles.transforms[..., 2:]], axis=2)
        fill_values = rng.integers(160, size=(batch, tile_count)).astype(np.float32)
        colors = _sample_color_matrices(rng, batch, augment.color)
        inverted = rng.random(batch) < augment.invert
        colors[inverted] = (0, 0, 0, 255) - colors[inverted]
        if self.recipe.gray:
            colors = (GRAY_WEIGHTS / 256 @ colors)[:, None]
        return SampleLayout(
            pad_tiles(tiles.image_indices, np.int32),
            pad_tiles(tiles.windows, np.float32),
            pad_tiles(transforms, np.float32),
            fill_values,
            colors.astype(np.float32),
        )

    def _transform_annotations(self, tiles: TileLayout) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        counts = self.training_set.box_counts[tiles.image_indices]
        tile = np.repeat(np.arange(len(counts)), counts)
        index = self.training_set.box_offsets[tiles.image_indices][tile] + _rank_within_groups(tile)
        unclipped_boxes = _transform_boxes(self.training_set.boxes[index], tiles.transforms[tile])
        boxes = np.clip(unclipped_boxes, np.tile(tiles.windows[tile, :2], 2), np.tile(tiles.windows[tile, 2:], 2))
        areas = _compute_areas(boxes)
        is_trainable = (areas >= MIN_VISIBLE_FRACTION * _compute_areas(unclipped_boxes)) & (areas >= MIN_OBJECT_SIZE**2)
        labels = np.where(is_trainable, self.training_set.labels[index], IGNORED_LABEL)

        # Within a sample, trainable and larger boxes come first, so they survive truncation to `_max_objects`.
        order = np.lexsort((-areas, labels < 0, tiles.sample_indices[tile]))
        order = order[areas[order] > 0]
        samples = tiles.sample_indices[tile[order]]
        slots = _rank_within_groups(samples)
        is_within_limit = slots < self._max_objects
        padded_boxes = np.zeros((self.recipe.batch, self._max_objects, 4), np.float32)
        padded_labels = np.full((self.recipe.batch, self._max_objects), PADDING_LABEL, np.int32)
        padded_boxes[samples[is_within_limit], slots[is_within_limit]] = boxes[order[is_within_limit]]
        padded_labels[samples[is_within_limit], slots[is_within_limit]] = labels[order[is_within_limit]]
        return padded_boxes, padded_labels


def _rank_within_groups(groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the index of each element within its run of equal values in the sorted array `groups`."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _compute_areas(boxes: Float64Array) -> Float64Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


def _compute_centers(boxes: NDArray[np.float32]) -> Float64Array:
    return np.asarray((boxes[:, :2] + boxes[:, 2:]) / 2, np.float64)


def _build_affine_transforms(linear: Float64Array, sources: Float64Array, destinations: Float64Array) -> Float64Array:
    """Return 2x3 transforms with the `linear` parts that map each of `sources` to its point in `destinations`."""
    return np.concatenate([linear, destinations[..., None] - linear @ sources[..., None]], axis=2)


def _transform_boxes(boxes: NDArray[np.float32], transforms: Float64Array) -> Float64Array:
    """Transform `boxes`. A rotated box averages the bounding boxes of its corners and of its inscribed ellipse."""
    centers = (transforms[..., :2] * _compute_centers(boxes)[:, None]).sum(axis=2) + transforms[..., 2]
    axes = np.abs(transforms[..., :2]) * (boxes[:, None, 2:] - boxes[:, None, :2]) / 2
    half_sizes = (axes.sum(axis=2) + np.linalg.norm(axes, axis=2)) / 2
    return np.concatenate([centers - half_sizes, centers + half_sizes], axis=1)


def _sample_color_matrices(rng: Generator, sample_count: int, strength: float) -> Float64Array:
    """Return 3x4 matrices that jitter hue, saturation, white balance, contrast and brightness by `strength`."""

    def sample_jitter(amplitude: float, rows: int = 1) -> Float64Array:
        return rng.uniform(-amplitude, amplitude, (sample_count, rows, 1)) * strength

    gray, hue = np.full((3, 3), 1 / 3), sample_jitter(0.25)
    chroma = np.cos(hue) * (np.eye(3) - gray) + np.sin(hue) * np.cross(np.eye(3), np.ones(3)) / np.sqrt(3)
    saturation = np.exp(sample_jitter(0.5)) * (rng.random((sample_count, 1, 1)) > 0.05 * strength)
    gain = np.exp(sample_jitter(0.35) + sample_jitter(0.06, rows=3) - 0.05 * strength)
    contrast = np.exp(sample_jitter(0.3))
    return np.concatenate([gain * contrast * (gray + saturation * chroma), gain * (1 - contrast) * 110], axis=2)
