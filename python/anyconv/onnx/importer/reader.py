"""Parses an ONNX file into a Network, which keeps nothing of the protobuf."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

import onnx
from onnx import AttributeProto, TensorProto

from ...errors import ModelError, ShapeError, UnsupportedError
from ...graph import Constant, Edge, Origin, Tape
from ...graph.limits import require_nodes
from ...layers.base.ports import Port
from ...system.files import PathLike, diagnose, read_file
from ..float16 import folded
from ..int8 import master_weights, with_master_weights
from ..network import Call, Names, Network, in_order
from ..opsets import OLDEST, is_unchanged, upgrade
from ..record import RECORD_KEY, Record, read_record
from .contrib import decomposed, is_contrib
from .inlining import STANDARD_DOMAINS, Inliner, all_nodes
from .inventory import Inventory
from .modes import for_inference
from .subgraphs import BODIES, nested
from .support import refused, require_some_support, require_supported, with_refusals
from .tensors import read_array, read_dtype, read_port, require_room, unsupported_type
from .trainable.dynamo import is_from_dynamo, read_dynamo
from .trainable.evidence import Evidence
from .trainable.parameters import with_parameters, with_recorded_states
from .trainable.torchscript import is_from_torchscript, read_torchscript, state_order

Source = PathLike | bytes | bytearray | memoryview | onnx.ModelProto

_FILLS = frozenset({"ConstantOfShape", "Expand", "Range", "Tile"})
_FLAGS = frozenset({"keepdims", "noop_with_empty_axes", "sorted"})  # runtimes disagree on any other value
_TYPE_ATTRIBUTES = {  # integers that stand for element types; but for Cast, 0 says that there is none
    ("Cast", "to"),
    ("DequantizeLinear", "output_dtype"),
    ("EyeLike", "dtype"),
    ("QuantizeLinear", "output_dtype"),
    ("QuantizeLinear", "precision"),
    *((f"Random{kind}{like}", "dtype") for kind in ("Normal", "Uniform") for like in ("", "Like")),
    ("SequenceEmpty", "dtype"),
}


def read(
    model: onnx.ModelProto, path: Path | None, *, keep_modes: bool = False
) -> tuple[Network, Inventory, dict[str, str]]:
    """The network, what is known of its tensors, and the metadata, from what `parse` returns.

    With `keep_modes`, a node's `training_mode` holds in inference too, as the standard has it.
    """
    graph, opset = model.graph, _opset(model)
    if graph.sparse_initializer:
        raise UnsupportedError(
            f'"{graph.sparse_initializer[0].values.name}" is a sparse tensor, which is not supported.'
        )

    stored: dict[str, Edge] = {}
    flat = Inliner(model, opset)
    attributes = ((node.name, each.t) for node in flat.nodes for each in node.attribute if each.HasField("t"))
    require_room(chain(flat.initializers, attributes))
    unread: dict[str, Call] = {}
    for name, tensor in flat.initializers:
        if name in stored or name in unread:
            raise ModelError(f'The model has two initializers named "{name}".')
        if kind := unsupported_type(tensor.data_type):
            unread[name] = refused(Call("Constant", name, (), (name,)), f"An initializer of {kind}")
        else:
            stored[name] = Constant(read_array(tensor, f'Initializer "{name}"', path))
    fed = (value for value in graph.input if value.name not in stored and value.name not in unread)
    inputs = tuple(read_port(value.name, value.type) for value in fed)
    outputs = tuple(_port_or_name(value.name, value.type) for value in graph.output)
    if len({port.name for port in inputs}) < len(inputs):
        raise ModelError(f"The model names an input twice: {[port.name for port in inputs]}.")

    given = [*stored, *(port.name for port in inputs)]
    calls = in_order([*unread.values(), *_calls(flat.nodes, opset, path)], given, [port.name for port in outputs])
    network = Network(calls, stored, inputs, outputs, header=_header(model))
    metadata = {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props}
    record = read_record(metadata.pop(RECORD_KEY)) if RECORD_KEY in metadata else None
    if record:
        network, stored = folded(network, record.roles())
    network = decomposed(upgrade(network, opset), opset).up_to(outputs)
    network = with_refusals(network if keep_modes else for_inference(network))
    _try_fills(network)
    masters = master_weights(network, record.roles()) if record else {}
    if record and record.describes(stored | masters):
        network, inventory = with_recorded_states(with_master_weights(network, masters), record, stored | masters)
    else:
        evidence = _evidence(model, record, network, stored)
        network, inventory = with_parameters(network, evidence, state_order(stored))
    network = nested(network)
    require_some_support(network)
    _require_output_types(network, graph.output)
    return network, inventory, metadata


def _port_or_name(name: str, declared: onnx.TypeProto) -> Port:
    with suppress(UnsupportedError):
        return read_port(name, declared)
    return Port(name)


def _require_output_types(network: Network, outputs: Iterable[onnx.ValueInfoProto]) -> None:
    """An output of another type is no obstacle to `cut` if it comes from an unsupported node, as ZipMap's does."""
    try:
        require_supported(network)
    except UnsupportedError:
        return
    for value in outputs:
        read_port(value.name, value.type)


def _evidence(model: onnx.ModelProto, record: Record | None, network: Network, stored: Mapping[str, Edge]) -> Evidence:
    if record:
        return record.evidence(network)
    if is_from_dynamo(model):
        return read_dynamo(model, network, stored)
    return read_torchscript(network, stored) if is_from_torchscript(model) else {}


def as_text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")


def _header(model: onnx.ModelProto) -> dict[str, Any]:
    header = {name: getattr(model, name) for name in ("doc_string", "domain", "model_version") if model.HasField(name)}
    return {name: as_text(value) if isinstance(value, bytes) else value for name, value in header.items()}


def _try_fills(network: Network) -> None:
    """So that a constant of an absurd size is refused now, and not at the first run, if no input decides its size."""
    with Tape().active() as tape:
        for call in network.calls:
            if call.op in _FILLS and all(name in network.stored for name in call.inputs):
                with tape.within(Origin(call.name, call.op)), suppress(ShapeError):
                    call.apply(call.operands(network.stored))


def parse(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model, and its path, which its external data is relative to."""
    path, what, contents = None, "The model", None
    if isinstance(source, (str, os.PathLike)):
        path, what, contents = Path(source).absolute(), f'"{source}"', read_file(source)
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
    ports = (value.type.tensor_type.shape for value in (*model.graph.input, *model.graph.output))
    names += [size.dim_param for shape in ports for size in shape.dim]
    names += [text for function in model.functions for text in (*function.input, *function.output)]
    if not all(isinstance(name, str) for name in names):  # protobuf gives bytes for what is not UTF-8
        raise damaged("some of its names are not text")
    return model, path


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


def _calls(nodes: Iterable[onnx.NodeProto], opset: int, path: Path | None) -> list[Call]:
    calls, names = [], Names()
    for node in nodes:
        standard = node.domain in STANDARD_DOMAINS
        op = node.op_type if standard else f"{node.domain}.{node.op_type}"
        call = Call(op, names.fresh(node.name or next(iter(node.output), op)), tuple(node.input), tuple(node.output))
        # An operator that is unknown is refused by name later, together with all others.
        has_own_check = op in BODIES or is_contrib(op, opset)
        if has_own_check or (standard and onnx.defs.has(op) and not _takes_graphs(op)):
            if not has_own_check:
                _check(node, call, opset)
            if kind := next(filter(None, map(unsupported_type, _element_types(node))), None):
                calls.append(refused(call, f"{op} to {kind}" if op == "Cast" else f"{op} of {kind}"))
                continue
            attrs = {attribute.name: _attribute(attribute, call, path) for attribute in node.attribute}
            call = replace(call, attrs={name: value for name, value in attrs.items() if value is not None})
        calls.append(call)
    return calls


@cache
def _takes_graphs(op: str) -> bool:
    return any(each.type == each.type.GRAPH for each in onnx.defs.get_schema(op).attributes.values())


def _element_types(node: onnx.NodeProto) -> list[int]:
    return [each.i if (node.op_type, each.name) in _TYPE_ATTRIBUTES else each.t.data_type for each in node.attribute]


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


def _attribute(attribute: AttributeProto, call: Call, path: Path | None) -> Any:
    if attribute.ref_attr_name:
        raise ModelError(f'{call} takes "{attribute.name}" from a function, but is not in one.')
    value = onnx.helper.get_attribute_value(attribute)
    if (call.op, attribute.name) in _TYPE_ATTRIBUTES:
        return read_dtype(value, str(call)) if value or call.op == "Cast" else None
    if attribute.name in _FLAGS and value not in (0, 1):
        raise ModelError(f'{call} needs 0 or 1 as "{attribute.name}", got {value}.')
    if attribute.type == AttributeProto.STRINGS:
        return list(map(as_text, value))
    if attribute.type == AttributeProto.TYPE_PROTOS:
        return [_port_or_name(call.name, declared) for declared in value]
    if isinstance(value, TensorProto):
        return read_array(value, str(call), path)
    return as_text(value) if isinstance(value, bytes) else value
