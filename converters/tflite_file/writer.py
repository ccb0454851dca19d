"""Serializes a graph as a `.tflite` file. The output is deterministic, and equal vectors are stored once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from numpy.typing import NDArray

from mcu_det.converters.ir.graph import Graph, Operator, Quantization, Tensor
from mcu_det.converters.tflite_file import schema

BUFFER_ALIGNMENT = 16

_MIN_OPERATOR_VERSIONS = {"BROADCAST_TO": 2}
"""The lowest operator version that LiteRT accepts, where it is not 1. TFLite Micro ignores versions."""


def write_graph(graph: Graph) -> bytes:
    """Return `graph` as a `.tflite` file. The last two are cached, as a conversion needs each several times."""
    if len(graph.operators) <= 1:  # shape inference writes many of these, which would evict the model
        return _FlatbufferWriter(graph).write_model()
    return _write_cached_graph(_GraphKey(compute_graph_digest(graph), graph))


@dataclass(frozen=True)
class _GraphKey:
    digest: bytes
    graph: Graph = field(compare=False)


@lru_cache(maxsize=2)
def _write_cached_graph(key: _GraphKey) -> bytes:
    return _FlatbufferWriter(key.graph).write_model()


def compute_graph_digest(graph: Graph) -> bytes:
    """Return a hash of everything that `_FlatbufferWriter` reads from `graph`."""
    indices = {tensor: index for index, tensor in enumerate(graph.list_tensors())}
    operators = [Operator("", graph.inputs, graph.outputs, dict(graph.metadata)), *graph.operators]
    fields: list[object] = [
        (operator.kind, operator.options, [*map(indices.get, operator.inputs)], [*map(indices.get, operator.outputs)])
        for operator in operators
    ]
    digest = hashlib.sha256()
    for tensor in indices:
        quantization = tensor.quantization
        arrays = [tensor.data, *((quantization.scales, quantization.zero_points) if quantization else ())]
        layouts = [None if array is None else (array.dtype.char, array.shape) for array in arrays]
        fields.append(
            (tensor.name, tensor.shape, np.dtype(tensor.dtype).char, quantization and quantization.axis, layouts)
        )
        digest.update(b"".join(array.tobytes() for array in arrays if array is not None))
    digest.update(repr(fields).encode())
    return digest.digest()


class _FlatbufferWriter:
    """Each `write_*` method but `write_model` adds one object to the flatbuffer and returns its offset."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.indices = {tensor: index for index, tensor in enumerate(graph.list_tensors())}
        kinds = dict.fromkeys(operator.kind for operator in graph.operators)
        self.codes = {kind: index for index, kind in enumerate(kinds)}
        self.builder = flatbuffers.Builder(sum(tensor.nbytes for tensor in self.indices if tensor.data is not None))
        self.vectors: dict[tuple[int, bytes], int] = {}
        self.buffers = {b"": 0}  # the schema reserves buffer 0 for tensors without data

    def write_model(self) -> bytes:
        subgraph = self.write_table(
            "SubGraph",
            Tensors=self.write_table_vector([self.write_tensor(tensor) for tensor in self.indices]),
            Inputs=self.write_operands(self.graph.inputs),
            Outputs=self.write_operands(self.graph.outputs),
            Operators=self.write_table_vector([self.write_operator(operator) for operator in self.graph.operators]),
        )
        metadata = [
            self.write_table("Metadata", Name=self.builder.CreateString(name), Buffer=self.get_buffer_index(content))
            for name, content in sorted(self.graph.metadata.items())
        ]
        # The builder writes back to front, so adding buffers in reverse stores the weights in order of use.
        buffers = [self.write_buffer(content) for content in reversed(self.buffers)][::-1]
        model = self.write_table(
            "Model",
            Version=schema.SCHEMA_VERSION,
            OperatorCodes=self.write_table_vector([self.write_operator_code(kind) for kind in self.codes]),
            Subgraphs=self.write_table_vector([subgraph]),
            Description=self.builder.CreateString("mcu_det"),
            Buffers=self.write_table_vector(buffers),
            Metadata=self.write_table_vector(metadata),
        )
        self.builder.Finish(model, schema.FILE_IDENTIFIER)
        return bytes(self.builder.Output())

    def write_table(self, name: str, **fields: int | None) -> int:
        getattr(tflite, f"{name}Start")(self.builder)
        for field_name, value in fields.items():
            if value is not None:
                getattr(tflite, f"{name}Add{field_name}")(self.builder, value)
        return int(self.builder.EndObject())

    def write_table_vector(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())

    def write_vector(self, values: Sequence[int] | NDArray[Any], dtype: type) -> int:
        array: NDArray[Any] = np.asarray(values, dtype)
        key = (array.itemsize, array.tobytes())
        if key not in self.vectors:
            self.vectors[key] = self.builder.CreateNumpyVector(array)
        return self.vectors[key]

    def write_operands(self, tensors: Sequence[Tensor]) -> int:
        return self.write_vector([self.indices[tensor] for tensor in tensors], np.int32)

    def get_buffer_index(self, content: bytes) -> int:
        return self.buffers.setdefault(content, len(self.buffers))

    def write_buffer(self, content: bytes) -> int:
        if not content:
            return self.write_table("Buffer")
        self.builder.Prep(BUFFER_ALIGNMENT, len(content))
        return self.write_table("Buffer", Data=self.builder.CreateByteVector(content))

    def write_tensor(self, tensor: Tensor) -> int:
        content = b"" if tensor.data is None else np.asarray(tensor.data, tensor.dtype).tobytes()
        assert tensor.data is None or len(content) == tensor.nbytes, (
            f"{tensor.name} has {len(content)} bytes of data, expected {tensor.nbytes}"
        )
        return self.write_table(
            "Tensor",
            Shape=self.write_vector(tensor.shape, np.int32),
            Buffer=self.get_buffer_index(content),
            Name=self.builder.CreateSharedString(tensor.name),
            Quantization=self.write_quantization(tensor.quantization) if tensor.quantization else None,
            Type=schema.TYPE_CODES[np.dtype(tensor.dtype)],
        )

    def write_quantization(self, quantization: Quantization) -> int:
        return self.write_table(
            "QuantizationParameters",
            Scale=self.write_vector(quantization.scales, np.float32),
            ZeroPoint=self.write_vector(quantization.zero_points, np.int64),
            QuantizedDimension=quantization.axis,
        )

    def write_operator_code(self, kind: str) -> int:
        code = schema.OPERATOR_CODES.get(kind, tflite.BuiltinOperator.CUSTOM)
        return self.write_table(
            "OperatorCode",
            CustomCode=self.builder.CreateString(kind) if code == tflite.BuiltinOperator.CUSTOM else None,
            BuiltinCode=code,
            Version=_MIN_OPERATOR_VERSIONS.get(kind),
            DeprecatedBuiltinCode=min(code, tflite.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
        )

    def write_operator(self, operator: Operator) -> int:
        custom = operator.options.get(schema.CUSTOM_OPTIONS)
        table = schema.get_options_table(operator.kind) if custom is None else None
        return self.write_table(
            "Operator",
            OpcodeIndex=self.codes[operator.kind],
            Inputs=self.write_operands(operator.inputs),
            Outputs=self.write_operands(operator.outputs),
            CustomOptions=self.builder.CreateByteVector(custom) if custom else None,
            BuiltinOptions=self.write_options(table, operator.options) if table else None,
            BuiltinOptionsType=schema.OPTIONS_TYPES[table] if table else None,
        )

    def write_options(self, table: str, values: dict[str, Any]) -> int:
        options = schema.create_options(table)
        for name, value in values.items():
            setattr(options, schema.get_option_fields(table)[name], value)
        return int(options.Pack(self.builder))
