"""Normalisation."""

from __future__ import annotations

from ...graph import Edge, operator, shape_error
from ...graph import axis as from_front
from ..primitives.normalization import NORMALIZE
from ..primitives.scalar import ADD, AFFINE, DIV, MUL, SQRT, SUB, broadcast_shape, number
from ..primitives.views import reshape
from .checks import require_channels, require_float


def _require_vectors(x: Edge, *vectors: Edge) -> None:
    require_float(x, *vectors)
    if any(vector.ndim != 1 or vector.shape != vectors[0].shape for vector in vectors):
        raise shape_error(f"expects vectors of one length, got shapes {[vector.shape for vector in vectors]}.")
    require_channels(x, vectors[0].shape[0])


def per_channel(x: Edge, *vectors: Edge) -> list[Edge]:
    """Vectors with one value for each channel, shaped to broadcast against x."""
    _require_vectors(x, *vectors)
    return [reshape(vector, (1, x.shape[1]) + (1,) * (x.ndim - 2)) for vector in vectors]


@operator("BatchNormalization")
def batch_norm(
    x: Edge, scale: Edge, bias: Edge, mean: Edge, variance: Edge, *, epsilon: float = 1e-5, momentum: float = 0.9
) -> Edge:
    """With stored statistics. It is only a scale and a shift, which a convolution before it folds away."""
    _require_vectors(x, scale, bias, mean, variance)
    factor = DIV(scale, SQRT(ADD(variance, number(epsilon))))
    return AFFINE(x, *per_channel(x, factor, SUB(bias, MUL(mean, factor))))


@operator("LayerNormalization")
def layer_norm(
    x: Edge, scale: Edge, bias: Edge | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Edge:
    bias = number(0) if bias is None else bias
    require_float(x, scale, bias)
    if broadcast_shape(x.shape, scale.shape, bias.shape) != x.shape:
        raise shape_error(f"cannot scale shape {x.shape} by shape {scale.shape}.")
    scale, bias = (reshape(edge, (1,) * (x.ndim - edge.ndim) + edge.shape) for edge in (scale, bias))
    return NORMALIZE(x, scale, bias, axes=tuple(range(from_front(axis, x.ndim), x.ndim)), epsilon=epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Edge, scale: Edge, bias: Edge, *, epsilon: float = 1e-5) -> Edge:
    if x.ndim < 3:
        raise shape_error(f"expects a shape of (batch, channels, ...) with a spatial axis, got {x.shape}.")
    return NORMALIZE(x, *per_channel(x, scale, bias), axes=tuple(range(2, x.ndim)), epsilon=epsilon)
