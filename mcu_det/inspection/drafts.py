"""Draft descriptions from a model alone: the heads that match its shapes, ranked by its outputs on synthetic images."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pydantic

from mcu_det.converters.detection.decoding import Decoder
from mcu_det.converters.detection.description import Description, InputConfig, is_image_shape
from mcu_det.converters.detection.heads.base import Head
from mcu_det.converters.detection.heads.boxes import BoxesHead
from mcu_det.converters.detection.heads.fastestdet import FastestDetHead
from mcu_det.converters.detection.heads.fomo import FomoHead
from mcu_det.converters.detection.heads.levels import ModelGeometry
from mcu_det.converters.detection.heads.proposals import HeadProposal, find_class_counts, propose_heads, reorder_outputs
from mcu_det.converters.detection.heads.ssd import SsdHead
from mcu_det.converters.detection.heads.yolo import YoloHead
from mcu_det.converters.detection.normalizations import (
    IMAGENET,
    RAW_PIXELS,
    SYMMETRIC_RANGE,
    identify_normalization,
    list_normalizations,
)
from mcu_det.converters.detection.probing import ImageOutputs, find_box_layout, run_probes
from mcu_det.converters.errors import InputError
from mcu_det.converters.importers.description_checks import check_head, check_normalization, expects_raw_pixels
from mcu_det.converters.ir.graph import Graph
from mcu_det.converters.passes.validation.score_resolution import list_probability_outputs
from mcu_det.inspection.class_names import COMMON_LABELS, guess_labels
from mcu_det.inspection.model_file import ModelFile

_MAX_MEAN_SCORE = 0.5
"""On an image without objects, a higher mean score means that the head reads the background or a coordinate."""


def list_input_configs(graph: Graph, input_config: InputConfig) -> list[InputConfig]:
    """Return `input_config` with each common normalization that `graph` permits, the most likely first."""
    tensor = graph.inputs[0]
    is_int8 = tensor.dtype == np.int8
    likely = identify_normalization(tensor) if is_int8 else RAW_PIXELS if expects_raw_pixels(graph) else None
    configs = []
    for normalization in sorted(list_normalizations(tensor.shape[3]), key=lambda entry: entry != likely):
        with suppress(InputError):
            check_normalization(graph, config := input_config.with_normalization(normalization))
            configs += [config] if not is_int8 or config.is_range_usable(tensor) else []
    return configs or [input_config]


def draft_descriptions(model_file: ModelFile) -> list[Description]:
    """Return at least one description of `model_file`, the most likely first. It has no head if none matches."""
    graph, known = model_file.graph, model_file.description
    if known.head or not is_image_shape(graph.inputs[0].shape):
        return [known]
    base = known
    if not known.input.has_normalization:
        input_config = InputConfig(color="gray" if graph.inputs[0].shape[3] == 1 else "rgb")
        base = known.model_copy(update={"input": list_input_configs(graph, input_config)[0]})
    geometry = base.build_geometry(graph.inputs[0].shape, [tensor.shape for tensor in graph.outputs])
    proposals = list(_propose_prior_heads(model_file, geometry)) or propose_heads(geometry)
    probes = run_probes(graph, base) if proposals else []
    ranked: list[tuple[tuple[bool, ...], Description]] = []
    for head, class_count in proposals:
        labels = known.labels if len(known.labels) == class_count else guess_labels(class_count)
        if draft := _complete_head(graph, base.model_copy(update={"labels": labels, "head": head}), probes):
            ranked.append((_rank_draft(graph, draft, probes, known.labels), _apply_family_input(graph, draft, known)))
    drafts = [draft for _, draft in sorted(ranked, key=lambda entry: entry[0])]
    return [draft for index, draft in enumerate(drafts) if draft not in drafts[:index]] or [base]


def _apply_family_input(graph: Graph, draft: Description, known: Description) -> Description:
    """Return `draft` with the pre-processing of the best-known network that has its head, where `graph` permits it."""
    match draft.head:
        case BoxesHead(bins=int()):  # NanoDet and PicoDet
            input_config = InputConfig(color="bgr").with_normalization(IMAGENET)
        case BoxesHead(box_format="shifts"):  # YOLOX
            input_config = draft.input.model_copy(update={"color": "bgr", "resize": "letterbox-top-left"})
        case YoloHead(shared_classes=True) | FastestDetHead():  # Yolo-FastestV2 and its successor
            input_config = draft.input.model_copy(update={"color": "bgr"})
        case SsdHead(coding="linear"):  # BlazeFace
            input_config = InputConfig(color="rgb", resize="letterbox", pad=0).with_normalization(SYMMETRIC_RANGE)
        case SsdHead(coding="corners"):  # ST's SSDs
            input_config = draft.input.with_normalization(SYMMETRIC_RANGE)
        case _:
            return draft
    is_permitted = draft.input.color == "rgb" and input_config in list_input_configs(graph, input_config)
    return (
        draft.model_copy(update={"input": input_config})
        if is_permitted and not known.input.has_normalization
        else draft
    )


def _propose_prior_heads(model_file: ModelFile, geometry: ModelGeometry) -> Iterator[HeadProposal]:
    if not model_file.anchor_keys or len(geometry.output_shapes) != 2:
        return
    for order in ([0, 1], [1, 0]):
        for keys in ({}, {"background": False, "scores": "sigmoid"}):
            with suppress(pydantic.ValidationError):
                head = SsdHead.model_validate(model_file.anchor_keys | keys | {"outputs": order})
                yield from (
                    HeadProposal(head, count) for count in find_class_counts(head, reorder_outputs(geometry, order))
                )


def _complete_head(graph: Graph, draft: Description, probes: list[ImageOutputs]) -> Description | None:
    """Return `draft` with the `scores` and box layout that `probes` support, or None if they contradict it."""
    head = draft.head
    if isinstance(head, FomoHead):
        return draft if 0 in list_probability_outputs(graph) else None
    variants: list[dict[str, object]] = [{}]
    if isinstance(head, BoxesHead) and not head.is_relative:
        layout = find_box_layout(head, Decoder.from_graph(draft, graph).geometry, probes)
        variants = [dict(layout)] if layout else [{}, {"units": "fractions"}]
    coding = {"coding": "v5"} if head and head.type == "yolo" else {}
    for keys in variants:
        for score_keys in ({}, {"scores": "probability", **coding}, {"scores": "sigmoid"}):
            with suppress(InputError):
                check_head(graph, candidate := draft.with_head(**keys, **score_keys), probes)
                return candidate
    return None


def _rank_draft(
    graph: Graph, draft: Description, probes: list[ImageOutputs], known_labels: list[str]
) -> tuple[bool, ...]:
    """Return the evidence against `draft`, strongest first, as a sort key."""
    decoder = Decoder.from_graph(draft, graph)
    head: Head = decoder.head
    level = decoder.levels[0]
    if level.objectness:
        scores = level.objectness_function(level.objectness.read_values(probes[0]))
    else:
        scores = level.score_function(level.scores.read_values(probes[0]).max(axis=1))
    is_box_list = isinstance(head, BoxesHead)
    return (
        bool(known_labels) and draft.labels != known_labels,
        bool(head.search_method != "softmax" and scores.mean() > _MAX_MEAN_SCORE),
        not (isinstance(head, BoxesHead) and find_box_layout(head, decoder.geometry, probes)),
        is_box_list and getattr(head, "scores", None) != "probability",
        len(draft.labels) not in COMMON_LABELS,
    )
