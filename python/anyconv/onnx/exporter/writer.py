"""Serializes a Network as an ONNX file."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

import onnx
from onnx import helper, numpy_helper

from ...graph import BOOL, INT, Array, Constant, DType, Edge, State, snapshot
from ...graph.arrays import computed_type
from ...layers.base.layer import Layer
from ...layers.base.ports import Port
from ...system.files import PathLike, atomic_write
from ..float16 import in_float16
from ..importer.subgraphs import Body, flattened, nested, own_inputs
from ..importer.support import require_supported
from ..int8 import in_integers
from ..network import Call, Names, Network
from ..opsets import downgrade
from ..record import RECORD_KEY, with_record

_MOST_INLINE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_LEAST_EXTERNAL_BYTES = 1024  # shape inference reads the values of smaller tensors
_ALIGNMENT = 64  # for a runtime that maps the file


def write(
    network: Network, layer: Layer, metadata: Mapping[str, str], guesses: Collection[Edge], path: PathLike, dtype: DType
) -> None:
    """Writes the network of `layer`. `guesses` are the tensors that were told to be parameters or not by a guess."""
    require_supported(network, in_branches=True)
    network, opset = downgrade(flattened(network))
    network, record = with_record(network, layer._states(), guesses)
    network, arrays = in_integers(network, _arrays(network))
    if dtype == np.float16:
        network, arrays = in_float16(network, arrays)

    opsets = [helper.make_opsetid("", opset)]
    model = onnx.ModelProto(
        ir_version=helper.find_min_ir_version_for(opsets),
        opset_import=opsets,
        producer_name="anyconv",
        **network.header,
    )
    helper.set_model_props(model, {**metadata, RECORD_KEY: record})
    graph = model.graph
    graph.name = layer.layer_type
    graph.input.extend(map(_value_info, network.inputs))
    graph.output.extend(map(_value_info, network.outputs))
    graph.node.extend(_nodes(nested(network).calls, opset, Names(), network.names()))
    with atomic_write(path) as temporary, ExitStack() as files:  # neither file is replaced until both are written
        data, beside = None, Path(path).with_name(f"{Path(path).name}.data")
        if sum(array.nbytes for array in arrays.values()) >= _MOST_INLINE_BYTES:
            data = files.enter_context(files.enter_context(atomic_write(beside)).open("wb"))
        for key, array in arrays.items():  # made in place, which spares two copies of the weights
            _fill(graph.initializer.add(name=key), array, data, beside.name)
        if any(port.dtype is None for port in network.outputs):  # of a tail, which only ONNX's own rules describe
            inferred = onnx.shape_inference.infer_shapes(model).graph.output
            for output, found in zip(graph.output, inferred, strict=True):
                output.CopyFrom(found)
        temporary.write_bytes(model.SerializeToString())


def _fill(tensor: onnx.TensorProto, array: Array, data: BinaryIO | None, location: str) -> None:
    """With `data`, the values go into that file, as external data."""
    tensor.dims.extend(array.shape)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    values = array.astype(array.dtype.newbyteorder("<"), copy=False)
    if data is None or values.nbytes < _LEAST_EXTERNAL_BYTES:
        tensor.raw_data = values.tobytes()
        return
    data.write(bytes(-data.tell() % _ALIGNMENT))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": data.tell(), "length": values.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    data.write(np.ascontiguousarray(values).data)


def _arrays(network: Network) -> dict[str, Array]:
    """The stored tensors, all from one moment even if another thread is training."""
    states = {name: edge for name, edge in network.stored.items() if isinstance(edge, State)}
    values = dict(zip(states, snapshot(states.values()), strict=True))
    return {
        name: edge.array if isinstance(edge, Constant) else values[name].array for name, edge in network.stored.items()
    }


def _value_info(port: Port) -> onnx.ValueInfoProto:
    if port.dtype is None:
        return onnx.ValueInfoProto(name=port.name)
    make = helper.make_tensor_sequence_value_info if port.is_sequence else helper.make_tensor_value_info
    return make(port.name, helper.np_dtype_to_tensor_dtype(port.dtype), port.shape)


def _nodes(calls: Iterable[Call], opset: int, node_names: Names, tensor_names: Names) -> Iterator[onnx.NodeProto]:
    def graph(call: Call, body: Body, name: str) -> onnx.GraphProto:
        """A subgraph's outputs must be distinct tensors of its own."""
        ends = [Call("Identity", name, (each,), (tensor_names.fresh(each),)) for each in body.outputs]
        nodes = list(_nodes([*body.calls, *ends], opset, node_names, tensor_names))
        inputs, outputs = list(map(Port, body.parameters)), [Port(end.outputs[0]) for end in ends]
        if call.op == "Loop":
            inputs[:2] = Port(inputs[0].name, (), INT), Port(inputs[1].name, (), BOOL)
        for index, port in enumerate(reversed(call.attrs.get("scanned", ())), 1):  # needed if there is no iteration
            dtype = None if port.dtype is None else computed_type(port.dtype)
            outputs[-index] = replace(port, name=outputs[-index].name, dtype=dtype)
        return helper.make_graph(nodes, name, list(map(_value_info, inputs)), list(map(_value_info, outputs)))

    for call in calls:
        node = helper.make_node(call.op, own_inputs(call), call.outputs, node_names.fresh(call.name))
        for key, value in call.attrs.items():
            if key != "scanned":
                kind: Any = onnx.defs.get_schema(call.op, opset).attributes[key].type
                written = graph(call, value, f"{call.name}/{key}") if isinstance(value, Body) else _attribute(value)
                node.attribute.append(helper.make_attribute(key, written, attr_type=kind.value))
        yield node


def _attribute(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return helper.np_dtype_to_tensor_dtype(value)
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
