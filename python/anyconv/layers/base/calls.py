"""Records the layer calls of a trace, as forward hooks would, for `summary` and for plots of activations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from ...graph import FLOAT, Constant, Edge, Origin, Parameter, current_tape
from ...graph.deferred import Deferred
from ...graph.sequence import TensorSequence

if TYPE_CHECKING:
    from .layer import Layer


class Call(NamedTuple):
    """A call of a layer, or of one node of a loaded model."""

    layer: Layer
    origin: Origin
    outputs: tuple[Edge, ...]
    tensor: str | None = None  # what the node computes
    parameters: tuple[Edge, ...] = ()
    is_container: bool = False  # its children have the rows
    guesses: tuple[str, ...] = ()  # what was guessed of the tensors that the node reads


_CALLS: ContextVar[list[Call] | None] = ContextVar("anyconv_calls", default=None)


@contextmanager
def noted_calls() -> Iterator[list[Call]]:
    calls: list[Call] = []
    token = _CALLS.set(calls)
    try:
        yield calls
    finally:
        _CALLS.reset(token)


def note_call(layer: Layer, result: Any) -> None:
    calls = _CALLS.get()
    if calls is None or (calls and calls[-1].layer is layer and calls[-1].tensor):  # its nodes stand for it
        return
    own = tuple(state for state in layer._own_states().values() if isinstance(state, Parameter))
    results = result.values() if isinstance(result, dict) else result if isinstance(result, (tuple, list)) else [result]
    origin = Origin(current_tape().layer_names.get(id(layer), ""), layer.layer_type)
    outputs = tuple(edge for edge in results if isinstance(edge, Edge))
    calls.append(Call(layer, origin, outputs, None, own, is_container=bool(layer._children()) and not own))


def note_node(
    model: Layer, results: Mapping[str, Edge], operands: Sequence[Edge | None], guesses: dict[Edge, tuple[str, ...]]
) -> None:
    """`guesses` has a remark on some tensors. It passes on to what has no row, until a row can show it."""
    calls = _CALLS.get()
    if calls is not None:
        own = tuple(edge for edge in operands if isinstance(edge, Parameter))
        remarks = tuple(dict.fromkeys(each for edge in operands if edge is not None for each in guesses.get(edge, ())))
        for name, edge in results.items():
            if not isinstance(edge, (Constant, Deferred, TensorSequence)):  # they are nothing to cut at
                calls.append(Call(model, current_tape().origin, (edge,), name, own, guesses=remarks))
            elif isinstance(edge, Constant) and edge.dtype == FLOAT:
                guesses[edge] = remarks
