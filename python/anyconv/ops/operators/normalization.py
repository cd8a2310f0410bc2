"""Normalisation."""

from __future__ import annotations

from ...graph import Edge, operator, shape_error
from ...graph import axis as from_front
from ..primitives.normalization import NORMALIZE
from ..primitives.scalar import SQRT, broadcast_shape, number
from ..primitives.views import reshape
from .checks import require_channels, require_float


def per_channel(x: Edge, *vectors: Edge) -> list[Edge]:
    """Vectors with one value for each channel, shaped to broadcast against x."""
    require_float(x, *vectors)
    if any(vector.ndim != 1 or vector.shape != vectors[0].shape for vector in vectors):
        raise shape_error(f"expects vectors of one length, got shapes {[vector.shape for vector in vectors]}.")
    require_channels(x, vectors[0].shape[0])
    return [reshape(vector, (1, x.shape[1]) + (1,) * (x.ndim - 2)) for vector in vectors]


@operator("BatchNormalization")
def batch_norm(
    x: Edge, scale: Edge, bias: Edge, mean: Edge, variance: Edge, *, epsilon: float = 1e-5, momentum: float = 0.9
) -> Edge:
    """With stored statistics. It is left as a product and a sum, which a convolution before it folds away."""
    per_channel(x, scale, bias, mean, variance)
    factor = scale / SQRT(variance + epsilon)
    factor, shift = per_channel(x, factor, bias - mean * factor)
    return x * factor + shift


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
