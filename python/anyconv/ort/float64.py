"""Refuses float64 arithmetic, which ONNX Runtime does in float64 and anyconv would do in float32."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
from onnx import TensorProto

from . import errors

_CURE = "anyconv has no float64. Convert the model to float32, or run it with ac.Session, which computes in float32."


def require_no_float64(model: onnx.ModelProto) -> None:
    """A float64 tensor may only be cast to float32. So no node passes the type on, and none need be inferred."""
    for body in (model.graph, *model.functions):
        scopes = list(_scopes(body))
        doubles = {name for scope in scopes for name in _declared(scope)}
        for node in (node for scope in scopes for node in scope.node):
            if found := doubles.intersection(node.input[1:] if _is_conversion(node) else node.input):
                raise errors.NotImplemented(f'{node.op_type} reads the float64 tensor "{min(found)}". {_CURE}')
        results = (value if isinstance(value, str) else value.name for scope in scopes for value in scope.output)
        if found := doubles.intersection(results):
            raise errors.NotImplemented(f'The output "{min(found)}" is float64. {_CURE}')


def _scopes(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """Itself and its subgraphs, which read its names."""
    yield body
    for attribute in (attribute for node in body.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _scopes(attribute.g)


def _declared(scope: onnx.GraphProto | onnx.FunctionProto) -> Iterator[str]:
    if isinstance(scope, onnx.GraphProto):
        yield from (value.name for value in scope.input if value.type.tensor_type.elem_type == TensorProto.DOUBLE)
        yield from (tensor.name for tensor in scope.initializer if tensor.data_type == TensorProto.DOUBLE)
    for node in scope.node:
        types = (each.i if each.name in ("to", "dtype") else each.t.data_type for each in node.attribute)
        if TensorProto.DOUBLE in types:
            yield from node.output


def _is_conversion(node: onnx.NodeProto) -> bool:
    """Exporters write a Python float as a float64 constant and a CastLike."""
    to_float32 = any(each.name == "to" and each.i == TensorProto.FLOAT for each in node.attribute)
    return node.op_type == "CastLike" or (node.op_type == "Cast" and to_float32)
