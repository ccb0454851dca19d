"""Rewrites of operator forms that widely used releases of TFLite Micro and CMSIS-NN compute incorrectly.

Each public function returns the operators that replace `operator`, which belongs to a simplified int8 graph.
"""

from dataclasses import replace

import numpy as np

from mcu_det.converters.ir.editing import (
    create_activation_like,
    create_int32_constant,
    create_reshape,
    has_same_quantization,
)
from mcu_det.converters.ir.graph import Operator, Padding
from mcu_det.converters.ir.integer_math import divide_up
from mcu_det.converters.operators.convolution import is_reversed_convolution
from mcu_det.converters.operators.resize import compute_nearest_indices
from mcu_det.converters.passes.int8.high_ranks import reshape_operands


def crop_transposed_convolution(operator: Operator) -> list[Operator]:
    """Replace SAME padding of a TRANSPOSE_CONV with VALID padding and a SLICE, if `top padding % stride_h` is not 0.

    Before commit 4a8f5b5d, CMSIS-NN's `arm_transpose_conv_s8` misaligns its output rows in that case.
    """
    if operator.kind != "TRANSPOSE_CONV" or operator.options.get("padding", Padding.SAME) != Padding.SAME:
        return [operator]
    (_, weights, source, *bias), target = operator.inputs, operator.output
    full_shape, begin = list(target.shape), [0] * 4
    for axis, stride in ((1, operator.options["stride_h"]), (2, operator.options["stride_w"])):
        if divide_up(target.shape[axis], stride) != source.shape[axis]:
            return [operator]
        full_shape[axis] = (source.shape[axis] - 1) * stride + max(weights.shape[axis], stride)
        begin[axis] = max((source.shape[axis] - 1) * stride + weights.shape[axis] - target.shape[axis], 0) // 2
    if begin[1] % operator.options["stride_h"] == 0 or is_reversed_convolution(operator):
        return [operator]
    uncropped = create_activation_like(target, "uncropped", full_shape)
    inputs = [create_int32_constant("shape", full_shape), weights, source, *bias]
    bounds = [create_int32_constant("begin", begin), create_int32_constant("size", target.shape)]
    return [
        Operator(operator.kind, inputs, [uncropped], operator.options | {"padding": Padding.VALID}),
        Operator("SLICE", [uncropped, *bounds], [target]),
    ]


def expand_vector_operands(operator: Operator) -> list[Operator]:
    """Reshape the tensors of rank 1 of a MAXIMUM or MINIMUM to one row, which CMSIS-NN would read as scalars."""
    shapes = [tensor.shape for tensor in (*operator.inputs, *operator.outputs)]
    row_shapes = [(1, *shape) if len(shape) == 1 and shape[0] > 1 else shape for shape in shapes]
    if operator.kind not in ("MAXIMUM", "MINIMUM") or row_shapes == shapes:
        return [operator]
    return reshape_operands(operator, row_shapes[:-1], row_shapes[-1])


def expand_padding_rank(operator: Operator) -> list[Operator]:
    """Reshape the input of a PAD or PADV2 to rank 4, which the CMSIS-NN kernel in Zephyr 4.4 assumes."""
    if operator.kind not in ("PAD", "PADV2") or operator.inputs[1].data is None or len(operator.output.shape) >= 4:
        return [operator]
    (source, paddings, *value), target = operator.inputs, operator.output
    new_axes = (1,) * (4 - len(target.shape))
    view, padded = (create_activation_like(tensor, "view", new_axes + tensor.shape) for tensor in (source, target))
    paddings = create_int32_constant("paddings", [[0, 0]] * len(new_axes) + paddings.values.tolist())
    return [
        create_reshape(source, view),
        Operator(operator.kind, [view, paddings, *value], [padded], operator.options),
        create_reshape(padded, target),
    ]


def gather_half_pixel_resize(operator: Operator) -> list[Operator]:
    """Replace RESIZE_NEAREST_NEIGHBOR with a GATHER of rows and one of columns, if `half_pixel_centers` has an effect.

    The kernel in NXP's SDK and in Zephyr 4.1 ignores that option.
    """
    if operator.kind != "RESIZE_NEAREST_NEIGHBOR" or not operator.options.get("half_pixel_centers"):
        return [operator]
    source, target = operator.inputs[0], operator.output
    without_option = replace(operator, options=operator.options | {"half_pixel_centers": False})
    indices = {axis: compute_nearest_indices(operator, axis) for axis in (1, 2)}
    has_effect = any(np.any(indices[axis] != compute_nearest_indices(without_option, axis)) for axis in indices)
    if not has_effect or operator.inputs[1].data is None or not has_same_quantization(source, target):
        return [operator]
    rows = create_activation_like(target, "rows", (*target.shape[:2], *source.shape[2:]))
    return [
        Operator("GATHER", [tensor, create_int32_constant("indices", indices[axis])], [result], {"axis": axis})
        for axis, tensor, result in ((1, source, rows), (2, rows, target))
    ]
