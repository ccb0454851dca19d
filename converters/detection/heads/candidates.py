"""Candidate search over a decode level: the host reference for `firmware/detect/mcu_det_search_*.h`."""

import functools
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from mcu_det.converters.detection.heads.iou import is_iou_above, to_fixed_iou
from mcu_det.converters.detection.heads.levels import (
    BIN_FRACTION_BITS,
    FACTOR_BITS,
    SCORE_ONE,
    SUBPIXELS,
    DecodeLevel,
    Float64Array,
    Int64Array,
    ModelGeometry,
    OutputField,
    compute_fixed_exponentials,
    list_cell_coordinates,
    to_fixed_factor,
    to_fixed_score,
    to_subpixels,
)

type SearchMethod = Literal["best_class", "softmax", "class_softmax", "peaks", "regions"]
"""How the scores of a level become candidates: a key of `SEARCH_FUNCTIONS`, and a header in `firmware/detect/`."""
type Candidates = Int64Array
"""Rows of (x1, y1, x2, y2, score, class), with corners in input subpixels and scores in units of 1 / SCORE_ONE."""
SCORE_COLUMN, CLASS_COLUMN = 4, 5
NEIGHBOR_OFFSETS = [
    (row_offset, column_offset)
    for row_offset in (-1, 0, 1)
    for column_offset in (-1, 0, 1)
    if row_offset or column_offset
]


@functools.lru_cache(maxsize=256)
def _compute_item_geometry(level: DecodeLevel, width: int, height: int) -> tuple[Int64Array, Int64Array]:
    """Return the origin (x, y) and the scales of the four terms, in subpixels, of each item of `level`."""
    grid = level.scores
    if level.priors is not None:
        return to_subpixels(level.priors[:, :2]), to_subpixels(level.priors[:, [2, 3] * 2])
    scales = np.tile(to_subpixels(np.array([term.scale_pixels for term in level.terms])), (grid.item_count, 1))
    if not grid.columns:
        return np.zeros((grid.item_count, 2), np.int64), scales
    cells = list_cell_coordinates((grid.rows, grid.columns))
    return (2 * cells + 1) * np.array([width, height]) * SUBPIXELS // (2 * grid.columns, 2 * grid.rows), scales


def _read_term_values(field: OutputField, item_indices: Int64Array, outputs: list[Float64Array]) -> Float64Array:
    """Return each item's value, or for bins sum(i * softmax(logits)[i]), rounded down to BIN_FRACTION_BITS."""
    values = field.read_values(outputs).take(item_indices, axis=0)
    if field.width == 1:
        return values[:, 0]
    exponentials = compute_fixed_exponentials(values)
    fixed_means = ((exponentials @ np.arange(field.width)) << BIN_FRACTION_BITS) // exponentials.sum(axis=1)
    return np.asarray(fixed_means / (1 << BIN_FRACTION_BITS))


def decode_boxes(
    level: DecodeLevel, item_indices: Int64Array, outputs: list[Float64Array], geometry: ModelGeometry
) -> Int64Array:
    """Return the corners, in subpixels and clipped to the input, of the items of `level` at `item_indices`."""
    values = np.array([term.function(_read_term_values(term.field, item_indices, outputs)) for term in level.terms])
    origins, scales = (
        table.take(item_indices, axis=0) for table in _compute_item_geometry(level, geometry.width, geometry.height)
    )
    terms = apply_factors(to_fixed_factor(values).T, scales)
    if level.uses_corners:
        return clip_to_input(terms + np.tile(origins, 2), geometry)
    return clip_to_input(convert_center_to_corners(origins + terms[:, :2], terms[:, 2:]), geometry)


def apply_factors(factors: Int64Array, lengths: Int64Array) -> Int64Array:
    """Multiply `lengths` by `factors`, which have FACTOR_BITS fractional bits, and round half up."""
    return (factors * lengths + (1 << (FACTOR_BITS - 1))) >> FACTOR_BITS


def convert_center_to_corners(centers: Int64Array, sizes: Int64Array) -> Int64Array:
    top_left = centers - (sizes >> 1)
    return np.concatenate([top_left, top_left + sizes], axis=1)


def clip_to_input(boxes: Int64Array, geometry: ModelGeometry) -> Int64Array:
    return np.minimum(np.maximum(boxes, 0), [geometry.width * SUBPIXELS, geometry.height * SUBPIXELS] * 2)


def _filter_by_score(
    level: DecodeLevel,
    outputs: list[Float64Array],
    geometry: ModelGeometry,
    scores: Int64Array,
    classes: Int64Array,
    min_score: int,
) -> Candidates:
    """Return the items whose class score in `scores`, times their objectness if there is one, reaches `min_score`."""
    if level.objectness:
        objectness = to_fixed_score(level.objectness_function(level.objectness.read_values(outputs)[:, 0]))
        scores = scores * objectness // SCORE_ONE
    [item_indices] = (scores >= min_score).nonzero()
    candidates = np.empty((len(item_indices), 6), np.int64)
    if len(item_indices):
        candidates[:, :4] = decode_boxes(level, item_indices, outputs, geometry)
        candidates[:, SCORE_COLUMN], candidates[:, CLASS_COLUMN] = scores[item_indices], classes[item_indices]
    return candidates


def find_best_class_candidates(
    level: DecodeLevel, outputs: list[Float64Array], geometry: ModelGeometry, min_score: int
) -> Candidates:
    """Return one candidate per item, for its top class. The score is multiplied by the objectness, if there is one."""
    values = level.scores.read_values(outputs)
    scores = to_fixed_score(level.score_function(values.max(axis=1)))
    return _filter_by_score(level, outputs, geometry, scores, values.argmax(axis=1), min_score)


def find_class_softmax_candidates(
    level: DecodeLevel, outputs: list[Float64Array], geometry: ModelGeometry, min_score: int
) -> Candidates:
    """Return one candidate per item, for its top class. The score is objectness times a softmax over the classes."""
    logits = level.scores.read_values(outputs)
    scores = SCORE_ONE * SCORE_ONE // compute_fixed_exponentials(logits).sum(axis=1)
    return _filter_by_score(level, outputs, geometry, scores, logits.argmax(axis=1), min_score)


def find_softmax_candidates(
    level: DecodeLevel, outputs: list[Float64Array], geometry: ModelGeometry, min_score: int
) -> Candidates:
    """Return one candidate per item, for its top foreground class. Logit 0 is the background."""
    logits = level.scores.read_values(outputs)
    exponentials = compute_fixed_exponentials(logits)
    scores = exponentials[:, 1:].max(axis=1) * SCORE_ONE // exponentials.sum(axis=1)
    return _filter_by_score(level, outputs, geometry, scores, logits[:, 1:].argmax(axis=1), min_score)


def _flood_fill(mask: NDArray[np.bool_], seed: tuple[int, int]) -> list[tuple[int, int]]:
    """Return the cells of `mask` that are 8-connected to `seed`, and clear them. `mask` must have a False border."""
    mask[seed] = False
    cells = [seed]
    for row, column in cells:
        for row_offset, column_offset in NEIGHBOR_OFFSETS:
            if mask[cell := (row + row_offset, column + column_offset)]:
                mask[cell] = False
                cells.append(cell)
    return cells


def _iterate_class_maps(
    level: DecodeLevel, outputs: list[Float64Array]
) -> Iterator[tuple[int, Float64Array, Int64Array]]:
    """Yield (class index, values, scores) per class, padded with a one-cell border of -inf and 0 respectively."""
    for class_index, values in enumerate(level.scores.read_values(outputs).T):
        grid = values.reshape(-1, level.scores.columns)
        yield (
            class_index,
            np.pad(grid, 1, constant_values=-np.inf),
            np.pad(to_fixed_score(level.score_function(grid)), 1),
        )


def find_local_maxima(
    level: DecodeLevel, outputs: list[Float64Array], geometry: ModelGeometry, min_score: int
) -> Candidates:
    """Return the local maxima of each class's heat map.

    A plateau of connected equal cells counts as one peak, or as none if a higher neighbor suppresses any of its cells.
    """
    cells, columns, window_size = np.arange(level.scores.item_count), level.scores.columns, 2 * level.peak_radius + 1
    boxes = decode_boxes(level, cells, outputs, geometry)
    grid = np.pad(cells.reshape(-1, columns), level.peak_radius, constant_values=-1)
    neighbor_indices = sliding_window_view(grid, (window_size, window_size)).reshape(len(cells), -1)
    can_suppress = (
        is_iou_above(level.peak_iou, boxes[:, None], boxes[neighbor_indices]) if to_fixed_iou(level.peak_iou) else True
    )
    results = []
    # `neighbor_indices` is -1 outside the map, which selects the -inf appended to `center_values` below.
    for class_index, heat_map, scores in _iterate_class_maps(level, outputs):
        center_values = heat_map[1:-1, 1:-1].reshape(-1, 1)
        neighbor_values = np.append(center_values, -np.inf)[neighbor_indices]
        is_suppressed = np.pad(((neighbor_values > center_values) & can_suppress).any(axis=1).reshape(-1, columns), 1)
        has_equal_neighbor = (neighbor_values == center_values).sum(axis=1) > 1
        is_pending = (scores >= min_score) & ~is_suppressed
        for row, column in np.argwhere(is_pending).tolist():
            if not is_pending[row, column]:
                continue
            if has_equal_neighbor[cell := (row - 1) * columns + column - 1]:
                plateau = tuple(np.transpose(_flood_fill(heat_map == heat_map[row, column], (row, column))))
                is_pending[plateau] = False
                if is_suppressed[plateau].any():
                    continue
            results.append((cell, scores[row, column], class_index))
    table = np.array(results, np.int64).reshape(-1, 3)
    return np.hstack([boxes[table[:, 0]], table[:, 1:]])


def find_connected_components(
    level: DecodeLevel, outputs: list[Float64Array], geometry: ModelGeometry, min_score: int
) -> Candidates:
    """Return the bounding box and maximum score of each connected component of cells with at least `min_score`."""
    results = []
    input_extent = np.array([geometry.width, geometry.height] * 2) * SUBPIXELS
    for class_index, _, scores in _iterate_class_maps(level, outputs):
        mask = scores >= min_score
        for row, column in np.argwhere(mask).tolist():
            if mask[row, column]:
                rows, columns = np.transpose(_flood_fill(mask, (row, column)))
                bounds = np.array([columns.min() - 1, rows.min() - 1, columns.max(), rows.max()])
                box = bounds * input_extent // ((level.scores.columns, level.scores.rows) * 2)
                results.append([*box, scores[rows, columns].max(), class_index])
    return np.array(results, np.int64).reshape(-1, 6)


SEARCH_FUNCTIONS: dict[SearchMethod, Callable[[DecodeLevel, list[Float64Array], ModelGeometry, int], Candidates]] = {
    "best_class": find_best_class_candidates,
    "softmax": find_softmax_candidates,
    "class_softmax": find_class_softmax_candidates,
    "peaks": find_local_maxima,
    "regions": find_connected_components,
}
