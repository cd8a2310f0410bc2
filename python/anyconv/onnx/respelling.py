"""Operators that ONNX lacks, spelled in those that it has."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..graph import FLOAT, Edge
from ..ops.functional.arguments import call
from .sizes import Size


def _adaptive_average_pool(x: Edge, *, output_size: Sequence[int | None]) -> Edge:
    sizes = x.shape[2:]
    counts = [size if count is None else count for size, count in zip(sizes, output_size, strict=True)]
    is_fixed = not any(isinstance(size, Size) for size in (*sizes, *counts))
    if is_fixed and all(size % count == 0 for size, count in zip(sizes, counts, strict=True)):
        kernel = [size // count for size, count in zip(sizes, counts, strict=True)]
        return x if set(kernel) == {1} else call("AveragePool", x, kernel_shape=kernel, strides=kernel)
    rows, columns = output_size
    x = x if columns is None else x @ _averages(x, 3, columns)
    return x if rows is None else (x.transpose(2, 3) @ _averages(x, 2, rows)).transpose(2, 3)


def _averages(x: Edge, axis: int, count: int) -> Edge:
    """The matrix whose column i averages positions floor(i·size/count) to ceil((i+1)·size/count) of an axis.

    It is computed from the shape even where that is fixed: a stored one would be loaded as a weight, and trained.
    """
    size = call("Gather", call("Shape", x), axis)
    position, band = call("Unsqueeze", call("Range", 0, size, 1), [1]), call("Range", 0, count, 1)
    scaled = call("Mul", position, count)
    from_start = call("Cast", call("Add", scaled, count) > band * size, to=FLOAT)
    inside = from_start * call("Cast", scaled < (band + 1) * size, to=FLOAT)
    return inside / inside.sum(0, keepdim=True)


RESPELLINGS: dict[str, Callable[..., Edge]] = {"AdaptiveAveragePool": _adaptive_average_pool}
