"""Expands a constant in TFLite's sparse encoding, as in MediaPipe's pruned models.

The axes of the tensor, followed by one inner axis per entry of `blockMap`, are traversed in `traversalOrder`. Each
level is dense, or lists the indices that are present under each element of the level above (compressed sparse rows).
"""

import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from numpy.typing import NDArray


def expand_sparse_values(values: NDArray[Any], shape: tuple[int, ...], table: Any) -> NDArray[Any]:
    """Return the array of `shape` that `values` and the SparsityParameters `table` encode, or raise ValueError."""
    rank, level_count = len(shape), len(shape) + table.BlockMapLength()
    if not table.DimMetadataLength() == table.TraversalOrderLength() == level_count <= 2 * rank:
        raise ValueError("wrong number of levels")
    sparsity = tflite.SparsityParametersT.InitFromObj(table)
    levels = dict(zip(map(int, sparsity.traversalOrder), sparsity.dimMetadata, strict=True))
    if sorted(levels) != list(range(level_count)):
        raise ValueError("traversalOrder is not a permutation")
    extents, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner_axis in range(rank, level_count):
        axis, block_size = int(sparsity.blockMap[inner_axis - rank]), levels[inner_axis].denseSize
        if not 0 <= axis < rank or block_size < 1 or extents[axis] % block_size:
            raise ValueError("invalid block")
        extents.append(block_size)
        strides.append(strides[axis])
        extents[axis] //= block_size
        strides[axis] *= block_size

    dense, offsets = np.zeros(math.prod(shape), values.dtype), np.zeros(1, np.int64)
    for axis, level in levels.items():
        if level.format == tflite.DimensionType.DENSE:
            offsets = (offsets[:, None] + np.arange(extents[axis]) * strides[axis]).ravel()
            continue
        segments, indices = (
            np.array(getattr(vector, "values", ()), np.int64) for vector in (level.arraySegments, level.arrayIndices)
        )
        counts = np.diff(segments)
        if (counts > extents[axis]).any() or ((indices < 0) | (indices >= extents[axis])).any():
            raise ValueError("index out of range")
        offsets = np.repeat(offsets, counts.reshape(offsets.shape)) + indices.reshape(counts.sum()) * strides[axis]
    dense[offsets] = values.reshape(offsets.shape)
    return dense.reshape(shape)
