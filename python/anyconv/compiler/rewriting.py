"""How a pass writes a node's replacement: as ordinary operations on Edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..graph import Edge, Graph, Node, Tape
from ..ops.primitives.views import RESHAPE


def rewrite(node: Node, build: Callable[[], Edge | Sequence[Edge]], parts: tuple[str, ...] | None = None) -> list[Node]:
    """The nodes that `build` records, made to write `node`'s own output Edges, so that no reader needs to change."""
    with Tape(origin=node.origin).active() as tape:
        built = build()
    recorded = {edge for new in tape.nodes for edge in new.outputs}
    renamed: dict[Edge, Edge] = {}
    for new, old in zip([built] if isinstance(built, Edge) else built, node.outputs, strict=True):
        if new in recorded and new not in renamed:
            renamed[new] = old
        else:
            tape.nodes.append(Node(RESHAPE, (new,), (old,), {"shape": old.shape}, node.origin, ()))
    for fresh in tape.nodes:  # which nobody else has seen yet
        fresh.inputs = tuple(map(renamed.get, fresh.inputs, fresh.inputs))
        fresh.outputs = tuple(map(renamed.get, fresh.outputs, fresh.outputs))
        fresh.parts = parts or node.parts
    return tape.nodes


def expand(graph: Graph) -> Graph:
    """Spells out the primitives that exist only for their gradients."""
    nodes, pending = [], graph.nodes[::-1]
    while pending:
        node = pending.pop()
        if node.op.expand is None:
            nodes.append(node)
        else:
            pending += reversed(_expansion(node))
    return Graph(nodes, graph.outputs)


def _expansion(node: Node) -> list[Node]:
    rule = node.op.expand
    assert rule is not None
    return rewrite(node, lambda: rule(*node.inputs, **node.attrs))
