"""The order of all graph passes. No other module runs a sequence of passes.

    float source --canonicalize_imported_graph--> --optimize_float_graph--> quantizer --+
    int8 .tflite -----------------------------------------------------------------------+--prepare_int8_graph--> engines

`simplify_graph` is part of both `optimize_float_graph` and `prepare_int8_graph`.
"""

from collections.abc import Callable, Sequence
from functools import partial

from mcu_det.converters.ir.editing import copy_graph, remove_dead_operators, rewrite_operators
from mcu_det.converters.ir.graph import Graph
from mcu_det.converters.operators.registry import check_operators
from mcu_det.converters.passes.common.dead_channels import remove_dead_channels
from mcu_det.converters.passes.common.depthwise import restore_depthwise
from mcu_det.converters.passes.common.dilation import restore_dilation
from mcu_det.converters.passes.common.identities import remove_identities
from mcu_det.converters.passes.common.matrix_products import normalize_matrix_products
from mcu_det.converters.passes.common.operands import add_missing_biases, normalize_operands
from mcu_det.converters.passes.common.padding import fold_padding
from mcu_det.converters.passes.common.shapes import resolve_shapes
from mcu_det.converters.passes.common.shuffles import fold_shuffles, merge_channel_slices
from mcu_det.converters.passes.common.upsampling import restore_upsampling
from mcu_det.converters.passes.float.activation_functions import match_activation_functions
from mcu_det.converters.passes.float.fusion import fuse_affine_operators
from mcu_det.converters.passes.float.layout import remove_transposes
from mcu_det.converters.passes.float.legalization import legalize_float_operators
from mcu_det.converters.passes.int8 import kernel_limits, library_versions, litert_gaps
from mcu_det.converters.passes.int8.constant_channels import fold_constant_channels
from mcu_det.converters.passes.int8.float_fallbacks import (
    check_float_divisions,
    insert_float_fallback,
    saturate_float_fallbacks,
)
from mcu_det.converters.passes.int8.high_ranks import lower_rank
from mcu_det.converters.passes.int8.io_conversions import strip_io_conversions
from mcu_det.converters.passes.int8.legalization import legalize_int8_operators
from mcu_det.converters.passes.int8.sums import legalize_sums
from mcu_det.converters.passes.validation.int8_scheme import check_io_tensors, check_quantization_scheme

type GraphPass = Callable[[Graph], object]
"""Modifies or validates a graph in place. A return value is ignored."""

_IMPORT_PASSES: tuple[GraphPass, ...] = (add_missing_biases, resolve_shapes, normalize_operands, remove_identities)

_SIMPLIFY_PASSES: tuple[GraphPass, ...] = (
    remove_dead_operators,
    restore_dilation,  # before shape inference, which does not cover SPACE_TO_BATCH_ND
    add_missing_biases,
    resolve_shapes,  # every later pass relies on shapes and options being valid
    normalize_operands,
    restore_depthwise,
    normalize_matrix_products,
    legalize_int8_operators,
    remove_identities,
    fold_padding,
    partial(remove_dead_channels, fold_constant_channels=fold_constant_channels),
    fold_shuffles,
    remove_identities,
)

_FLOAT_PASSES: tuple[GraphPass, ...] = (
    legalize_float_operators,
    remove_transposes,
    remove_identities,
    fuse_affine_operators,  # so that each decomposed activation function starts at a convolution's output
    match_activation_functions,
    remove_identities,
    fuse_affine_operators,  # fuses the matched functions
)

# These rewrite one operator at a time, each over the whole graph before the next starts.
_CMSIS_NN_REWRITES = (
    library_versions.crop_transposed_convolution,
    library_versions.gather_half_pixel_resize,
    kernel_limits.unfuse_activation,
    kernel_limits.requantize_concatenation_inputs,
    kernel_limits.split_wide_concatenation,
    lower_rank,
    library_versions.expand_padding_rank,
    kernel_limits.merge_row_broadcast_axes,
    library_versions.expand_vector_operands,  # after the two passes that merge axes
    insert_float_fallback,
)

_INT8_PASSES: tuple[GraphPass, ...] = (
    restore_upsampling,
    merge_channel_slices,
    legalize_sums,
    strip_io_conversions,
    *(partial(rewrite_operators, rewrite=rewrite) for rewrite in _CMSIS_NN_REWRITES),
    saturate_float_fallbacks,
    remove_identities,
    check_operators,
    check_float_divisions,
    check_io_tensors,
)


def canonicalize_imported_graph(graph: Graph) -> None:
    """Resolve the shapes and normalize the operands of the imported float `graph`, in place."""
    _run_passes(graph, _IMPORT_PASSES)


def simplify_graph(graph: Graph) -> Graph:
    """Return a simplified copy of `graph`: bit-exact if it is int8, equal up to rounding if it is float."""
    return _run_passes(copy_graph(graph), _SIMPLIFY_PASSES)


def optimize_float_graph(graph: Graph) -> Graph:
    """Return a copy of the float `graph` that is ready for quantization, with the same input and output shapes."""
    return simplify_graph(_run_passes(simplify_graph(graph), _FLOAT_PASSES))


def prepare_int8_graph(graph: Graph) -> Graph:
    """Return an equivalent of the int8 `graph` that both engines can run, or raise InputError."""
    check_quantization_scheme(graph)
    return _run_passes(simplify_graph(graph), _INT8_PASSES)


def prepare_source_for_litert(graph: Graph, emulates_rejected_operators: bool) -> Graph:
    """Return a copy of the int8 `graph` with the input and outputs that `prepare_int8_graph` gives it.

    Only operators for which LiteRT has no kernel, or no defined result, are changed.
    """
    rewrites = [
        litert_gaps.emulate_faulty_kernel,
        *[litert_gaps.emulate_rejected_operator] * emulates_rejected_operators,
    ]
    passes: tuple[GraphPass, ...] = (
        remove_dead_operators,
        add_missing_biases,
        legalize_sums,
        strip_io_conversions,
        *(partial(rewrite_operators, rewrite=rewrite) for rewrite in rewrites),
        saturate_float_fallbacks,
    )
    return _run_passes(copy_graph(graph), passes)


def _run_passes(graph: Graph, passes: Sequence[GraphPass]) -> Graph:
    for run_pass in passes:
        run_pass(graph)
    return graph
