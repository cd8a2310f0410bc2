"""NodeArg and ModelMetadata: what ONNX Runtime reports of a file, with the outputs' shapes from shape inference."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import onnx
from onnx import TensorShapeProto, ValueInfoProto, helper

from ..graph import Array
from ..onnx.importer.reader import as_text
from . import errors
from .options import SessionOptions
from .values import as_dtype, type_string

Size = int | str | None
_Shape = Sequence[Size] | None  # None if even the rank is unknown

_NO_VERSION = 2**63 - 1
_MOST_SHAPE_VALUES = 1024  # a larger initializer is a weight, whose values shape inference does not read


class NodeArg:
    """An input or an output. A dynamic axis has a name or None, and the shape of an unknown rank is empty."""

    def __init__(self, name: str, element_type: int, shape: _Shape) -> None:
        self.name, self.type = name, type_string(element_type)
        self._dtype, self._shape = as_dtype(element_type) if element_type else None, tuple(shape or ())

    @property
    def shape(self) -> list[Size]:
        return list(self._shape)

    def _checked(self, value: Any) -> Array:
        """As in ONNX Runtime, a list takes the declared type, and an array must have it."""
        try:
            array = np.asarray(value, self._dtype if isinstance(value, list) else None)
        except (ValueError, TypeError, OverflowError) as error:
            raise errors.InvalidArgument(f'The input "{self.name}" is not a {self.type}: {error}') from None
        if self._dtype is not None and array.dtype != self._dtype:
            raise errors.InvalidArgument(
                f'Unexpected input data type: "{self.name}" is a {self.type}, so it takes {self._dtype}; got '
                f"{array.dtype}."
            )
        if self._shape and array.shape != self._shape and not _fits(array.shape, self._shape):
            raise errors.InvalidArgument(
                f"Got invalid dimensions for input: {self.name} has the shape {self.shape}, got {list(array.shape)}."
            )
        return array

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class _SequenceArg(NodeArg):
    """A list of arrays, whose shapes ONNX Runtime neither reports nor checks."""

    def __init__(self, value: ValueInfoProto) -> None:
        super().__init__(value.name, value.type.sequence_type.elem_type.tensor_type.elem_type, None)
        self.type = f"seq({self.type})"

    def _checked(self, value: Any) -> Any:
        if not isinstance(value, list):
            raise errors.InvalidArgument(
                f'"{self.name}" is a {self.type}, so it takes a list; got {type(value).__name__}.'
            )
        return list(map(super()._checked, value))


def _is_sequence(value: ValueInfoProto) -> bool:
    return bool(value.type.HasField("sequence_type"))


def _input(value: ValueInfoProto) -> NodeArg:
    if _is_sequence(value):
        return _SequenceArg(value)
    return NodeArg(value.name, value.type.tensor_type.elem_type, _shape(value))


def _fits(shape: Sequence[int], declared: Sequence[Size]) -> bool:
    return len(shape) == len(declared) and all(
        size == wanted or not isinstance(wanted, int) for size, wanted in zip(shape, declared, strict=True)
    )


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    texts = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
    producer, graph, domain, description, graph_description = map(as_text, texts)
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    custom = {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props}
    return ModelMetadata(producer, graph, domain, description, graph_description, version, custom)


class Ports(NamedTuple):
    feedable: dict[str, NodeArg]  # the inputs and the overridable initializers, in the file's order
    inputs: list[NodeArg]
    overridable: list[NodeArg]  # inputs that have an initializer as their default
    outputs: list[NodeArg]


def ports_of(model: onnx.ModelProto, options: SessionOptions) -> Ports:
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    # Before IR version 4 every initializer had to be listed as an input, so none is meant as one.
    inputs = [_normalized(value, options) for value in graph.input if value.name not in stored or model.ir_version >= 4]
    feedable = {value.name: _input(value) for value in inputs}
    inferred = _inferred_outputs(model, inputs)
    names = {size.dim_param for value in (*inputs, *graph.value_info) for size in value.type.tensor_type.shape.dim}
    return Ports(
        feedable,
        [port for name, port in feedable.items() if name not in stored],
        [port for name, port in feedable.items() if name in stored],
        [_merged(declared, found, names) for declared, found in zip(graph.output, inferred, strict=True)],
    )


def _size(size: TensorShapeProto.Dimension) -> Size:
    return size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else as_text(size.dim_param) or None


def _shape(value: ValueInfoProto) -> _Shape:
    tensor = value.type.tensor_type
    return list(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None


def _normalized(value: ValueInfoProto, overrides: SessionOptions) -> ValueInfoProto:
    """With the free dimension overrides, and with no size of -1, which shape inference would compute with."""
    if _is_sequence(value):
        return value

    def fixed(size: TensorShapeProto.Dimension) -> Size:
        if isinstance(declared := _size(size), int):
            return declared
        by_name = overrides._sizes_by_name.get(size.dim_param, declared)
        return overrides._sizes_by_denotation.get(as_text(size.denotation).lower(), by_name)

    tensor = value.type.tensor_type
    shape = list(map(fixed, tensor.shape.dim)) if tensor.HasField("shape") else None
    return helper.make_tensor_value_info(value.name, tensor.elem_type, shape)


def _inferred_outputs(model: onnx.ModelProto, inputs: Sequence[ValueInfoProto]) -> Sequence[ValueInfoProto]:
    """From a copy of the model that has its weights as inputs, and declares no outputs' shapes."""
    graph, names = model.graph, {value.name for value in inputs}
    small, weights = [], []
    for tensor in (tensor for tensor in graph.initializer if tensor.name not in names):
        if math.prod(tensor.dims) <= _MOST_SHAPE_VALUES:
            small.append(tensor)
        else:
            weights.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    outputs = [ValueInfoProto(name=value.name) for value in graph.output]
    inner = {name for node in graph.node for name in node.output} - {value.name for value in outputs}
    tensors = (value for value in graph.value_info if value.name in inner and value.type.HasField("tensor_type"))
    hints = [_normalized(value, SessionOptions()) for value in tensors]
    bare = onnx.ModelProto(
        ir_version=max(model.ir_version, 4),
        opset_import=model.opset_import,
        functions=model.functions,
        graph=helper.make_graph(graph.node, "", [*inputs, *weights], outputs, small, value_info=hints),
    )
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return list(onnx.shape_inference.infer_shapes(bare, data_prop=True).graph.output)
    return outputs


def _merged(declared: ValueInfoProto, inferred: ValueInfoProto, names: Collection[str]) -> NodeArg:
    """A number wins over a name, the declared name over the inferred one, and a conflict leaves the size unknown."""
    if _is_sequence(declared):
        return _SequenceArg(declared)

    def merged(stated: Size, found: Size) -> Size:
        if isinstance(stated, int):
            return stated if stated == found or not isinstance(found, int) else None
        return found if isinstance(found, int) else stated or (found if found in names else None)

    stated, found = _shape(declared), _shape(inferred)
    if found is not None:
        stated = [None] * len(found) if stated is None else stated
        stated = list(map(merged, stated, found)) if len(stated) == len(found) else None
    return NodeArg(declared.name, declared.type.tensor_type.elem_type or inferred.type.tensor_type.elem_type, stated)
