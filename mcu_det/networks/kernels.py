"""JAX kernels for feature maps with the layout [channels, rows, columns, batch].

With the batch innermost, a 1x1 convolution is one matrix product, a channel's statistics are a contiguous reduction,
and a spatial shift moves whole vectors. XLA's own depthwise convolution and pooling have slow gradients on a CPU.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MAX_DENSE_CELLS = {"cpu": 36, "gpu": 700}
"""Per platform, the largest feature map for which a depthwise convolution runs as a dense matrix product."""


CPU_COMPILER_OPTIONS = {"xla_backend_optimization_level": 1}
"""Level 1 both compiles and runs these kernels faster than the default."""


def compile_function(function: Callable[..., Any], **options: Any) -> Any:
    """Return `jax.jit(function, **options)`, with CPU_COMPILER_OPTIONS on a CPU."""
    is_cpu = jax.default_backend() == "cpu"
    return jax.jit(function, compiler_options=CPU_COMPILER_OPTIONS if is_cpu else None, **options)


class Window(NamedTuple):
    """A square sliding window with TensorFlow's `same` padding."""

    size: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def compute_output_length(self, length: int) -> int:
        return -(-length // self.stride)

    def compute_padding(self, length: int) -> tuple[int, int]:
        total = max((self.compute_output_length(length) - 1) * self.stride + self.span - length, 0)
        return total // 2, total - total // 2

    def compute_tap_indices(self, output_length: int) -> np.ndarray:
        """Return the index [tap, output index] in the padded input that each tap reads."""
        return np.arange(self.size)[:, None] * self.dilation + np.arange(output_length) * self.stride

    def build_selection(self, length: int) -> np.ndarray:
        """Return the mask [tap, output index, input index] of the input element that each tap reads."""
        indices = self.compute_tap_indices(self.compute_output_length(length)) - self.compute_padding(length)[0]
        return np.asarray(indices[..., None] == np.arange(length))


def apply_convolution(x: Array, kernel: Array, window: Window) -> Array:
    """Convolve `x` with `kernel` [rows, columns, input channels, output channels]."""
    patches = x[:, None] if window == Window(1) else jnp.stack(_slice_taps(_pad_same(x, window), window), axis=1)
    matrix = kernel.transpose(3, 2, 0, 1).reshape(kernel.shape[3], -1).astype(x.dtype)
    return (matrix @ patches.reshape(matrix.shape[1], -1)).reshape(-1, *patches.shape[2:])


def apply_depthwise_convolution(x: Array, kernel: Array, window: Window) -> Array:
    """Convolve each channel of `x` with its slice of `kernel` [rows, columns, channels, 1]."""
    channels, rows, columns, batch = x.shape
    taps = kernel.reshape(-1, channels)
    if rows * columns > MAX_DENSE_CELLS.get(jax.default_backend(), 0):
        return _convolve_by_shifts(x, taps, window)
    # Each channel is a Toeplitz matrix [output cells, input cells].
    vertical, horizontal = (jnp.asarray(window.build_selection(length), x.dtype) for length in (rows, columns))
    selection = vertical[:, None, :, None, :, None] * horizontal[None, :, None, :, None, :]
    matrices = (taps.T.astype(x.dtype) @ selection.reshape(len(taps), -1)).reshape(channels, -1, rows * columns)
    return (matrices @ x.reshape(channels, -1, batch)).reshape(channels, *selection.shape[2:4], batch)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_by_shifts(x: Array, taps: Array, window: Window) -> Array:
    return _convolve_forward(x, taps, window)[0]


def _convolve_forward(x: Array, taps: Array, window: Window) -> tuple[Array, tuple[Array, Array, Array]]:
    padded = _pad_same(x, window)
    return _sum_weighted_taps(padded, taps, window), (x, padded, taps)


def _convolve_backward(window: Window, residuals: tuple[Array, Array, Array], gradient: Array) -> tuple[Array, Array]:
    """The input's gradient is the zero-stuffed output gradient, convolved with the reversed kernel."""
    x, padded, taps = residuals
    padding = []
    for length, output_length in zip(x.shape[1:3], gradient.shape[1:3], strict=True):
        before = window.span - 1 - window.compute_padding(length)[0]
        after = length + window.span - 2 - before - (output_length - 1) * window.stride
        padding.append((before, after, window.stride - 1))
    stuffed = lax.optimization_barrier(lax.pad(gradient, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)]))
    input_gradient = _sum_weighted_taps(stuffed, taps[::-1], window._replace(stride=1))
    # tap_gradients[i, j] = sum over (y, w) of x[stride * y + i, w] * gradient[y, (w - j) / stride], up to the padding,
    # so it takes `size` shifted copies of each operand instead of `size` ** 2 copies of one.
    offsets, columns, left = range(0, window.span, window.dilation), x.shape[2], window.compute_padding(x.shape[2])[0]

    def stack_copies(source: Array, corners: list[tuple[int, int]]) -> Array:
        height = (gradient.shape[1] - 1) * window.stride + 1
        copies = [source[:, row : row + height : window.stride, column : column + columns] for row, column in corners]
        stacked: Array = lax.optimization_barrier(jnp.stack(copies, axis=1).reshape(len(x), window.size, -1))
        return stacked.astype(jnp.float32)

    row_shifted = stack_copies(padded, [(offset, left) for offset in offsets])
    column_shifted = stack_copies(stuffed, [(padding[0][0], offset) for offset in reversed(offsets)])
    tap_gradients = (row_shifted[:, :, None] * column_shifted[:, None]).sum(axis=-1)
    return input_gradient, tap_gradients.reshape(len(x), -1).T


_convolve_by_shifts.defvjp(_convolve_forward, _convolve_backward)


def apply_max_pooling(x: Array, window: Window) -> Array:
    """Apply 3x3 max pooling with stride 2."""
    if window != Window(3, 2):
        raise NotImplementedError(f"max pooling supports only a size of 3 and a stride of 2, not {window}")
    return _pool_axis(_pool_axis(x, 1), 2)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _pool_axis(x: Array, axis: int) -> Array:
    return _pool_forward(x, axis)[0]


def _compute_pooling_indices(length: int) -> np.ndarray:
    """Return the input index [tap, output index]. Repeating an edge element leaves the maximum unchanged."""
    window = Window(3, 2)
    indices = window.compute_tap_indices(window.compute_output_length(length)) - window.compute_padding(length)[0]
    return np.asarray(np.clip(indices, 0, length - 1))


def _pool_forward(x: Array, axis: int) -> tuple[Array, tuple[Array, Array]]:
    indices = _compute_pooling_indices(x.shape[axis])
    first, second, third = (jnp.take(x, tap, axis, mode="clip") for tap in indices)
    maximum = jnp.maximum(jnp.maximum(first, second), third)
    positions = jnp.expand_dims(indices.astype(np.int16), range(2, 5 - axis))
    sources = jnp.where(first == maximum, positions[0], jnp.where(second == maximum, positions[1], positions[2]))
    return lax.optimization_barrier(maximum), (x, lax.optimization_barrier(sources))


def _pool_backward(axis: int, residuals: tuple[Array, Array], gradient: Array) -> tuple[Array]:
    """An input element is in at most two windows, and receives the gradient of those that selected it."""
    x, sources = residuals
    positions = np.arange(x.shape[axis])
    last_windows = (positions + Window(3, 2).compute_padding(len(positions))[0]) // 2
    total = jnp.zeros_like(x)
    for windows in (last_windows - 1, last_windows):
        selected = np.where((windows >= 0) & (windows < gradient.shape[axis]), positions, -1).astype(np.int16)
        is_selected = jnp.take(sources, windows, axis, mode="clip") == jnp.expand_dims(selected, range(1, 4 - axis))
        total += jnp.where(is_selected, jnp.take(gradient, windows, axis, mode="clip"), 0)
    return (lax.optimization_barrier(total),)


_pool_axis.defvjp(_pool_forward, _pool_backward)


def _sum_weighted_taps(padded: Array, taps: Array, window: Window) -> Array:
    products = [
        shifted * tap[:, None, None, None] for shifted, tap in zip(_slice_taps(padded, window), taps, strict=True)
    ]
    return reduce(jnp.add, products).astype(padded.dtype)


def _pad_same(x: Array, window: Window) -> Array:
    """Pad `x` in memory. Without the barrier, XLA would repeat the bounds checks, and `x` itself, for every tap."""
    padding = [(0, 0), *map(window.compute_padding, x.shape[1:3]), (0, 0)]
    padded: Array = lax.optimization_barrier(jnp.pad(x, padding))
    return padded


def _slice_taps(padded: Array, window: Window) -> list[Array]:
    """Return the elements of `padded` that each tap of `window` reads, in row-major order of the taps."""
    offsets = range(0, window.span, window.dilation)
    channels, rows, columns, batch = padded.shape
    return [
        lax.slice(
            padded,
            (0, top, left, 0),
            (channels, top + rows - window.span + 1, left + columns - window.span + 1, batch),
            (1, window.stride, window.stride, 1),
        )
        for top in offsets
        for left in offsets
    ]
