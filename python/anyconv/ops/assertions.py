"""Run-time checks on the values of tensors: indices, labels, and the range of a type."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ..errors import ShapeError
from ..graph import BOOL, FLOAT, Array, Constant, DType, Edge, Node, as_edge, current_tape, subject
from ..graph.arrays import unbroadcast
from ..graph.limits import MAX_TABLE
from .primitives.reduction import SUM
from .primitives.scalar import CAST, FLOOR, LESS, LESS_EQUAL, WHERE, number
from .primitives.views import BROADCAST, VIEWS

Check = Callable[[Array], None]  # raises on bad contents

_MOST_VIEWS = 32  # behind more, an input's values count as computed


def check_values(edge: Edge, check: Check) -> None:
    """Checks a constant now, a part of an input before each run, and anything else after it."""
    if isinstance(edge, Constant):
        check(edge.array)
    else:
        current_tape().checks.append((edge, check))


def source_of(edge: Edge, writer: Callable[[Edge], Node | None]) -> tuple[Edge, list[Node]]:
    """The edge of which this is a view or a cast, and the nodes that lead from there to here."""
    path: list[Node] = []
    while (node := writer(edge)) is not None and node.op in (*VIEWS, CAST) and len(path) < _MOST_VIEWS:
        if node.op is BROADCAST and math.prod(edge.shape) > MAX_TABLE:
            break
        edge, path = node.inputs[0], [node, *path]
    return edge, path


def is_given(edge: Edge) -> bool:
    """Whether the host has its values before a run."""
    tape = current_tape()
    source = source_of(edge, tape.writers.get)[0]
    is_input = type(source) is Edge and source not in tape.writers
    return isinstance(source, Constant) or (is_input and source not in tape.device_inputs)


def require_none(is_wrong: Edge, complaint: str) -> None:
    """Only a count leaves the device."""
    count = SUM(CAST(is_wrong, to=FLOAT), axes=tuple(range(is_wrong.ndim))) if is_wrong.ndim else is_wrong
    check_values(count, partial(_check_count, complaint=complaint))


def _check_count(count: Array, complaint: str) -> None:
    if count.any():
        raise ShapeError(complaint)


def is_outside(edge: Edge, least: ArrayLike, most: ArrayLike) -> Edge:
    """As a NaN is."""
    values = edge if edge.dtype == FLOAT else CAST(edge, to=FLOAT)
    is_inside = WHERE(LESS(as_edge(most, FLOAT), values), as_edge(False), LESS_EQUAL(as_edge(least, FLOAT), values))
    return LESS(CAST(is_inside, to=FLOAT), number(0.5))


def require_range(edge: Edge, least: ArrayLike, most: ArrayLike, what: str, cure: str = "") -> None:
    """That the values are from `least` to `most`. Several bounds go along the last axis."""
    bounds = np.array(least), np.array(most)
    complaint = f"{subject()} needs {what} from {{least}} to {{most}}, {{found}}.{cure and ' '}{cure}"
    if is_given(edge):
        check_values(edge, partial(_check_range, *bounds, complaint))
    else:
        with current_tape().within(current_tape().origin, "check"):
            require_none(is_outside(edge, least, most), _filled(complaint, *bounds, "but gets others"))


def require_representable(edge: Edge, dtype: DType, what: str) -> None:
    """That an integer type, or bool, can hold the values. An input is checked as the caller gave it."""
    least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    kind = "0 and 1" if dtype == BOOL else f"whole numbers from {least:,} to {most:,}"
    complaint = f"{subject()} takes {dtype} as {what}, which holds only {kind}. Scale and round the values first"
    if is_given(edge):
        check_values(edge, partial(_check_representable, dtype, complaint))
    elif not np.can_cast(edge.dtype, dtype):
        with current_tape().within(current_tape().origin, "check"):
            is_fraction = LESS(FLOOR(edge), edge) if edge.dtype == FLOAT else as_edge(False)
            require_none(WHERE(is_fraction, as_edge(True), is_outside(edge, least, most)), f"{complaint}.")


def _check_representable(dtype: DType, complaint: str, values: Array) -> None:
    if not np.can_cast(values.dtype, dtype):
        values = unbroadcast(values)
        with np.errstate(invalid="ignore"):
            is_changed = values.astype(dtype) != values
        if is_changed.any():
            raise ShapeError(f"{complaint}; got {values[is_changed].flat[0]}.")


def _filled(complaint: str, least: Array, most: Array, found: str) -> str:
    bounds = (np.round(bound).astype(int).tolist() for bound in (least, most))  # without any slack for rounding
    return complaint.replace("{least} to {most}, {found}", "{} to {}, {}".format(*bounds, found))


def _check_range(least: Array, most: Array, complaint: str, values: Array) -> None:
    values = values if least.ndim or most.ndim else unbroadcast(values)
    outside = ~((values >= least) & (values <= most))
    if outside.any():
        found, least, most = (np.broadcast_to(each, values.shape)[outside][0] for each in (values, least, most))
        raise ShapeError(_filled(complaint, least, most, f"got {found}"))
