"""Pattern matching for attention: a matmul, a softmax with any other row-wise work around it, and a second matmul."""

from __future__ import annotations

import math
from functools import partial

from ...graph import Edge, Node, Shape
from ...ops.primitives import MATMUL
from ...ops.primitives.attention import ATTENTION, ScoreStep, attend, query_blocks
from ...ops.primitives.normalization import SOFTMAX
from ...ops.primitives.reduction import MAX, SUM
from ...ops.primitives.scalar import Function
from ...ops.primitives.views import RESHAPE, reshape
from .epilogues import reshaped_operand
from .rewriting import rewrite
from .scope import Scope

_MOST_STEPS = 32


def _is_row_wise(node: Node, rows: int) -> bool:
    if math.prod(node.output.shape[:-1]) != rows or not node.output.shape:
        return False
    if node.op in (SOFTMAX, MAX, SUM):
        return bool(node.attrs["axes"] == (node.output.ndim - 1,))
    return isinstance(node.op, Function) or (node.op is RESHAPE and node.inputs[0].shape[-1:] == node.output.shape[-1:])


def _follows_from_scores(edge: Edge, weights: Edge, scope: Scope, found: list[Node], seen: dict[Edge, bool]) -> bool:
    """Not a closure: one that calls itself is a cycle, which would keep the graph's weights until a collection."""
    if edge not in seen:
        node, seen[edge] = scope.any_writer(edge), False
        if node is not None and len(seen) <= 2 * _MOST_STEPS:
            if node.op is MATMUL:
                seen[edge] = not found and edge.shape == weights.shape
            elif _is_row_wise(node, math.prod(weights.shape[:-1])):
                seen[edge] = sum(_follows_from_scores(each, weights, scope, found, seen) for each in node.inputs) > 0
            found.extend([node] * seen[edge])
    return seen[edge]


def _on_scores(weights: Edge, scope: Scope) -> list[Node]:
    """The matmul that gives the scores, and then the nodes that lead from those to `weights`, in order."""
    found: list[Node] = []
    _follows_from_scores(weights, weights, scope, found, {})
    return found


def attention(node: Node, scope: Scope) -> list[Node] | None:
    """Where all scores fit one block, it is decomposed at once: the gradient can then keep them."""
    nodes = _on_scores(node.inputs[0], scope)
    inside = {each.output for each in (*nodes, node)}
    if all(each.op is not SOFTMAX for each in nodes) or not all(node.origin.may_absorb(each.origin) for each in nodes):
        return None
    if any(reader.output not in inside for each in nodes for reader in scope.graph.next(each.output)):
        return None
    first, *others = nodes
    flat, work = first.output.shape, [each for each in others if each.op is not RESHAPE]
    # Of the shapes in which the scores are seen, the one with the most axes can express the others' broadcasts.
    batch = max((each.output.shape[:-2] for each in nodes if each.output.shape[-2:] == flat[1:]), key=len)
    operands: dict[tuple[Edge, Shape], int] = {}
    reads: dict[tuple[Node, Edge], tuple[Edge, Shape]] = {}
    for each in work:
        for edge in (edge for edge in each.inputs if edge not in inside):
            frame = each.output.shape
            shape = edge.shape and reshaped_operand(edge.shape, frame, (*batch, flat[1], frame[-1]))
            if shape is None:
                return None
            reads[each, edge] = edge, shape
            operands.setdefault((edge, shape), 1 + len(operands))

    slots, steps = {first.output: 0}, list[ScoreStep]()
    for each in others:
        if each.op is RESHAPE:
            slots[each.output] = slots[each.inputs[0]]
            continue
        read = tuple(slots[edge] if edge in inside else operands[reads[each, edge]] for edge in each.inputs)
        steps.append(
            ScoreStep(each.op, read, each.attrs | ({"axes": (len(batch) + 1,)} if "axes" in each.attrs else {}))
        )
        slots[each.output] = len(operands) + len(steps)

    def build() -> Edge:
        matrices = (reshape(edge, (*batch, *edge.shape[1:])) for edge in (*first.inputs, node.inputs[1]))
        whole = attend if len(query_blocks(*flat)) == 1 else partial(ATTENTION, axes=(len(batch), len(batch) + 1))
        return reshape(whole(*matrices, *(reshape(*operand) for operand in operands), steps=steps), node.output.shape)

    return rewrite(node, build, ("attention",))
