"""The tape on which a trace records its Nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from ..errors import ModelError, ShapeError, UnsupportedError
from .limits import Folded
from .node import Node, Origin

if TYPE_CHECKING:
    from .arrays import Array
    from .edge import Edge
    from .inplace import InPlace
    from .operator import Operator
    from .state import State
    from .storage import Value


class Recorder(Protocol):
    """Sees each outermost operator call of a trace, before it is lowered. This is how a model is exported."""

    def record(self, operator: Operator, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Any:
        """Returns what the call returns, usually by way of `operator.lower`."""


@dataclass(eq=False)
class Tape:
    """Nodes in the order of their creation, which is a topological order."""

    training: bool = False
    is_trial: bool = False  # of guessed inputs, only to count the outputs
    recorder: Recorder | None = None
    origin: Origin = field(default_factory=Origin)
    layer_names: dict[int, str] = field(default_factory=dict)  # by the layer's id
    label: str | None = None  # the operator being lowered
    nodes: list[Node] = field(default_factory=list)
    updates: dict[State, Edge] = field(default_factory=dict)  # values that state takes when a training step ends
    counters: list[State] = field(default_factory=list)  # integer state that a training step adds 1 to, for each entry
    checks: list[tuple[Edge, Callable[[Array], None]]] = field(default_factory=list)  # each raises on bad contents
    device_inputs: frozenset[Edge] = frozenset()  # a check of their values must not bring them to the host
    named: dict[tuple[str, str], Edge] = field(default_factory=dict)  # a loaded model's tensors, by (prefix, name)
    seed: Edge | None = None  # an input that differs in each run, made by the first random node
    streams: int = 0  # how many random nodes there are
    compute: Callable[[Node], tuple[Edge, ...]] | None = None  # in a tail: gives a node's values, and none is recorded
    writers: dict[Edge, Node] = field(default_factory=dict)
    applied: float = 0  # how many primitives count towards the limit, those that were folded too
    depth: int = 0  # of the layer being traced
    folded: Folded = field(default_factory=Folded)
    in_place: InPlace | None = None  # while the user's code is traced
    loss: object = None  # the one being traced
    divisors: dict[Edge, Edge] | None = None  # of the means in a loss, if its batch is one of many
    values_read: dict[State, Value] = field(default_factory=dict)  # by the user's code, as arrays
    assigned: list[State] = field(default_factory=list)  # by the user's code

    def fork(self) -> Tape:
        """A tape that goes on from this one and leaves it as it is."""
        fork = copy(self)
        vars(fork).update({name: copy(value) for name, value in vars(self).items() if isinstance(value, (list, dict))})
        fork.applied = -math.inf  # a loss, the gradients and the updates grow only as the model does
        return fork

    @contextmanager
    def active(self) -> Iterator[Tape]:
        token = _CURRENT.set(self)
        try:
            yield self
        finally:
            _CURRENT.reset(token)

    @contextmanager
    def within(self, origin: Origin, label: str | None = None) -> Iterator[None]:
        outer = self.origin, self.label
        self.origin, self.label = origin, label
        try:
            yield
        finally:
            self.origin, self.label = outer


_CURRENT: ContextVar[Tape | None] = ContextVar("anyconv_tape", default=None)


def active_tape() -> Tape | None:
    return _CURRENT.get()


def current_tape() -> Tape:
    tape = _CURRENT.get()
    if tape is None:
        raise ModelError(
            "Layers and ops compute on Edges, inside a forward() or a loss that anyconv is tracing. "
            "To compute on arrays, use ac.Session(model).run(x)."
        )
    return tape


def subject() -> str:
    """The layer being traced, as the subject of an error message."""
    tape = _CURRENT.get()
    return str(tape.origin if tape else Origin())


def shape_error(predicate: str) -> ShapeError:
    return ShapeError(f"{subject()} {predicate}")


def unsupported(predicate: str) -> UnsupportedError:
    return UnsupportedError(f"{subject()} {predicate}")


class NeedsValuesError(UnsupportedError):
    """An operator cannot be planned without an operand's values. A loaded model calls it again in each run, with
    Constants."""
