"""Operators that pick parts of a tensor by position."""

from __future__ import annotations

from itertools import accumulate, pairwise

import numpy as np

from ...graph import INT, Constant, Edge, operator, shape_error, unsupported
from ...graph import axis as from_front
from ..primitives import views
from .checks import integers


def _runs(positions: list[int]) -> list[range]:
    """The positions as ranges of even step, each as long as it can be."""
    runs: list[range] = []
    for position in positions:
        last = runs[-1] if runs else None
        step = position - last[-1] if last else 0
        if last and step and (len(last) == 1 or step == last.step):
            runs[-1] = range(last.start, position + (1 if step > 0 else -1), step)
        else:
            runs.append(range(position, position + 1))
    return runs or [range(0)]


@operator("Gather")
def gather(x: Edge, indices: Edge, *, axis: int = 0) -> Edge:
    index = from_front(axis, x.ndim)
    if not isinstance(indices, Constant):
        raise unsupported("takes its indices from the data; they must follow from shapes and constants.")
    size, chosen = x.shape[index], indices.array
    if indices.dtype != INT or ((chosen < -size) | (chosen >= size)).any():
        raise shape_error(f"needs integers from {-size} to {size - 1} as indices into shape {x.shape}, got {chosen}.")
    if isinstance(x, Constant):
        return Constant(np.asarray(x.array.take(chosen, index)))
    runs = _runs([position % size for position in chosen.ravel().tolist()])
    pieces = [views.take(x, views.along(x.shape, index, run)) for run in runs]
    return views.reshape(views.concat(pieces, index), (*x.shape[:index], *indices.shape, *x.shape[index + 1 :]))


@operator("Split")
def split(x: Edge, sizes: Edge | None = None, *, axis: int = 0, num_outputs: int = 0) -> tuple[Edge, ...]:
    index = from_front(axis, x.ndim)
    total = x.shape[index]
    if sizes is not None:
        lengths = integers(sizes, "sizes")
    elif 1 <= num_outputs <= max(total, 2**10):
        length = -(-total // num_outputs)
        lengths = [length] * (num_outputs - 1) + [total - length * (num_outputs - 1)]
    else:
        raise shape_error(f"cannot split axis {axis} of shape {x.shape} into {num_outputs} parts.")
    if sum(lengths) != total or min(lengths, default=-1) < 0:
        raise shape_error(f"cannot split axis {axis} of shape {x.shape} into parts of {tuple(lengths)}.")
    return tuple(
        views.take(x, views.along(x.shape, index, range(*ends))) for ends in pairwise([0, *accumulate(lengths)])
    )
