"""Batched matmul: (batch, rows, depth) by (batch, depth, columns). Transposes and broadcasts are views."""

from __future__ import annotations

import math

from ...graph import Edge, Node, Primitive, Spec
from .views import permute


def _vjp(node: Node, grad: Edge) -> list[Edge]:
    a, b = node.inputs
    swap = (0, 2, 1)
    # b is usually a transposed Linear weight. Computing its gradient transposed lays that out as the weight is.
    b_grad = permute(MATMUL(permute(grad, swap), a), swap)
    return [MATMUL(grad, permute(b, swap)), b_grad]


MATMUL = Primitive(
    "matmul",
    lambda a, b, fits_tf32=False: Spec((*a.shape[:2], b.shape[2])),
    _vjp,
    flops=lambda node: 2 * math.prod(node.output.shape) * node.inputs[0].shape[2],
)
