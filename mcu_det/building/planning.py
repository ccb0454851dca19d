"""Code generation for one or more models that share a board's memories.

Each model is first compiled as if it were alone. If together they exceed ITCM or DTCM, each gets a share of that memory
in proportion to what it used, and is compiled again within it.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mcu_det.boards import KIB, Board
from mcu_det.building.placement import MemoryPlacement, ModelSections, align_to_cache_line, place_models
from mcu_det.converters.backends.compiled.engine import CompiledModel, compile_graph
from mcu_det.converters.backends.tflm.engine import ProjectLayout, TflmModel, generate_tflm_sources
from mcu_det.converters.ir.graph import Graph
from mcu_det.converters.tflite_file.writer import compute_graph_digest
from mcu_det.support.result_cache import load_or_compute

_DRIVER_ITCM_BYTES = 6 * KIB  # the generated C that is hot code in addition to the kernels


def _compile_within_limits(
    graph: Graph, name: str, board: Board, itcm_bytes: int, dtcm_bytes: int, shared_arena: str | None
) -> CompiledModel:
    hot_kernel_bytes = max(0, min(board.target.hot_kernel_bytes, itcm_bytes - _DRIVER_ITCM_BYTES))
    weight_ram_bytes = board.get_capacity("OCRAM") + board.get_capacity("SDRAM")
    options: dict[str, Any] = {
        "target": replace(board.target, hot_kernel_bytes=hot_kernel_bytes),
        "fast_bytes": dtcm_bytes - dtcm_bytes % board.target.cache_line_bytes,
        "weight_ram_bytes": weight_ram_bytes if board.has_flash_wait_states else sys.maxsize,
        "shared_arena": shared_arena,
    }
    graph_digest = compute_graph_digest(replace(graph, metadata={}))  # the code does not depend on the description
    return load_or_compute(
        ["compiled model", graph_digest, name, options, np.__version__], lambda: compile_graph(graph, name, **options)
    )


def get_shared_arena_name(first_model_name: str) -> str:
    return f"{first_model_name}_shared_arena"


def compile_together(
    graphs: Mapping[str, Graph], board: Board, shared_arena: str | None = None
) -> dict[str, CompiledModel]:
    """Compile `graphs`, by symbol prefix, so that together they fit the TCMs of `board`."""
    # A core runs all code from flash, so only the target's own limit on the code size applies.
    limits = (board.get_capacity("ITCM") if board.has_memory_map else sys.maxsize, board.fast_bytes)
    models = {name: _compile_within_limits(graph, name, board, *limits, shared_arena) for name, graph in graphs.items()}
    itcm_shares = _divide_memory(limits[0], [code.hot_code_bytes for code in models.values()], board)
    dtcm_shares = _divide_memory(limits[1], [0 if shared_arena else code.fast_bytes for code in models.values()], board)
    for name, itcm_bytes, dtcm_bytes in zip(graphs, itcm_shares, dtcm_shares, strict=True):
        if (itcm_bytes, dtcm_bytes) != limits:
            models[name] = _compile_within_limits(graphs[name], name, board, itcm_bytes, dtcm_bytes, shared_arena)
    return models


def plan_compiled_models(
    graphs: Mapping[str, Graph], board: Board, shared_arena: str | None = None
) -> dict[str, tuple[CompiledModel, MemoryPlacement]]:
    """Compile and place `graphs`, by symbol prefix. The caller must check `fits` on a placement."""
    models = compile_together(graphs, board, shared_arena)
    placements = place_models(board, list(map(get_sections, models.values())), shares_arena=bool(shared_arena))
    return dict(zip(models, zip(models.values(), placements, strict=True), strict=True))


def plan_tflm_models(
    graphs: Mapping[str, Graph],
    board: Board,
    shared_arena: str | None = None,
    layouts: Mapping[str, ProjectLayout] | None = None,
) -> dict[str, tuple[TflmModel, MemoryPlacement]]:
    """Generate and place the TFLite Micro sources of `graphs`. The caller must check `fits` on a placement."""
    models = {
        name: generate_tflm_sources(graph, name, (layouts or {}).get(name, "plain"), shared_arena)
        for name, graph in graphs.items()
    }
    placements = place_models(board, list(map(get_sections, models.values())), shares_arena=bool(shared_arena))
    return dict(zip(models, zip(models.values(), placements, strict=True), strict=True))


def get_sections(code: CompiledModel | TflmModel) -> ModelSections:
    if isinstance(code, CompiledModel):
        return ModelSections(
            code.hot_code_bytes, code.fast_bytes, code.bulk_bytes, code.weight_section_sizes, code.flash_bytes
        )
    # The arena and the model array are contiguous, so neither can span two memories.
    if code.shared_arena_bytes:
        return ModelSections(0, code.shared_arena_bytes, 0, [code.weight_bytes], code.flash_bytes, code.arena_bytes)
    return ModelSections(0, code.arena_bytes, 0, [code.weight_bytes], code.flash_bytes)


def _divide_memory(capacity: int, sizes: list[int], board: Board) -> list[int]:
    """Return each model's limit: `capacity` if the `sizes` fit together, else shares in proportion to them."""
    demands = [align_to_cache_line(size, board) for size in sizes]
    total, line_bytes = sum(demands), board.target.cache_line_bytes
    if total <= capacity or len(demands) == 1:
        return [capacity] * len(demands)
    return [capacity * demand // total // line_bytes * line_bytes for demand in demands]
