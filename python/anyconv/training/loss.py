"""Tracing a loss. It is traced apart from the model, so a new or changed one costs only its own trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..errors import ModelError, ShapeError
from ..graph import FLOAT, Array, Constant, Edge, Graph, Origin, Spec, Tape, current_tape
from ..graph.arrays import unbroadcast
from ..graph.fingerprint import Fingerprint
from ..graph.inplace import latest
from ..layers.base.guards.packages import OURS, package_of
from ..layers.base.guards.reach import Reach
from ..layers.base.guards.watch import Watch
from ..layers.base.layer import Layer
from ..layers.base.tracing import Trace, fingerprint_of, input_edge, new_trace, require_own_edges, users_code
from ..ops.primitives.views import broadcast, reshape, take
from ..system.forking import cached_property
from ..system.lru_cache import LRUCache

Loss = Callable[[Any, Any], Edge]

_LOSSES_KEPT = 4


class Targets(NamedTuple):
    """What the trace of a loss depends on, besides the model's."""

    specs: tuple[Spec, ...]
    are_on_device: bool
    is_one_of_many: bool  # whether the batch is one of `fit` or `evaluate`


@dataclass(frozen=True, eq=False)
class TracedLoss:
    """A model's trace, continued with the loss."""

    model: Trace
    tape: Tape
    targets: tuple[Edge, ...]
    value: Edge
    divisor: Edge | None  # if the loss is a mean over something else than the samples
    constants: dict[Edge, Array]  # inputs that stand for the loss's own numbers, so that other numbers need no new plan

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Of what it computes, its numbers included."""
        return Fingerprint(self.model.fingerprint, self.form, list(self.constants.values()))

    @cached_property
    def form(self) -> Fingerprint:
        """Equal for losses that can share a plan, if their models' fingerprints are."""
        outputs = [self.value] if self.divisor is None else [self.value, self.divisor]
        return fingerprint_of(self.tape, [*self.targets, *self.constants], outputs, self.model.fingerprint)


@dataclass(eq=False)
class _Known:
    loss: Loss  # kept alive, since its id may be the key
    watch: Watch[TracedLoss] = field(default_factory=Watch)
    is_joint: bool = False  # whether it may read what `forward` leaves behind, and so is traced right after it
    judged_in: object = None  # that epoch of the watch


class Losses:
    """The recent traces of the recent losses, for one structure of a model."""

    def __init__(self, model: Layer) -> None:
        self._model = model
        self._known: LRUCache[Hashable, _Known] = LRUCache(_LOSSES_KEPT)
        self._latest: _Known | None = None

    @cached_property
    def _models_writes(self) -> set[Hashable]:
        return Reach(self._model).writes()

    def _entry(self, loss: Loss) -> _Known:
        known = self._latest
        if known is None or known.loss is not loss:
            known = self._latest = self._known.get(_identity(loss), lambda: _Known(loss))
        return known

    def epoch(self, loss: Loss) -> object:
        """The same object for as long as the loss's guards hold. No other loss has it, unless the two are equal."""
        return self._entry(loss).watch.epoch()

    def get(self, loss: Loss, specs: tuple[Spec, ...], training: bool, targets: Targets) -> TracedLoss:
        model, known = self._model, self._entry(loss)
        if known.judged_in is not (epoch := known.watch.epoch()):
            if not callable(loss) or isinstance(loss, type):
                raise ModelError(
                    f"The loss must be a function of (output, target), such as ac.losses.MSE(); got {loss!r}."
                )
            touched = Reach(loss).touches()
            known.is_joint, known.judged_in = bool(touched and touched & self._models_writes), epoch
        if known.is_joint:
            return known.watch.get(
                (specs, training, targets),
                (model, loss),
                f"{model.layer_type} with the loss {_name(loss)}",
                lambda: _traced(loss, new_trace(model, model._signature, specs, training), targets),
            )
        arguments = model._traces.get(model, specs, training=training), targets
        return known.watch.get(arguments, loss, f"The loss {_name(loss)}", partial(_traced, loss, *arguments))


def weighted_mean(total: Edge, weight: Edge) -> Edge:
    """A mean of nothing is NaN, as in PyTorch, but 0 in `fit` and `evaluate`, to which it is one batch among others."""
    divisors = current_tape().divisors
    if divisors is None:
        return total / weight
    mean = total / ops.where(abs(weight) > 0, weight, 1.0)
    divisors[mean] = weight
    return mean


def _identity(loss: Loss) -> Hashable:
    """Those of `ac.losses` compare by value. A method is a new object at each mention."""
    return loss if package_of(type(loss)) in (OURS, "builtins") and isinstance(loss, Hashable) else id(loss)


def _name(loss: Loss) -> str:
    return getattr(loss, "__name__", type(loss).__name__)


def _packed(edges: Sequence[Edge]) -> Any:
    return edges[0] if len(edges) == 1 else tuple(edges) or None


def _traced(loss: Loss, trace: Trace, given: Targets) -> TracedLoss:
    targets = tuple(input_edge(*spec) for spec in given.specs)
    tape, origin = trace.tape.fork(), Origin("loss", _name(loss))
    tape.loss, tape.divisors = loss, {} if given.is_one_of_many else None
    tape.device_inputs = frozenset(targets if given.are_on_device else ())
    with users_code(tape, trace.in_place), tape.within(origin):
        value = loss(_packed(trace.outputs), _packed(targets))
        value = latest(value) if isinstance(value, Edge) else value
    tape.loss = None
    if not isinstance(value, Edge) or math.prod(value.shape) != 1 or value.dtype != FLOAT:
        raise ShapeError(f"The loss {_name(loss)} must return a float32 Edge with one element, got {value!r}.")
    require_own_edges(Graph(tape.nodes, [value]), {*trace.inputs, *targets, tape.seed})
    is_ours = package_of(type(loss)) == OURS  # and so never changes
    constants = {} if is_ours else _lift_constants(tape, len(trace.tape.nodes), origin)
    return TracedLoss(trace, tape, targets, value, (tape.divisors or {}).get(value), constants)


def _lift_constants(tape: Tape, first: int, origin: Origin) -> dict[Edge, Array]:
    """Has the loss's own nodes read their float constants from one input. The layers that it calls keep theirs."""
    own = {node for node in tape.nodes[first:] if node.origin.layer_type == origin.layer_type}
    operands = (edge for node in tape.nodes[first:] if node in own for edge in node.inputs)
    found = {
        edge: unbroadcast(edge.array)
        for edge in operands
        if isinstance(edge, Constant) and edge.dtype == FLOAT and edge.array.size
    }
    if not found:
        return {}
    values = np.concatenate([array.ravel() for array in found.values()])
    table, start, lifted = Edge(values.shape), 0, dict[Edge, Edge]()
    nodes, tape.nodes = tape.nodes[first:], tape.nodes[:first]
    with tape.active(), tape.within(origin, "constant"):
        for edge, array in found.items():
            cells = take(table, (range(start, start := start + array.size),))
            lifted[edge] = broadcast(reshape(cells, array.shape), edge.shape)
    for node in nodes:
        tape.nodes.append(replace(node, inputs=tuple(lifted.get(e, e) for e in node.inputs)) if node in own else node)
    return {table: values}
