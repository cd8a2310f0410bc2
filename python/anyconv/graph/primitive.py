"""A Primitive: one of the few operations that the compiler knows. Applying one does constant folding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np

from .edge import Constant, Edge, Spec
from .limits import MAX_NODES, require_constant, require_nodes, require_shape
from .node import Node
from .tape import current_tape


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """A primitive's whole definition, apart from its kernels.

    infer(*inputs, **attrs) is shape inference. It gives a Spec, or a list of them for several outputs.
    vjp(node, *output_grads), the vector-Jacobian product, gives an Edge or None for each input. Unused ones are pruned.
    evaluate(*arrays, **attrs) computes it in NumPy, for constant folding.
    expand(*inputs, **attrs) decomposes it into other primitives, after autodiff, so that it needs no kernel.
    On constants it happens at once, so that they fold; but not if `folds` is False.
    flops(node) counts the arithmetic of the direct algorithm.
    """

    name: str
    infer: Callable[..., Spec | list[Spec]]
    vjp: Callable[..., Sequence[Edge | None]] | None = None
    evaluate: Callable[..., Any] | None = None
    expand: Callable[..., Edge | Sequence[Edge]] | None = None
    flops: Callable[[Node], int] | None = None
    folds: bool = True

    def __call__(self, *inputs: Edge, **attrs: Any) -> Edge:
        return self.apply(*inputs, **attrs)[0]

    def apply(self, *inputs: Edge, **attrs: Any) -> tuple[Edge, ...]:
        inferred, tape = self.infer(*inputs, **attrs), current_tape()
        tape.applied += 1
        if tape.applied > MAX_NODES:
            require_nodes(tape.origin, tape.applied)
        specs = [inferred] if isinstance(inferred, Spec) else inferred
        for spec in specs:
            require_shape(tape.origin, spec.shape)
        is_known = not inputs or (isinstance(inputs[0], Constant) and all(isinstance(x, Constant) for x in inputs))
        if is_single := specs is not inferred:
            shape, dtype = specs[0]
            if 0 in shape:  # so no kernel ever meets an empty tensor
                return (Constant(np.zeros(shape, dtype)),)
            if is_known and self.evaluate is not None:
                arrays = [edge.array for edge in inputs if isinstance(edge, Constant)]
                require_constant(tape.origin, math.prod(shape), dtype, *arrays)
                with np.errstate(all="ignore"):
                    return (Constant(np.asarray(self.evaluate(*arrays, **attrs), dtype)),)
        if is_known and self.expand is not None and self.folds:
            expanded = self.expand(*inputs, **attrs)
            return (expanded,) if isinstance(expanded, Edge) else tuple(expanded)
        outputs = tuple(starmap(Edge, specs))
        node = Node(self, inputs, outputs, attrs, tape.origin, (tape.label or self.name,))
        if tape.compute is not None:
            return tape.compute(node)
        tape.nodes.append(node)
        for edge in outputs:
            tape.writers[edge] = node
        if is_single:
            return outputs
        return tuple(Constant(np.zeros(edge.shape, edge.dtype)) if 0 in edge.shape else edge for edge in outputs)

    def __repr__(self) -> str:
        return self.name
