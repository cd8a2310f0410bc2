"""What convolution and pooling share: a 1-D window is a 2-D one over images of height 1."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import Edge, shape_error
from ..primitives.views import reshape
from ..window import Window, slide

Sizes = Sequence[int] | None


def as_2d(x: Edge) -> Edge:
    return reshape(x, (*x.shape[:2], 1, x.shape[2])) if x.ndim == 3 else x


def with_rank_of(y: Edge, x: Edge) -> Edge:
    return reshape(y, (*y.shape[:2], y.shape[3])) if x.ndim == 3 else y


def pair(values: Sizes, spatial: int, what: str, default: int) -> tuple[int, ...]:
    """One value for each spatial axis, as (height, width)."""
    if not values:
        return (default, default)
    if len(values) != spatial:
        raise shape_error(f"needs one {what} for each of its {spatial} spatial axes, got {tuple(values)}.")
    return (default,) * (2 - spatial) + tuple(values)


def sides(pads: Sizes, spatial: int) -> tuple[int, ...]:
    """ONNX's pads as (top, left, bottom, right)."""
    if pads and len(pads) != 2 * spatial:
        raise shape_error(f"needs two pads for each of its {spatial} spatial axes, got {tuple(pads)}.")
    pads = pads or (0,) * (2 * spatial)
    return pair(pads[:spatial], spatial, "pad", 0) + pair(pads[spatial:], spatial, "pad", 0)


def window_over(
    x: Edge,
    kernel: Sequence[int],
    *,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    spatial = x.ndim - 2
    return slide(
        pair(x.shape[2:], spatial, "size", 1),
        pair(kernel, spatial, "kernel size", 1),
        pair(strides, spatial, "stride", 1),
        pair(dilations, spatial, "dilation", 1),
        sides(pads, spatial),
        auto_pad,
        bool(ceil_mode),
    )
