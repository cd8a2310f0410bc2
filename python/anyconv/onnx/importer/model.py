"""A loaded model: a Layer whose `forward` replays the file's operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice
from typing import Any

from ...errors import ModelError, some
from ...graph import FLOAT, INT, Edge, Origin, Parameter, as_edge, current_tape, shape_error
from ...graph import call as call_operator
from ...graph.arrays import computed_type
from ...graph.inplace import latest, untracked
from ...graph.sequence import TensorSequence
from ...layers.base.calls import note_node
from ...layers.base.metadata import CLASSES_KEY
from ...layers.base.ports import Port
from ...ops.assertions import require_representable
from ...ops.operators.casts import narrowed
from ..network import Call, Network
from .batching import Batching
from .inventory import Inventory
from .modes import apply_in_mode
from .states import NetworkStates
from .support import require_supported
from .tail import TailBuilder


class OnnxModel(NetworkStates):
    """What `ac.load` returns. Its parameters have the names of the file's tensors."""

    _freed: frozenset[str] = frozenset()  # the inputs whose batch, in the file, was fixed and more than 1

    def __init__(self, network: Network, inventory: Inventory, metadata: Mapping[str, str]) -> None:
        super().__init__(network, inventory)
        self.metadata = dict(metadata)

    def cut(self, outputs: Sequence[str]) -> OnnxModel:
        """The part that computes the named tensors. It shares its parameters with this model."""
        network = self._network
        if isinstance(outputs, str) or not outputs or not all(isinstance(name, str) for name in outputs):
            raise ModelError(f"`outputs` is a list of one or more tensor names, got {outputs!r}.")
        if len(set(outputs)) < len(outputs):
            raise ModelError(f"`outputs` names a tensor twice: {list(outputs)}.")
        known = network.names()
        for name in outputs:
            if not name or name not in known:
                similar = get_close_matches(name, [each for call in network.calls for each in call.outputs])
                hint = f" Similar names: {some(similar)}." if similar else ""
                raise ModelError(f'The model has no tensor "{name}".{hint} `summary()` lists them all.')
        declared = {port.name: port for port in network.outputs}
        part = network.up_to([declared.get(name, Port(name)) for name in outputs])
        used = part.used()
        part = replace(part, inputs=tuple(port for port in part.inputs if port.name in used))
        model = OnnxModel(part, self._inventory.within(part.stored), self.metadata)
        self._share_with(model)
        if len(model._parameters()) < len(self._parameters()):  # more than a Softmax is gone
            model.metadata.pop(CLASSES_KEY, None)
        return model

    def _with_free_sizes(self, wanted: Sequence[Port]) -> OnnxModel:
        """For an export at other sizes than the file declares. It shares its parameters with this model."""
        ports, freed = [], set()
        for port, new in zip(self._network.inputs, wanted, strict=True):
            if port.shape and new.shape and len(port.shape) == len(new.shape):
                batch = port.shape[0]
                if isinstance(batch, int) and batch not in (1, new.shape[0]):
                    freed.add(port.name)
                port = replace(port, shape=(1 if batch == 1 else None, *[None] * (len(port.shape) - 1)))
            ports.append(port)
        model = OnnxModel(replace(self._network, inputs=tuple(ports)), self._inventory, self.metadata)
        model._freed = frozenset(freed)
        return model

    def forward(self, *inputs: Any) -> Edge | tuple[Edge, ...]:
        self._require_supported()
        ports = self._network.inputs
        grouped = _by_port(ports, [latest(as_edge(edge)) for edge in inputs])
        if grouped is None:
            raise shape_error(f"takes the inputs {[port.name for port in ports]}, got {len(inputs)}.")
        given = {port.name: accept_input(port, edge) for port, edge in zip(ports, grouped, strict=True)}
        with untracked():
            return self._record(given)

    def _require_supported(self) -> None:
        require_supported(self._network)

    def _record(self, given: dict[str, Edge]) -> Edge | tuple[Edge, ...]:
        network, tape = self._network, current_tape()
        prefix = f"{tape.origin.layer}." if tape.origin.layer else ""
        batching = Batching(network, given, prefix, self._freed)
        edges, tail = {**network.stored, **given}, TailBuilder()
        if tape.training:
            self._require_trainable(is_nested=bool(prefix))
        guesses: dict[Edge, tuple[str, ...]] = {
            edge: (f"{prefix}{name} {'trains' if isinstance(edge, Parameter) else 'is constant'}",)
            for edge, name in self._guesses().items()
        }
        for call in network.calls:
            with tape.within(Origin(prefix + call.name, call.op, tape.origin.pin)):
                call, operands = batching.prepare(call, edges)
                results = tail.apply(call, operands, Call.apply if self._keeps_statistics(call) else apply_in_mode)
                note_node(self, results, operands, guesses)
            edges.update(results)
        tape.counters += self._batch_counters(tape.updates)
        outputs = tuple(tail.record(edges, [port.name for port in network.outputs]))
        tensors = ((name, edge) for name, edge in edges.items() if not isinstance(edge, TensorSequence))
        tape.named.update({(prefix, name): edge for name, edge in tensors})
        return outputs[0] if len(outputs) == 1 else outputs

    def _describe(self) -> str:
        inputs, outputs = ([port.name for port in ports] for ports in (self._network.inputs, self._network.outputs))
        return f"inputs={inputs}, outputs={outputs}, nodes={len(self._network.calls)}"

    def _input_ports(self) -> tuple[Port, ...]:
        return self._network.inputs

    def _takes_more_inputs(self) -> bool:
        return False

    def _output_ports(self) -> tuple[Port, ...]:
        return self._network.outputs

    def _example_shape(self) -> tuple[int, ...] | None:
        if len(self._network.inputs) != 1 or (shape := self._network.inputs[0].shape) is None:
            return None
        return tuple(size if isinstance(size, int) else 256 if axis else 1 for axis, size in enumerate(shape))


def _by_port(ports: Sequence[Port], edges: Sequence[Edge]) -> list[Edge] | None:
    """A sequence comes as `Signature.match` lays it out. None if the counts do not agree."""
    rest, found = iter(edges), []
    for port, edge in zip(ports, rest, strict=False):
        found.append(TensorSequence(islice(rest, int(edge.shape[0]))) if port.is_sequence and edge.ndim == 1 else edge)
    return found if len(found) == len(ports) and next(rest, None) is None else None


def _fits(declared: Sequence[int | str | None], shape: Sequence[int]) -> bool:
    """A declared batch of 1 is no limit."""
    return len(declared) == len(shape) and all(
        not isinstance(wanted, int) or wanted == int(size) or (axis == 0 and wanted == 1)
        for axis, (wanted, size) in enumerate(zip(declared, shape, strict=True))
    )


def accept_input(port: Port, edge: Edge) -> Edge:
    """The input in its declared type, if it has the declared shape. The error says what it looks like instead."""
    if isinstance(edge, TensorSequence):
        return TensorSequence(accept_input(port, item) for item in edge.items)
    shape = edge.shape
    if port.shape is not None and not _fits(port.shape, shape):
        guesses = {
            "It looks like one sample with no batch axis: add one with x[None].": (1, *shape),
            "It looks like a batch with no channel axis: add one with x[:, None].": (*shape[:1], 1, *shape[1:]),
            "It looks like one image with no batch or channel axis: add them with x[None, None].": (1, 1, *shape),
            "It looks like NHWC; the channel axis comes second (NCHW).": (*shape[:1], *shape[-1:], *shape[1:-1]),
            "It looks like NCHW; this model has the channel axis last (NHWC).": (*shape[:1], *shape[2:], *shape[1:2]),
            "It looks like one HWC image: use x.transpose(2, 0, 1)[None].": (1, *shape[-1:], *shape[:-1]),
        }
        hint = next((f" {guess}" for guess, fixed in guesses.items() if _fits(port.shape, fixed)), "")
        if not hint and len(shape) == len(port.shape) and port.shape[1:2] == shape[1:2]:
            hint = " If its layers take other sizes, `ac.save` with `input_shapes` frees the declared ones."
        wanted = ", ".join(
            "batch" if (axis, size) == (0, 1) else str(size or "?") for axis, size in enumerate(port.shape)
        )
        raise shape_error(f'expects a shape of ({wanted}) for its input "{port.name}", got {shape}.{hint}')
    wanted_type = edge.dtype if port.dtype is None else computed_type(port.dtype)
    if wanted_type != FLOAT and current_tape().recorder is None:
        require_representable(edge, wanted_type, f'its input "{port.name}"')
    if edge.dtype == wanted_type:
        return edge
    is_as_given = edge.dtype == INT and wanted_type.kind in "iu" and current_tape().recorder is None
    return narrowed(edge, wanted_type) if is_as_given else call_operator("Cast", edge, to=wanted_type)
