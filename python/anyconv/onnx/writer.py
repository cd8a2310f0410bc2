"""From a Network to an ONNX file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import onnx
from onnx import helper, numpy_helper

from ..errors import UnsupportedError
from ..files import PathLike, atomic_write
from ..graph import Array, Constant, State, snapshot
from ..layers.ports import Port
from .network import Call, Names, Network
from .opsets import downgrade


def write(network: Network, name: str, metadata: Mapping[str, str], path: PathLike) -> None:
    network, opset = downgrade(network)
    arrays = _arrays(network)
    size = sum(array.nbytes for array in arrays.values())
    if size >= 2**31 - 2**24:  # protobuf's limit, less room for the nodes
        raise UnsupportedError(f"{name} has {size:,} bytes of weights, and an ONNX file holds 2 GB. Use safetensors.")

    opsets = [helper.make_opsetid("", opset)]
    model = onnx.ModelProto(
        ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets, producer_name="anyconv"
    )
    helper.set_model_props(model, dict(metadata))
    graph, node_names = model.graph, Names()
    graph.name = name
    graph.input.extend(map(_value_info, network.inputs))
    graph.output.extend(map(_value_info, network.outputs))
    graph.node.extend(_node(call, node_names.fresh(call.name), opset) for call in network.calls)
    for key, array in arrays.items():  # made in place, which spares two copies of the weights
        tensor = graph.initializer.add(
            name=key, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype)
        )
        tensor.raw_data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    with atomic_write(path) as temporary:
        temporary.write_bytes(model.SerializeToString())


def _arrays(network: Network) -> dict[str, Array]:
    """The stored tensors, all from one moment even if another thread is training."""
    states = {name: edge for name, edge in network.stored.items() if isinstance(edge, State)}
    values = dict(zip(states, snapshot(states.values()), strict=True))
    return {
        name: edge.array if isinstance(edge, Constant) else values[name].array for name, edge in network.stored.items()
    }


def _value_info(port: Port) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), port.shape)


def _node(call: Call, name: str, opset: int) -> onnx.NodeProto:
    node, schema = helper.make_node(call.op, call.inputs, call.outputs, name), onnx.defs.get_schema(call.op, opset)
    for key, value in call.attrs.items():
        kind: Any = schema.attributes[key].type
        node.attribute.append(helper.make_attribute(key, _attribute(value), attr_type=kind.value))
    return node


def _attribute(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return helper.np_dtype_to_tensor_dtype(value)
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
