"""ONNX export: names and types a model's inputs and outputs, gets its Network, and writes it."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import ModelError, ShapeError, UnsupportedError
from ...graph import FLOAT, INT, DType, State
from ...graph.arrays import computed_type
from ...layers.base.layer import Layer
from ...layers.base.ports import Port
from ...layers.base.tracing import retypings
from ...system.files import PathLike
from ..importer.model import OnnxModel
from ..network import Call, Network
from . import probes
from .writer import write


def export(
    model: Layer,
    metadata: Mapping[str, str],
    path: PathLike,
    input_shapes: Any,
    output_names: Sequence[str] | None,
    dtype: DType,
) -> None:
    guesses = {edge for _, layer in model._walk() if isinstance(layer, OnnxModel) for edge in layer._guesses()}
    write(network_of(model, input_shapes, output_names), model, metadata, guesses, path, dtype)


def network_of(model: Layer, input_shapes: Any, output_names: Sequence[str] | None = None) -> Network:
    """The model in inference, over its own Parameters. The other arguments are those of `ac.save`."""
    declared = model._output_ports()
    if isinstance(model, OnnxModel) and input_shapes is None and _declares_everything(model._network):
        network, inputs = _with_each_state_once(model._network), model._network.inputs
    else:
        inputs = _inputs(model, input_shapes)
        traced = model._with_free_sizes(inputs) if isinstance(model, OnnxModel) else model
        typed = {port.name for port in model._input_ports() if port.dtype is not None}
        network, inputs = _recorded(traced, inputs, typed)
        network = replace(network, least_opset=_least_opset(model))
        ids = _holding_ids(network)
        inputs = tuple(
            replace(port, dtype=INT) if port.name not in typed and own.name in ids else port
            for port, own in zip(inputs, network.inputs, strict=True)
        )
    if isinstance(model, OnnxModel):
        network = replace(network, header=model._network.header)
    return _with_ports(network, inputs, _outputs(network.outputs, declared, output_names))


def _recorded(model: Layer, inputs: tuple[Port, ...], typed: Container[str]) -> tuple[Network, tuple[Port, ...]]:
    """Inputs that are not `typed` are float32, but for the fewest that the model takes only as integers."""
    try:
        return probes.record(model, inputs), inputs
    except (ShapeError, UnsupportedError):
        for integers in retypings([index for index, port in enumerate(inputs) if port.name not in typed])[1:]:
            ports = tuple(replace(port, dtype=INT) if index in integers else port for index, port in enumerate(inputs))
            with suppress(*probes.REFUSALS):
                return probes.record(model, ports), ports
        raise


def _with_each_state_once(network: Network) -> Network:
    states = {name: edge for name, edge in network.stored.items() if isinstance(edge, State)}
    first = {state: name for name, state in reversed(states.items())}
    return network.renamed({name: first[state] for name, state in states.items()})


def _declares_everything(network: Network) -> bool:
    """Then there is nothing to learn from a trace. A cut does not declare its new outputs."""
    return all(port.dtype is not None for port in (*network.inputs, *network.outputs))


def _least_opset(model: Layer) -> int:
    """That the loaded models within it need."""
    return max((layer._network.least_opset for _, layer in model._walk() if isinstance(layer, OnnxModel)), default=0)


def _holding_ids(network: Network) -> set[str]:
    """The tensors whose values are only made integers and looked up. Such an input was traced as float32."""
    ids = {call.inputs[1] for call in network.calls if call.op == "Gather"}
    looked_up: set[str] = set()
    computed_with: set[str] = set()
    for call in network.calls:
        if call.op != "Shape":
            (looked_up if call.op == "Cast" and call.outputs[0] in ids else computed_with).update(call.inputs)
    return looked_up - computed_with


def _inputs(model: Layer, shapes: Any) -> tuple[Port, ...]:
    signature = model._signature
    example = 'such as input_shapes=[("batch", 3, 224, 224)]'
    if sequences := [port.name for port in signature.ports if port.is_sequence]:
        raise ModelError(
            f"The inputs {sequences} are sequences, so the model can be saved only as its file declares it."
        )
    if shapes is None:
        if not signature.ports or any(port.shape is None for port in signature.ports):
            raise ModelError(f"To save {model.layer_type} as ONNX, give a shape for each input, {example}.")
        shapes = [
            [size or f"{port.name}_{axis}" for axis, size in enumerate(port.shape or ())] for port in signature.ports
        ]
    if not isinstance(shapes, (list, tuple)) or not all(isinstance(shape, (list, tuple)) for shape in shapes):
        raise ModelError(f"`input_shapes` is a list with a shape for each input, {example}; got {shapes!r}.")
    for size in (size for shape in shapes for size in shape):
        if not (size if isinstance(size, str) else isinstance(size, (int, np.integer)) and size > 0):
            raise ModelError(f"A size in `input_shapes` is a positive integer or a name, {example}; got {size!r}.")
    signature.match([0] * len(shapes))  # raises unless `forward` takes so many
    types = {port.name: port.dtype for port in signature.ports if port.dtype is not None}
    return tuple(
        Port(name, tuple(size if isinstance(size, str) else int(size) for size in shape), types.get(name, FLOAT))
        for name, shape in zip(signature.names(len(shapes)), shapes, strict=True)
    )


def _outputs(found: Sequence[Port], declared: Sequence[Port] | None, names: Sequence[str] | None) -> tuple[Port, ...]:
    count = len(found)
    if declared is None:
        declared = [Port(f"output_{index}" if count > 1 else "output") for index in range(count)]
    if names is None:
        names = [port.name for port in declared]
    elif (
        isinstance(names, str)
        or not all(name and isinstance(name, str) for name in names)
        or not len(names) == len(set(names)) == count
    ):
        raise ModelError(f"`output_names` must list {count} distinct names, one for each output; got {names!r}.")
    return tuple(
        Port(
            name,
            _open(given) if port.shape is None else port.shape,
            port.dtype if given.dtype is None else given.dtype,
            is_sequence=given.is_sequence,
        )
        for name, port, given in zip(names, found, declared, strict=True)
    )


def _open(port: Port) -> tuple[None, ...] | None:
    """The rank that a file declared. Its sizes may be those of another input."""
    return None if port.shape is None else (None,) * len(port.shape)


def _with_ports(network: Network, inputs: Sequence[Port], outputs: Sequence[Port]) -> Network:
    """The network with these names and types at its ends. Inside, it computes in the types that Edges have."""
    sources = {port.name: old.name for port, old in zip(inputs, network.inputs, strict=True)}
    for port, old in zip(outputs, network.outputs, strict=True):
        if sources.setdefault(port.name, old.name) != old.name:
            raise ModelError(f'"{port.name}" cannot name both an input and an output. Give other `output_names`.')

    # First move every tensor out of the way of the ports' names; then give those names, or join them by a call.
    names = network.names()
    clashes = [name for name in sources if name in names]
    for name in sources:
        names.fresh(name)
    aside = {name: names.fresh(name) for name in clashes}
    network = network.renamed(aside)
    direct: dict[str, str] = {}
    before, after = [], []
    for port, old in zip(inputs, network.inputs, strict=True):
        if port.dtype is None or port.dtype == computed_type(port.dtype):
            direct[old.name] = port.name
        else:
            before.append(
                Call("Cast", f"{port.name}/cast", (port.name,), (old.name,), {"to": computed_type(port.dtype)})
            )
    named = {port.name for port in inputs}
    for port, old in zip(outputs, network.outputs, strict=True):
        if port.name in named:
            continue
        named.add(port.name)
        if port.dtype is not None and port.dtype != computed_type(port.dtype):
            after.append(Call("Cast", f"{port.name}/cast", (old.name,), (port.name,), {"to": port.dtype}))
        elif old.name in direct or old.name in network.stored:
            after.append(Call("Identity", f"{port.name}/identity", (old.name,), (port.name,)))
        else:
            direct[old.name] = port.name
    network = replace(network, calls=(*before, *network.calls, *after)).renamed(direct)
    return replace(network, inputs=tuple(inputs), outputs=tuple(outputs))
