"""Lowers operators of rank above 4 to operators on reshaped tensors of rank 4 or less.

With CMSIS-NN, a rank-5 TRANSPOSE writes nothing and a rank-5 PAD writes only part of its output, and both report
success. STRIDED_SLICE rejects rank 5, and the broadcasting kernels abort.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from mcu_det.converters.ir.data_movement import get_slice_ranges
from mcu_det.converters.ir.editing import create_activation_like, create_int32_constant, create_reshape
from mcu_det.converters.ir.graph import Operator, Tensor
from mcu_det.converters.operators.registry import get_spec, is_data_movement_operator

MAX_KERNEL_RANK = 4


def lower_rank(operator: Operator) -> list[Operator]:
    exceeds_max_rank = any(len(tensor.shape) > MAX_KERNEL_RANK for tensor in (*operator.inputs, *operator.outputs))
    adds_axes = operator.options.get("ellipsis_mask") or operator.options.get("new_axis_mask")
    if not exceeds_max_rank and not adds_axes:
        return [operator]
    spec = get_spec(operator.kind)
    if spec.is_broadcasting and spec.is_native:
        return merge_broadcast_axes(operator)
    if operator.kind == "TRANSPOSE" and is_data_movement_operator(operator):
        return _lower_transpose(operator)
    if operator.kind in ("SLICE", "STRIDED_SLICE") and is_data_movement_operator(operator):
        return _lower_slice(operator)
    if spec.is_constant_padding and operator.inputs[1].data is not None:
        return _lower_pad(operator)
    return [operator]


class _OperatorChain:
    """Builds a chain from the first input of `original` to its output, with a RESHAPE before each operator."""

    def __init__(self, original: Operator) -> None:
        self.target, self.current = original.output, original.inputs[0]
        self.operators: list[Operator] = []

    def append_operator(
        self, kind: str, shape: Sequence[int], output_shape: Sequence[int], *operands: Tensor, **options: Any
    ) -> None:
        view = create_activation_like(self.current, "view", shape)
        output = create_activation_like(self.target, f"step{len(self.operators)}", output_shape)
        self.operators += [create_reshape(self.current, view), Operator(kind, [view, *operands], [output], options)]
        self.current = output

    def finish_chain(self) -> list[Operator]:
        return [*self.operators, create_reshape(self.current, self.target)]


def _collapse_around_axis(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _lower_transpose(operator: Operator) -> list[Operator]:
    shape = operator.inputs[0].shape
    permutation = [axis % len(shape) for axis in operator.inputs[1].values.tolist() if shape[axis] > 1]
    # Axes that are adjacent in both the input and the output merge into one block.
    sorted_axes = sorted(permutation)
    blocks = [
        [axis for _, axis in run]
        for _, run in groupby(enumerate(permutation), lambda item: sorted_axes.index(item[1]) - item[0])
    ]
    chain, current_blocks = _OperatorChain(operator), sorted(blocks)

    def count_elements(group: list[list[int]]) -> int:
        return math.prod(shape[axis] for block in group for axis in block)

    if len(blocks) <= MAX_KERNEL_RANK:
        input_shape, output_shape = ([count_elements([block]) for block in order] for order in (current_blocks, blocks))
        chain.append_operator(
            "TRANSPOSE",
            input_shape,
            output_shape,
            create_int32_constant("order", [current_blocks.index(block) for block in blocks]),
        )
        return chain.finish_chain()
    # Too many blocks for one TRANSPOSE: move them into position one at a time, each with a rank-4 TRANSPOSE.
    for target_index, block in enumerate(blocks):
        if (current_index := current_blocks.index(block)) != target_index:
            leading_size, skipped_size, block_size, trailing_size = map(
                count_elements,
                (
                    current_blocks[:target_index],
                    current_blocks[target_index:current_index],
                    [block],
                    current_blocks[current_index + 1 :],
                ),
            )
            chain.append_operator(
                "TRANSPOSE",
                (leading_size, skipped_size, block_size, trailing_size),
                (leading_size, block_size, skipped_size, trailing_size),
                create_int32_constant("order", [0, 2, 1, 3]),
            )
            current_blocks.insert(target_index, current_blocks.pop(current_index))
    return chain.finish_chain()


def _lower_slice(operator: Operator) -> list[Operator]:
    chain, shape = _OperatorChain(operator), list(operator.inputs[0].shape)
    for axis, index_range in enumerate(get_slice_ranges(operator)):
        if index_range != range(shape[axis]):
            outer_size, axis_size, inner_size = _collapse_around_axis(shape, axis)
            # A negative `end` counts from the end of the axis, so "before index 0" is -axis_size - 1.
            end = index_range.stop if index_range.stop >= 0 else -axis_size - 1
            bounds = {
                "begin": [0, index_range.start, 0],
                "end": [outer_size, end, inner_size],
                "strides": [1, index_range.step, 1],
            }
            operands = [create_int32_constant(name, values) for name, values in bounds.items()]
            chain.append_operator(
                "STRIDED_SLICE",
                (outer_size, axis_size, inner_size),
                (outer_size, len(index_range), inner_size),
                *operands,
            )
            shape[axis] = len(index_range)
    return chain.finish_chain()


def _lower_pad(operator: Operator) -> list[Operator]:
    chain, shape = _OperatorChain(operator), list(operator.inputs[0].shape)
    for axis, amounts in enumerate(operator.inputs[1].values.tolist()):
        if any(amounts):
            outer_size, axis_size, inner_size = _collapse_around_axis(shape, axis)
            shape[axis] += sum(amounts)
            paddings = create_int32_constant("paddings", [[0, 0], amounts, [0, 0]])
            chain.append_operator(
                operator.kind,
                (outer_size, axis_size, inner_size),
                (outer_size, shape[axis], inner_size),
                paddings,
                *operator.inputs[2:],
            )
    return chain.finish_chain()


def merge_broadcast_axes(operator: Operator) -> list[Operator]:
    """Merge adjacent axes of the binary `operator` along which the same operands are broadcast."""
    target = operator.output
    shapes = [(1,) * (len(target.shape) - len(tensor.shape)) + tensor.shape for tensor in (*operator.inputs, target)]
    axes = [axis for axis, axis_size in enumerate(target.shape) if axis_size > 1]
    groups = [list(run) for _, run in groupby(axes, lambda axis: [shape[axis] == 1 for shape in shapes])]
    if len(groups) > MAX_KERNEL_RANK:
        return [operator]
    *input_shapes, output_shape = (
        [math.prod(shape[axis] for axis in group) for group in groups] or [1] for shape in shapes
    )
    return reshape_operands(operator, input_shapes, output_shape)


def reshape_operands(
    operator: Operator, input_shapes: Sequence[Sequence[int]], output_shape: Sequence[int]
) -> list[Operator]:
    """Return operators that apply the elementwise `operator` to views of its tensors with these shapes."""
    target = operator.output
    operators, operands = [], []
    for tensor, shape in zip(operator.inputs, input_shapes, strict=True):
        if tensor.data is None:
            operands.append(create_activation_like(tensor, "view", shape))
            operators.append(create_reshape(tensor, operands[-1]))
        else:
            operands.append(replace(tensor, shape=tuple(shape), data=tensor.data.reshape(shape)))
    output = create_activation_like(target, "view", output_shape)
    return [*operators, Operator(operator.kind, operands, [output], operator.options), create_reshape(output, target)]
