"""Loop unrolling and weight widening limits, which trade flash size against cycle count."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UnrollConfig:
    max_int16_weight_taps: int
    """Depthwise kernels with at most this many taps store their weights as int16."""
    unrolled_pair_count: int
    """Input pairs per iteration of the matmul inner loop. Up to twice as many are unrolled completely."""
    strip_width: int
    """Output pixels per strip of a 3x3 depthwise kernel; wider kernels use one fewer, and narrow rows one more."""
    max_chunk_length: int
    """Inputs that a long matmul unrolls. Each takes 32 bytes of code and 8 of stack."""
    prefers_shared_code: bool
    """Whether to forgo the specializations that keep similar layers from sharing a kernel: ONE_MULTIPLY with a shift
    that depends on the layer, and skipping single input channels whose weights are all zero."""


UNROLL_CONFIGS: tuple[UnrollConfig, ...] = (
    UnrollConfig(49, 32, 6, 160, False),
    UnrollConfig(9, 16, 6, 160, True),
    UnrollConfig(9, 16, 5, 128, True),
    UnrollConfig(9, 8, 5, 96, True),
    UnrollConfig(0, 8, 5, 64, True),
    UnrollConfig(0, 4, 3, 48, True),
)
"""Ordered from the fastest code to the smallest."""
FASTEST_UNROLL_CONFIG = UNROLL_CONFIGS[0]
