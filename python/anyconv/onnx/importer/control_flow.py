"""Control flow: If, Loop and Scan.

Where shapes and constants decide the way, a trace follows it: one branch is recorded, or a short loop is unrolled, and
the result is planned and trained like any other graph. Otherwise the operator runs in the tail, on Constants, and there
each of its bodies is a plan of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ...errors import Error
from ...graph import FLOAT, INT, Constant, Edge, NeedsValuesError, Tape, current_tape, operator, shape_error, subject
from ...graph import axis as from_front
from ...graph.arrays import computed_type
from ...graph.limits import require_constant
from ...graph.sequence import TensorSequence
from ...layers.base.ports import Port
from ...ops.operators.checks import values
from ...ops.operators.sequences import stacked
from ...ops.primitives.views import along, reshape, take
from .subgraphs import Body

_MOST_UNROLLED = 2**12  # primitives of one loop

Step = Callable[..., list[Edge]]  # a body's outputs, from its parameters and then what it captures


def _single(edge: Edge, what: str) -> Any:
    array = values(edge, what)
    if array.size != 1:
        raise shape_error(f"expects one value as its {what}, got shape {array.shape}.")
    return array.item()


def _as_traced(body: Body) -> Step:
    return body


def _iterations(count: int) -> Iterator[int]:
    """A trace gives up as soon as it can tell that the unrolled loop would be too large."""
    tape = current_tape()
    start = tape.applied
    for index in range(count):
        if tape.compute is None and index and max((tape.applied - start) / index, 1) * count > _MOST_UNROLLED:
            raise NeedsValuesError(f"{subject()} is too long to be unrolled.")
        yield index


class _Stacks:
    """A loop's scan outputs: what its body gives in each iteration, besides the carried values."""

    def __init__(self, count: int) -> None:
        self.pieces: list[list[Edge]] = [[] for _ in range(count)]

    def add(self, results: Sequence[Edge]) -> None:
        for pieces, edge in zip(self.pieces, results, strict=True):
            pieces.append(edge)
            if isinstance(edge, Constant):  # a loop with no end must not fill the memory
                require_constant(subject(), len(pieces) * max(edge.array.size, 2**7), edge.dtype)


def _no_entries(body: Body, inputs: Sequence[Edge], scanned: Sequence[Port], axes: Sequence[int]) -> list[Edge]:
    """The scan outputs after no iteration. A trace tells their shapes and types, or else the file does."""
    kinds = [
        (tuple(size if isinstance(size, int) else 0 for size in port.shape or ()), computed_type(port.dtype or FLOAT))
        for port in scanned
    ]
    if scanned:
        with Tape().active(), suppress(Error):
            outputs = body(*map(_without_values, inputs))
            kinds = [(edge.shape, edge.dtype) for edge in outputs[-len(scanned) :]]
    places = (from_front(axis, len(shape) + 1) for axis, (shape, _) in zip(axes, kinds, strict=True))
    return [
        Constant(np.zeros((*shape[:at], 0, *shape[at:]), dtype))
        for at, (shape, dtype) in zip(places, kinds, strict=True)
    ]


def _without_values(edge: Edge) -> Edge:
    """Integers keep theirs, which may be sizes."""
    if isinstance(edge, TensorSequence):
        return TensorSequence(map(_without_values, edge.items))
    return edge if edge.dtype == INT or not math.prod(edge.shape) else Edge(edge.shape, edge.dtype)


@operator("If")
def if_(
    condition: Edge, *captured: Edge, then_branch: Body, else_branch: Body, run: Callable[[Body], Step] = _as_traced
) -> tuple[Edge, ...]:
    return tuple(run(then_branch if _single(condition, "condition") else else_branch)(*captured))


@operator("Loop")
def loop(
    trips: Edge,
    condition: Edge,
    *operands: Edge,
    body: Body,
    scanned: Sequence[Port] = (),
    run: Callable[[Body], Step] = _as_traced,
) -> tuple[Edge, ...]:
    """`scanned` has the scan outputs of one iteration, as the file declares them."""
    count = len(body.parameters) - 2
    if trips.dtype.kind not in "iu":
        raise shape_error(f"expects an integer as its trip count, got {trips.dtype}.")
    carried, captured = operands[:count], operands[count:]
    step, stacks = run(body), _Stacks(len(scanned))
    for index in _iterations(_single(trips, "trip count")):
        if not _single(condition, "condition"):
            break
        condition, *results = step(Constant(np.array(index, INT)), condition, *carried, *captured)
        carried = tuple(results[:count])
        stacks.add(results[count:])
    if all(stacks.pieces):
        return (*carried, *(stacked(pieces, 0) for pieces in stacks.pieces))
    return (*carried, *_no_entries(body, (Edge((), INT), condition, *operands), scanned, [0] * len(scanned)))


def _one_for_each(given: Sequence[int], count: int, name: str) -> Sequence[int]:
    if given and len(given) != count:
        raise shape_error(f"needs {count} numbers as {name}, got {list(given)}.")
    return given or [0] * count


@operator("Scan")
def scan(
    *operands: Edge,
    body: Body,
    num_scan_inputs: int,
    scanned: Sequence[Port] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    run: Callable[[Body], Step] = _as_traced,
) -> tuple[Edge, ...]:
    count, end = len(body.parameters) - num_scan_inputs, len(body.parameters)
    states, inputs, captured = operands[:count], operands[count:end], operands[end:]
    given_axes = _one_for_each(scan_input_axes, len(inputs), "scan_input_axes")
    axes = [from_front(axis, x.ndim) for x, axis in zip(inputs, given_axes, strict=True)]
    are_reversed = _one_for_each(scan_input_directions, len(inputs), "scan_input_directions")
    output_axes = _one_for_each(scan_output_axes, len(scanned), "scan_output_axes")
    are_prepended = _one_for_each(scan_output_directions, len(scanned), "scan_output_directions")
    length, *others = lengths = [x.shape[axis] for x, axis in zip(inputs, axes, strict=True)]
    if set(others) - {length}:
        raise shape_error(f"needs inputs of one length to scan, got {lengths}.")
    shapes = [x.shape[:axis] + x.shape[axis + 1 :] for x, axis in zip(inputs, axes, strict=True)]
    if not length:
        entries = [Edge(shape, x.dtype) for x, shape in zip(inputs, shapes, strict=True)]
        return (*states, *_no_entries(body, (*states, *entries, *captured), scanned, output_axes))

    step, stacks = run(body), _Stacks(len(scanned))
    for index in _iterations(length):
        positions = (length - 1 - index if is_reversed else index for is_reversed in are_reversed)
        entries = [
            reshape(take(x, along(x.shape, axis, range(at, at + 1))), shape)
            for x, axis, at, shape in zip(inputs, axes, positions, shapes, strict=True)
        ]
        results = step(*states, *entries, *captured)
        states = tuple(results[:count])
        stacks.add(results[count:])
    columns = zip(stacks.pieces, output_axes, are_prepended, strict=True)
    return (*states, *(stacked(pieces[::-1] if prepends else pieces, axis) for pieces, axis, prepends in columns))
