"""Decompositions for ONNX export: operators that ONNX lacks, in terms of those that it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...graph import FLOAT, INT, OPERATORS, Edge, as_edge, call
from ...ops.operators.recurrent import GATES
from .sizes import Size


def _adaptive_average_pool(x: Edge, *, output_size: Sequence[int | None]) -> Edge:
    sizes = x.shape[2:]
    counts = [size if count is None else count for size, count in zip(sizes, output_size, strict=True)]
    is_fixed = not any(isinstance(size, Size) for size in (*sizes, *counts))
    if is_fixed and all(size % count == 0 for size, count in zip(sizes, counts, strict=True)):
        kernel = [size // count for size, count in zip(sizes, counts, strict=True)]
        return x if set(kernel) == {1} else call("AveragePool", x, kernel_shape=kernel, strides=kernel)
    for axis, count in enumerate(output_size, 2):
        if count is not None:
            x = _window_means(x, axis, count)
    return x


def _adaptive_windows(size: int, count: int) -> tuple[Edge, Edge]:
    """Window i has positions floor(i·size/count) to ceil((i+1)·size/count) of an axis.

    Returns a row of positions for each window, which may run past its end, and a column of the last positions.
    """
    scaled = call("Range", 0, count, 1)[:, None] * size
    starts, lasts = call("Div", scaled, count), call("Div", scaled + (size - 1), count)
    return starts + call("Range", 0, size // count + 2, 1), lasts


def _window_means(x: Edge, axis: int, count: int) -> Edge:
    """The taps are gathered, since a matmul would carry a NaN into the other windows."""
    positions, lasts = _adaptive_windows(x.shape[axis], count)
    inside = call("LessOrEqual", positions, lasts)[(..., *[None] * (x.ndim - axis - 1))]
    taps = call("Where", inside, call("Gather", x, call("Min", positions, lasts), axis=axis), 0.0)
    return taps.sum(axis + 1) / call("Cast", inside, to=FLOAT).sum(1)


def _adaptive_max_pool(x: Edge, *, output_size: Sequence[int | None], outputs: int) -> Any:
    if outputs == 1 and all(type(count) is int and count == 1 for count in output_size):
        return call("GlobalMaxPool", x)
    taps, places = x, as_edge(0)
    for axis, count in enumerate(output_size, 2):
        size, count = x.shape[axis], x.shape[axis] if count is None else count
        positions = call("Min", *_adaptive_windows(size, count))
        taps, places = call("Gather", taps, positions, axis=2 * axis - 2), places[..., None, None] * size + positions
    within = list(range(3, taps.ndim, 2))
    maxima = call("ReduceMax", taps, within)
    y = call("Squeeze", maxima, within)
    if outputs == 1:
        return y
    return y, call("ReduceMin", call("Where", taps < maxima, 2**31 - 1, places), within, keepdims=0)


def _plane_max_pool(x: Edge, **attrs: Any) -> tuple[Edge, Edge]:
    y, indices = OPERATORS["MaxPool"](x, outputs=2, **attrs)
    return y, call("Mod", indices, math.prod(x.shape[2:]))


def _plane_max_unpool(x: Edge, indices: Edge, sizes: Sequence[int]) -> Edge:
    zeros = call("ConstantOfShape", [*x.shape[:2], math.prod(sizes)])
    indices = call("Cast", indices, to=INT)
    return call("ScatterElements", zeros, indices.flatten(2), x.flatten(2), axis=2).reshape(*x.shape[:2], *sizes)


def _causal_mask(scores: Edge) -> Edge:
    rows, columns = (call("Range", 0, size, 1) for size in scores.shape[-2:])
    return call("Where", rows[:, None] < columns, -math.inf, scores)


def _embedding(weight: Edge, ids: Edge, *, padding_idx: int | None) -> Edge:
    return call("Gather", weight, ids if as_edge(ids).dtype == INT else call("Cast", ids, to=INT))


def _recurrent(
    x: Edge, h: Edge | None, c: Edge | None, *weights: Edge, kind: str, directions: int, relu: bool
) -> tuple[Edge, ...]:
    """The file has the layer's own weights, and nodes that stack them with their gates in ONNX's order."""
    order, hidden = [GATES[kind].pytorch.index(gate) for gate in GATES[kind].onnx], weights[1].shape[1]

    def reordered(weight: Edge) -> Edge:
        return call("Concat", *(weight[gate * hidden : (gate + 1) * hidden] for gate in order), axis=0)[None]

    count = len(weights) // directions
    w, r, *biases = (call("Concat", *map(reordered, weights[first::count]), axis=0) for first in range(count))
    attrs: dict[str, Any] = {"hidden_size": hidden, "direction": ("forward", "bidirectional")[directions - 1]}
    attrs |= {"activations": ["Relu"] * directions} if relu else {"linear_before_reset": 1} if kind == "GRU" else {}
    b = call("Concat", *biases, axis=1) if biases else None
    y, *finals = OPERATORS[kind](x, w, r, b, None, h, c, outputs=3 if kind == "LSTM" else 2, **attrs)
    return call("Reshape", y.transpose(1, 2), [0, 0, directions * hidden]), *finals


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "AdaptiveAveragePool": _adaptive_average_pool,
    "AdaptiveMaxPool": _adaptive_max_pool,
    "CausalMask": _causal_mask,
    "Detach": lambda x: call("Identity", x),
    "Embedding": _embedding,
    "PlaneMaxPool": _plane_max_pool,
    "PlaneMaxUnpool": _plane_max_unpool,
    "Recurrent": _recurrent,
}
