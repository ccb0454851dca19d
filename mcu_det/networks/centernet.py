"""The objectness CenterNet of WeChat's Scan, trained with TTFNet's Gaussian sampling and GIoU loss (Liu et al., 2020).

It consists of ShuffleNetV2 with 5x5 depthwise kernels, a light head that concatenates levels, and Pyramid
Interpolation Modules that upsample from stride 32 to 8. A detection is a local maximum of the heat map, with that
cell's distances to the four box edges. The heat map target is the Gaussian times the quality of the cell's predicted
box (Li et al., 2020), so scores rank boxes by IoU.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from keras import layers
from numpy.typing import NDArray

from mcu_det.networks.anchor_grid import is_in_ignored_region
from mcu_det.networks.blocks import (
    Tensor,
    add_depthwise_conv,
    add_global_average_pool,
    add_pointwise_conv,
    add_separable_conv,
    apply_depth_to_space,
    concatenate_channels,
    upsample_to_match,
)
from mcu_det.networks.branches import PyramidLevel, build_box_branch, build_score_branch
from mcu_det.networks.detector import Detector, GroundTruth, NamedTensors
from mcu_det.networks.geometry import compute_area, compute_cell_centers, compute_giou, compute_iou, gather_rows
from mcu_det.networks.shufflenet import build_shufflenet

DISTANCE_UNIT = 16.0  # pixels
PRIOR_PROBABILITY = 0.01
SIGMA_FRACTION, MIN_SIGMA = 0.13, 1.5  # sigma in pixels = SIGMA_FRACTION * box side + MIN_SIGMA
GAUSSIAN_CUTOFF = 0.05
FULL_WEIGHT_AREA = 1000.0  # square pixels; the cells of larger boxes are down-weighted
LOSS_WEIGHT = 2.0


class CenterNet(Detector):
    def build_network(self, image: Tensor) -> list[Tensor]:
        config, scale_channels = self.config, self.config.scale_channels
        c2, c3, c4, c5 = build_shufflenet(image, config, kernel_sizes=(5, 5, 5))
        p5 = add_pointwise_conv(c5, scale_channels(96), "p5_in")
        p5 = add_separable_conv(p5, scale_channels(96), 5, "p5_a")
        p5 = add_separable_conv(p5, scale_channels(96), 5, "p5_b")

        upsampled = build_pyramid_interpolation(p5, c4, scale_channels(32), "pim4")
        p4 = concatenate_channels([*upsampled, add_pointwise_conv(c4, scale_channels(64), "p4_skip")])
        p4 = add_pointwise_conv(p4, scale_channels(112), "p4_in")
        for block in "abc":
            p4 = layers.Add()([p4, add_separable_conv(p4, scale_channels(112), 5, f"p4_{block}")])

        upsampled = build_pyramid_interpolation(p4, c3, scale_channels(24), "pim3")
        p3 = concatenate_channels([*upsampled, add_pointwise_conv(c3, scale_channels(24), "p3_skip")])
        p3 = add_pointwise_conv(p3, scale_channels(48), "p3_in")

        level = PyramidLevel("p3", c2, p3, p4, scale_channels(40), kernel_size=5)
        prior_logit = math.log(PRIOR_PROBABILITY / (1 - PRIOR_PROBABILITY))
        heat_map = build_score_branch(level, config.head, [prior_logit] * config.class_count)
        return [heat_map, layers.ReLU()(build_box_branch(level, config.head, [1.5] * 4))]

    def describe_head(self) -> dict[str, Any]:
        return {"type": "centernet", "distance_scale": DISTANCE_UNIT, "peak_iou": 0.5}

    def get_class_biases(self) -> dict[str, NDArray[np.int64]]:
        return self.map_score_channels(np.arange(self.config.class_count))

    def compute_detection_loss(self, outputs: list[Tensor], ground_truth: GroundTruth, weights: NamedTensors) -> Tensor:
        _, rows, columns, classes = outputs[0].shape
        logits = jnp.reshape(outputs[0], (-1, rows * columns, classes))
        distances = jnp.reshape(outputs[1], (-1, rows * columns, 4)) * DISTANCE_UNIT
        centers = compute_cell_centers(rows, columns, self.config.input_size)
        boxes = jnp.concatenate([centers - distances[..., :2], distances[..., 2:] + centers], axis=-1)
        detached_boxes = lax.stop_gradient(boxes)

        gaussians = _render_gaussians(ground_truth, rows, columns, self.config.input_size)
        matched_indices, gaussian_values = jnp.argmax(gaussians, axis=1), jnp.max(gaussians, axis=1)
        matched_boxes = gather_rows(ground_truth.boxes, matched_indices)
        cell_weights = gaussian_values * _compute_cell_weight(matched_boxes)
        box_loss = cell_weights * (1 - compute_giou(boxes, matched_boxes))

        quality = gaussian_values * jnp.clip(2 * compute_iou(detached_boxes, matched_boxes) - 0.5, 0.0, 1.0)
        targets = quality[..., None] * gather_rows(
            nn.one_hot(jnp.maximum(ground_truth.labels, 0), classes), matched_indices
        )
        focal_loss = jnp.sum(
            jnp.square(targets - nn.sigmoid(logits)) * (nn.softplus(logits) - targets * logits), axis=-1
        )
        # Weight by the predicted box, for positives and negatives alike, so that scores are calibrated across sizes.
        heat_loss = jnp.where(
            is_in_ignored_region(detached_boxes, ground_truth) & (gaussian_values <= 0),
            0.0,
            focal_loss * _compute_cell_weight(detached_boxes),
        )
        loss_weights = ground_truth.gather_loss_weights(matched_indices, gaussian_values > 0)
        total_loss = LOSS_WEIGHT * jnp.sum(loss_weights * (heat_loss + box_loss))
        return total_loss / jnp.maximum(jnp.sum(loss_weights * cell_weights), 1.0)


def build_pyramid_interpolation(x: Tensor, reference: Tensor, channels: int, name: str) -> list[Tensor]:
    """Upsample `x` by 2 through large, small and global branches. The last two are summed before upsampling.

    The large branch is a separable transposed convolution with a dilated kernel, in its sub-pixel form: one dilated
    convolution for each of the four output phases, then depth-to-space.
    """
    dilated = add_depthwise_conv(x, 3, f"{name}_large_dw", dilation=2, relu=True)
    large = apply_depth_to_space(add_pointwise_conv(dilated, 4 * channels, f"{name}_large"), reference)
    global_context = layers.Conv2D(channels, 1, name=f"{name}_global")(add_global_average_pool(x))
    small = layers.Add()([add_pointwise_conv(x, channels, f"{name}_small", relu=False), global_context])
    return [large, upsample_to_match(layers.ReLU()(small), reference)]


def _render_gaussians(ground_truth: GroundTruth, rows: int, columns: int, size: tuple[int, int]) -> Tensor:
    """Return one Gaussian per object, with shape [batch, objects, cells], equal to 1 at the cell nearest its center."""

    def render_axis(low: Tensor, high: Tensor, cell_count: int, pixel_count: int) -> Tensor:
        cell_centers = (np.arange(cell_count, dtype=np.float32) + 0.5) * (pixel_count / cell_count)
        offsets = cell_centers - (low + high)[..., None] / 2
        squares = jnp.square(offsets / (SIGMA_FRACTION * (high - low)[..., None] + MIN_SIGMA))
        return jnp.exp((jnp.min(squares, axis=-1, keepdims=True) - squares) / 2)

    x1, y1, x2, y2 = jnp.unstack(ground_truth.boxes, axis=-1)
    vertical_profile = render_axis(y1, y2, rows, size[1]) * jnp.astype(ground_truth.is_object[..., None], "float32")
    ellipses = vertical_profile[..., None] * render_axis(x1, x2, columns, size[0])[..., None, :]
    ellipses = jnp.reshape(ellipses, (-1, ground_truth.boxes.shape[1], rows * columns))
    return jnp.where(ellipses > GAUSSIAN_CUTOFF, ellipses, 0.0)


def _compute_cell_weight(boxes: Tensor) -> Tensor:
    """Return a loss weight that falls with the area of `boxes`, because large boxes cover many more cells."""
    return jnp.power(jnp.maximum(compute_area(boxes) / FULL_WEIGHT_AREA, 1.0), -0.75)
