"""A Primitive: one of the few operations that the compiler knows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .edge import Constant, Edge, Spec
from .limits import MAX_NODES, require_constant, require_nodes, require_shape
from .node import Node
from .tape import current_tape


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """A primitive's whole definition, apart from its kernels.

    infer(*inputs, **attrs) gives a Spec, or a list of them for several outputs.
    gradient(node, *output_grads) gives one Edge or None for each input. Gradients that nobody wants are pruned later.
    evaluate(*arrays, **attrs) computes it in NumPy, to fold constants.
    expand(*inputs, **attrs) spells it in other primitives. That happens after autodiff, and then it needs no kernel.
    On constants it happens at once, so that they fold.
    flops(node) counts the arithmetic of the direct algorithm.
    """

    name: str
    infer: Callable[..., Spec | list[Spec]]
    gradient: Callable[..., Sequence[Edge | None]] | None = None
    evaluate: Callable[..., Any] | None = None
    expand: Callable[..., Edge | Sequence[Edge]] | None = None
    flops: Callable[[Node], int] | None = None

    def __call__(self, *inputs: Edge, **attrs: Any) -> Edge:
        return self.apply(*inputs, **attrs)[0]

    def apply(self, *inputs: Edge, **attrs: Any) -> tuple[Edge, ...]:
        inferred, tape = self.infer(*inputs, **attrs), current_tape()
        tape.applied += 1
        if tape.applied > MAX_NODES:
            require_nodes(tape.origin, tape.applied)
        for spec in (inferred,) if isinstance(inferred, Spec) else inferred:
            require_shape(tape.origin, spec.shape)
        if isinstance(inferred, Spec) and 0 in inferred.shape:  # so no kernel ever meets an empty tensor
            return (Constant(np.zeros(*inferred)),)
        if isinstance(inferred, Spec) and self.evaluate is not None and isinstance(inputs[0], Constant):
            arrays = [edge.array for edge in inputs if isinstance(edge, Constant)]
            if len(arrays) == len(inputs):
                require_constant(tape.origin, math.prod(inferred.shape), inferred.dtype, *arrays)
                with np.errstate(all="ignore"):
                    return (Constant(np.asarray(self.evaluate(*arrays, **attrs), inferred.dtype)),)
        if self.expand is not None and all(isinstance(edge, Constant) for edge in inputs):
            expanded = self.expand(*inputs, **attrs)
            return (expanded,) if isinstance(expanded, Edge) else tuple(expanded)
        outputs = (Edge(*inferred),) if isinstance(inferred, Spec) else tuple(Edge(*spec) for spec in inferred)
        node = Node(self, inputs, outputs, attrs, tape.origin, (tape.label or self.name,))
        if tape.compute is not None:
            return tape.compute(node)
        tape.nodes.append(node)
        for edge in outputs:
            tape.writers[edge] = node
        return tuple(Constant(np.zeros(edge.shape, edge.dtype)) if 0 in edge.shape else edge for edge in outputs)

    def __repr__(self) -> str:
        return self.name
