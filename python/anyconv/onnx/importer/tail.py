"""The tail: the calls that a trace cannot plan, such as NonZero or an If on data, and all after them.

An interpreter runs them at the end of each run. It hands the bodies of If, Loop and Scan, and the stages of
`stages.py`, to regions. A region is traced and planned when a run first brings it inputs of some shapes, and may have
a tail of its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ...compiler import Computation, simplify
from ...graph import Constant, Edge, Graph, NeedsValuesError, Node, Origin, State, Tape, current_tape
from ...graph.deferred import TAIL, Deferred
from ...graph.limits import UNCOUNTED_BYTES
from ...graph.sequence import TensorSequence
from ...layers.base.tracing import input_edge, seed_arrays
from ...runtime.tail import Runtime
from ..exporter.recorder import Recorder
from ..network import Call, Names
from .fast_paths import FAST_PATHS
from .stages import partition
from .subgraphs import BODIES, Body, bodies_of, own_inputs

_BAD_OPERANDS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, MemoryError)
_RANDOM = frozenset({"Dropout", "RandomNormalLike", "RandomUniformLike"})

_Traced = tuple[Call, Origin]
_Value = Any  # in a run: an array, a TensorSequence of Constants, or None for an input that is left out


class TailBuilder:
    """Records the calls of one trace that can be planned, and collects the others."""

    def __init__(self) -> None:
        self._calls: list[_Traced] = []

    def apply(
        self, call: Call, operands: Sequence[Edge | None], plan: Callable[..., dict[str, Edge]] = Call.apply
    ) -> dict[str, Edge]:
        tape = current_tape()
        cause = next((edge.cause for edge in operands if isinstance(edge, Deferred)), None)
        if cause is None:
            checks = len(tape.checks)
            try:
                return plan(call, operands)
            except NeedsValuesError:
                del tape.checks[checks:]  # they would keep alive what a body has recorded so far
        self._calls.append((call, replace(tape.origin, pin=None)))
        results: dict[str, Edge] = {name: Deferred(name, cause or tape.origin) for name in call.outputs if name}
        if isinstance(tape.recorder, Recorder):
            tape.recorder.copy(call, operands, results)
        return results

    def record(self, edges: Mapping[str, Edge], outputs: Sequence[str]) -> list[Edge]:
        """Puts the deferred calls on the current tape, as one node. Returns the outputs; a sequence is deferred."""
        found, tape = {name: edges[name] for name in outputs}, current_tape()
        for name, edge in found.items():
            if isinstance(edge, TensorSequence) and tape.recorder is None:
                found[name] = Deferred(name, Origin(name, "Sequence"))
        if results := {name: edge for name, edge in found.items() if isinstance(edge, Deferred)}:
            interpreter, operands = self.interpreter(edges, list(results))
            origin = self._calls[0][1] if self._calls else next(iter(results.values())).cause
            parts = tuple(dict.fromkeys(call.op for call, _ in self._calls))
            tape.nodes.append(Node(TAIL, operands, tuple(results.values()), {"function": interpreter}, origin, parts))
        return [found[name] for name in outputs]

    def interpreter(
        self, edges: Mapping[str, Edge], outputs: Sequence[str], *, has_stages: bool = True
    ) -> tuple[_Interpreter, tuple[Edge, ...]]:
        """With the Edges whose values it takes."""
        written = {"", *(name for call, _ in self._calls for name in call.outputs)}
        wanted = [*(name for call, _ in self._calls for name in call.inputs), *outputs]
        read, names, sequences = {name: edges[name] for name in wanted if name not in written}, Names(edges), []
        for name, edge in list(read.items()):
            if isinstance(edge, TensorSequence):
                items = {names.fresh(name): item for item in edge.items}
                sequences.append((Call("SequenceConstruct", name, tuple(items), (name,)), Origin(name, "Sequence")))
                read |= items
                del read[name]
        fixed = {name: edge for name, edge in read.items() if isinstance(edge, (Constant, State))}
        inputs = {name: edge for name, edge in read.items() if not isinstance(edge, Constant)}
        interpreter = _Interpreter([*sequences, *self._calls], fixed, list(inputs), outputs, has_stages)
        return interpreter, tuple(inputs.values())


class _Instruction(NamedTuple):
    fast_path: Callable[..., Any] | None
    function: Callable[..., Sequence[_Value]]  # for every case that the fast path leaves; it takes the Runtime first
    read: Callable[[list[_Value]], Sequence[_Value]]
    written: slice
    dead: list[int]  # the slots that no later step reads


class _Interpreter:
    """Calls as a function from arrays to arrays. Each tensor has a slot in a list. A repeated call runs once (CSE)."""

    def __init__(
        self,
        calls: Sequence[_Traced],
        fixed: Mapping[str, Edge],
        inputs: Sequence[str],
        outputs: Sequence[str],
        has_stages: bool,
    ) -> None:
        constants = {name: edge.array for name, edge in fixed.items() if isinstance(edge, Constant)}
        self._definition = [call for call, _ in calls], constants, inputs, outputs
        self._start: list[_Value] = [*[None] * (len(inputs) + 1), *constants.values()]
        self._slots = {name: slot for slot, name in enumerate([*inputs, "", *constants])}
        self._instructions: list[_Instruction] = []
        self._done: dict[Hashable, int] = {}
        self._last_readers: dict[int, _Instruction] = {}

        readers = Counter([*(name for call, _ in calls for name in call.inputs), *outputs])
        groups = partition(self._definition[0], fixed) if has_stages else [list(range(len(calls)))]
        for level, group in enumerate(groups):
            if level % 2 and group:
                self._add_stage([calls[index] for index in group], fixed, readers)
                continue
            for index in group:
                self._add_call(*calls[index], fixed)
        self._outputs = [self._slots[name] for name in outputs]
        for slot in self._last_readers.keys() - self._outputs:
            if self._start[slot] is None:
                self._last_readers[slot].dead.append(slot)

    def _add_call(self, call: Call, origin: Origin, fixed: Mapping[str, Edge]) -> None:
        if call.op in BODIES:
            self._add(call.inputs, call.outputs, None, _ControlFlow(call, origin, fixed))
            return
        fast_path = FAST_PATHS.get(call.op)
        fast_path = partial(fast_path, **call.attrs) if fast_path and call.attrs else fast_path
        is_plain = all(isinstance(value, (int, float, str, list)) for value in call.attrs.values())
        meaning = (call.op, repr(call.attrs)) if is_plain and call.op not in _RANDOM else None
        self._add(call.inputs, call.outputs, fast_path, partial(_by_operator, call, origin), meaning)

    def _add_stage(self, calls: Sequence[_Traced], fixed: Mapping[str, Edge], readers: Counter[str]) -> None:
        own = Counter(name for call, _ in calls for name in call.inputs if name)
        written = dict.fromkeys(name for call, _ in calls for name in call.outputs if name)
        inputs = [name for name in own if name not in written]
        outputs = [name for name in written if readers[name] > own[name]]
        self._add(inputs, outputs, None, _Region(calls, inputs, outputs, fixed, has_stages=False))

    def _add(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        fast_path: Callable[..., Any] | None,
        function: Callable[..., Sequence[_Value]],
        meaning: Hashable = None,
    ) -> None:
        """Instructions of one `meaning` give the same for the same operands."""
        reads, first = tuple(self._slots[name] for name in inputs), len(self._start)
        if meaning is not None:
            first = self._done.setdefault((meaning, reads, tuple(map(bool, outputs))), first)
        if first == len(self._start):
            self._start += [None] * len(outputs)
            read = itemgetter(*reads) if len(reads) > 1 else itemgetter(slice(sum(reads), sum(reads) + len(reads)))
            self._instructions.append(_Instruction(fast_path, function, read, slice(first, len(self._start)), []))
            self._last_readers |= dict.fromkeys(reads, self._instructions[-1])
        self._slots |= {name: slot for slot, name in enumerate(outputs, first) if name}

    def definition(self) -> object:
        """For a Fingerprint."""
        return self._definition

    def __call__(self, runtime: Runtime, *given: _Value) -> list[_Value]:
        arrays: list[_Value] = [*given, *self._start[len(given) :]]
        for fast_path, function, read, written, dead in self._instructions:
            try:
                found = fast_path and fast_path(*read(arrays))
            except _BAD_OPERANDS:  # the operator will name the cause
                found = None
            if found is None:
                arrays[written] = function(runtime, *read(arrays))
            elif type(found) is tuple:
                arrays[written] = found
            else:
                arrays[written.start] = found
                if found.nbytes > UNCOUNTED_BYTES:
                    current_tape().folded.add("The model", found)
            for slot in dead:
                arrays[slot] = None
        return [arrays[slot] for slot in self._outputs]


def _as_edge(value: _Value) -> Any:
    return value if value is None or isinstance(value, TensorSequence) else Constant(np.asarray(value))


def _as_value(edge: Edge | None) -> _Value:
    return edge.array if isinstance(edge, Constant) else edge


def _by_operator(call: Call, origin: Origin, runtime: Runtime, *operands: _Value) -> list[_Value]:
    current_tape().origin = origin
    results = call.apply(list(map(_as_edge, operands)))
    return [_as_value(results.get(name)) for name in call.outputs]


class _Compiled(NamedTuple):
    """A region, for one set of shapes."""

    plan: object  # None if all is left to the interpreter
    tape: Tape
    arguments: Sequence[int]  # of the plan, among the region's inputs
    interpreter: _Interpreter
    operands: Sequence[int]  # of the interpreter, among the region's inputs and then the plan's outputs


class _Region:
    """Calls as a function from arrays to arrays, with a plan for each set of shapes that it has lately met."""

    def __init__(
        self,
        calls: Sequence[_Traced],
        inputs: Sequence[str],
        outputs: Sequence[str],
        fixed: Mapping[str, Edge],
        has_stages: bool = True,
    ) -> None:
        self._calls, self._inputs, self._outputs, self._has_stages = calls, inputs, outputs, has_stages
        self._fixed = {name: fixed[name] for name in inputs if name in fixed}
        self._free = [index for index, name in enumerate(inputs) if name not in fixed]

    def __call__(self, runtime: Runtime, *values: _Value, varying: Container[int] = ()) -> list[_Value]:
        """No plan reads the inputs at the positions in `varying`, so none depends on their shapes."""
        specs = tuple([None if index in varying else _spec(values[index]) for index in self._free])
        plan, tape, arguments, interpreter, operands = runtime.cached(self, specs, self._compile)
        if plan is not None:
            arrays = [np.asarray(values[index]) for index in arguments]
            values += tuple(runtime.run(plan, arrays + seed_arrays(tape)))
        return interpreter(runtime, *[values[index] for index in operands])

    def _compile(self, runtime: Runtime, specs: Sequence[tuple[Any, ...] | None]) -> _Compiled:
        edges, tail = dict(self._fixed), TailBuilder()
        for index, spec in zip(self._free, specs, strict=True):
            name = self._inputs[index]
            edges[name] = Deferred(name, Origin()) if spec is None else input_edge(*spec)
        places = {edges[name]: index for index, name in enumerate(self._inputs)}
        with Tape().active() as tape:
            for call, origin in self._calls:
                with tape.within(origin):
                    edges.update(tail.apply(call, call.operands(edges)))
            interpreter, read = tail.interpreter(edges, self._outputs, has_stages=self._has_stages)
            outputs = list(dict.fromkeys(edge for edge in read if edge not in places))
            graph = simplify(Graph(tape.nodes, [*outputs, *(edge for edge, _ in tape.checks)]))
            inputs = [edge for edge in graph.leaves() if type(edge) is Edge and edge is not tape.seed]
            seeds = [] if tape.seed is None else [tape.seed]
            computation = Computation(graph.nodes, inputs + seeds, outputs, checks=tape.checks)
            plan = runtime.plan(computation) if graph.outputs else None
        arguments = [places[edge] for edge in inputs]
        places |= {edge: index for index, edge in enumerate(outputs, len(self._inputs))}
        return _Compiled(plan, Tape(seed=tape.seed), arguments, interpreter, [places[edge] for edge in read])


def _spec(value: _Value) -> tuple[Any, ...] | None:
    return None if isinstance(value, TensorSequence) else (value.shape, value.dtype)


class _ControlFlow:
    """An If, a Loop or a Scan, whose operator gets regions to run in place of its bodies."""

    def __init__(self, call: Call, origin: Origin, fixed: Mapping[str, Edge]) -> None:
        self._call, self._origin = call, origin
        self._regions: dict[Body, _Region] = {}
        for body in bodies_of(call).values():
            outer = zip(body.captured, call.inputs[len(own_inputs(call)) :], strict=True)
            known = {own: fixed[name] for own, name in outer if name in fixed}
            calls = [(each, Origin(each.name, each.op)) for each in body.calls]
            self._regions[body] = _Region(calls, body.parameters + body.captured, body.outputs, known)

    def __call__(self, runtime: Runtime, *operands: _Value) -> list[_Value]:
        call = replace(self._call, attrs={**self._call.attrs, "run": partial(self._step, runtime)})
        return _by_operator(call, self._origin, runtime, *operands)

    def _step(self, runtime: Runtime, body: Body) -> Callable[..., list[Edge]]:
        """Once a carried value has changed its shape, as a growing list of results does, it is kept out of the plan."""
        first: dict[int, object] = {}
        varying: set[int] = set()

        def step(*inputs: Edge) -> list[Edge]:
            values = list(map(_as_value, inputs))
            for index, spec in enumerate(map(_spec, values[: len(body.parameters)])):
                if first.setdefault(index, spec) != spec:
                    varying.add(index)
            results = self._regions[body](runtime, *values, varying=varying)
            current_tape().origin = self._origin
            return list(map(_as_edge, results))

        return step
