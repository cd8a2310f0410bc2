"""Reading and writing at indices."""

from __future__ import annotations

from collections.abc import Sequence

from ... import ops
from ...graph import BOOL, INT, Edge, call
from .shapes import expanded_as
from .table import aten, enter, require


@aten("scatter.src")
def _scatter(x: Edge, dim: int, index: Edge, source: Edge, reduction: str = "none") -> Edge:
    updates = ops.cast(source[tuple(map(slice, index.shape))], x.dtype)
    return call("ScatterElements", x, index, updates, axis=dim, reduction=reduction)


@aten("gather")
def _gather(x: Edge, dim: int, index: Edge, *, sparse_grad: bool = False) -> Edge:
    require(not sparse_grad)
    return call("GatherElements", x, index, axis=dim)


enter(
    {
        "index_select": lambda x, dim, index: call("Gather", x, index.flatten(), axis=dim),
        "scatter.value": lambda x, dim, index, value: _scatter(x, dim, index, expanded_as(value, index)),
        "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, "add"),
    }
)


@aten("embedding")
def _embedding(
    weight: Edge, ids: Edge, padding_idx: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Edge:
    require(ids.dtype == INT and not by_frequency and not sparse)  # older fake tensors let float ids pass
    return ops.embedding(ids, weight, None if padding_idx == -1 else padding_idx)


@aten("index.Tensor")
def _index(x: Edge, indices: Sequence[Edge | None]) -> Edge:
    """NumPy's advanced indexing, by integers."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(all(index.dtype == INT for index in given.values()))
    first, *others = given
    if not others:
        return call("Gather", x, given[first], axis=first)
    common = call("Max", *given.values())
    tuples = ops.cat([expanded_as(index, common)[..., None] for index in given.values()], -1)
    taken = call("GatherND", x.permute(*given, *(dim for dim in range(x.ndim) if dim not in given)), tuples)
    if others[-1] - first > len(others):  # apart, they go first
        return taken
    count = common.ndim
    return taken.permute(*range(count, count + first), *range(count), *range(count + first, taken.ndim))


@aten("index_put")
def _fill_masked(x: Edge, indices: Sequence[Edge | None], value: Edge, accumulate: bool = False) -> Edge:
    """Only `x[mask] = number`."""
    mask, *others = indices
    require(mask is not None and mask.dtype == BOOL and not others and not value.shape and not accumulate)
    assert mask is not None
    return ops.where(mask[(..., *[None] * (x.ndim - mask.ndim))], value, x)
