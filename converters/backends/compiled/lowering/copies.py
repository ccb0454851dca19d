"""Copy steps, which materialize a tensor for a consumer that cannot read its layout."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from mcu_det.converters.backends.compiled.kernels.gather import CopyChannelsKernel, InputOffset
from mcu_det.converters.backends.compiled.kernels.requantize import pack_words
from mcu_det.converters.backends.compiled.kernels.row_loop import SlidingWindow
from mcu_det.converters.backends.compiled.lowering.steps import (
    CKernel,
    FeatureMap,
    KernelStep,
    StepInput,
    build_whole_input,
)
from mcu_det.converters.backends.compiled.lowering.views import AddressSpace, ChannelView
from mcu_det.converters.ir.fixed_point import Int64Array, to_int64

MAX_SINGLE_BYTE_LOADS = 1024
"""Bounds the code size of a kernel, since its single-byte loads are unrolled."""
_MAX_FILL_START_COUNT = 16
_MIN_GROUP_BYTES = 16  # amortizes the loop of a channel copy


def build_channel_copy_step(view: ChannelView, target: FeatureMap) -> KernelStep | None:
    """Return a row-by-row copy of `view` into `target`, or None if it exceeds `MAX_SINGLE_BYTE_LOADS`.

    The kernel writes whole words. Unpadded pixels are therefore grouped, which fails if no group divides the width.
    """
    group_size = 1
    if target.pixel_bytes == len(view.offsets):
        group_sizes = [size for size in (1, 2, 4, 8, 16) if target.width % size == size * target.pixel_bytes % 4 == 0]
        if not group_sizes:
            return None
        group_size = next(
            (size for size in group_sizes if size * target.pixel_bytes >= _MIN_GROUP_BYTES), group_sizes[-1]
        )
    pixel_strides = tuple(group_size * source.pixel_bytes for source in view.feature_maps)
    byte_offsets = (view.offsets + np.arange(group_size)[:, None] * view.pixel_strides).ravel()
    input_offsets = list(map(InputOffset, group_size * view.map_indices.tolist(), byte_offsets.tolist(), strict=True))
    words: list[InputOffset] = []
    for start in range(0, len(input_offsets), 4):
        row, offset = first = input_offsets[start]
        is_contiguous = all(
            input_offset == (row, offset + index) for index, input_offset in enumerate(input_offsets[start : start + 4])
        )
        if not is_contiguous or offset % 4 or pixel_strides[row] % 4:
            break
        words.append(first)
    single_bytes = input_offsets[4 * len(words) :]
    if len(single_bytes) > MAX_SINGLE_BYTE_LOADS:
        return None
    kernel = CopyChannelsKernel(pixel_strides, tuple(words), tuple(single_bytes), target.width // group_size)
    return KernelStep(
        [StepInput(source, SlidingWindow(source.height, source.height)) for source in view.feature_maps], target, kernel
    )


class _CopyLoop(NamedTuple):
    target_stride: int
    source_stride: int
    iteration_count: int


def build_strided_copy_step(address_space: AddressSpace, addresses: Int64Array, target: FeatureMap) -> KernelStep:
    """Return a single-call copy of arbitrary `addresses` into `target`. templates/copy_strided.c.j2 has the format."""
    channel_count = addresses.size // (target.height * target.width)
    target_offsets = (
        np.arange(target.height * target.width)[:, None] * target.pixel_bytes + np.arange(channel_count)
    ).ravel()
    (*feature_maps,), map_indices, offsets = address_space.resolve_tags(addresses.ravel())
    # Padding is written first and in whole words, which the other copies may then partly overwrite.
    padding_source = next((source for source in feature_maps if source.constant and source.nbytes == 1), None)
    copies: list[list[int]] = []
    for index, source in sorted(enumerate(feature_maps), key=lambda item: item[1] is not padding_source):
        is_copied = map_indices == index
        if source is padding_source:
            feature_maps[index] = replace(source, pixel_bytes=4, constant=source.constant and source.constant * 4)
            element_bytes, nests = 4, _list_fill_loops(target_offsets[is_copied])
        else:
            offset_pairs = np.column_stack([target_offsets[is_copied], offsets[is_copied]])
            element_bytes = next(size for size in (4, 2, 1) if _consists_of_elements(offset_pairs, size))
            nests = [_decompose_into_loops(offset_pairs[::element_bytes])]
        copies += [
            [index, len(loops), len(starts), element_bytes, *chain(*loops), *starts.ravel()] for loops, starts in nests
        ]
    sources = [build_whole_input(source) for source in feature_maps]
    return KernelStep(
        sources, target, CKernel.COPY_STRIDED, pack_words([len(copies), *chain(*copies)]), is_single_call=True
    )


def _list_fill_loops(byte_offsets: Int64Array) -> list[tuple[list[_CopyLoop], Int64Array]]:
    """Return loop nests that fill the words at the ascending `byte_offsets`: one per length of a run of such words.

    If the runs are irregular, one loop fills everything from the first word to the last.
    """
    word_offsets = np.unique(byte_offsets // 4 * 4)
    run_starts = np.flatnonzero(np.diff(word_offsets, prepend=-8) != 4)
    run_lengths = np.diff(run_starts, append=len(word_offsets))
    offset_pairs = np.column_stack([word_offsets, np.zeros_like(word_offsets)])
    nests = [
        _decompose_into_loops(offset_pairs[np.repeat(run_lengths == length, run_lengths)])
        for length in np.unique(run_lengths)
    ]
    if sum(len(starts) for _, starts in nests) <= _MAX_FILL_START_COUNT:
        return nests
    return [([_CopyLoop(4, 0, int(word_offsets[-1] - word_offsets[0]) // 4 + 1)], offset_pairs[:1])]


def _consists_of_elements(offset_pairs: Int64Array, element_bytes: int) -> bool:
    """Return whether the (target, source) `offset_pairs` are aligned runs of `element_bytes` bytes on both sides."""
    if len(offset_pairs) % element_bytes:
        return False
    runs = offset_pairs.reshape(-1, element_bytes, 2)
    return not np.any(runs - runs[:, :1] // element_bytes * element_bytes - np.arange(element_bytes)[:, None])


def _decompose_into_loops(offset_pairs: Int64Array) -> tuple[list[_CopyLoop], Int64Array]:
    """Express the (target, source) `offset_pairs` as a loop nest, outermost first, and the offsets where it starts.

    Each iteration factors out the innermost period: as a loop if its stride is constant, otherwise as more starts.
    """
    loops, starts = [], to_int64([[0, 0]])
    while len(offset_pairs) > 1:
        strides = np.diff(offset_pairs, axis=0)
        irregular = np.flatnonzero((strides != strides[0]).any(axis=1))
        run_length = int(irregular[0]) + 1 if len(irregular) else len(offset_pairs)
        if _is_periodic(offset_pairs, run_length):
            loops.append(_CopyLoop(int(strides[0, 0]), int(strides[0, 1]), run_length))
        else:
            divisors = np.flatnonzero(len(offset_pairs) % np.arange(1, len(offset_pairs) + 1) == 0)[1:] + 1
            run_length = next(int(period) for period in divisors if _is_periodic(offset_pairs, period))
            starts = (starts[:, None] + offset_pairs[:run_length] - offset_pairs[0]).reshape(-1, 2)
        offset_pairs = offset_pairs[::run_length]
    # The longest loop goes innermost. A contiguous one counts four times, since it copies words.
    loops.sort(key=lambda loop: loop.iteration_count * (4 if loop[:2] == (1, 1) else 1))
    return loops or [_CopyLoop(1, 1, 1)], starts + offset_pairs[0]


def _is_periodic(offset_pairs: Int64Array, period: int) -> bool:
    """Return whether all blocks of `period` pairs are translations of the first block."""
    if len(offset_pairs) % period:
        return False
    blocks = offset_pairs.reshape(-1, period, 2)
    # The first four blocks reject most periods cheaply.
    return all(np.all(part - part[:, :1] == blocks[0] - blocks[0, 0]) for part in (blocks[:4], blocks))
