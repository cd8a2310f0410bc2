"""Patterns that are rewritten before autodiff gives every edge more readers."""

from __future__ import annotations

from collections.abc import Callable

from ..graph import Edge, Graph, Node, Primitive
from ..ops.primitives import CONV
from ..ops.primitives.activations import SILU
from ..ops.primitives.scalar import ADD, DIV, MUL, SIGMOID, SUB
from ..ops.primitives.views import broadcast, reshape
from .rewriting import rewrite


class _Scope:
    """What a rule may ask: who reads an edge in the original graph, and who writes it in the new one."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.static = graph.static_edges()
        self.writers: dict[Edge, Node] = {}

    def absorbable(self, edge: Edge, op: Primitive) -> Node | None:
        """The writer of `edge`, if it is an `op` and the edge has one reader only."""
        writer = self.writers.get(edge)
        return writer if writer and writer.op is op and self.graph.only_reader(edge) else None


def _fold_into_convolution(node: Node, scope: _Scope) -> list[Node] | None:
    """A per-channel scale or shift after a convolution goes into its weight and bias: BatchNorm, or a bias as Add.

    The new weight is only a recipe of the old, so a weight that is shared, or trained, stays as it is.
    """
    orders = [node.inputs, node.inputs[::-1]] if node.op in (ADD, MUL) else [node.inputs]
    for image, operand in orders:
        conv = scope.absorbable(image, CONV)
        if conv is None or operand not in scope.static or not conv.origin.may_absorb(node.origin):
            continue
        batch, channels, *pixels = (1,) * (4 - operand.ndim) + operand.shape
        is_per_channel = node.output.shape == image.shape and [batch, *pixels] == [1, 1, 1]
        if is_per_channel and scope.static.issuperset(conv.inputs[1:]):
            return _folded(conv, node, operand, channels)
    return None


def _folded(conv: Node, node: Node, operand: Edge, channels: int) -> list[Node]:
    def build() -> Edge:
        x, weight, *bias = conv.inputs
        vector = broadcast(reshape(operand, (channels,)), weight.shape[:1])
        if node.op in (MUL, DIV):
            weight = node.op(weight, reshape(vector, (weight.shape[0], 1, 1, 1)))
        if bias:
            bias = [node.op(bias[0], vector)]
        elif node.op in (ADD, SUB):
            bias = [vector if node.op is ADD else -vector]
        return CONV(x, weight, *bias, **conv.attrs)

    template = Node(CONV, (), node.outputs, {}, conv.origin, tuple(dict.fromkeys(conv.parts + node.parts)))
    return rewrite(template, build)


def _recognise_silu(node: Node, scope: _Scope) -> list[Node] | None:
    for x, gate in (node.inputs, node.inputs[::-1]):
        sigmoid = scope.absorbable(gate, SIGMOID)
        if sigmoid is not None and sigmoid.inputs[0] is x:
            return rewrite(node, lambda: SILU(sigmoid.inputs[0]), ("silu",))  # noqa: B023 (called at once)
    return None


_RULES: dict[Primitive, list[Callable[[Node, _Scope], list[Node] | None]]] = {
    ADD: [_fold_into_convolution],
    SUB: [_fold_into_convolution],
    MUL: [_fold_into_convolution, _recognise_silu],
    DIV: [_fold_into_convolution],
}


def simplify(graph: Graph) -> Graph:
    scope, nodes = _Scope(graph), []
    for node in graph.nodes:
        replacement = next(filter(None, (rule(node, scope) for rule in _RULES.get(node.op, ()))), [node])
        for new in replacement:
            scope.writers.update(dict.fromkeys(new.outputs, new))
            if scope.static.issuperset(new.inputs):
                scope.static.update(new.outputs)
        nodes += replacement
    return Graph(nodes, graph.outputs)
