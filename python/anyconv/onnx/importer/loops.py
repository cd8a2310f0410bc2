"""Checks a file's Loop or Scan node, and brings its variants into the one form that the operators have."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx import AttributeProto, GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper

from ...errors import ModelError, UnsupportedError
from ..network import Names

_SCAN_LISTS = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")
_ATTRIBUTES = {
    "Loop": {"body": AttributeProto.GRAPH},
    "Scan": {"body": AttributeProto.GRAPH, "num_scan_inputs": AttributeProto.INT}
    | dict.fromkeys(_SCAN_LISTS, AttributeProto.INTS),
}


class LoopForm(NamedTuple):
    before: list[NodeProto]  # they give the inputs that the node leaves out
    inputs: list[str]
    parameters: list[str]  # of the body, one for each input
    body: GraphProto
    attributes: list[AttributeProto]


def _constant(name: str, value: object) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))


def in_one_form(node: NodeProto, name: str, names: Names) -> LoopForm:
    who, is_loop = f'{node.op_type} "{name}"', node.op_type == "Loop"
    attributes = {attribute.name: attribute for attribute in node.attribute}
    for key, attribute in attributes.items():
        if _ATTRIBUTES[node.op_type].get(key) != attribute.type:
            raise ModelError(f'{who} has an invalid attribute, "{key}".')
    body = attributes.pop("body", AttributeProto()).g
    stored = {tensor.name for tensor in body.initializer}
    values = [value for value in body.input if value.name not in stored]
    inputs, before = list(node.input), []
    if is_loop:
        inputs += [""] * (2 - len(inputs))
        for index, default in enumerate((np.iinfo(np.int64).max, True)):
            if not inputs[index]:
                inputs[index] = names.fresh(f"{name}/{('trips', 'condition')[index]}")
                before.append(_constant(inputs[index], default))
    carried = len(inputs) - (2 if is_loop else attributes.get("num_scan_inputs", AttributeProto()).i)
    parameters = [value.name for value in values]
    if not (all(inputs) and all(parameters) and len(inputs) == len(parameters) == len(set(parameters))):
        raise ModelError(f"{who} needs a body with one input for each of its own {len(inputs)}.")
    if not 0 <= carried < len(inputs) or not carried <= len(node.output) == len(body.output) - is_loop:
        raise ModelError(f"{who} needs a body that gives each carried value, and an output for each of the body's.")
    if scanned := [value.type for value in body.output[is_loop + carried :]]:
        attributes["scanned"] = helper.make_attribute("scanned", scanned)
    if is_loop:
        body, parameters[:2] = _with_scalar_counters(body, values[:2], names)
    return LoopForm(before, inputs, parameters, body, list(attributes.values()))


def _with_scalar_counters(
    body: GraphProto, counters: list[ValueInfoProto], names: Names
) -> tuple[GraphProto, list[str]]:
    """ONNX Runtime gives the iteration and the condition the rank that the body declares, which may be 1."""
    parameters, nodes = [], []
    for value in counters:
        parameters.append(value.name)
        if value.type.tensor_type.shape.dim:
            parameters[-1], shape = (names.fresh(f"{value.name}/{part}") for part in ("scalar", "shape"))
            nodes += [_constant(shape, [1]), helper.make_node("Reshape", [parameters[-1], shape], [value.name])]
    if nodes:
        body = helper.make_graph([*nodes, *body.node], body.name, [], body.output, body.initializer)
    return body, parameters


def is_batched_scan(node: NodeProto, opset: int) -> bool:
    """In opset 8, the optional lengths come first, which the body does not get. The others have a batch axis."""
    counts = [len(attribute.g.input) for attribute in node.attribute if attribute.name == "body"]
    return node.op_type == "Scan" and opset < 9 and counts == [len(node.input) - 1]


def over_the_batch(node: NodeProto) -> NodeProto:
    """A Scan of opset 8 as two of opset 9: one along the batch, whose body is the other."""
    lengths, *inputs = node.input
    if lengths:
        raise UnsupportedError(f'Scan "{node.name}" has sequence_lens, which is not supported.')
    samples = [f"{name}/sample_{index}" for index, name in enumerate(inputs)]
    results = [f"{name}/result_{index}" for index, name in enumerate(node.output)]
    inner = helper.make_node("Scan", samples, results, "sample")
    inner.attribute.extend(node.attribute)
    for attribute in inner.attribute:
        attribute.name = "scan_input_directions" if attribute.name == "directions" else attribute.name
    taken, given = ([ValueInfoProto(name=name) for name in each] for each in (samples, results))
    body = helper.make_graph([inner], "sample", taken, given)
    return helper.make_node("Scan", inputs, node.output, node.name, body=body, num_scan_inputs=len(inputs))
