"""Checks that several operators make of their inputs."""

from __future__ import annotations

from collections.abc import Iterable

from ...graph import (
    BOOL,
    FLOAT,
    Array,
    Constant,
    Edge,
    NeedsValuesError,
    as_edge,
    axis,
    shape_error,
    subject,
    unsupported,
)
from ...graph.limits import require_nodes, require_shape

_LAYOUTS = {
    1: "(batch, channels, length)",
    2: "(batch, channels, height, width)",
    3: "(batch, channels, depth, height, width)",
}


def require_float(*edges: Edge | None) -> None:
    for edge in edges:
        if edge is not None and edge.dtype != FLOAT:
            raise shape_error(f"expects float32 values, got {edge.dtype}. Convert them with ac.ops.cast or astype.")


def require_same_type(*edges: Edge) -> None:
    if any(edge.dtype != edges[0].dtype for edge in edges):
        raise shape_error(f"expects operands of one type, got {', '.join(str(edge.dtype) for edge in edges)}.")


def require_numbers(*edges: Edge) -> None:
    """Of one type, which is not bool."""
    require_same_type(*edges)
    if edges[0].dtype == BOOL:
        raise shape_error("expects numbers, got bool.")


def require_images(x: Edge, spatial: int, channels: int | None = None) -> None:
    """That x is a float batch with `spatial` axes after the channels. The error says what it looks like instead."""
    if spatial not in _LAYOUTS:
        raise unsupported(f"works over {spatial} spatial axes; one to three are supported.")
    if as_edge(x).ndim != spatial + 2:
        hint = " It looks like one image with no batch axis: add one with x[None]." if x.ndim == spatial + 1 else ""
        if hint and channels == 1 and x.shape[0] != 1:
            hint = " It looks like a batch with no channel axis: add one with x[:, None]."
        raise shape_error(f"expects a shape of {_LAYOUTS[spatial]}, got {x.shape}.{hint}")
    if channels is not None:
        require_channels(x, channels)
    require_float(x)


def require_channels(x: Edge, channels: int) -> None:
    if x.ndim < 2 or x.shape[1] != channels:
        looks_nhwc = x.ndim > 2 and x.shape[-1] == channels
        hint = " It looks like NHWC; the channel axis comes second (NCHW)." if looks_nhwc else ""
        raise shape_error(f"expects {channels} input channels, got shape {x.shape}.{hint}")


def values(edge: Edge, what: str) -> Array:
    """Of an input that decides a shape. If they depend on the data, a loaded model runs the operator in its tail."""
    if not isinstance(edge, Constant):
        raise NeedsValuesError(f"{subject()} takes its {what} from the data; it must follow from shapes and constants.")
    return edge.array


def integers(edge: Edge, what: str) -> list[int]:
    array = values(edge, what)
    if edge.dtype.kind not in "iu" or edge.ndim > 1:
        raise shape_error(f"expects a list of integers as its {what}, got {edge.dtype} of shape {edge.shape}.")
    require_nodes(subject(), array.size, "numbers in a list")
    return [int(value) for value in array.flat]


def sizes_in(edge: Edge, what: str) -> list[int]:
    """As `integers`, for those of a shape. The caller decides what 0 and negative ones mean."""
    sizes = integers(edge, what)
    require_shape(subject(), [max(size, 0) for size in sizes])
    return sizes


def distinct_axes(indices: Iterable[int], rank: int) -> list[int]:
    axes = [axis(index, rank) for index in indices]
    if len(set(axes)) != len(axes):
        raise shape_error(f"names an axis twice in {tuple(axes)}.")
    return axes
