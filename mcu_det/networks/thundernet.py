"""ThunderNet (Qin et al., 2019), scaled down for a microcontroller and trained end to end.

The network consists of SNet, the Context Enhancement Module, the light RPN and the Spatial Attention Module, all at
stride 16. PSRoIAlign and the R-CNN subnet are trained with it, and exported as the weights of the `thundernet` head.
"""

import math
from typing import Any

import jax.numpy as jnp
import keras
import numpy as np
from jax import lax, nn
from keras import layers
from numpy.typing import NDArray

from mcu_det.converters.detection.heads.second_stage import SAMPLES_PER_BIN
from mcu_det.converters.detection.heads.thundernet import (
    ACTIVATION_LIMIT,
    ACTIVATION_SCALE,
    OUTPUT_SCALE,
    SUBNET_DELTA_SCALES,
    QuantizedDense,
)
from mcu_det.networks import anchors
from mcu_det.networks.anchor_grid import (
    BOX_DELTA_SCALES,
    AnchorGrid,
    decode_box_deltas,
    flatten_per_anchor,
    is_in_ignored_region,
)
from mcu_det.networks.blocks import (
    Tensor,
    add_global_average_pool,
    add_pointwise_conv,
    add_prediction_conv,
    add_separable_conv,
    upsample_to_match,
)
from mcu_det.networks.detector import Detector, GroundTruth, NamedTensors
from mcu_det.networks.geometry import compute_area, compute_giou, compute_iou, gather_rows
from mcu_det.networks.network_config import NetworkConfig
from mcu_det.networks.shufflenet import build_shufflenet

BIN_COUNT = 5  # per axis; the paper uses 7x7 bins of 5 channels
CHANNELS_PER_BIN = 8
ANCHORS_PER_CELL = 6
PRIOR_LOGIT = -math.log(99)

MAX_CANDIDATES, MAX_PROPOSALS, PROPOSAL_IOU = 128, 48, 0.7
HARD_EXAMPLE_COUNT = 24  # per image, only the proposals with the highest loss train the subnet
MIN_REGRESSION_IOU = 0.4
BOX_LOSS_WEIGHT = 2.0


class ThunderNet(Detector):
    def __init__(self, config: NetworkConfig, box_sizes: NDArray[np.float32]) -> None:
        super().__init__(config, box_sizes)
        self.anchor_sizes = anchors.fit_anchors(box_sizes, [16], ANCHORS_PER_CELL)[0]
        self.grid = AnchorGrid(self.network.outputs[:1], [self.anchor_sizes], config.input_size)
        self.hidden_layer = layers.Dense(config.scale_channels(96), "relu6", name="rcnn_hidden")
        self.hidden_layer.build(self.network.outputs[2].shape)
        initializer = keras.initializers.RandomNormal(stddev=0.01)
        self.output_layer = layers.Dense(4 + config.class_count, kernel_initializer=initializer, name="rcnn_out")
        self.output_layer.build((None, self.hidden_layer.units))
        self.output_layer.bias.assign(np.array([0.0] * 4 + [PRIOR_LOGIT / 2] * config.class_count, np.float32))

    def build_network(self, image: Tensor) -> list[Tensor]:
        config, scale_channels = self.config, self.config.scale_channels
        *_, c4, c5 = build_shufflenet(image, config, kernel_sizes=(5, 5, 5))
        # Replaces SNet49's 512-channel last layer. The layer names match CenterNet's, so the weights transfer.
        c5 = add_pointwise_conv(c5, scale_channels(96), "p5_in")
        c5 = add_separable_conv(c5, scale_channels(96), 5, "p5_a")
        c5 = add_separable_conv(c5, scale_channels(96), 5, "p5_b")
        features = self._build_context_enhancement(c4, c5, BIN_COUNT**2 * scale_channels(CHANNELS_PER_BIN))
        rpn = add_separable_conv(features, scale_channels(128), 5, "rpn")
        scores = add_prediction_conv(rpn, [PRIOR_LOGIT] * ANCHORS_PER_CELL, "rpn_scores")
        box_deltas = add_prediction_conv(rpn, [0.0] * 4 * ANCHORS_PER_CELL, "rpn_boxes")
        if "sam" not in config.omitted_modules:
            attention = layers.Activation("sigmoid")(add_pointwise_conv(rpn, features.shape[-1], "sam", relu=False))
            features = layers.Multiply()([features, attention])
        return [scores, box_deltas, features]

    def _build_context_enhancement(self, c4: Tensor, c5: Tensor, channels: int) -> Tensor:
        """Build the CEM, or only its C4 branch if it is omitted. The global branch is added before upsampling."""
        features = add_pointwise_conv(c4, channels, "cem_c4", relu=False)
        if "cem" not in self.config.omitted_modules:
            global_context = layers.Conv2D(channels, 1, name="cem_global")(add_global_average_pool(c5))
            context = layers.Add()([add_pointwise_conv(c5, channels, "cem_c5", relu=False), global_context])
            features = layers.Add()([features, upsample_to_match(context, c4)])
        return layers.ReLU(ACTIVATION_LIMIT)(features)

    def describe_head(self) -> dict[str, Any]:
        def quantize_layer(layer: layers.Dense, output_scale: float) -> QuantizedDense:
            kernel, bias = layer.get_weights()
            return QuantizedDense.from_float(kernel.astype(np.float64), bias.astype(np.float64), output_scale)

        return {
            "type": "thundernet",
            "anchors": self.anchor_sizes.astype(float).round(1).tolist(),
            "scales": BOX_DELTA_SCALES,
            "max_candidates": MAX_CANDIDATES,
            "proposals": MAX_PROPOSALS,
            "proposal_iou": PROPOSAL_IOU,
            "bins": BIN_COUNT,
            "hidden": quantize_layer(self.hidden_layer, ACTIVATION_SCALE),
            "output": quantize_layer(self.output_layer, OUTPUT_SCALE),
        }

    def get_class_biases(self) -> dict[str, NDArray[np.int64]]:
        return {"rcnn_out/bias": np.array([-1] * 4 + list(range(self.config.class_count)))}

    def find_unmatched_boxes(self, box_sizes: NDArray[np.float32]) -> NDArray[np.bool_]:
        return anchors.find_unmatched_boxes(box_sizes, self.anchor_sizes)

    def compute_detection_loss(self, outputs: list[Tensor], ground_truth: GroundTruth, weights: NamedTensors) -> Tensor:
        logits, boxes = flatten_per_anchor(outputs[:1], 1), self.grid.decode_boxes(outputs[1:2])
        class_agnostic_truth = ground_truth._replace(labels=jnp.minimum(ground_truth.labels, 0))
        rpn_loss = self.grid.compute_loss(
            jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1), boxes, class_agnostic_truth
        )
        proposals = self._select_proposals(lax.stop_gradient(logits[..., 0]), lax.stop_gradient(boxes))
        return rpn_loss + self._compute_subnet_loss(outputs[2], proposals, ground_truth, weights)

    def refine_proposals(self, features: Tensor, proposals: Tensor, weights: NamedTensors) -> tuple[Tensor, Tensor]:
        """Run the second stage, and return the refined box and the class logits of each of `proposals`."""
        pooled = apply_ps_roi_align(features, proposals, self.config.input_size)
        hidden = nn.relu6(pooled @ weights["rcnn_hidden/kernel"] + weights["rcnn_hidden/bias"])
        predictions = hidden @ weights["rcnn_out/kernel"] + weights["rcnn_out/bias"]
        sizes = proposals[..., 2:] - proposals[..., :2]
        boxes = decode_box_deltas(
            predictions[..., :4] / np.array(SUBNET_DELTA_SCALES, np.float32), proposals[..., :2] + sizes / 2, sizes
        )
        return boxes, predictions[..., 4:]

    def _select_proposals(self, logits: Tensor, boxes: Tensor) -> Tensor:
        """Apply Fast NMS, which has static shapes: any higher-scoring box can suppress, even a suppressed one."""
        candidate_count = min(MAX_CANDIDATES, logits.shape[1])
        candidates = jnp.clip(
            gather_rows(boxes, lax.top_k(logits, candidate_count)[1]),
            0.0,
            np.array(self.config.input_size * 2, np.float32),
        )
        pairwise_iou = compute_iou(candidates[:, :, None], candidates[:, None]) * np.tri(
            candidate_count, k=-1, dtype=np.float32
        )
        is_suppressed = (jnp.max(pairwise_iou, axis=-1) > PROPOSAL_IOU) | (compute_area(candidates) < 1)
        sort_keys = -jnp.astype(is_suppressed, "float32") * candidate_count - np.arange(
            candidate_count, dtype=np.float32
        )
        return gather_rows(candidates, lax.top_k(sort_keys, min(MAX_PROPOSALS, candidate_count))[1])

    def _compute_subnet_loss(
        self, features: Tensor, proposals: Tensor, ground_truth: GroundTruth, weights: NamedTensors
    ) -> Tensor:
        boxes, logits = self.refine_proposals(features, proposals, weights)
        ious = compute_iou(proposals[:, :, None], ground_truth.boxes[:, None]) * jnp.astype(
            ground_truth.is_object[:, None], "float32"
        )
        matched_indices, is_matched = jnp.argmax(ious, axis=-1), jnp.max(ious, axis=-1) > MIN_REGRESSION_IOU
        matched_boxes = gather_rows(ground_truth.boxes, matched_indices)
        regression_mask = jnp.astype(is_matched, "float32")

        # The target score is linear in the refined box's IoU and 0.5 at IoU 0.5, so scores rank boxes by IoU.
        quality = regression_mask * jnp.clip(
            2.5 * compute_iou(lax.stop_gradient(boxes), matched_boxes) - 0.75, 0.0, 1.0
        )
        targets = quality[..., None] * gather_rows(
            nn.one_hot(jnp.maximum(ground_truth.labels, 0), self.config.class_count), matched_indices
        )
        score_loss = jnp.sum(nn.softplus(logits) - targets * logits, axis=-1)
        losses = jnp.where(is_in_ignored_region(proposals, ground_truth) & ~is_matched, 0.0, score_loss)
        losses += BOX_LOSS_WEIGHT * regression_mask * (1 - compute_giou(boxes, matched_boxes))
        loss_weights = ground_truth.gather_loss_weights(matched_indices, is_matched)
        hard_example_losses = lax.top_k(loss_weights * losses, min(HARD_EXAMPLE_COUNT, losses.shape[1]))[0]
        return jnp.sum(hard_example_losses) / jnp.maximum(jnp.sum(loss_weights * regression_mask), 8.0)


def apply_ps_roi_align(features: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Apply PSRoIAlign: each bin averages bilinear samples of its own channels. Return [batch, boxes, channels]."""
    _, rows, columns, channels = features.shape
    sample_count = BIN_COUNT * SAMPLES_PER_BIN
    fractions = (np.arange(sample_count, dtype=np.float32).reshape(BIN_COUNT, SAMPLES_PER_BIN) + 0.5) / sample_count

    def compute_bilinear_weights(low: Tensor, high: Tensor, cell_count: int, pixel_count: int) -> Tensor:
        samples = low[..., None, None] + (high - low)[..., None, None] * fractions
        positions = jnp.clip(samples * (cell_count / pixel_count) - 0.5, 0, cell_count - 1)
        return jnp.mean(nn.relu(1 - jnp.abs(positions[..., None] - np.arange(cell_count, dtype=np.float32))), axis=-2)

    x1, y1, x2, y2 = jnp.unstack(boxes, axis=-1)
    binned = jnp.reshape(features, (-1, rows, columns, BIN_COUNT, channels // BIN_COUNT))
    strips = jnp.einsum("bnih,bhwic->bniwc", compute_bilinear_weights(y1, y2, rows, size[1]), binned)
    strips = jnp.reshape(strips, (-1, boxes.shape[1] * BIN_COUNT, columns, BIN_COUNT, channels // BIN_COUNT**2))
    column_weights = jnp.repeat(
        jnp.transpose(compute_bilinear_weights(x1, x2, columns, size[0]), (0, 1, 3, 2)), BIN_COUNT, axis=1
    )
    return jnp.reshape(jnp.sum(strips * column_weights[..., None], axis=2), (-1, boxes.shape[1], channels))
