"""The order and the frequency in which training images are drawn, and the class weights that complement them."""

from functools import lru_cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from mcu_det.training.recipe import Recipe
from mcu_det.training.training_set import TrainingSet

MAX_BALANCE_FACTOR = 8
MAX_CLASS_LOSS_WEIGHT = 4


def compute_image_weights(training_set: TrainingSet, recipe: Recipe) -> NDArray[np.float64]:
    """Return the relative frequency of each image: repeat factor sampling (Gupta et al., 2019) times `oversample`."""
    class_counts, is_object = training_set.class_counts, training_set.labels >= 0
    class_factors = np.minimum((class_counts.max() / np.maximum(class_counts, 1)) ** recipe.balance, MAX_BALANCE_FACTOR)
    weights = np.ones(len(training_set))
    np.maximum.at(weights, training_set.image_indices[is_object], class_factors[training_set.labels[is_object]])
    for directory_name, factor in recipe.oversample.items():
        weights[[directory_name in path.parts for path in training_set.paths]] *= factor
    return weights


def compute_class_loss_weights(training_set: TrainingSet, recipe: Recipe) -> NDArray[np.float32]:
    """Return each class's loss weight, for the imbalance that remains after sampling.

    Sampling cannot balance a rare class whose images also contain many objects of a frequent class.
    """
    is_object = training_set.labels >= 0
    box_weights = compute_image_weights(training_set, recipe)[training_set.image_indices[is_object]]
    counts = np.bincount(training_set.labels[is_object], box_weights, len(training_set.classes))
    exponent = 0 if recipe.augment.swap else recipe.balance  # swapped objects are balanced already
    return np.minimum((counts.max() / np.maximum(counts, 1e-9)) ** exponent, MAX_CLASS_LOSS_WEIGHT, dtype=np.float32)


class ImageSampler:
    """Draws each epoch by systematic resampling, so an image's count is within 1 of its expected count."""

    def __init__(self, training_set: TrainingSet, recipe: Recipe) -> None:
        weights = compute_image_weights(training_set, recipe)
        self._upper_bounds = np.cumsum(weights)[:-1] / weights.sum()
        self._seed, self._batch, self._image_count = recipe.seed, recipe.batch, len(training_set)
        self._get_epoch_images = lru_cache(maxsize=4)(self._sample_epoch_images)

    def get_step_images(self, step: int) -> NDArray[np.int64]:
        """Return the main image of each sample of `step`."""
        first_epoch, offset = divmod(step * self._batch, self._image_count)
        images = self._get_epoch_images(first_epoch)[offset : offset + self._batch]
        epoch = first_epoch
        while len(images) < self._batch:
            epoch += 1
            images = np.concatenate([images, self._get_epoch_images(epoch)[: self._batch - len(images)]])
        return images

    def sample_images(self, rng: Generator, count: int) -> NDArray[np.int64]:
        return np.searchsorted(self._upper_bounds, rng.random(count))

    def _sample_epoch_images(self, epoch: int) -> NDArray[np.int64]:
        rng = np.random.default_rng([self._seed, 0, epoch])
        quantiles = (rng.permutation(self._image_count) + rng.random()) / self._image_count
        return np.searchsorted(self._upper_bounds, quantiles)
