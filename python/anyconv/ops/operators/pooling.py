"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...graph import Edge, operator, shape_error
from ..primitives import AVG_POOL, MAX_POOL
from ..primitives.reduction import MAX
from ..primitives.views import along, concat, take
from .checks import require_float, require_images
from .spatial import as_2d, window_over, with_rank_of


@operator("MaxPool")
def max_pool(x: Edge, *, kernel_shape: Sequence[int], storage_order: int = 0, **geometry: Any) -> Edge:
    require_images(x, len(kernel_shape))
    return with_rank_of(MAX_POOL(as_2d(x), window=window_over(x, kernel_shape, **geometry)), x)


@operator("AveragePool")
def avg_pool(x: Edge, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **geometry: Any) -> Edge:
    require_images(x, len(kernel_shape))
    window = window_over(x, kernel_shape, **geometry)
    return with_rank_of(AVG_POOL(as_2d(x), window=window, count_pads=bool(count_include_pad)), x)


def _spatial_axes(x: Edge) -> tuple[int, ...]:
    require_float(x)
    if x.ndim < 3 or 0 in x.shape[2:]:
        raise shape_error(f"expects a shape of (batch, channels, ...) with at least one pixel, got {x.shape}.")
    return tuple(range(2, x.ndim))


@operator("GlobalAveragePool")
def global_avg_pool(x: Edge) -> Edge:
    return x.mean(_spatial_axes(x), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Edge) -> Edge:
    return MAX(x, axes=_spatial_axes(x))


@operator("AdaptiveAveragePool")
def adaptive_avg_pool(x: Edge, *, output_size: Sequence[int | None]) -> Edge:
    """PyTorch's, which ONNX lacks: output i of n averages inputs floor(i·size/n) to ceil((i+1)·size/n).

    None keeps an axis as it is.
    """
    require_images(x, len(output_size))
    axes = _spatial_axes(x)
    counts = [x.shape[axis] if count is None else count for axis, count in zip(axes, output_size, strict=True)]
    if tuple(counts) == x.shape[2:]:
        return x
    if all(x.shape[axis] % count == 0 for axis, count in zip(axes, counts, strict=True)):
        kernel = [x.shape[axis] // count for axis, count in zip(axes, counts, strict=True)]
        pooled: Edge = avg_pool(x, kernel_shape=kernel, strides=kernel)
        return pooled
    for axis, count in zip(axes, counts, strict=True):
        size = x.shape[axis]
        bands = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        x = concat([take(x, along(x.shape, axis, band)).mean(axis, keepdim=True) for band in bands], axis)
    return x
