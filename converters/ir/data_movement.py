"""NumPy evaluation of data movement operators, on arrays of any dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mcu_det.converters.ir.graph import Operator, Tensor


def get_data_inputs(operator: Operator) -> list[Tensor]:
    """Return the inputs of `operator` that hold data, as opposed to axes, sizes or indices."""
    if operator.kind in ("CONCATENATION", "PACK"):
        return operator.inputs
    return [operator.inputs[1 if operator.kind == "SPLIT" else 0]]


def get_split_axis(operator: Operator) -> int:
    """Return the axis of the SPLIT or SPLIT_V `operator`, which may be negative."""
    return int(operator.inputs[0 if operator.kind == "SPLIT" else 2].values.item())


def has_valid_gather_indices(operator: Operator) -> bool:
    """Return whether all constant indices of the GATHER `operator` are non-negative and in bounds."""
    source, indices = operator.inputs
    return bool(np.all((indices.values >= 0) & (indices.values < source.shape[operator.options.get("axis", 0)])))


def evaluate_data_movement(operator: Operator, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Return the outputs of the data movement `operator`, given one of `arrays` for each of its data inputs."""
    source, axis = arrays[0], operator.options.get("axis", 0)
    match operator.kind:
        case "CONCATENATION":
            results = [np.concatenate(arrays, axis)]
        case "PACK":
            results = [np.stack(arrays, axis)]
        case "UNPACK":
            results = np.split(source, len(operator.outputs), axis)
        case "SPLIT" | "SPLIT_V":
            axis = get_split_axis(operator)
            results = np.split(source, np.cumsum([tensor.shape[axis] for tensor in operator.outputs[:-1]]), axis)
        case "GATHER":
            results = [np.take(source, operator.inputs[1].values, axis)]
        case "TRANSPOSE":
            results = [source.transpose(operator.inputs[1].values)]
        case "SLICE" | "STRIDED_SLICE":
            results = [source[np.ix_(*get_slice_ranges(operator))]]
        case _:
            results = [source]
    return [result.reshape(tensor.shape) for result, tensor in zip(results, operator.outputs, strict=True)]


def get_slice_ranges(operator: Operator) -> list[range]:
    """Return the indices that the SLICE or STRIDED_SLICE `operator` selects along each axis of its input."""
    source, *parameters = operator.inputs
    begins, *ends_and_strides = (tensor.values.ravel().tolist() for tensor in parameters)
    if operator.kind == "SLICE":
        return [range(begin, begin + size) for begin, size in zip(begins, operator.output.shape, strict=True)]

    def is_mask_bit_set(mask: str, position: int) -> bool:
        return bool((operator.options.get(f"{mask}_mask", 0) >> position) & 1)

    slices: list[slice] = []
    for position, (begin, end, stride) in enumerate(zip(begins, *ends_and_strides, strict=True)):
        if is_mask_bit_set("ellipsis", position):
            remaining_axis_count = sum(
                not is_mask_bit_set("new_axis", later_position) for later_position in range(position + 1, len(begins))
            )
            slices += [slice(None)] * (len(source.shape) - len(slices) - remaining_axis_count)
        elif not is_mask_bit_set("new_axis", position):
            start = None if is_mask_bit_set("begin", position) else begin
            stop = None if is_mask_bit_set("end", position) else end + (begin if operator.options.get("offset") else 0)
            if is_mask_bit_set("shrink_axis", position):
                stop, stride = (start or 0) + 1 or None, 1  # for start = -1, the end of the axis and not index 0
            slices.append(slice(start, stop, stride))
    slices += [slice(None)] * (len(source.shape) - len(slices))
    return [range(axis_size)[axis_slice] for axis_size, axis_slice in zip(source.shape, slices, strict=False)]
