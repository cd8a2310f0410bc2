"""Running `forward` on Edges, and knowing when the result is out of date."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import ops
from ..compiler import BoundedCache, Computation, simplify
from ..errors import ModelError, ShapeError
from ..forking import ProcessLock
from ..graph import (
    FLOAT,
    INT,
    Array,
    Constant,
    DType,
    Edge,
    Graph,
    Parameter,
    Shape,
    Spec,
    State,
    Tape,
    Value,
    assign,
    is_trainable,
)
from ..graph.limits import require_shape
from ..randomness import fresh_seed
from .ports import Signature

if TYPE_CHECKING:
    from .layer import Layer

_EDITS = itertools.count(1)
_last_edit = 0
_MOST_ATTEMPTS = 16  # every choice among four integer inputs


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
        self.output_counts: dict[bool, int] = {}  # of the last trace, by whether it was for training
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

    @property
    def all_inputs(self) -> tuple[Edge, ...]:
        """The model's inputs, and then one for each of `seed_arrays`."""
        return self.inputs if self.tape.seed is None else (*self.inputs, self.tape.seed)

    def arrays(self, given: Sequence[Array]) -> list[Array]:
        """Those for `all_inputs`, once the ids and indices among them are known to be in range."""
        for edge, check in self.tape.checks:
            if edge in self.inputs and isinstance(array := given[self.inputs.index(edge)], np.ndarray):
                check(array)
        return [*given, *seed_arrays(self.tape)]

    def computation(self) -> Computation:
        """The forward pass alone."""
        updates = self.tape.updates
        graph = simplify(Graph(self.tape.nodes, [*self.outputs, *updates.values()]))
        return Computation(graph.nodes, self.all_inputs, self.outputs, updates)


def seed_arrays(tape: Tape, source: np.random.Generator | None = None) -> list[Array]:
    """A new seed, if the tape has random nodes."""
    return [] if tape.seed is None else [np.array([fresh_seed(source)], INT)]


def commit(values: dict[State, Value], counters: Sequence[State], *attributes: tuple[object, str, object]) -> None:
    """Ends a training step: assigns the new values and advances the counters, all at once."""
    for counter, steps in Counter(counters).items():
        values[counter] = Value.of(np.array(counter.data + steps))
    assign(values, *attributes)


class Traces:
    """A layer's recent traces."""

    def __init__(self) -> None:
        self._current: tuple[Structure, BoundedCache[Any, Trace]] | None = None
        self.stepping = ProcessLock()  # held for a training step, so that no session's update is lost to another's

    def _refreshed(self, model: Layer) -> tuple[Structure, BoundedCache[Any, Trace]]:
        current = self._current
        if current is None or not current[0].is_current():
            current = self._current = Structure(model), BoundedCache(32)
        return current

    def structure(self, model: Layer) -> Structure:
        """The same object for as long as the model is unchanged."""
        return self._refreshed(model)[0]

    def get(self, model: Layer, specs: tuple[Spec, ...], *, training: bool) -> Trace:
        structure, traces = self._refreshed(model)
        found = traces.get((specs, training), lambda: _trace_converting(model, structure.signature, specs, training))
        structure.output_counts[training] = len(found.outputs)
        return found


def _trace_converting(model: Layer, signature: Signature, specs: Sequence[Spec], training: bool) -> Trace:
    """Integers may be ids or pixels, and only the model knows. So as few as need be are cast to float32."""
    declared = {index for index, port in enumerate(signature.ports) if port.dtype is not None}
    unsure = [index for index, spec in enumerate(specs) if spec.dtype != FLOAT and index not in declared]
    choices = (cast for count in range(len(unsure) + 1) for cast in itertools.combinations(unsure, count))
    failures = []
    try:
        for cast in itertools.islice(choices, _MOST_ATTEMPTS):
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


def trace(model: Layer, inputs: tuple[Edge, ...], tape: Tape, cast: Container[int] = ()) -> Trace:
    for name, layer in model._walk():
        tape.layer_names.setdefault(id(layer), name)
    with tape.active():
        result = model(*(ops.cast(edge, FLOAT) if index in cast else edge for index, edge in enumerate(inputs)))
    outputs = flattened(result)
    if not outputs or not all(isinstance(output, Edge) for output in outputs):
        found = ", ".join(type(output).__name__ for output in outputs) or "nothing"
        raise ModelError(f"{model.layer_type}.forward must return an Edge or a tuple of Edges, got {found}.")
    if tape.recorder is None:
        _check_leaves(model, Graph(tape.nodes, outputs), {*inputs, tape.seed})
    return Trace(tape, inputs, outputs)


def _check_leaves(model: Layer, graph: Graph, inputs: set[Edge | None]) -> None:
    known = set(model._states().values())
    for leaf in set(graph.leaves()) - known - inputs:
        reader = next((str(node.origin) for node in graph.next(leaf)), model.layer_type)
        if isinstance(leaf, Parameter):
            raise ModelError(
                f"{reader} uses a Parameter that {model.layer_type} does not hold, so it would be neither trained nor "
                "saved. Make each layer in __init__, and keep it as an attribute or in an ac.layers.ModuleList."
            )
        if not isinstance(leaf, (State, Constant)):
            raise ModelError(f"{reader} uses an Edge that was kept from an earlier trace.")
