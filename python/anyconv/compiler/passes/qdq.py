"""Simplification of QDQ pairs, so that in float they cost no step of their own."""

from __future__ import annotations

from dataclasses import replace

from ...graph import Node
from ...ops.primitives import MAX_POOL
from ...ops.primitives.quantization import DEQUANTIZE, QUANTIZE
from ...ops.primitives.scalar import single_value
from ...ops.primitives.views import PERMUTE, RESHAPE, SLICE
from .scope import Scope


def join_pair(node: Node, scope: Scope) -> list[Node] | None:
    """A skipped cast leaves a reshape that does nothing, but would keep a QUANTIZE and this DEQUANTIZE from fusing."""
    steps, *grid = node.inputs
    skipped = scope.writer(steps, RESHAPE)
    if skipped is None or skipped.inputs[0].shape != steps.shape:
        return None
    joined = replace(node, inputs=(*skipped.inputs, *grid))
    return _without_rounding(joined, scope) or [joined]


def _without_rounding(node: Node, scope: Scope) -> list[Node] | None:
    """Quantizers put a pair after each reshape and max pooling, whose values are on its grid already."""
    quantize = scope.writer(node.inputs[0], QUANTIZE)
    if quantize is None or not scope.graph.only_reader(quantize.inputs[0]):
        return None
    moves = scope.views(quantize.inputs[0], RESHAPE, PERMUTE, SLICE, MAX_POOL)
    earlier = scope.writer(moves[-1].inputs[0], DEQUANTIZE) if moves else None
    if earlier is None or any(move.op is MAX_POOL and move.attrs["window"].may_be_empty for move in moves):
        return None
    grids = {(*map(single_value, each.inputs[1:]), each.attrs["dtype"]) for each in (earlier, quantize, node)}
    scale, zero, _ = grids.pop()
    return None if grids or not scale or zero is None else [replace(moves[0], outputs=node.outputs)]
