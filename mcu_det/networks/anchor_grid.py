"""Anchor grid, box delta decoding, and the loss of anchor-based detectors.

Positives are the overlapping anchors that currently predict an object best, and their target score is the quality
of their box (task-aligned assignment; Feng et al., 2021). Hard negatives are mined as in SSD.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from mcu_det.networks.anchors import BoxSizes
from mcu_det.networks.blocks import Tensor
from mcu_det.networks.detector import GroundTruth
from mcu_det.networks.geometry import (
    EPSILON,
    compute_area,
    compute_cell_centers,
    compute_giou,
    compute_intersection,
    compute_iou,
    gather_rows,
)

BOX_DELTA_SCALES = (4.0, 4.0, 2.0, 2.0)  # network output = box delta * scale, for (x, y, width, height)
POSITIVES_PER_OBJECT = 10
NEGATIVES_PER_POSITIVE = 3
MIN_NEGATIVE_COUNT = 64  # so that images without objects contribute to the loss
BOX_LOSS_WEIGHT = 3.0


class AnchorGrid:
    """The anchors `level_sizes[i]` at every cell of `feature_maps[i]`, in pixels of an input of `size`."""

    def __init__(self, feature_maps: Sequence[Tensor], level_sizes: Sequence[BoxSizes], size: tuple[int, int]) -> None:
        levels = [
            (compute_cell_centers(x.shape[1], x.shape[2], size), s)
            for x, s in zip(feature_maps, level_sizes, strict=True)
        ]
        self.centers = np.concatenate([np.repeat(grid, len(sizes), axis=0) for grid, sizes in levels])
        self.sizes = np.concatenate([np.tile(sizes, (len(grid), 1)) for grid, sizes in levels])

    def decode_boxes(self, delta_maps: list[Tensor]) -> Tensor:
        return decode_box_deltas(
            flatten_per_anchor(delta_maps, 4) / np.array(BOX_DELTA_SCALES, np.float32), self.centers, self.sizes
        )

    def compute_loss(self, logits: Tensor, predicted_boxes: Tensor, ground_truth: GroundTruth) -> Tensor:
        """Return the classification and GIoU loss. `logits` is [batch, anchors, 1 + classes], background first."""
        log_scores, detached_boxes = nn.log_softmax(logits), lax.stop_gradient(predicted_boxes)
        one_hot_labels = nn.one_hot(jnp.maximum(ground_truth.labels, 0), logits.shape[-1] - 1)
        scores = jnp.einsum("boc,bac->boa", one_hot_labels, lax.stop_gradient(jnp.exp(log_scores[..., 1:])))
        matched_indices, quality = self._assign_anchors(scores, detached_boxes, ground_truth)
        is_positive = quality > 0

        background_loss = -log_scores[..., 0]
        object_loss = -jnp.sum(gather_rows(one_hot_labels, matched_indices) * log_scores[..., 1:], axis=-1)
        score_loss = (1 - quality) * background_loss + quality * object_loss
        is_excluded = is_positive | is_in_ignored_region(detached_boxes, ground_truth)
        is_hard_negative = _mine_hard_negatives(
            jnp.where(is_excluded, 0.0, lax.stop_gradient(background_loss)), is_positive
        )

        box_loss = quality * (1 - compute_giou(predicted_boxes, gather_rows(ground_truth.boxes, matched_indices)))
        score_mask = jnp.astype(is_positive | is_hard_negative, "float32")
        loss_weights = ground_truth.gather_loss_weights(matched_indices, is_positive)
        total_loss = jnp.sum(loss_weights * (score_loss * score_mask + BOX_LOSS_WEIGHT * box_loss))
        return total_loss / jnp.maximum(jnp.sum(loss_weights * quality), 1.0)

    def _assign_anchors(
        self, scores: Tensor, predicted_boxes: Tensor, ground_truth: GroundTruth
    ) -> tuple[Tensor, Tensor]:
        """Return, per anchor, the index of the assigned object and the target score, which is 0 for a negative."""
        object_boxes = ground_truth.boxes[:, :, None]
        anchor_iou = compute_iou(
            object_boxes, np.concatenate([self.centers - self.sizes / 2, self.centers + self.sizes / 2], axis=-1)
        )
        # The IoU threshold is relative to the best anchor, so a poorly matched object still has candidates.
        is_candidate = anchor_iou > jnp.minimum(0.6 * jnp.max(anchor_iou, axis=-1, keepdims=True), 0.25)
        predicted_iou = compute_iou(object_boxes, predicted_boxes[:, None]) * jnp.astype(
            is_candidate & ground_truth.is_object[..., None], "float32"
        )
        # Task alignment: score^0.5 * IoU^4.
        alignment = jnp.sqrt(scores + EPSILON) * jnp.square(jnp.square(predicted_iou))
        is_top_k = alignment >= _find_kth_largest(alignment, POSITIVES_PER_OBJECT)
        predicted_iou = predicted_iou * jnp.astype(is_top_k, "float32")
        # An anchor that several objects select goes to the one with the highest IoU.
        is_assigned = (predicted_iou > 0) & (predicted_iou >= jnp.max(predicted_iou, axis=1, keepdims=True))
        alignment = alignment * jnp.astype(is_assigned, "float32")
        # Scale the targets so that each object's best-aligned anchor gets the object's highest IoU.
        normalization = jnp.max(predicted_iou, axis=-1, keepdims=True) / (
            jnp.max(alignment, axis=-1, keepdims=True) + 1e-20
        )
        return jnp.argmax(predicted_iou, axis=1), jnp.max(alignment * normalization, axis=1)


def decode_box_deltas(box_deltas: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
    """Return corners from (dx, dy, dw, dh): center = `centers` + (dx, dy) * `sizes`, size = `sizes` * exp(dw, dh)."""
    decoded_centers = box_deltas[..., :2] * sizes + centers
    half_sizes = jnp.exp(jnp.minimum(box_deltas[..., 2:], 5.0)) * (sizes / 2)
    return jnp.concatenate([decoded_centers - half_sizes, decoded_centers + half_sizes], axis=-1)


def is_in_ignored_region(boxes: Tensor, ground_truth: GroundTruth) -> Tensor:
    """Return a mask of the `boxes` that have more than 60 % of their area inside one ignored box."""
    is_inside = (
        compute_intersection(boxes[:, None], ground_truth.boxes[:, :, None]) > 0.6 * compute_area(boxes)[:, None]
    )
    return jnp.any(is_inside & ground_truth.is_ignored[..., None], axis=1)


def flatten_per_anchor(feature_maps: list[Tensor], values_per_anchor: int) -> Tensor:
    return jnp.concatenate(
        [jnp.reshape(x, (-1, math.prod(x.shape[1:]) // values_per_anchor, values_per_anchor)) for x in feature_maps],
        axis=1,
    )


def _find_kth_largest(values: Tensor, k: int) -> Tensor:
    """Return the `k`-th largest distinct value along the last axis. For a small `k`, this is faster than a sort."""

    def find_next(_: Tensor, limit: Tensor) -> Tensor:
        return jnp.max(jnp.where(values < limit, values, -np.inf), axis=-1, keepdims=True)

    return lax.fori_loop(1, k, find_next, jnp.max(values, axis=-1, keepdims=True), unroll=True)


def _mine_hard_negatives(losses: Tensor, is_positive: Tensor) -> Tensor:
    """Return a mask of each image's highest `losses`: `NEGATIVES_PER_POSITIVE` per positive, with a minimum count."""
    negative_count = jnp.maximum(
        NEGATIVES_PER_POSITIVE * jnp.sum(jnp.astype(is_positive, "int32"), axis=1), MIN_NEGATIVE_COUNT
    )
    cutoff_index = jnp.maximum(losses.shape[1] - negative_count, 0)
    return (losses >= jnp.take_along_axis(jnp.sort(losses, axis=1), cutoff_index[:, None], axis=1)) & (losses > 0)
