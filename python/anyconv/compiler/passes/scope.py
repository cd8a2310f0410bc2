"""What a rule of `simplify` may ask about the graph."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...graph import Constant, Edge, Graph, Node, Primitive
from ...ops.primitives.scalar import ADD, MUL, single_value

_MOST_VIEWS = 16


class Scope:
    """Readers are those of the original graph, and writers those of the new one."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.static = graph.static_edges()
        self.concatenations: dict[tuple[int, tuple[Edge, ...]], Edge] = {}  # by axis and pieces
        self._writers: dict[Edge, Node] = {}

    def add(self, node: Node) -> None:
        for edge in node.outputs:
            self._writers[edge] = node
        if self.static.issuperset(node.inputs):
            self.static.update(node.outputs)

    def any_writer(self, edge: Edge) -> Node | None:
        """The node that computes `edge`, if the edge's values are not asked for."""
        return None if self.graph.is_output(edge) else self._writers.get(edge)

    def writer(self, edge: Edge, *ops: Primitive) -> Node | None:
        """As `any_writer`, if it is one of `ops`."""
        writer = self.any_writer(edge)
        return writer if writer and writer.op in ops else None

    def views(self, edge: Edge, *ops: Primitive) -> list[Node]:
        """The nodes of these kinds that lead straight to `edge`, from the last. No pattern has more than a few."""
        found: list[Node] = []
        while len(found) < _MOST_VIEWS and (view := self.writer(edge, *ops)):
            found.append(view)
            edge = view.inputs[0]
        return found

    def absorbable(self, edge: Edge, *ops: Primitive) -> Node | None:
        """As `writer`, for an edge with one reader only."""
        writer = self.writer(edge, *ops)
        return writer if writer and self.graph.only_reader(edge) else None


def operands(node: Node | None) -> Iterator[tuple[Edge, ...]]:
    """A node's inputs, in both orders if that makes no difference."""
    if node is not None:
        yield node.inputs
        if node.op is ADD or node.op is MUL:
            yield node.inputs[::-1]


def is_close(found: float, expected: float) -> bool:
    """As far as float32 can tell."""
    return math.isclose(found, expected, rel_tol=1e-6)


def is_number(edge: Edge, value: float) -> bool:
    """Whether the edge is a Constant that has this value throughout."""
    found = single_value(edge)
    if found is None and isinstance(edge, Constant) and edge.array.size and is_close(edge.array.flat[0], value):
        return bool((edge.array == edge.array.flat[0]).all())
    return found is not None and is_close(found, value)
