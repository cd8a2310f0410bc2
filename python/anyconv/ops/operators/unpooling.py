"""Max pooling's indices, and MaxUnpool."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...graph import FLOAT, INT, Array, Constant, Edge, as_edge, operator, shape_error, subject
from ...graph.limits import require_constant, require_shape, require_table
from ..primitives.indexing import GATHER, MAX_FLOAT_INDEX, SCATTER, zeros
from ..primitives.reduction import MAX
from ..primitives.scalar import EQUAL, WHERE
from ..primitives.views import reshape
from ..window import Sizes, Window
from .checks import integers, require_float
from .indexing import gather, require_indices


def window_positions(window: Window, axis: int) -> Array:
    """(outputs, taps) along one axis. A tap in the padding repeats one that is not."""
    require_table(subject(), window.output[axis] * window.kernel[axis])
    starts = np.arange(window.output[axis]) * window.stride[axis] - window.pad_begin[axis]
    positions = starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis]
    inside = (positions >= 0) & (positions < window.input[axis])
    first = np.take_along_axis(positions, inside.argmax(1)[:, None], 1)
    return np.where(inside, positions, first.clip(0, window.input[axis] - 1))


def side_by_side(x: Edge, positions: Sequence[Array]) -> Edge:
    """The image with each window's taps in a block of their own."""
    for axis, each in enumerate(positions, 2):
        x = gather(x, each.ravel(), axis=axis)
    return x


def first_maxima(x: Edge, y: Edge, positions: Sequence[Array], *, column_major: bool = False) -> Edge:
    """For y, the maxima of x's windows: the place of each in its channel's plane."""
    sizes, counts, kernel = x.shape[2:], y.shape[2:], [each.shape[1] for each in positions]
    require_constant(subject(), math.prod(each.size for each in positions), INT)
    size = math.prod(kernel)
    taps = reshape(side_by_side(x, positions), (*x.shape[:2], *(n for each in positions for n in each.shape)))
    maxima = reshape(y, [*y.shape[:2], *(n for count in counts for n in (count, 1))])
    # Only the tap's number is computed, which float32 holds for an image of any size.
    numbers = np.arange(size).reshape([n for count in kernel for n in (1, count)])
    earliness = as_edge(-numbers, FLOAT if size <= MAX_FLOAT_INDEX else INT)
    found = WHERE(EQUAL(taps, maxima), earliness, WHERE(EQUAL(taps, taps), as_edge(-size, earliness.dtype), earliness))
    first = -MAX(found, axes=tuple(range(3, taps.ndim, 2)))

    places = np.zeros((), INT)  # (*outputs, *taps); looking them up gives int64 on any device
    for axis, each in enumerate(positions):
        stride = math.prod(sizes[:axis] if column_major else sizes[axis + 1 :])
        shape = [1] * 2 * len(sizes)
        shape[axis], shape[len(sizes) + axis] = each.shape
        places = places + each.reshape(shape) * stride
    table, windows = Constant(places.reshape(1, 1, -1, size)), (*y.shape[:2], math.prod(counts), 1)
    return reshape(GATHER(table, reshape(first, windows), axis=3), y.shape)


def unpooled_sizes(counts: Sizes, kernel: Sizes, strides: Sizes, pads: Sizes) -> list[int]:
    """The smallest image that has so many windows."""
    axes = zip(counts, kernel, strides, pads, pads[len(counts) :], strict=False)
    return [(count - 1) * stride + taps - before - after for count, taps, stride, before, after in axes]


def _unpooled(x: Edge, indices: Edge, shape: Sequence[int], kept: int) -> Edge:
    """The indices count the elements of all axes after the first `kept`."""
    require_float(x)
    if indices.shape != x.shape:
        raise shape_error(f"needs indices of its input's shape, {x.shape}, got {indices.shape}.")
    if len(shape) != x.ndim or min(shape) < 0:
        raise shape_error(f"cannot unpool shape {x.shape} to {tuple(shape)}.")
    require_shape(subject(), shape)
    require_indices(indices, math.prod(shape[kept:]), negative=False)
    flat = (*x.shape[:kept], math.prod(x.shape[kept:]))
    base = zeros((*shape[:kept], math.prod(shape[kept:])))
    return reshape(SCATTER(base, reshape(indices, flat), reshape(x, flat), axis=kept, reduction="none"), shape)


@operator("PlaneMaxUnpool")
def plane_max_unpool(x: Edge, indices: Edge, sizes: Edge) -> Edge:
    """PyTorch's, whose indices count within one channel."""
    return _unpooled(x, indices, (*x.shape[:2], *integers(sizes, "output size")), 2)


@operator("MaxUnpool")
def max_unpool(
    x: Edge,
    indices: Edge,
    output_shape: Edge | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> Edge:
    spatial = len(kernel_shape)
    steps, sides = strides or [1] * spatial, pads or [0] * 2 * spatial
    if x.ndim != spatial + 2 or len(steps) != spatial or len(sides) != 2 * spatial:
        raise shape_error(
            f"cannot unpool shape {x.shape} with kernel {kernel_shape}, strides {steps} and pads {sides}."
        )
    sizes = unpooled_sizes(x.shape[2:], kernel_shape, steps, sides)
    return _unpooled(x, indices, (*x.shape[:2], *sizes) if output_shape is None else integers(output_shape, "shape"), 0)
