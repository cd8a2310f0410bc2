"""Reverse-mode differentiation: the backward pass is more nodes on the same tape."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from ..errors import UnsupportedError
from ..graph import FLOAT, Constant, Edge, Graph, current_tape


def backpropagate(graph: Graph, seeds: Mapping[Edge, Edge], wrt: Collection[Edge]) -> dict[Edge, Edge]:
    """Records the gradients for `wrt`, given those of some outputs. An edge that the outputs ignore gets no entry.

    Nothing is recorded for nodes that no edge of `wrt` leads to, such as a frozen backbone.
    """
    varying = set(wrt)
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(edge for edge in node.outputs if edge.dtype == FLOAT)

    tape = current_tape()
    grads = {edge: seed for edge, seed in seeds.items() if edge in varying}
    for node in reversed(graph.nodes):
        output_grads = [grads.get(edge) for edge in node.outputs]
        if varying.isdisjoint(node.inputs) or all(grad is None for grad in output_grads):
            continue
        if node.op.gradient is None:
            raise UnsupportedError(f"{node.origin} cannot be trained through: {node.op.name} has no gradient.")
        with tape.within(node.origin, f"{node.parts[0] if node.parts else node.op.name}_grad"):
            for edge, grad in zip(node.inputs, node.op.gradient(node, *output_grads), strict=True):
                if grad is not None and edge in varying:
                    grads[edge] = grads[edge] + grad if edge in grads else grad
    return {edge: grads[edge] for edge in wrt if edge in grads}


def zeros_like(edge: Edge) -> Edge:
    """The gradient for an edge that the outputs ignore."""
    return Constant(np.broadcast_to(np.float32(0), edge.shape))
