"""Operators that pick parts of a tensor by position."""

from __future__ import annotations

from itertools import accumulate, pairwise

from ...graph import Edge, operator, shape_error
from ...graph import axis as from_front
from ...graph.limits import MAX_NODES
from ..primitives import views
from .checks import integers


@operator("Split")
def split(x: Edge, sizes: Edge | None = None, *, axis: int = 0, num_outputs: int = 0) -> tuple[Edge, ...]:
    index = from_front(axis, x.ndim)
    total = x.shape[index]
    if sizes is not None:
        lengths = integers(sizes, "sizes")
    elif 1 <= num_outputs <= MAX_NODES:
        length = -(-total // num_outputs)
        lengths = [length] * (num_outputs - 1) + [total - length * (num_outputs - 1)]
    else:
        raise shape_error(f"cannot split axis {axis} of shape {x.shape} into {num_outputs} parts.")
    if sum(lengths) != total or min(lengths, default=-1) < 0:
        raise shape_error(f"cannot split axis {axis} of shape {x.shape} into parts of {tuple(lengths)}.")
    return tuple(
        views.take(x, views.along(x.shape, index, range(*ends))) for ends in pairwise([0, *accumulate(lengths)])
    )
