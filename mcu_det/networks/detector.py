"""Base class of trainable detectors. To add one, subclass `Detector` and register it in `catalog.py`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import keras
import numpy as np
from numpy.typing import NDArray

from mcu_det.networks.blocks import Tensor
from mcu_det.networks.labels import IGNORED_LABEL
from mcu_det.networks.network_config import NetworkConfig

type NamedTensors = Mapping[str, Tensor]  # keyed by `layer/variable`


class GroundTruth(NamedTuple):
    """Batch targets: `boxes` [batch, objects, 4] in input pixels and `labels` [batch, objects]; see `labels.py`."""

    boxes: Tensor
    labels: Tensor
    loss_weights: Tensor
    """[batch, objects]: the factor on the loss of the predictions that are assigned to each object."""

    def gather_loss_weights(self, matched_indices: Tensor, is_matched: Tensor) -> Tensor:
        """Return each prediction's loss weight: that of the object at `matched_indices`, or 1 for the background."""
        return jnp.where(is_matched, jnp.take_along_axis(self.loss_weights, matched_indices, axis=1), 1.0)

    @property
    def is_object(self) -> Tensor:
        return self.labels >= 0

    @property
    def is_ignored(self) -> Tensor:
        return self.labels == IGNORED_LABEL


class Detector(keras.Model):  # type: ignore[misc]
    """A trainable detector. `network` is the deployed part, which maps pixels / 255 to raw output feature maps.

    Keras only describes the layers and stores their weights, so its backend does not matter: `execution.py` runs
    `network` in JAX, and `float_graph.py` exports it. Other layers of `self` are trained with it. `box_sizes` holds the
    (width, height) of the training boxes in input pixels, for architectures that fit anchors.
    """

    def __init__(self, config: NetworkConfig, box_sizes: NDArray[np.float32]) -> None:
        super().__init__()
        self.config = config
        image = keras.Input((config.input_size[1], config.input_size[0], config.input_channels), name="image")
        self.network = keras.Model(image, self.build_network(image))
        self.built = True

    def build_network(self, image: Tensor) -> list[Tensor]:
        """Build the layers of `network` on the input `image`, and return the outputs."""
        raise NotImplementedError

    def compute_detection_loss(self, outputs: list[Tensor], ground_truth: GroundTruth, weights: NamedTensors) -> Tensor:
        """Return the scalar loss of `outputs` in JAX, normalized to be independent of the batch size.

        `weights` holds the current values of all variables, for the layers outside `network`.
        """
        raise NotImplementedError

    def describe_head(self) -> dict[str, Any]:
        """Return the description's `[head]` table."""
        raise NotImplementedError

    def find_unmatched_boxes(self, box_sizes: NDArray[np.float32]) -> NDArray[np.bool_] | None:
        """Return a mask of the `box_sizes` that match no anchor, or None for an anchor-free architecture."""
        return None

    def get_class_biases(self) -> dict[str, NDArray[np.int64]]:
        """Return, per bias of the class logits, the class index of each element, or -1 for any other element."""
        return {}

    def map_score_channels(self, class_indices: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
        """Return `get_class_biases` for score branches whose channels repeat `class_indices`."""
        return {
            f"{layer.name}/bias": np.resize(class_indices, layer.filters)
            for layer in self.network.layers
            if layer.name.endswith(("_scores_out", "_sce_out"))
        }
