"""Generation of `detect/`: the static C headers that a model needs, and one source file with its constants."""

from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import numpy as np

from mcu_det.converters.backends.c_source.formatting import check_symbol_prefix, render_template
from mcu_det.converters.backends.detect.resize_kernels import InputEncoding, assemble_halving_kernels
from mcu_det.converters.detection.decoding import Decoder, dequantize_tensor
from mcu_det.converters.detection.description import Description, is_image_shape
from mcu_det.converters.detection.heads.candidates import SearchMethod
from mcu_det.converters.detection.heads.iou import to_fixed_iou
from mcu_det.converters.detection.heads.levels import (
    DecodeLevel,
    ElementwiseFunction,
    Float64Array,
    Int64Array,
    OutputField,
    compute_exp,
    to_fixed_factor,
    to_fixed_score,
    to_subpixels,
)
from mcu_det.converters.detection.heads.second_stage import DenseLayer, SecondStage
from mcu_det.converters.ir.graph import Graph, Tensor

INT8_VALUES = np.arange(-128, 128)
RESIZE_WORKSPACE_BYTES = 4096
CANDIDATE_BYTES = 16

_RESIZE_HEADERS = ["compiler", "pixels", "placement", "resize"]
_SEARCH_HEADERS: dict[SearchMethod, list[str]] = {
    "best_class": ["search_best_class"],
    "softmax": ["search_softmax"],
    "class_softmax": ["search_class_softmax"],
    "peaks": ["flood", "search_peaks"],
    "regions": ["flood", "search_regions"],
}


@dataclass
class _ConstantTables:
    """The deduplicated constant arrays of the generated source. Each `add_*` method returns the array's C name."""

    outputs: list[Tensor]
    arrays: dict[tuple[str, bytes], tuple[str, str, Int64Array]] = field(default_factory=dict)

    def add_table(self, prefix: str, c_type: str, values: Int64Array) -> str:
        entry = (f"{prefix}_{len(self.arrays)}", c_type, values)
        return self.arrays.setdefault((prefix, values.tobytes()), entry)[0]

    def add_score_table(self, source: OutputField, function: ElementwiseFunction) -> str:
        return self.add_table("scores", "uint16_t", to_fixed_score(function(self.dequantize_int8_range(source))))

    def add_exp_table(self, logits: OutputField) -> str:
        """Add the softmax table: entry d is the exponential of a logit d quantization steps below the maximum."""
        return self.add_table("exponentials", "uint16_t", self.compute_exponentials(logits))

    def compute_exponentials(self, logits: OutputField) -> Int64Array:
        return to_fixed_score(compute_exp(-np.arange(256, dtype=np.float64) * self.outputs[logits.output_index].scale))

    def add_factor_table(self, source: OutputField, function: ElementwiseFunction) -> str:
        """Add the factors of a box term or, if `source` holds the logits of bins, their softmax table."""
        if source.width > 1:
            return self.add_table("bin_exponentials", "int32_t", self.compute_exponentials(source))
        return self.add_table("factors", "int32_t", to_fixed_factor(function(self.dequantize_int8_range(source))))

    def dequantize_int8_range(self, source: OutputField) -> Float64Array:
        return dequantize_tensor(INT8_VALUES, self.outputs[source.output_index])


def generate_detect_sources(graph: Graph, description: Description, name: str) -> dict[str, str]:
    """Return the text of each file by name. Only `<name>_detect.c` is compiled; it includes the engine's `<name>.h`."""
    check_symbol_prefix(name)
    context: dict[str, Any] = {"name": name, "description": description, "head": description.head, "input": None}
    headers = []
    if is_image_shape(graph.inputs[0].shape):
        table = description.input.build_pixel_table(graph.inputs[0])
        is_table_shared = bool((table == table[:, :1]).all())
        is_offset_only = is_table_shared and np.array_equal(table[:, 0], INT8_VALUES)
        table_count = 0 if is_offset_only else 1 if is_table_shared else table.shape[1]
        encoding = InputEncoding(graph.inputs[0].shape[3] == 1, description.input.color == "bgr", table_count)
        context |= {
            "input": graph.inputs[0],
            "pixel_table": table.T[:table_count] if table_count else None,
            "halving_kernels": assemble_halving_kernels(encoding),
        }
        headers += _RESIZE_HEADERS
    if head := description.head:
        decoder, tables = Decoder.from_graph(description, graph), _ConstantTables(graph.outputs)
        levels = [_build_level_context(level, head.search_method, tables) for level in decoder.levels]
        stage = decoder.second_stage
        stage_tables = stage and _add_second_stage_tables(stage, tables)
        context |= {
            "levels": levels,
            "stage": stage,
            "stage_tables": stage_tables,
            "tables": list(tables.arrays.values()),
            "to_fixed_iou": to_fixed_iou,
        }
        headers += ["second_stage"] * bool(stage)
        headers += [
            "candidates",
            "level",
            *_SEARCH_HEADERS[head.search_method],
            *["still"] * (len(description.labels) == 1),
        ]
    source_directory = resources.files("mcu_det.firmware") / "detect"
    files = {
        file: (source_directory / file).read_text("utf-8")
        for file in ["mcu_det.h", *(f"mcu_det_{header}.h" for header in headers)]
    }
    for suffix in ("h", "c"):
        files[f"{name}_detect.{suffix}"] = render_template(
            "mcu_det.converters.backends.detect", f"detect.{suffix}.j2", **context
        )
    return files


def compute_workspace_bytes(description: Description) -> int:
    """Return the static RAM of `detect/`, excluding the two bits per cell of heads that use flood fill."""
    max_candidates = description.head.max_candidates if description.head else 0
    return max(RESIZE_WORKSPACE_BYTES, CANDIDATE_BYTES * (max_candidates + 1))


def _build_level_context(level: DecodeLevel, search_method: SearchMethod, tables: _ConstantTables) -> dict[str, Any]:
    is_softmax = search_method in ("softmax", "class_softmax")
    return {
        "scores": level.scores,
        "class_count": level.scores.width - (search_method == "softmax"),
        "bin_count": max((term.field.width for term in level.terms), default=1),
        "score_table": tables.add_exp_table(level.scores)
        if is_softmax
        else tables.add_score_table(level.scores, level.score_function),
        "objectness": level.objectness,
        "objectness_table": level.objectness and tables.add_score_table(level.objectness, level.objectness_function),
        "terms": [
            (term.field, tables.add_factor_table(term.field, term.function), to_subpixels(term.scale_pixels))
            for term in level.terms
        ],
        "uses_corners": level.uses_corners,
        "priors": level.priors is not None and tables.add_table("priors", "int16_t", to_subpixels(level.priors)),
    }


def _add_second_stage_tables(stage: SecondStage, tables: _ConstantTables) -> dict[str, str]:
    """Add the arrays of `stage` to `tables`, and return a C initializer per member of the `second_stage` struct."""

    def add_dense_tables(layer: DenseLayer) -> str:
        weights = tables.add_table("weights", "int8_t", layer.weights)
        biases = tables.add_table("biases", "int32_t", layer.biases)
        multipliers = tables.add_table("multipliers", "int32_t", layer.multipliers)
        return f"{{{weights}, {biases}, {multipliers}}}"

    fixed_features = stage.to_fixed_features(tables.dequantize_int8_range(stage.features))
    return {
        "feature_table": tables.add_table("features", "uint16_t", fixed_features),
        "hidden_layer": add_dense_tables(stage.hidden_layer),
        "output_layer": add_dense_tables(stage.output_layer),
        "center_delta_factors": tables.add_table("factors", "int32_t", stage.center_delta_factors),
        "size_delta_factors": tables.add_table("factors", "int32_t", stage.size_delta_factors),
        "score_table": tables.add_table("scores", "uint16_t", stage.score_table),
        "decay_table": tables.add_table("decays", "uint16_t", stage.decay_table),
    }
