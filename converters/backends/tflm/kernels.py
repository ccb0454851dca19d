"""The resolver method, arena use and code size of each TFLite Micro kernel.

Sizes are from TFLite Micro 90b983c2 with CMSIS-NN 99f736a6, built by GCC 12.2 for the Cortex-M7.
"""

from collections.abc import Callable
from dataclasses import dataclass

from mcu_det.converters.ir.graph import Operator
from mcu_det.converters.ir.integer_math import round_up
from mcu_det.converters.operators.convolution import is_reversed_convolution

INTERPRETER_CODE_BYTES = 12_200

type BufferSizeFunction = Callable[[Operator], list[int]]


def _list_no_buffers(operator: Operator) -> list[int]:
    return []


@dataclass(frozen=True)
class TflmKernelInfo:
    resolver_method: str
    """The name of the `MicroMutableOpResolver` method, without the `Add` prefix."""
    code_bytes: int
    options_bytes: int = 0
    state_bytes: int = 0
    persistent_sizes: BufferSizeFunction = _list_no_buffers
    """The sizes of the persistent buffers allocated in addition to `state_bytes`."""
    scratch_sizes: BufferSizeFunction = _list_no_buffers
    """The sizes of the scratch buffers, which are live only while the kernel runs."""


def _list_requantization_buffers(operator: Operator) -> list[int]:
    is_per_tensor = operator.kind == "FULLY_CONNECTED" and _count_weight_scales(operator) == 1
    return [] if is_per_tensor else [4 * operator.output.shape[-1]] * 2


def _count_weight_scales(operator: Operator) -> int:
    quantization = operator.inputs[1].quantization
    return len(quantization.scales) if quantization else 1


def _is_dilated(operator: Operator) -> bool:
    return any(operator.options.get(f"dilation_{axis}_factor", 1) > 1 for axis in "hw")


def _compute_im2col_bytes(tap_count: int) -> int:
    """Return the size of the im2col buffer: two windows of `tap_count` values, widened to 16 bits."""
    return 2 * 2 * round_up(tap_count, 4)


def _list_convolution_scratch(operator: Operator) -> list[int]:
    _, height, width, depth = operator.inputs[1].shape
    channels = operator.inputs[0].shape[3]
    is_pointwise = height == width == 1 and depth == channels and not _is_dilated(operator)
    return [] if is_pointwise else [_compute_im2col_bytes(height * width * channels)]


def _list_depthwise_scratch(operator: Operator) -> list[int]:
    source, weights = operator.inputs[:2]
    uses_generic_kernel = source.shape[3] != weights.shape[3] or source.shape[0] > 1 or _is_dilated(operator)
    return [] if uses_generic_kernel or weights.shape[1:3] == (3, 3) else [2 * weights.size]


def _list_transpose_convolution_scratch(operator: Operator) -> list[int]:
    weights, source = operator.inputs[1:3]
    filters, height, width, channels = weights.shape
    stride_h, stride_w = operator.options["stride_h"], operator.options["stride_w"]
    if is_reversed_convolution(operator):
        return [_compute_im2col_bytes(height * width * channels), weights.size + 16]  # 16 more in recent releases
    # CMSIS-NN has used each of the two strides in this maximum.
    row_length = ((source.shape[2] - 1) * stride_w + max(width, stride_h, stride_w)) * filters
    return [4 * row_length * max(height, stride_h), 0]


def _list_fully_connected_scratch(operator: Operator) -> list[int]:
    as_convolution = len(operator.output.shape) > 2 and operator.inputs[1].shape[-1] % 4 == 0
    return [8 * operator.output.shape[-1]] if as_convolution and _count_weight_scales(operator) == 1 else []


def _list_reduction_scratch(operator: Operator) -> list[int]:
    return [4 * operator.output.size, 4 * len(operator.inputs[0].shape), 4 * operator.inputs[1].size]


def _list_output_shape_buffer(operator: Operator) -> list[int]:
    return [4 + 4 * len(operator.output.shape)]


TFLM_KERNELS = {
    "ABS": TflmKernelInfo("Abs", 2_800, 0, 28),
    "ADD": TflmKernelInfo("Add", 13_800, 2, 60),
    "AVERAGE_POOL_2D": TflmKernelInfo(
        "AveragePool2D", 5_100, 40, 36, scratch_sizes=lambda pool: [4 * pool.output.shape[3]]
    ),
    "BATCH_MATMUL": TflmKernelInfo("BatchMatMul", 13_300, 3, 36, lambda _: [28]),
    "CONCATENATION": TflmKernelInfo("Concatenation", 3_800, 8, 24),
    "CONV_2D": TflmKernelInfo("Conv2D", 30_600, 28, 60, _list_requantization_buffers, _list_convolution_scratch),
    "DEPTH_TO_SPACE": TflmKernelInfo("DepthToSpace", 3_200, 4, persistent_sizes=_list_output_shape_buffer),
    "DEPTHWISE_CONV_2D": TflmKernelInfo(
        "DepthwiseConv2D", 21_700, 28, 60, _list_requantization_buffers, _list_depthwise_scratch
    ),
    "DEQUANTIZE": TflmKernelInfo("Dequantize", 1_400, 0, 32),
    "DIV": TflmKernelInfo("Div", 7_000, 1, 28),
    "ELU": TflmKernelInfo("Elu", 2_000, 0, 256),
    "EXP": TflmKernelInfo("Exp", 2_000),
    "FULLY_CONNECTED": TflmKernelInfo(
        "FullyConnected", 18_700, 5, 72, _list_requantization_buffers, _list_fully_connected_scratch
    ),
    "GATHER": TflmKernelInfo("Gather", 2_500, 8, persistent_sizes=_list_output_shape_buffer),
    "HARD_SWISH": TflmKernelInfo("HardSwish", 3_400, 0, 20),
    "L2_NORMALIZATION": TflmKernelInfo("L2Normalization", 2_800, 1, 4),
    "LEAKY_RELU": TflmKernelInfo("LeakyRelu", 3_300, 4, 24),
    "LOG": TflmKernelInfo("Log", 1_500),
    "LOGISTIC": TflmKernelInfo("Logistic", 6_200, 0, 16),
    "MAX_POOL_2D": TflmKernelInfo("MaxPool2D", 5_300, 40, 36),
    "MAXIMUM": TflmKernelInfo("Maximum", 8_100),
    "MEAN": TflmKernelInfo("Mean", 6_900, 1, 44, scratch_sizes=_list_reduction_scratch),
    "MINIMUM": TflmKernelInfo("Minimum", 8_100),
    "MUL": TflmKernelInfo("Mul", 11_500, 1, 36),
    "NEG": TflmKernelInfo("Neg", 1_000),
    "PACK": TflmKernelInfo("Pack", 1_600, 8),
    "PAD": TflmKernelInfo("Pad", 5_700, 0, 56),
    "PADV2": TflmKernelInfo("PadV2", 5_700, 0, 56),
    "PRELU": TflmKernelInfo("Prelu", 5_800, 0, 28),
    "QUANTIZE": TflmKernelInfo("Quantize", 4_000, 0, 32),
    "RELU": TflmKernelInfo("Relu", 3_200, 0, 28),
    "RELU6": TflmKernelInfo("Relu6", 1_500, 0, 8),
    "RESHAPE": TflmKernelInfo("Reshape", 1_200, 36),
    "RESIZE_BILINEAR": TflmKernelInfo("ResizeBilinear", 3_800, 2),
    "RESIZE_NEAREST_NEIGHBOR": TflmKernelInfo("ResizeNearestNeighbor", 4_200, 2),
    "RSQRT": TflmKernelInfo("Rsqrt", 3_600, 0, 28),
    "SLICE": TflmKernelInfo("Slice", 4_200),
    "SOFTMAX": TflmKernelInfo("Softmax", 10_200, 4, 64),
    "SPACE_TO_DEPTH": TflmKernelInfo("SpaceToDepth", 3_200, 4, persistent_sizes=_list_output_shape_buffer),
    "SPLIT": TflmKernelInfo("Split", 1_900, 4),
    "SPLIT_V": TflmKernelInfo("SplitV", 1_900, 4),
    "SQRT": TflmKernelInfo("Sqrt", 1_000),
    "SQUARE": TflmKernelInfo("Square", 800),
    "SQUARED_DIFFERENCE": TflmKernelInfo("SquaredDifference", 7_900, 0, 120),
    "STRIDED_SLICE": TflmKernelInfo("StridedSlice", 12_900, 24, 84),
    "SUB": TflmKernelInfo("Sub", 12_700, 2, 52),
    "SUM": TflmKernelInfo("Sum", 6_000, 1, 44, scratch_sizes=_list_reduction_scratch),
    "TANH": TflmKernelInfo("Tanh", 6_500, 0, 16),
    "TRANSPOSE": TflmKernelInfo("Transpose", 3_200),
    "TRANSPOSE_CONV": TflmKernelInfo(
        "TransposeConv", 16_100, 16, 76, _list_requantization_buffers, _list_transpose_convolution_scratch
    ),
    "UNPACK": TflmKernelInfo("Unpack", 1_400, 8),
}
