import contextlib

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tflite
from ai_edge_litert.interpreter import Interpreter

from mcu_det.converters.errors import InputError
from mcu_det.converters.ir.graph import Graph, Operator, Tensor
from mcu_det.converters.tflite_file.reader import read_graph
from mcu_det.converters.tflite_file.writer import write_graph
from tests.support.mutation import corrupt_binary, iterate_seeded_rngs

WEIGHTS = np.array([[1, 2, 0, 0], [0, 0, 0, 0], [3, 0, 4, 5]], np.float32)


def create_level(size=0, segments=None, indices=None):
    level = tflite.DimensionMetadataT(denseSize=size)
    if segments:
        level.format = tflite.DimensionType.SPARSE_CSR
        level.arraySegmentsType = level.arrayIndicesType = tflite.SparseIndexVector.Int32Vector
        level.arraySegments, level.arrayIndices = tflite.Int32VectorT(segments), tflite.Int32VectorT(indices)
    return level


ENCODINGS = {
    "rows": ([1, 2, 3, 4, 5], [], [create_level(3), create_level(0, [0, 2, 2, 5], [0, 1, 0, 2, 3])]),
    "blocks": ([1, 2, 3, 0, 4, 5], [1], [create_level(3), create_level(0, [0, 1, 1, 3], [0, 0, 1]), create_level(2)]),
}


def write_sparse_model(values, block_map, levels):
    """Return a model that adds a sparse constant to its input."""
    source, dense, total, sparse = (
        Tensor(name, WEIGHTS.shape, WEIGHTS.dtype) for name in ("x", "dense", "y", "sparse")
    )
    sparse.data = WEIGHTS
    operators = [Operator("DENSIFY", [sparse], [dense]), Operator("ADD", [source, dense], [total])]
    model = tflite.ModelT.InitFromPackedBuf(write_graph(Graph(operators, [source], [total])))
    tensor = next(tensor for tensor in model.subgraphs[0].tensors if tensor.name == b"sparse")
    tensor.sparsity = tflite.SparsityParametersT(list(range(len(levels))), block_map, levels)
    model.buffers[tensor.buffer].data = np.array(values, np.float32).view(np.uint8)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_sparse_constant_is_expanded_as_in_litert(encoding):
    data = write_sparse_model(*ENCODINGS[encoding])
    interpreter = Interpreter(model_content=data)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.zeros_like(WEIGHTS))
    interpreter.invoke()
    assert np.array_equal(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), WEIGHTS)
    (addition,) = read_graph(data).operators
    assert np.array_equal(addition.inputs[1].data, WEIGHTS)


def test_rejects_index_out_of_range():
    with pytest.raises(InputError, match="sparse has an invalid sparse encoding"):
        read_graph(write_sparse_model([1], [], [create_level(3), create_level(0, [0, 1, 1, 1], [4])]))


def test_corrupt_encoding_raises_only_input_error():
    data = write_sparse_model(*ENCODINGS["blocks"])
    for rng in iterate_seeded_rngs(300):
        with contextlib.suppress(InputError):
            assert read_graph(corrupt_binary(data, rng)).operators is not None
