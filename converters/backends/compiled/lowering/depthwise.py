"""Builds the step of a depthwise convolution."""

import functools

from mcu_det.converters.backends.compiled.kernels.depthwise import DepthwiseKernel, pack_depthwise_parameters
from mcu_det.converters.backends.compiled.kernels.requantize import OutputQuantization, Requantizer
from mcu_det.converters.backends.compiled.kernels.requantize_solver import GainSupport
from mcu_det.converters.backends.compiled.kernels.unroll_config import FASTEST_UNROLL_CONFIG, UnrollConfig
from mcu_det.converters.backends.compiled.lowering.context import LoweringContext
from mcu_det.converters.backends.compiled.lowering.filters import ConvolutionFilters
from mcu_det.converters.backends.compiled.lowering.steps import FeatureMap, KernelStep
from mcu_det.converters.backends.compiled.lowering.windows import WindowedInput


def build_depthwise_step(
    context: LoweringContext,
    window: WindowedInput,
    filters: ConvolutionFilters,
    output_quantization: OutputQuantization,
    output: FeatureMap,
) -> KernelStep:
    """Return the step that convolves each channel of `window` with its filter. May add a copy step to `context`."""
    feature_map, first_channel = context.get_contiguous_channels(window.tensor)
    channel_count, shape = len(filters.weights), filters.weights.shape
    padding_value = window.padding_value if window.columns.is_padded else 0

    @functools.cache
    def pack_parameters(is_compact: bool) -> tuple[Requantizer, bytes]:
        requantization, weights, initial_accumulators = filters.solve_requantization(
            output_quantization, GainSupport.NONE_WITH_DOUBLE_ROUNDING if is_compact else GainSupport.PER_CHANNEL
        )
        parameters = pack_depthwise_parameters(
            weights.reshape(shape), initial_accumulators, requantization, output_quantization.zero_point, is_compact
        )
        return requantization.requantizer, parameters

    def build_variant(unroll_config: UnrollConfig) -> KernelStep:
        is_compact = filters.weights[0].size > unroll_config.max_int16_weight_taps
        requantizer, parameters = pack_parameters(is_compact)
        strip_width = unroll_config.strip_width - (window.columns.kernel_size > 3)
        strip_width += output.width <= 2 * (strip_width + 1)  # only edge strips, which have fewer inputs
        row_loop = window.build_row_loop(feature_map, channel_count)
        return KernelStep(
            [window.build_step_input(feature_map, first_channel)],
            output,
            DepthwiseKernel(row_loop, padding_value, requantizer, strip_width, is_compact),
            parameters,
            output_quantization.optional_table,
            window.padding_value,
            build_variant=build_variant,
        )

    return build_variant(FASTEST_UNROLL_CONFIG)
