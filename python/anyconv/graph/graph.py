"""A Graph: the nodes that some outputs need, in order, and who reads what."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from .edge import Constant, Edge
from .node import Node
from .state import State


class Graph:
    """Drops the nodes that no output depends on."""

    def __init__(self, nodes: Sequence[Node], outputs: Iterable[Edge]) -> None:
        self.outputs = tuple(outputs)
        self._is_output = set(self.outputs)
        self._prev: dict[Edge, Node] = {}
        self._next: dict[Edge, list[Node]] = {edge: [] for edge in self.outputs}
        self.nodes: list[Node] = []
        for node in reversed(nodes):
            if not any(edge in self._next for edge in node.outputs):
                continue
            self.nodes.append(node)
            for edge in node.outputs:
                self._prev[edge] = node
            for edge in dict.fromkeys(node.inputs):
                self._next.setdefault(edge, []).append(node)
        self.nodes.reverse()
        for readers in self._next.values():
            readers.reverse()

    def prev(self, edge: Edge) -> Node | None:
        """The node that computes `edge`; None for an input, a Constant or a State."""
        return self._prev.get(edge)

    def next(self, edge: Edge) -> Sequence[Node]:
        """The nodes that read `edge`, each once, in order."""
        return self._next.get(edge, ())

    def is_output(self, edge: Edge) -> bool:
        return edge in self._is_output

    def only_reader(self, edge: Edge) -> Node | None:
        """The one node that needs `edge`, if its values need not exist anywhere else."""
        readers = self.next(edge)
        return readers[0] if len(readers) == 1 and edge not in self._is_output else None

    def leaves(self) -> list[Edge]:
        """The edges that no node computes, in the order of first use."""
        used = [*(edge for node in self.nodes for edge in node.inputs), *self.outputs]
        return [edge for edge in dict.fromkeys(used) if edge not in self._prev]

    def static_edges(self, changing: Container[Edge] = ()) -> set[Edge]:
        """The edges that depend only on Constants, and on States other than `changing`."""
        static = {edge for edge in self.leaves() if isinstance(edge, (Constant, State)) and edge not in changing}
        for node in self.nodes:
            if static.issuperset(node.inputs):
                static.update(node.outputs)
        return static
