"""Host inference that is bit-exact with the reference kernels, and several times as fast.

Convolutions accumulate in LiteRT's float32 kernels. The operands are integers: the weights, and the inputs minus their
zero point. Every partial sum is then an integer no larger in magnitude than

    bound = max(sum of the positive products, -sum of the negative products), over all inputs

so if bound <= 2^24, float32 represents each exactly, in any order of summation and with or without fused multiplies.

With the bias, the accumulator is x. For mantissa M and exponent e, with l = max(e, 0) and s = max(-e, 0), the reference
rounds twice:

    h = floor(x * M * 2^(l - 31) + 1/2)
    y = h / 2^s, rounded with ties away from zero

M has 31 bits, so float64 computes h exactly while the sum and the bias are below 2^22 in magnitude. For |h| < 2^21,
the float32 product h * 2^-s * (1 + 2^-23) moves a tie away from zero and no other quotient as far as a tie, so its
nearest integer is y. A layer takes this path if, in each channel, |bias| < 2^21 and either |x| < 2^21 for all inputs or
s <= 12, with which a larger |x| saturates the output. Other layers requantize in int64.

An elementwise operator is a table of the reference's outputs for all inputs, and data movement runs in NumPy. Any other
operator, and a convolution beyond these bounds, runs in the reference interpreter.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, batched, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

from mcu_det.converters.ir.data_movement import evaluate_data_movement, get_data_inputs, get_split_axis
from mcu_det.converters.ir.fixed_point import (
    Int64Array,
    multiply_by_quantized_multiplier,
    quantize_multiplier,
    to_int64,
)
from mcu_det.converters.ir.graph import Activation, Graph, Operator, Quantization, Tensor
from mcu_det.converters.operators.activations import get_fused_activation_range
from mcu_det.converters.operators.constraints import is_int8
from mcu_det.converters.operators.convolution import get_convolution_operands
from mcu_det.converters.operators.registry import get_spec, is_data_movement_operator
from mcu_det.converters.runtime.reference import ReferenceInterpreter
from mcu_det.converters.tflite_file.writer import write_graph

_MAX_EXACT_FLOAT32 = 2**24
_MAX_ACTIVATION_VALUES = 2**25  # each convolution keeps a float32 input and output, so memory grows with their sum
_CHUNK_VALUES = 16_000  # requantized at once; the float64 copy stays in the L2 cache, and below malloc's mmap threshold
_ROUNDING_TERM = 3 * 2**22  # adding it rounds a float32 to an integer, which the low bits then hold

type _Requantizer = Callable[[NDArray[np.float32]], NDArray[np.int8]]
type _Kernel = Callable[..., Sequence[NDArray[Any]]]


class _Stage(NamedTuple):
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    kernel: _Kernel


class FastInterpreter:
    """A reusable interpreter for the prepared int8 `graph`, not thread-safe.

    It computes up to `max_batch_size` inputs at once, which spreads the cost of each call over them. Every array of a
    stage has a leading batch axis.
    """

    def __init__(self, graph: Graph, max_batch_size: int = 1) -> None:
        self._graph, self._stages = graph, list[_Stage]()
        fitting_count = _MAX_ACTIVATION_VALUES // max(1, sum(tensor.size for tensor in graph.get_producers()))
        self._batch_size = max(1, min(max_batch_size, fitting_count))
        stages = [_build_stage(operator, self._batch_size) if fitting_count else None for operator in graph.operators]
        for is_missing, group in groupby(range(len(stages)), lambda index: stages[index] is None):
            indices = list(group)
            if is_missing:
                subgraph = graph.slice_operators(indices[0], indices[-1] + 1)
                kernel = _map_over_batch(ReferenceInterpreter(subgraph).run, self._batch_size)
                self._stages.append(_Stage(subgraph.inputs, subgraph.outputs, kernel))
            else:
                self._stages += filter(None, stages[indices[0] : indices[-1] + 1])

    def run(self, input_values: NDArray[np.int8]) -> list[NDArray[Any]]:
        """Return one array per graph output. `input_values` has the size of the graph's input, in any shape."""
        return self.run_batch([input_values])[0]

    def run_batch(self, inputs: Sequence[NDArray[np.int8]]) -> list[list[NDArray[Any]]]:
        """Return the result of `run` for each of `inputs`."""
        [input_tensor], results = self._graph.inputs, []
        for batch in batched(inputs, self._batch_size, strict=False):
            values = {input_tensor: np.zeros((self._batch_size, *input_tensor.shape), np.int8)}
            values[input_tensor][: len(batch)] = [array.reshape(input_tensor.shape) for array in batch]
            for stage_inputs, stage_outputs, kernel in self._stages:
                values.update(zip(stage_outputs, kernel(*[values[tensor] for tensor in stage_inputs]), strict=True))
            results += [
                [values[tensor][index] if tensor in values else tensor.values for tensor in self._graph.outputs]
                for index in range(len(batch))
            ]
        return results


def _map_over_batch(kernel: _Kernel, batch_size: int) -> _Kernel:
    def run_on_each(*arrays: NDArray[Any]) -> list[NDArray[Any]]:
        results = [kernel(*[array[index] for array in arrays]) for index in range(batch_size)]
        return [np.array(outputs) for outputs in zip(*results, strict=True)]

    return run_on_each


def _build_stage(operator: Operator, batch_size: int) -> _Stage | None:
    """Return a stage for `operator`, or None if it needs the reference interpreter."""
    activations = [tensor for tensor in operator.inputs if tensor.data is None]
    if not activations or not all(map(is_int8, (*activations, *operator.outputs))):
        return None
    kernel: _Kernel | None = None
    if operator.kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        kernel = _build_convolution_kernel(operator, batch_size)
    elif is_data_movement_operator(operator):
        activations, kernel = get_data_inputs(operator), _build_movement_kernel(operator, batch_size)
    elif get_spec(operator.kind).is_elementwise and activations == operator.inputs:
        kernel = _build_table_kernel(operator)
    return _Stage(activations, operator.outputs, kernel) if kernel else None


def _build_movement_kernel(operator: Operator, batch_size: int) -> _Kernel:
    rank = len(get_data_inputs(operator)[0].shape)
    if operator.kind == "CONCATENATION":
        axis = 1 + operator.options.get("axis", 0) % rank
        return lambda *arrays: [np.concatenate(arrays, axis)]
    if operator.kind in ("SPLIT", "SPLIT_V"):  # `np.split` takes longer than a small convolution
        axis = get_split_axis(operator) % rank
        edges = accumulate((tensor.shape[axis] for tensor in operator.outputs), initial=0)
        slices = [(*[slice(None)] * (1 + axis), slice(start, stop)) for start, stop in pairwise(edges)]
        return lambda values: [values[output_slice] for output_slice in slices]
    return _map_over_batch(lambda *arrays: evaluate_data_movement(operator, arrays), batch_size)


def _build_table_kernel(operator: Operator) -> _Kernel | None:
    """Return a lookup for an elementwise `operator` of one or two operands, or None if it would not pay."""
    operand_count = len(operator.inputs)
    ranks = {len(tensor.shape) for tensor in operator.inputs}  # the batch axes align only if the ranks are equal
    if operand_count > 2 or len(ranks) > 1 or operator.output.size < 16**operand_count:
        return None
    shape = (1, 1, 256 ** (operand_count - 1), 256)
    inputs, output = [replace(tensor, shape=shape) for tensor in operator.inputs], replace(operator.output, shape=shape)
    interpreter = ReferenceInterpreter(Graph([replace(operator, inputs=inputs, outputs=[output])], inputs, [output]))
    table = interpreter.run(*np.indices((256,) * operand_count, np.uint8).view(np.int8))[0].ravel()

    def look_up(first: NDArray[np.int8], second: NDArray[np.int8] | None = None) -> list[NDArray[np.int8]]:
        indices = first.view(np.uint8)
        if second is not None:
            indices = indices * np.uint16(256) + second.view(np.uint8)
        return [table.take(indices).reshape(-1, *operator.output.shape)]

    return look_up


def _build_convolution_kernel(operator: Operator, batch_size: int) -> _Kernel | None:
    """Return a kernel for `operator`, or None if its accumulators exceed the bounds in the module docstring."""
    source, weights, bias = get_convolution_operands(operator)
    output, channel_count = operator.output, operator.output.shape[-1]
    if operator.kind == "CONV_2D" and weights.shape[3] != source.shape[3]:
        return None  # grouped
    filters = np.moveaxis(weights.values, get_spec(operator.kind).filter_axis or 0, 0).reshape(channel_count, -1)
    positive_sums, negative_sums = (np.abs(clip(filters, 0).sum(axis=1)) for clip in (np.maximum, np.minimum))
    above, below = 127 - source.zero_point, 128 + source.zero_point
    bounds = np.maximum(positive_sums * above + negative_sums * below, positive_sums * below + negative_sums * above)
    biases = to_int64(bias.values.ravel() if bias else 0)
    assert weights.quantization
    mantissas, exponents = quantize_multiplier(
        source.scale * weights.quantization.scales.astype(np.float64) / output.scale
    )
    # The second limit rules out an int32 overflow in the reference.
    if bounds.max() > _MAX_EXACT_FLOAT32 or np.any(bounds + np.abs(biases) >= 2.0 ** (30 - np.maximum(exponents, 0))):
        return None
    is_in_range = (bounds + np.abs(biases) < 2**21) | ((np.abs(biases) < 2**21) & (exponents >= -12))
    build_requantizer = _build_float_requantizer if is_in_range.all() else _build_integer_requantizer
    requantize = build_requantizer(operator, biases, mantissas, exponents)
    interpreter = _create_float_interpreter(operator, batch_size)
    [get_input], [get_output] = (
        [interpreter.tensor(details["index"]) for details in details_list]
        for details_list in (interpreter.get_input_details(), interpreter.get_output_details())
    )

    def run_convolution(values: NDArray[np.int8]) -> list[NDArray[np.int8]]:
        get_input()[...] = values[:, 0]
        interpreter.invoke()
        return [requantize(get_output()).reshape(batch_size, *output.shape)]

    return run_convolution


def _build_integer_requantizer(
    operator: Operator, biases: Int64Array, mantissas: Int64Array, exponents: Int64Array
) -> _Requantizer:
    limits, zero_point = get_fused_activation_range(operator), operator.output.zero_point

    def requantize(sums: NDArray[np.float32]) -> NDArray[np.int8]:
        quotients = multiply_by_quantized_multiplier(to_int64(sums) + biases, mantissas, exponents)
        return (quotients + zero_point).clip(*limits).astype(np.int8)

    return requantize


def _build_float_requantizer(
    operator: Operator, biases: Int64Array, mantissas: Int64Array, exponents: Int64Array
) -> _Requantizer:
    shape = operator.output.shape

    def tile_channels(values: NDArray[Any]) -> NDArray[Any]:
        """Repeat `values` over one output row, because NumPy is slow to broadcast along a short last axis."""
        return np.broadcast_to(values, shape[2:]).ravel()

    high_factors = np.ldexp(mantissas.astype(np.float64), np.maximum(exponents, 0) - 31)
    factors, offsets = tile_channels(high_factors), tile_channels(biases * high_factors + 0.5)
    reciprocals = tile_channels(np.ldexp(1 + 2.0**-23, np.minimum(exponents, 0)).astype(np.float32))
    chunk_rows = max(1, _CHUNK_VALUES // len(factors))
    rounding_term = np.array(_ROUNDING_TERM + operator.output.zero_point, np.float32)
    minimum, maximum = (np.array(_ROUNDING_TERM + limit, np.float32) for limit in get_fused_activation_range(operator))

    def requantize(sums: NDArray[np.float32]) -> NDArray[np.int8]:
        rows = sums.reshape(-1, len(factors))
        result = np.empty(rows.shape, np.int8)
        for start in range(0, len(rows), chunk_rows):
            products = rows[start : start + chunk_rows].astype(np.float64)
            products *= factors
            products += offsets
            values = np.floor(products, out=products).astype(np.float32)
            values *= reciprocals
            values += rounding_term
            result[start : start + chunk_rows] = values.clip(minimum, maximum, out=values).view(np.int32)
        return result

    return requantize


def _create_float_interpreter(operator: Operator, batch_size: int) -> Interpreter:
    """Return an interpreter from the int8 input of the convolution `operator` to its float32 sums, without the bias."""
    source, weights, _ = get_convolution_operands(operator)
    float32, biases = np.dtype(np.float32), np.zeros(operator.output.shape[-1], np.float32)
    input_shape = (batch_size, *source.shape[1:])
    inputs = [Tensor("input", input_shape, source.dtype, Quantization.per_tensor(1, source.zero_point))]
    operands = [
        Tensor("centered", input_shape, float32),
        Tensor("weights", weights.shape, float32, data=weights.values.astype(float32)),
        Tensor("bias", biases.shape, float32, data=biases),
    ]
    outputs = [Tensor("output", (batch_size, *operator.output.shape[1:]), float32)]
    options = operator.options | {"fused_activation_function": Activation.NONE}
    operators = [Operator("DEQUANTIZE", inputs, operands[:1]), Operator(operator.kind, operands, outputs, options)]
    return create_xnnpack_interpreter(Graph(operators, inputs, outputs))


def create_xnnpack_interpreter(graph: Graph) -> Interpreter:
    """Return a single-threaded interpreter for `graph`. The first one of a process logs a notice to stderr."""
    interpreter = Interpreter(model_content=write_graph(graph), num_threads=1)
    interpreter.allocate_tensors()
    return interpreter
