"""Reads the main subgraph of a `.tflite` file. The file is untrusted: every offset, count and size is checked."""

import math
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from numpy.typing import NDArray

from mcu_det.converters import limits
from mcu_det.converters.errors import InputError
from mcu_det.converters.ir.editing import copy_graph
from mcu_det.converters.ir.graph import Graph, Operator, Quantization, Tensor
from mcu_det.converters.text import sanitize_text
from mcu_det.converters.tflite_file import c_array, schema
from mcu_det.converters.tflite_file.sparse import expand_sparse_values

_ABSENT = -1
"""The tensor index of an omitted optional input."""
_ACCELERATORS = {
    "NeutronGraph": "NXP's Neutron NPU",
    "NeutronOp": "NXP's Neutron NPU",
    "edgetpu-custom-op": "the Coral Edge TPU",
    "ethos-u": "Arm's Ethos-U NPU (by Vela)",
}


def read_graph_file(path: Path) -> Graph:
    """Read the `.tflite` file at `path`, or the model that the C or C++ source file at `path` holds as an array."""
    if not path.is_file():
        raise InputError(f"model file {path} does not exist")
    try:
        _check_limit(path.stat().st_size, limits.MAX_FILE_BYTES, "bytes")
        is_source_code = path.suffix.lower() in c_array.SOURCE_SUFFIXES
        return read_graph(c_array.extract_model_bytes(path) if is_source_code else path.read_bytes())
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read_graph(data: bytes) -> Graph:
    """Parse `data`, or raise InputError if it is truncated or malformed. Constants are read-only views of `data`."""
    if data.startswith(b"version https://git-lfs"):
        raise InputError("this is a Git LFS pointer and not the model itself; fetch the model with `git lfs pull`")
    if not schema.is_tflite(data):
        raise InputError("this is not a TensorFlow Lite model; use an unmodified .tflite file")
    return copy_graph(_parse_flatbuffer(bytes(data)))


@lru_cache(maxsize=1)  # `convert` reads a file once to classify it and once to load it
def _parse_flatbuffer(data: bytes) -> Graph:
    try:
        return _FlatbufferReader(data).read_main_subgraph()
    except (struct.error, IndexError, TypeError, ValueError, OverflowError) as error:
        # The flatbuffers library has no verifier: it raises one of these on an out-of-bounds offset.
        raise _create_corrupt_file_error("an offset points outside the file") from error


def _create_corrupt_file_error(reason: str) -> InputError:
    return InputError(f"the model is truncated or corrupt ({reason}); export or copy it again")


def _check_limit(count: int, limit: int, unit: str) -> int:
    if count > limit:
        raise InputError(f"the model has {count:,} {unit} and the limit is {limit:,}; use a smaller model")
    return count


def _decode_name(raw: bytes | None) -> str:
    """Return `raw` truncated and without control characters, because names appear in messages and in generated C."""
    text = (raw or b"")[: limits.MAX_NAME_BYTES].decode(errors="replace")
    return sanitize_text(text, replacement="?")


def _read_int_vector(vector: NDArray[Any] | int, limit: int, unit: str) -> list[int]:
    """Return `vector` as a list of at most `limit` items. The generated accessors return 0 for an absent vector."""
    if isinstance(vector, int):
        return []
    _check_limit(len(vector), limit, unit)
    return list(vector.tolist())


class _FlatbufferReader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.model = tflite.Model.GetRootAs(data)
        if self.model.SubgraphsLength() == 0:
            raise _create_corrupt_file_error("the subgraph count is 0")
        self.subgraph = self.model.Subgraphs(0)
        self.tensor_count = _check_limit(self.subgraph.TensorsLength(), limits.MAX_TENSORS, "tensors")
        self.tensors: dict[int, Tensor] = {}
        self.constant_bytes = 0

    def reject_accelerator_code(self) -> None:
        """Runs before any tensor is read, because an accelerator's scratch tensors make the graph look corrupt."""
        for index in range(_check_limit(self.model.OperatorCodesLength(), limits.MAX_OPERATORS, "operator codes")):
            if accelerator := _ACCELERATORS.get(_decode_name(self.model.OperatorCodes(index).CustomCode())):
                raise InputError(
                    f"the model is compiled for {accelerator} and lacks the original operators; "
                    "use the int8 .tflite that it was compiled from"
                )

    def read_main_subgraph(self) -> Graph:
        self.reject_accelerator_code()
        count = _check_limit(self.subgraph.OperatorsLength(), limits.MAX_OPERATORS, "operators")
        operators = [self.read_operator(self.subgraph.Operators(index)) for index in range(count)]
        operators = [operator for operator in operators if not _fold_densify(operator)]
        inputs = self.read_operands(self.subgraph.InputsAsNumpy())
        outputs = self.read_operands(self.subgraph.OutputsAsNumpy())
        metadata_count = _check_limit(self.model.MetadataLength(), limits.MAX_OPERANDS, "metadata entries")
        metadata = {
            _decode_name(entry.Name()): bytes(self.read_buffer(entry.Buffer()))
            for entry in map(self.model.Metadata, range(metadata_count))
        }
        graph = Graph(operators, inputs, outputs, metadata)
        _check_topological_order(graph)
        return graph

    def read_operator(self, table: Any) -> Operator:
        if table.OpcodeIndex() >= self.model.OperatorCodesLength():
            raise _create_corrupt_file_error(f"operator code {table.OpcodeIndex()} does not exist")
        code = self.model.OperatorCodes(table.OpcodeIndex())
        builtin = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        if builtin == tflite.BuiltinOperator.CUSTOM:
            kind = _decode_name(code.CustomCode()) or "CUSTOM"
            if kind in schema.OPERATOR_CODES:
                kind = f"custom {kind}"
            options = {schema.CUSTOM_OPTIONS: bytes(table.CustomOptionsAsNumpy())}
        else:
            kind = schema.OPERATOR_KINDS.get(builtin, f"builtin operator {builtin}")
            options = _read_builtin_options(kind, table)
        outputs = self.read_operands(table.OutputsAsNumpy())
        if not outputs:
            raise InputError(f"the model has a {kind} with no output; export a stateless model")
        return Operator(kind, self.read_operands(table.InputsAsNumpy()), outputs, options)

    def read_operands(self, vector: NDArray[Any] | int) -> list[Tensor]:
        indices = _read_int_vector(vector, limits.MAX_OPERANDS, "tensors in one input or output list")
        return [self.get_tensor(index) for index in indices if index != _ABSENT]

    def get_tensor(self, index: int) -> Tensor:
        if index not in self.tensors:
            if not 0 <= index < self.tensor_count:
                raise _create_corrupt_file_error(f"tensor {index} does not exist")
            self.tensors[index] = self.read_tensor(self.subgraph.Tensors(index), f"tensor_{index}")
        return self.tensors[index]

    def read_tensor(self, table: Any, default_name: str) -> Tensor:
        name = _decode_name(table.Name()) or default_name
        shape = tuple(_read_int_vector(table.ShapeAsNumpy(), limits.MAX_RANK, f"dimensions in {name}"))
        if any(axis_size < 0 for axis_size in shape):
            raise InputError(f"{name} has the unknown shape {list(shape)}; export the model with a fixed input size")
        _check_limit(math.prod(axis_size or 1 for axis_size in shape), limits.MAX_TENSOR_ELEMENTS, f"values in {name}")
        if table.Type() not in schema.DTYPES or table.IsVariable():
            kind = "variable" if table.IsVariable() else schema.TYPE_NAMES.get(table.Type(), "unknown")
            raise InputError(f"tensor {name} has the unsupported type {kind}; use an int8 or float32 model")
        tensor = Tensor(name, shape, schema.DTYPES[table.Type()], _read_quantization(table.Quantization(), name, shape))
        buffer_bytes = self.read_buffer(table.Buffer())
        if sparsity := table.Sparsity():
            self.count_constant_bytes(tensor.nbytes)
            try:
                tensor.data = expand_sparse_values(buffer_bytes.view(tensor.dtype), shape, sparsity)
            except ValueError:
                raise _create_corrupt_file_error(f"{name} has an invalid sparse encoding") from None
        elif len(buffer_bytes) or tensor.size == 0:
            if len(buffer_bytes) != tensor.nbytes:
                raise _create_corrupt_file_error(
                    f"{name} has {len(buffer_bytes)} bytes of data, but its shape requires {tensor.nbytes}"
                )
            tensor.data = buffer_bytes.view(tensor.dtype).reshape(shape)
        return tensor

    def read_buffer(self, index: int) -> NDArray[np.uint8]:
        if index >= self.model.BuffersLength():
            raise _create_corrupt_file_error(f"buffer {index} does not exist")
        table = self.model.Buffers(index)
        if table.Offset() > 1:  # newer converters append the weights after the flatbuffer
            buffer_bytes = np.frombuffer(self.data, np.uint8, table.Size(), table.Offset())
        else:
            buffer_bytes = np.empty(0, np.uint8) if table.DataIsNone() else table.DataAsNumpy()
        self.count_constant_bytes(len(buffer_bytes))
        return buffer_bytes

    def count_constant_bytes(self, byte_count: int) -> None:
        """Tensors may share a buffer or be sparse, so the size of the file does not bound the size of the graph."""
        self.constant_bytes = _check_limit(
            self.constant_bytes + byte_count, limits.MAX_FILE_BYTES, "bytes of constants"
        )


def _fold_densify(operator: Operator) -> bool:
    """If `operator` is a DENSIFY, whose input `read_tensor` has expanded, make its output constant and return True."""
    if operator.kind != "DENSIFY" or (source := operator.inputs[0]).data is None:
        return False
    if (source.shape, source.dtype) != (operator.output.shape, operator.output.dtype):
        raise _create_corrupt_file_error(f"DENSIFY changes the shape or type of {source.name}")
    operator.output.data = source.data
    return True


def _read_quantization(table: Any, name: str, shape: tuple[int, ...]) -> Quantization | None:
    if table is None or table.ScaleLength() == 0:
        return None
    scales = table.ScaleAsNumpy()
    # Old converters left the weights' axis on 1-D biases, and TFLite Micro accepts that.
    axis = table.QuantizedDimension() if len(scales) > 1 and len(shape) > 1 else 0
    if len(scales) > 1 and not (0 <= axis < len(shape) and shape[axis] == len(scales)):
        raise _create_corrupt_file_error(f"{name} has {len(scales)} scales for the shape {list(shape)}")
    if table.ZeroPointLength() not in (0, 1, len(scales)):
        raise _create_corrupt_file_error(f"{name} has {len(scales)} scales and {table.ZeroPointLength()} zero points")
    return Quantization(scales, np.broadcast_to(np.asarray(table.ZeroPointAsNumpy(), np.int64), scales.shape), axis)


def _read_builtin_options(kind: str, operator: Any) -> dict[str, Any]:
    table = schema.get_options_table(kind)
    if table is None:
        return {}
    options = None
    if operator.BuiltinOptionsType() == schema.OPTIONS_TYPES[table]:
        options = tflite.BuiltinOptionsCreator(operator.BuiltinOptionsType(), operator.BuiltinOptions())
    options = options or schema.create_options(table)
    values = {name: getattr(options, field) for name, field in schema.get_option_fields(table).items()}
    return {
        name: _read_int_vector(value, limits.MAX_OPERANDS, f"values in {name}")
        if isinstance(value, np.ndarray)
        else value
        for name, value in values.items()
    }


def _check_topological_order(graph: Graph) -> None:
    """Raise InputError unless each activation of `graph` is written exactly once, before it is read."""
    defined = set(graph.inputs)
    for operator in [*graph.operators, Operator("the graph's output list", graph.outputs, [])]:
        for tensor in operator.inputs:
            if tensor.data is None and tensor not in defined:
                raise _create_corrupt_file_error(f"{operator.kind} reads {tensor.name} before it is written")
        for tensor in operator.outputs:
            if tensor.size == 0:  # `read_tensor` took it for an empty constant, but its shape may be a placeholder
                tensor.data = None
            if tensor in defined or tensor.data is not None:
                raise _create_corrupt_file_error(f"{tensor.name} is written twice")
            defined.add(tensor)
