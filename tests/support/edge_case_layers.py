"""Operator variants that exporters produce and that TFLite Micro rejects or miscomputes unless they are legalized."""

import numpy as np

from mcu_det.converters.ir.graph import Activation, Padding, Quantization, Tensor
from tests.support.graph_builder import PROBABILITY_QUANTIZATION, GraphBuilder


def _add_rank5_reshape(builder):
    return builder.add_operator("RESHAPE", builder.input, [2, 3, 4, 3, 2])


def _add_concat_of_convs(builder, input_count):
    return builder.add_concat(
        [
            builder.add_conv(builder.input, 1 + index % 3, quantization=builder.input.quantization)
            for index in range(input_count)
        ]
    )


def _add_strided_slice(builder, source, begin, end, strides, **masks):
    return builder.add_operator("STRIDED_SLICE", source, begin, end, strides, **masks)


def _add_logistic(builder):
    return builder.add_operator("LOGISTIC", builder.input, quantization=PROBABILITY_QUANTIZATION)


def _add_batch_matmul(builder, left, right, **options):
    operands = [
        builder.add_operator("RESHAPE", builder.add_operator(kind, builder.input), shape)
        for kind, shape in (("RELU", left), ("ABS", right))
    ]
    return builder.add_operator("BATCH_MATMUL", *operands, quantization=Quantization.per_tensor(0.4, 3), **options)


def _create_int64_constant(values):
    return Tensor("wide", np.shape(values), np.dtype(np.int64), data=np.array(values, np.int64))


EDGE_CASES = {
    "11 parts": lambda builder: _add_concat_of_convs(builder, 11),
    "35 parts": lambda builder: _add_concat_of_convs(builder, 35),
    "5-D transposition in blocks": lambda builder: builder.add_operator(
        "TRANSPOSE", _add_rank5_reshape(builder), [0, 3, 4, 1, 2]
    ),
    "5-D reversal": lambda builder: builder.add_operator("TRANSPOSE", _add_rank5_reshape(builder), [4, 3, 2, 1, 0]),
    "2-D transposition in place": lambda builder: builder.add_operator(
        "TRANSPOSE", builder.add_operator("RESHAPE", builder.input, [9, 16]), [0, 1]
    ),
    "5-D padding": lambda builder: builder.add_operator(
        "PAD", _add_rank5_reshape(builder), [[1, 0], [0, 0], [0, 2], [0, 0], [1, 1]]
    ),
    "2-D padding": lambda builder: builder.add_operator(
        "PAD", builder.add_operator("RESHAPE", builder.input, [9, 16]), [[1, 0], [2, 3]]
    ),
    "5-D slice": lambda builder: _add_strided_slice(
        builder, _add_rank5_reshape(builder), [1, 0, 3, 0, 0], [2, 3, 0, 3, 2], [1, 2, -1, 1, 1], end_mask=4
    ),
    "ellipsis": lambda builder: _add_strided_slice(builder, builder.input, [0, 1], [0, 4], [1, 1], ellipsis_mask=1),
    "new axis": lambda builder: _add_strided_slice(
        builder, builder.input, [0, 0, -2], [1, 0, -1], [1, 1, 1], new_axis_mask=2, shrink_axis_mask=4
    ),
    "5-D broadcast": lambda builder: builder.add_operator(
        "ADD",
        _add_rank5_reshape(builder),
        builder.create_constant((3, 4, 1, 1)),
        quantization=builder.create_quantization(),
    ),
    "a bound for each row": lambda builder: builder.add_operator(
        "MAXIMUM", builder.input, builder.create_constant((1, 6, 1, 1), builder.input.quantization)
    ),
    "a bound for each channel": lambda builder: builder.add_operator(
        "MAXIMUM", builder.input, builder.create_constant((6,), builder.input.quantization)
    ),
    "minimum of two vectors": lambda builder: builder.add_operator(
        "MINIMUM",
        builder.add_operator("RESHAPE", builder.input, [144]),
        builder.create_constant((144,), builder.input.quantization),
    ),
    "PADV2 without a value": lambda builder: builder.add_depthwise(
        builder.add_operator("PADV2", builder.input, [[0, 0], [1, 1], [1, 1], [0, 0]]), padding=Padding.VALID
    ),
    "tiling": lambda builder: builder.add_operator("TILE", builder.input, [1, 2, 1, 3]),
    "broadcasting": lambda builder: builder.add_operator(
        "BROADCAST_TO", builder.add_conv(builder.input, 1), [2, 1, 6, 4, 3]
    ),
    "reflection": lambda builder: builder.add_operator(
        "MIRROR_PAD", builder.input, [[0, 0], [1, 2], [2, 0], [0, 0]], mode=0
    ),
    "mirroring": lambda builder: builder.add_operator(
        "MIRROR_PAD", builder.input, [[0, 0], [1, 2], [2, 0], [0, 0]], mode=1
    ),
    "channels reversed": lambda builder: builder.add_operator("REVERSE_V2", builder.input, [3]),
    "maximum of each map": lambda builder: builder.add_operator("REDUCE_MAX", builder.input, [1, 2]),
    "maximum of each pixel": lambda builder: builder.add_operator("REDUCE_MAX", builder.input, [-1], keep_dims=True),
    "maximum of many channels": lambda builder: builder.add_operator(
        "REDUCE_MAX", builder.add_conv(builder.input, 300), [3]
    ),
    "maximum over axes apart": lambda builder: builder.add_operator("REDUCE_MAX", builder.input, [1, 3]),
    "clip from 0 to 1": lambda builder: builder.add_operator(
        "RELU_0_TO_1", builder.input, quantization=builder.create_quantization()
    ),
    "clip from -1 to 1": lambda builder: builder.add_operator(
        "RELU_N1_TO_1", builder.input, quantization=builder.create_quantization()
    ),
    "int8 exponential": lambda builder: builder.add_operator(
        "EXP", _add_logistic(builder), quantization=Quantization.per_tensor(0.0107, -128)
    ),
    "int8 logarithm": lambda builder: builder.add_operator(
        "LOG", _add_logistic(builder), quantization=Quantization.per_tensor(0.03, 127)
    ),
    "a product in two batches": lambda builder: _add_batch_matmul(builder, [2, 3, 4, 6], [2, 3, 6, 4]),
    "a product of five axes": lambda builder: _add_batch_matmul(builder, [1, 2, 3, 6, 4], [2, 3, 6, 4], adj_x=True),
    "one matrix by a batch": lambda builder: _add_batch_matmul(builder, [24, 6], [2, 2, 6, 6]),
    "a batch by one matrix": lambda builder: _add_batch_matmul(builder, [2, 2, 6, 6], [24, 6], adj_y=True),
    "64-bit paddings": lambda builder: builder.add_operator(
        "PAD", builder.input, _create_int64_constant([[0, 0], [1, 2], [0, 1], [0, 0]])
    ),
    "RELU6 that requantizes": lambda builder: builder.add_operator(
        "RELU6", builder.input, quantization=Quantization.per_tensor(6 / 255, -128)
    ),
    "RELU6 with a wider output range": lambda builder: builder.add_operator(
        "RELU6",
        builder.add_conv(builder.input, 4, quantization=Quantization.per_tensor(0.06, -90)),
        quantization=Quantization.per_tensor(0.04, -60),
    ),
    "TANH with another output scale": lambda builder: builder.add_operator(
        "TANH", builder.input, quantization=Quantization.per_tensor(0.005, 20)
    ),
    "EXP that overflows": lambda builder: builder.add_operator(
        "EXP",
        builder.add_conv(builder.input, 4, quantization=Quantization.per_tensor(0.08, -100)),
        quantization=Quantization.per_tensor(0.01, -128),
    ),
    "LOG of negative values": lambda builder: builder.add_operator(
        "LOG", builder.input, quantization=Quantization.per_tensor(0.02, -10)
    ),
    "transposed convolution with padding below its stride": lambda builder: builder.add_transpose_conv(
        builder.input, 4, 4, 2
    ),
    "transposed convolution with stride 3 and an activation": lambda builder: builder.add_transpose_conv(
        builder.input, 3, (7, 2), 3, activation=Activation.RELU
    ),
    "half-pixel resize by a fraction": lambda builder: builder.add_operator(
        "RESIZE_NEAREST_NEIGHBOR", builder.input, [13, 7], half_pixel_centers=True
    ),
    "activation on a transposed convolution": lambda builder: builder.add_transpose_conv(
        builder.input, 4, 3, 2, activation=Activation.RELU6
    ),
}


def build_edge_case_graph(case):
    builder = GraphBuilder((1, 6, 4, 6))
    return builder.build_graph(EDGE_CASES[case](builder))
