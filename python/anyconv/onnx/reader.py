"""From an ONNX file to a Network, which keeps nothing of the protobuf."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

import onnx
from onnx import AttributeProto, TensorProto

from ..errors import ModelError, ShapeError, UnsupportedError
from ..files import PathLike, diagnose, read_file
from ..graph import HOST, Array, Constant, DType, Edge, Origin, Tape
from ..graph.arrays import clean, computed_type
from ..graph.limits import require_nodes, require_rank, require_shape
from ..layers.ports import Port
from .branches import nested
from .inlining import STANDARD_DOMAINS, Inliner, all_nodes
from .network import Call, Names, Network, in_order
from .opsets import OLDEST, is_unchanged, upgrade
from .parameters import with_parameters
from .support import require_supported

Source = PathLike | bytes | bytearray | memoryview | onnx.ModelProto

_TYPES: dict[int, DType] = {
    TensorProto.FLOAT: np.dtype(np.float32),
    TensorProto.DOUBLE: np.dtype(np.float64),
    TensorProto.FLOAT16: np.dtype(np.float16),
    TensorProto.BOOL: np.dtype(np.bool_),
    **{
        getattr(TensorProto, f"{kind}{bits}"): np.dtype(f"{kind.lower()}{bits}")
        for kind in ("INT", "UINT")
        for bits in (8, 16, 32, 64)
    },
}
_FILLS = frozenset({"ConstantOfShape", "Expand", "Range", "Tile"})
_TYPE_ATTRIBUTES = {  # integers that stand for element types; but for Cast, 0 says that there is none
    ("Cast", "to"),
    ("DequantizeLinear", "output_dtype"),
    ("EyeLike", "dtype"),
    ("QuantizeLinear", "output_dtype"),
    ("QuantizeLinear", "precision"),
}


def read(source: Source) -> tuple[Network, dict[str, str]]:
    """The network and the metadata."""
    model, folder = _parse(source)
    graph, opset = model.graph, _opset(model)
    if graph.sparse_initializer:
        raise UnsupportedError(
            f'"{graph.sparse_initializer[0].values.name}" is a sparse tensor, which is not supported.'
        )

    stored: dict[str, Edge] = {}
    flat = Inliner(model, opset)
    attributes = ((node.name, each.t) for node in flat.nodes for each in node.attribute if each.HasField("t"))
    _require_room(chain(flat.initializers, attributes))
    for name, tensor in flat.initializers:
        if name in stored:
            raise ModelError(f'The model has two initializers named "{name}".')
        stored[name] = Constant(_array(tensor, f'Initializer "{name}"', folder))
    inputs = tuple(_port(value) for value in graph.input if value.name not in stored)
    outputs = tuple(_port(value) for value in graph.output)
    if len({port.name for port in inputs}) < len(inputs):
        raise ModelError(f"The model names an input twice: {[port.name for port in inputs]}.")

    given = [*stored, *(port.name for port in inputs)]
    calls = in_order(_calls(flat.nodes, opset, folder), given, [port.name for port in outputs])
    network = upgrade(Network(calls, stored, inputs, outputs), opset).up_to(outputs)
    network = require_supported(replace(network, header=_header(model)))
    _try_fills(network)
    return nested(with_parameters(network)), {entry.key: entry.value for entry in model.metadata_props}


def _require_room(tensors: Iterable[tuple[str, TensorProto]]) -> None:
    """Any number of tensors may name the same bytes of an external file."""
    needed = 0
    for name, tensor in tensors:
        if tensor.data_location == TensorProto.EXTERNAL and tensor.data_type in _TYPES:
            require_rank(f'"{name}"', len(tensor.dims))
            needed += max(math.prod(tensor.dims), 0) * computed_type(_TYPES[tensor.data_type]).itemsize
            if needed > HOST.capacity:
                raise ModelError(
                    f'"{name}" brings the external data to {needed:,} bytes; the limit for external '
                    f"data is the host's memory, {HOST.capacity:,}."
                )


def _header(model: onnx.ModelProto) -> dict[str, Any]:
    header = {name: getattr(model, name) for name in ("doc_string", "domain", "model_version") if model.HasField(name)}
    return {name: value for name, value in header.items() if not isinstance(value, bytes)}


def _try_fills(network: Network) -> None:
    """So that a constant of an absurd size is refused now, and not at the first run, if no input decides its size."""
    with Tape().active() as tape:
        for call in network.calls:
            if call.op in _FILLS and all(name in network.stored for name in call.inputs):
                with tape.within(Origin(call.name, call.op)), suppress(ShapeError):
                    call.apply(call.operands(network.stored))


def _parse(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and the folder that its external data lies in."""
    folder, what, contents = None, "The model", None
    if isinstance(source, (str, os.PathLike)):
        folder, what, contents = Path(source).absolute().parent, f'"{source}"', read_file(source)
    elif isinstance(source, (bytes, bytearray, memoryview)):
        contents = bytes(source)
    elif not isinstance(source, onnx.ModelProto):
        raise ModelError(f"An ONNX model comes as a path, bytes or an onnx.ModelProto, got {type(source).__name__}.")

    def damaged(reason: str) -> ModelError:
        return ModelError(
            f"{what} is not a whole ONNX file: {(contents is not None and diagnose(contents)) or reason}."
        )

    try:
        model = source if isinstance(source, onnx.ModelProto) else onnx.ModelProto.FromString(contents or b"")
    except DecodeError:
        if contents is not None and contents[8:10] == b'{"':
            raise damaged("it is a safetensors file, which holds only weights; give it to load_state_dict") from None
        raise damaged("it is cut off, damaged or of another format") from None
    if not model.graph.output:
        raise damaged("it has no graph with outputs, so it may be cut off or of another format")
    if not model.opset_import:
        raise damaged("it names no opset, so it may be cut off")
    require_nodes(what, len(model.graph.node))
    nodes = [node for owner in (model.graph, *model.functions) for node in all_nodes(owner.node)]
    graphs = [model.graph, *(each.g for node in nodes for each in node.attribute if each.HasField("g"))]
    names = [value.name for graph in graphs for value in (*graph.input, *graph.output, *graph.initializer)]
    names += [text for node in nodes for text in (node.name, node.op_type, node.domain, *node.input, *node.output)]
    names += [text for node in nodes for each in node.attribute for text in (each.name, each.ref_attr_name)]
    names += [text for function in model.functions for text in (*function.input, *function.output)]
    if not all(isinstance(name, str) for name in names):  # protobuf gives bytes for what is not UTF-8
        raise damaged("some of its names are not text")
    return model, folder


def _opset(model: onnx.ModelProto) -> int:
    newest = onnx.defs.onnx_opset_version()
    imports = (entry for owner in (model, *model.functions) for entry in owner.opset_import)
    opset: int = next((entry.version for entry in imports if entry.domain in STANDARD_DOMAINS), newest)
    if (
        0 < opset < OLDEST
        and not model.functions
        and all(is_unchanged(node, opset) for node in all_nodes(model.graph.node))
    ):
        return OLDEST
    if not OLDEST <= opset <= newest:
        remedy = "Convert it with onnx.version_converter" if opset < OLDEST else "A newer onnx package may know it"
        raise UnsupportedError(f"The model has opset {opset}; {OLDEST} to {newest} are supported. {remedy}.")
    return opset


def _calls(nodes: Iterable[onnx.NodeProto], opset: int, folder: Path | None) -> list[Call]:
    calls, names = [], Names()
    for node in nodes:
        standard = node.domain in STANDARD_DOMAINS
        op = node.op_type if standard else f"{node.domain}.{node.op_type}"
        call = Call(op, names.fresh(node.name or next(iter(node.output), op)), tuple(node.input), tuple(node.output))
        # An operator that is unknown or holds a subgraph is refused by name later, together with all others.
        if standard and onnx.defs.has(op) and op != "If" and not any(each.HasField("g") for each in node.attribute):
            _check(node, call, opset)
            attrs = {attribute.name: _attribute(attribute, call, folder) for attribute in node.attribute}
            call = replace(call, attrs={name: value for name, value in attrs.items() if value is not None})
        calls.append(call)
    return calls


def _check(node: onnx.NodeProto, call: Call, opset: int) -> None:
    """That the node has the inputs and attributes of its operator's schema. Tensors are checked as they are read."""
    variadic = onnx.defs.OpSchema.FormalParameterOption.Variadic
    if "" in call.inputs and any(formal.option == variadic for formal in onnx.defs.get_schema(call.op).inputs):
        raise ModelError(f"{call} is invalid: one of its inputs has no name.")
    bare = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    bare.attribute.extend(
        onnx.helper.make_attribute(attribute.name, onnx.numpy_helper.from_array(np.zeros(1)))
        if attribute.type == AttributeProto.TENSOR
        else attribute
        for attribute in node.attribute
    )
    if call.op == "GroupNormalization" and 18 <= opset < 21:
        opset = 21  # the checker refuses the older one as deprecated, but files have it
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        onnx.checker.check_node(bare, context)
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(f"{call} is invalid: {str(error).splitlines()[0]}") from None


def _attribute(attribute: AttributeProto, call: Call, folder: Path | None) -> Any:
    if attribute.ref_attr_name:
        raise ModelError(f'{call} takes "{attribute.name}" from a function, but is not in one.')
    value = onnx.helper.get_attribute_value(attribute)
    if (call.op, attribute.name) in _TYPE_ATTRIBUTES:
        return _dtype(value, str(call)) if value or call.op == "Cast" else None
    if attribute.type == AttributeProto.STRINGS:
        return [each.decode(errors="replace") for each in value]
    if isinstance(value, TensorProto):
        return _array(value, str(call), folder)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _dtype(code: int, what: str) -> DType:
    if code in _TYPES:
        return _TYPES[code]
    if not code or code not in TensorProto.DataType.values():
        raise ModelError(f"{what} has no valid element type.")
    raise UnsupportedError(f"{what} has the type {TensorProto.DataType.Name(code).lower()}, which is not supported.")


def _array(tensor: TensorProto, what: str, folder: Path | None) -> Array:
    dtype = _dtype(tensor.data_type, what)
    if any(size < 0 for size in tensor.dims):
        raise ModelError(f"{what} has the impossible shape {tuple(tensor.dims)}.")
    require_shape(what, tensor.dims)
    if tensor.data_location == TensorProto.EXTERNAL and folder is None:
        raise ModelError(f"{what} lies in an external data file. Load the model by its path, so that it can be found.")
    try:
        array = onnx.numpy_helper.to_array(tensor, str(folder or ""))
    except (onnx.checker.ValidationError, ValueError, TypeError, OSError) as error:
        raise ModelError(f"{what}, of shape {tuple(tensor.dims)}, cannot be read: {error}") from None
    return clean(array, computed_type(dtype))


def _port(value: onnx.ValueInfoProto) -> Port:
    kind = value.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f'"{value.name}" is a {str(kind).removesuffix("_type")}; only tensors are supported.')
    declared = value.type.tensor_type
    require_rank(f'"{value.name}"', len(declared.shape.dim))
    sizes = tuple(size.dim_value if size.dim_value > 0 else size.dim_param or None for size in declared.shape.dim)
    dtype = _dtype(declared.elem_type, f'"{value.name}"') if declared.elem_type else None
    return Port(value.name, sizes if declared.HasField("shape") else None, dtype)
