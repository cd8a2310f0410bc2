"""The exporter's tracer: records a `forward`'s operator calls as a Network."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ...errors import ModelError
from ...graph import (
    FLOAT,
    Constant,
    Edge,
    Operator,
    Origin,
    Shape,
    State,
    Tape,
    active_tape,
    as_edge,
    call,
    current_tape,
    subject,
)
from ...graph.arrays import computed_type
from ...graph.deferred import Deferred
from ...graph.sequence import TensorSequence
from ...layers.base.layer import Layer
from ...layers.base.ports import Port
from ...layers.base.tracing import trace
from ..network import Call, Names, Network
from .decompositions import DECOMPOSITIONS
from .sizes import CONVERTED, Formula, Size, plain

_OF_QUANTIZED_WEIGHTS = ("DequantizeLinear", "FakeQuantize")  # not folded, so that the weights stay quantized


class Comparison(NamedTuple):
    origin: Origin
    left: int
    right: float
    sources: tuple[int, ...]  # the sizes of the axes that both sides were computed from


class Recorder:
    """Traces a model once, at one size of each input.

    `forward` sees proxies whose shapes hold Sizes, and the operators are lowered on ordinary Edges, only to check
    them and to learn their outputs' shapes. The comparison `contrary`, if given, comes out the wrong way.
    """

    def __init__(self, model: Layer, ports: Sequence[Port], contrary: Formula | None = None) -> None:
        self._model, self._ports, self._contrary = model, tuple(ports), contrary
        self._is_dynamic = any(isinstance(size, str) for port in ports for size in port.shape or ())
        self._state_names = {state: name for name, state in reversed(model._states().items())}
        self._free = Names([*self._state_names.values()])
        self._names: dict[Edge, str] = {}
        self._lowered: dict[Edge, Edge] = {}  # by proxy
        self._proxies: dict[str, Edge] = {}
        self._computed: dict[Formula, Edge] = {}
        self._stored: dict[str, Edge] = {}
        self._calls: list[Call] = []
        self.origins: dict[str, Origin] = {}  # of the calls, by name
        self.comparisons: dict[Formula, Comparison] = {}
        self.computed_since_contrary = False
        self._judge = partial(_judge, weakref.ref(self))  # weak, or the model would wait for the collector

    def run(self, shapes: Sequence[Shape]) -> Network:
        """The network. Its outputs have the shapes that they have for these inputs."""
        inputs, ports = [], []
        for port, shape in zip(self._ports, shapes, strict=True):
            edge = Edge(shape, FLOAT if port.dtype is None else computed_type(port.dtype))
            ports.append(replace(port, name=self._free.fresh(port.name)))
            inputs.append(self._proxy(edge, ports[-1].name, [isinstance(size, str) for size in port.shape or ()]))
        traced = trace(self._model, tuple(inputs), Tape(recorder=self))
        with traced.tape.active():
            outputs = [self._output(edge) for edge in traced.outputs]
        network = Network(tuple(self._calls), self._stored, tuple(ports), ()).up_to(outputs)
        return network.renamed(self._names_in_files(traced.tape, {port.name for port in ports}))

    def record(self, operator: Operator, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        self.computed_since_contrary = True
        if decomposition := DECOMPOSITIONS.get(operator.name):
            return decomposition(*inputs, **attrs)
        operands = [None if operand is None else self._edge(operand) for operand in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        attrs = {name: plain(value) for name, value in attrs.items() if value is not None}
        result = operator.lower(
            *[None if edge is None else self._lowered.get(edge, edge) for edge in operands], **attrs
        )
        is_fixed = all(edge is None or isinstance(edge, Constant) for edge in operands)
        if is_fixed and isinstance(result, Constant) and operator.name not in _OF_QUANTIZED_WEIGHTS:
            return result

        origin = current_tape().origin
        results = result if isinstance(result, tuple) else (result,)
        names = tuple(self._free.fresh(_tensor_name(origin, operator.name)) for _ in results)
        reads = tuple("" if edge is None else self._name(edge) for edge in operands)
        self._calls.append(Call(operator.name, names[0], reads, names, attrs))
        self.origins[names[0]] = origin
        proxies = tuple(map(self._result, results, names))
        return proxies if isinstance(result, tuple) else proxies[0]

    def copy(self, call: Call, operands: Sequence[Edge | None], results: Mapping[str, Edge]) -> None:
        """Records a call of a loaded model's tail, which cannot be lowered."""
        origin = current_tape().origin
        reads = tuple("" if edge is None else self._name(edge) for edge in operands)
        writes = tuple(name and self._free.fresh(_tensor_name(origin, call.op)) for name in call.outputs)
        self._names.update({results[old]: new for old, new in zip(call.outputs, writes, strict=True) if old})
        self._calls.append(replace(call, name=origin.layer, inputs=reads, outputs=writes))
        self.origins[origin.layer] = origin

    def _result(self, edge: Edge, name: str) -> Edge:
        if not isinstance(edge, TensorSequence):
            return self._proxy(edge, name, [self._is_dynamic] * edge.ndim)
        proxy = TensorSequence(edge.items)
        self._names[proxy] = name
        return proxy

    def _output(self, edge: Edge) -> Port:
        name = self._name(edge)
        if isinstance(edge, TensorSequence):
            return Port(name, is_sequence=True)
        return Port(name) if isinstance(edge, Deferred) else Port(name, tuple(plain(edge.shape)), edge.dtype)

    def _proxy(self, edge: Edge, name: str, dynamic: Sequence[bool]) -> Edge:
        sizes: Iterator[Any] = (
            Size(size, Formula("axis", name, axis), self._judge) if dynamic[axis] else size
            for axis, size in enumerate(edge.shape)
        )
        proxy = self._proxies[name] = Edge(tuple(sizes), edge.dtype)
        self._names[proxy], self._lowered[proxy] = name, edge
        return proxy

    def _note_comparison(self, formula: Formula, left: int, right: float, outcome: bool) -> bool:
        self.comparisons.setdefault(formula, Comparison(current_tape().origin, left, right, self._sources(formula)))
        if formula != self._contrary:
            return outcome
        self.computed_since_contrary = False
        return not outcome

    def _sources(self, formula: object) -> tuple[int, ...]:
        if not isinstance(formula, Formula):
            return ()
        if formula.op == "axis":
            return (int(self._proxies[formula.left].shape[formula.right]),)
        return self._sources(formula.left) + self._sources(formula.right)

    def _edge(self, operand: Any) -> Edge:
        """An operand as an Edge. Sizes in it are computed by operators, from the shapes that they were read from."""
        if isinstance(operand, Size) and operand.judge is self._judge:
            return self._compute(operand.formula)
        if isinstance(operand, (list, tuple)) and any(isinstance(each, Size) for each in operand):
            return call("Concat", *[call("Unsqueeze", each, [0]) for each in operand], axis=0)
        return as_edge(operand)

    def _compute(self, formula: Formula | int) -> Edge:
        if not isinstance(formula, Formula):
            return as_edge(int(formula))
        if formula not in self._computed:
            if formula.op == "axis":
                edge = call("Gather", call("Shape", self._proxies[formula.left]), formula.right)
            else:
                edge = _ARITHMETIC[formula.op](self._compute(formula.left), self._compute(formula.right))
            self._computed[formula] = edge
        return self._computed[formula]

    def _name(self, edge: Edge) -> str:
        if edge not in self._names:
            if isinstance(edge, State) and edge in self._state_names:
                name = self._state_names[edge]
            elif isinstance(edge, Constant):
                name = self._free.fresh(f"{current_tape().origin.layer}/constant".lstrip("/"))
            elif isinstance(edge, State):
                raise ModelError(
                    f"{subject()} uses a {type(edge).__name__} that {self._model.layer_type} does not hold. Make each "
                    "layer in __init__, and keep it as an attribute or in an ac.layers.ModuleList."
                )
            else:
                raise ModelError(f"{subject()} uses an Edge that was kept from an earlier trace.")
            self._names[edge], self._stored[name] = name, edge
        return self._names[edge]

    def _names_in_files(self, tape: Tape, inputs: set[str]) -> dict[str, str]:
        """The tensors of loaded models keep their names, so that `cut` finds them in the new file too."""
        new: dict[str, str] = {}
        for (prefix, local_name), edge in tape.named.items():
            name = prefix + local_name
            old = self._names.get(edge)
            if old and old not in self._stored and old not in inputs and old not in new and old != name:
                new[old] = self._free.fresh(name)
        return new


def _judge(owner: weakref.ref[Recorder], formula: Formula, left: int, right: float) -> bool:
    outcome: bool = formula.op == CONVERTED or getattr(operator, formula.op)(left, right)
    recorder, tape = owner(), active_tape()
    if recorder is None or tape is None or tape.recorder is not recorder:  # a Size that outlived its trace
        return outcome
    return recorder._note_comparison(formula, left, right, outcome)


def _tensor_name(origin: Origin, op: str) -> str:
    is_named_so = origin.layer_type == op and op in origin.layer  # as the nodes of most loaded models are
    return origin.layer if is_named_so else f"{origin.layer}/{op}".lstrip("/")


_ARITHMETIC: dict[str, Callable[[Edge, Edge], Edge]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mod": lambda a, b: call("Mod", a, b),
    "floordiv": lambda a, b: call("Div", a - call("Mod", a, b), b),  # Div alone rounds toward zero
}
