"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from ...graph import FLOAT, Constant, Edge, operator, shape_error, unsupported
from ..primitives import MATMUL
from ..primitives.scalar import broadcast_shape
from ..primitives.views import broadcast, permute, reshape
from .checks import require_float


@operator("MatMul")
def matmul(a: Edge, b: Edge) -> Edge:
    require_float(a, b)
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise shape_error(f"cannot multiply matrices of shapes {a.shape} and {b.shape}.")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    depth, columns = a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    if depth == 0:
        return Constant(np.zeros(shape, FLOAT))
    if math.prod(b.shape[:-2]) == 1:  # one matrix for the whole batch: a single, taller product
        return reshape(MATMUL(reshape(a, (1, math.prod(a.shape[:-1]), depth)), reshape(b, (1, depth, columns))), shape)
    rows, count = a.shape[-2] if a.ndim > 1 else 1, math.prod(batch)
    left = reshape(broadcast(a, (*batch, rows, depth)), (count, rows, depth))
    right = reshape(broadcast(b, (*batch, depth, columns)), (count, depth, columns))
    return reshape(MATMUL(left, right), shape)


@operator("Gemm")
def linear(
    a: Edge,
    b: Edge,
    c: Edge | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803 (ONNX's spelling)
    transB: int = 0,  # noqa: N803
) -> Edge:
    require_float(c)
    if not a.shape or b.ndim != 2:
        raise shape_error(f"expects two matrices, got shapes {a.shape} and {b.shape}.")
    if a.ndim != 2:  # allowed from opset 29
        raise unsupported(f"got shape {a.shape} as its first operand; only a matrix is supported.")
    y = (permute(a, (1, 0)) if transA else a) @ (permute(b, (1, 0)) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    if broadcast_shape(y.shape, c.shape) != y.shape:
        raise shape_error(f"cannot add a bias of shape {c.shape} to a product of shape {y.shape}.")
    return y + (c if beta == 1 else c * beta)
