"""Tracing: runs `forward` on symbolic Edges, and knows when the trace is out of date."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import ops
from ...compiler import Computation, simplify
from ...errors import ModelError, ShapeError
from ...graph import (
    FLOAT,
    INT,
    Array,
    Constant,
    DType,
    Edge,
    Graph,
    Origin,
    Parameter,
    Shape,
    Spec,
    State,
    Tape,
    Value,
    is_trainable,
    snapshot,
)
from ...graph.fingerprint import Fingerprint
from ...graph.inplace import InPlace, latest
from ...graph.limits import require_shape
from ...ops.primitives.views import RESHAPE
from ...randomness import fresh_seed
from ...system.forking import cached_property
from .guards.watch import Watch
from .ports import Signature

if TYPE_CHECKING:
    from .layer import Layer

_EDITS = itertools.count(1)
_last_edit = 0
_MOST_ATTEMPTS = 16  # every choice among four inputs


def note_edit() -> int:
    """Records that some layer changed, and returns a number that is new."""
    global _last_edit
    _last_edit = next(_EDITS)
    return _last_edit


class Structure:
    """A model's layers, parameters and signature, as they were at one moment."""

    def __init__(self, model: Layer) -> None:
        self._checked_at = _last_edit
        # First, since it refuses what nests too deeply. Weak, or a dropped model's weights would await the collector.
        self._layers = [weakref.ref(layer) for _, layer in model._walk()]
        self.signature = Signature(model.layer_type, model._input_ports(), model._takes_more_inputs())
        self.output_ports = model._output_ports()
        self._parameters = list(model._parameters().values())
        self._marks = self._read_marks()

    def _read_marks(self) -> tuple[list[int], list[bool]]:
        revisions = [getattr(layer(), "_revision", -1) for layer in self._layers]
        return revisions, [is_trainable(edge) for edge in self._parameters]

    def is_current(self) -> bool:
        """One comparison, as long as no layer anywhere has changed."""
        now = _last_edit
        if now != self._checked_at and self._read_marks() == self._marks:
            self._checked_at = now
        return now == self._checked_at


@dataclass(frozen=True, eq=False)
class Trace:
    tape: Tape
    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
    in_place: InPlace

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint_of(self.tape, self.inputs, self.outputs)

    @property
    def all_inputs(self) -> tuple[Edge, ...]:
        """The model's inputs, and then one for each of `seed_arrays`."""
        return self.inputs if self.tape.seed is None else (*self.inputs, self.tape.seed)

    def arrays(self, given: Sequence[Array]) -> list[Array]:
        """Those for `all_inputs`."""
        return [*given, *seed_arrays(self.tape)]

    def computation(self) -> Computation:
        """The forward pass alone."""
        updates, checks = self.tape.updates, self.tape.checks
        graph = simplify(Graph(self.tape.nodes, [*self.outputs, *updates.values(), *(edge for edge, _ in checks)]))
        return Computation(graph.nodes, self.all_inputs, self.outputs, updates, checks=checks)


def seed_arrays(tape: Tape, source: np.random.Generator | None = None) -> list[Array]:
    """A new seed, if the tape has random nodes."""
    return [] if tape.seed is None else [np.array([fresh_seed(source)], INT)]


def fingerprint_of(
    tape: Tape, inputs: Sequence[Edge], outputs: Sequence[Edge], earlier: Fingerprint | None = None
) -> Fingerprint:
    """Of all that the tape needs for the outputs, its updates and its checks, less what an earlier one covers."""
    nodes = tape.nodes if earlier is None else [node for node in tape.nodes if not earlier.covers(node.output)]
    graph = Graph(nodes, [*outputs, *tape.updates.values(), *(edge for edge, _ in tape.checks)])
    return Fingerprint(inputs, graph.nodes, outputs, tape.updates, tape.counters, tape.checks, earlier=earlier)


def advanced(counters: Sequence[State]) -> dict[State, Value]:
    """The counters' values after a training step."""
    steps = Counter(counters)
    values = zip(steps.items(), snapshot(steps), strict=True)
    return {counter: Value.of(np.array(value.array + count)) for (counter, count), value in values}


class Traces:
    """A layer's recent traces."""

    def __init__(self) -> None:
        self._current: tuple[Structure, Watch[Trace]] | None = None

    def current(self, model: Layer) -> tuple[Structure, Watch[Trace]]:
        """The same objects for as long as the model's layers are unchanged."""
        current = self._current
        if current is None or not current[0].is_current():
            current = self._current = Structure(model), Watch()
        return current

    def structure(self, model: Layer) -> Structure:
        current = self._current  # spelled out, since a tiny model's run would notice a call
        return current[0] if current is not None and current[0].is_current() else self.current(model)[0]

    def get(self, model: Layer, specs: tuple[Spec, ...], *, training: bool) -> Trace:
        structure, watch = self.current(model)
        record = partial(new_trace, model, structure.signature, specs, training)
        return watch.get((specs, training), model, model.layer_type, record)

    def output_counts(self, model: Layer) -> dict[bool, int]:
        """Of the latest traces that still hold, by whether they are for training."""
        return {trace.tape.training: len(trace.outputs) for trace in self.current(model)[1].recent()}


def retypings(inputs: Sequence[int]) -> list[tuple[int, ...]]:
    """The sets of these inputs to try in another type: none of them first, and then ever more."""
    subsets = (subset for count in range(len(inputs) + 1) for subset in itertools.combinations(inputs, count))
    return list(itertools.islice(subsets, _MOST_ATTEMPTS))


def new_trace(model: Layer, signature: Signature, specs: Sequence[Spec], training: bool) -> Trace:
    """Integers may be ids or pixels, and only the model knows. So as few as need be are cast to float32."""
    declared = {index for index, port in enumerate(signature.ports) if port.dtype is not None}
    unsure = [index for index, spec in enumerate(specs) if spec.dtype != FLOAT and index not in declared]
    failures = []
    try:
        for cast in retypings(unsure):
            tape = Tape(training=training)
            try:
                return trace(model, tuple(input_edge(*spec) for spec in specs), tape, cast)
            except ShapeError as error:
                failures.append((len(tape.nodes) - len(cast), error))
        raise max(failures, key=lambda failure: failure[0])[1]  # the attempt that came furthest shows the real mistake
    finally:
        failures.clear()  # they lead back to this frame, and so would keep the caller's arrays until the collector ran


def input_edge(shape: Shape, dtype: DType) -> Edge:
    """An input with no elements has known values, so all that follows from it folds away."""
    require_shape("An input", shape)
    return Constant(np.zeros(shape, dtype)) if 0 in shape else Edge(shape, dtype)


def flattened(result: Any) -> tuple[Any, ...]:
    """The values in what a `forward` returns, which may nest as an LSTM's do."""
    return (
        tuple(each for part in result for each in flattened(part)) if isinstance(result, (tuple, list)) else (result,)
    )


@contextmanager
def users_code(tape: Tape, earlier: InPlace | None = None) -> Iterator[InPlace]:
    """Makes the tape current for a `forward`, or for the loss that goes on from one."""
    tape.in_place = InPlace(tape.writers, lambda edge: RESHAPE(edge, shape=edge.shape), earlier)
    try:
        with tape.active():
            yield tape.in_place
    finally:
        tape.in_place = None


def trace(model: Layer, inputs: tuple[Edge, ...], tape: Tape, cast: Container[int] = ()) -> Trace:
    for name, layer in model._walk():
        tape.layer_names.setdefault(id(layer), name)
    with users_code(tape) as in_place:
        result = model(*(ops.cast(edge, FLOAT) if index in cast else edge for index, edge in enumerate(inputs)))
        outputs = tuple(latest(each) if isinstance(each, Edge) else each for each in flattened(result))
    if not outputs or not all(isinstance(output, Edge) for output in outputs):
        found = ", ".join(type(output).__name__ for output in outputs) or "nothing"
        raise ModelError(f"{model.layer_type}.forward must return an Edge or a tuple of Edges, got {found}.")
    if tape.recorder is None:
        _check_leaves(model, Graph(tape.nodes, outputs), {*inputs, tape.seed})
    return Trace(tape, inputs, outputs, in_place)


def _check_leaves(model: Layer, graph: Graph, inputs: set[Edge | None]) -> None:
    for leaf in set(graph.leaves()) - set(model._states().values()):
        if isinstance(leaf, Parameter):
            raise ModelError(
                f"{_reader(graph, leaf)} uses a Parameter that {model.layer_type} does not hold, so it would be "
                "neither trained nor saved. Make each layer in __init__, and keep it as an attribute or in an "
                "ac.layers.ModuleList."
            )
    require_own_edges(graph, inputs)


def require_own_edges(graph: Graph, inputs: Container[Edge | None]) -> None:
    for leaf in graph.leaves():
        if leaf not in inputs and not isinstance(leaf, (State, Constant)):
            raise ModelError(
                f"{_reader(graph, leaf)} uses an Edge that was kept from an earlier trace. To carry a value from one "
                "call to the next, return it, and pass it in again."
            )


def _reader(graph: Graph, edge: Edge) -> Origin:
    return next((node.origin for node in graph.next(edge)), Origin())
