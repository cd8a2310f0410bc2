"""Reductions."""

from __future__ import annotations

import math

from ...graph import Edge, Primitive, operator
from ..primitives.reduction import MAX, SUM
from ..primitives.views import reshape
from .checks import distinct_axes, integers, require_float


def _reduce(primitive: Primitive, x: Edge, axes: Edge | None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Edge:
    listed = [] if axes is None else sorted(distinct_axes(integers(axes, "axes"), x.ndim))
    chosen = listed if listed or noop_with_empty_axes else range(x.ndim)
    real = tuple(axis for axis in chosen if x.shape[axis] != 1)
    y = primitive(x, axes=real) if real else x
    return y if keepdims else reshape(y, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@operator("ReduceSum")
def sum_(x: Edge, axes: Edge | None = None, **options: int) -> Edge:
    return _reduce(SUM, x, axes, **options)


@operator("ReduceMax")
def amax(x: Edge, axes: Edge | None = None, **options: int) -> Edge:
    return _reduce(MAX, x, axes, **options)


@operator("ReduceMean")
def mean(x: Edge, axes: Edge | None = None, **options: int) -> Edge:
    require_float(x)
    total = _reduce(SUM, x, axes, **options)
    count = math.prod(x.shape) // max(1, math.prod(total.shape))
    return total if count == 1 else total / count
