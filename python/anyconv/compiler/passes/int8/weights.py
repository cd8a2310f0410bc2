"""Finds the 8-bit values behind the float weight of a convolution or a matmul."""

from __future__ import annotations

import math
from typing import NamedTuple

from ....graph import Constant, DType, Edge, Graph, Node
from ....ops.primitives.quantization import DEQUANTIZE
from ....ops.primitives.scalar import DIV, MUL
from ....ops.primitives.views import PERMUTE, RESHAPE, SLICE, reshape
from .forms import View

_DEPTH = 16  # nodes between a weight and its DEQUANTIZE: views, and the scales that `simplify` has folded in


class IntegerWeight(NamedTuple):
    """(steps - zeros) * scales, where the last two have one number, or one for each filter."""

    steps: Edge
    zeros: tuple[int, ...]
    scales: Edge
    dtype: DType


def integer_weight(graph: Graph, weight: Edge, axis: int | None, depth: int = _DEPTH) -> IntegerWeight | None:
    """`axis` counts the filters. It is None if a reshape has mixed them with other axes."""
    node = graph.prev(weight)
    if node is None or not depth:
        return None
    if node.op is DEQUANTIZE:
        steps, dtype = node.inputs[0], node.attrs["dtype"]
        scales, zeros = (_per_filter(operand, weight, axis) for operand in node.inputs[1:])
        if dtype.itemsize > 1 or scales is None or not isinstance(zeros, Constant):
            return None
        values = tuple(zeros.array.astype(int).ravel().tolist())
        return IntegerWeight(steps, values[:1] if len(set(values)) == 1 else values, scales, dtype)
    if node.op in (MUL, DIV) and node.inputs[0].shape == weight.shape:
        found, by = integer_weight(graph, node.inputs[0], axis, depth - 1), _per_filter(node.inputs[1], weight, axis)
        return None if found is None or by is None else found._replace(scales=node.op(found.scales, by))
    if node.op in (RESHAPE, PERMUTE, SLICE):
        found = integer_weight(graph, node.inputs[0], None if axis is None else _axis_before(node, axis), depth - 1)
        return None if found is None else found._replace(steps=View.of(node)(found.steps))
    return None


def _per_filter(operand: Edge, weight: Edge, axis: int | None) -> Edge | None:
    """As a scalar, or in the shape that goes with an image."""
    count, shape = math.prod(operand.shape), (1,) * (weight.ndim - operand.ndim) + operand.shape
    if count == 1:
        return reshape(operand, ())
    return reshape(operand, (1, count, 1, 1)) if axis is not None and shape[axis] == count else None


def _axis_before(view: Node, axis: int) -> int | None:
    before, after = view.inputs[0].shape, view.output.shape
    if view.op is PERMUTE:
        return int(view.attrs["order"][axis])
    if view.op is SLICE:
        return axis if view.attrs["region"][axis] == range(before[axis]) else None
    place = math.prod(after[:axis]), after[axis]
    return next((index for index, size in enumerate(before) if (math.prod(before[:index]), size) == place), None)
