"""Activations."""

from __future__ import annotations

import math

from ...graph import FLOAT, Edge, axis, operator, shape_error
from ..primitives.activations import ASINH, CLIP, ELU, GELU, MISH, SOFTPLUS
from ..primitives.normalization import LOG_SOFTMAX, SOFTMAX
from ..primitives.scalar import MAXIMUM, MINIMUM, TANH, WHERE, broadcast_shape, single_value
from .checks import require_float, require_same_type


@operator("Relu")
def relu(x: Edge) -> Edge:
    require_float(x)
    return CLIP(x, low=0.0, high=math.inf)


@operator("Clip")
def clip(x: Edge, low: Edge | None = None, high: Edge | None = None) -> Edge:
    require_same_type(x, *[bound for bound in (low, high) if bound is not None])
    least = -math.inf if low is None else single_value(low)
    most = math.inf if high is None else single_value(high)
    if x.dtype == FLOAT and least is not None and most is not None:
        return CLIP(x, low=least, high=most)
    x = x if low is None else MAXIMUM(x, low)
    return x if high is None else MINIMUM(x, high)


@operator("LeakyRelu")
def leaky_relu(x: Edge, *, alpha: float = 0.01) -> Edge:
    require_float(x)
    return WHERE(x > 0, x, x * alpha)


@operator("PRelu")
def prelu(x: Edge, slope: Edge) -> Edge:
    require_float(x, slope)
    if broadcast_shape(x.shape, slope.shape) != x.shape:
        raise shape_error(f"cannot apply slopes of shape {slope.shape} to shape {x.shape}.")
    return WHERE(x > 0, x, x * slope)


@operator("Dropout")
def dropout(x: Edge, ratio: Edge | None = None, training_mode: Edge | None = None) -> Edge:
    """Outside training. In training, a loaded model calls `ops.dropout` in its place."""
    return x


@operator("HardSigmoid")
def hardsigmoid(x: Edge, *, alpha: float = 0.2, beta: float = 0.5) -> Edge:
    require_float(x)
    return CLIP(x * alpha + beta, low=0.0, high=1.0)


@operator("HardSwish")
def hardswish(x: Edge) -> Edge:
    require_float(x)
    return x * CLIP(x * (1 / 6) + 0.5, low=0.0, high=1.0)


@operator("Gelu")
def gelu(x: Edge, *, approximate: str = "none") -> Edge:
    require_float(x)
    if approximate == "tanh":
        return x * (TANH((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) * 0.5 + 0.5)
    if approximate != "none":
        raise shape_error(f'takes "none" or "tanh" as `approximate`, got {approximate!r}.')
    return GELU(x)


@operator("Elu")
def elu(x: Edge, *, alpha: float = 1.0) -> Edge:
    require_float(x)
    return ELU(x, alpha=alpha)


@operator("Selu")
def selu(x: Edge, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Edge:
    require_float(x)
    return ELU(x, alpha=alpha) * gamma


@operator("Softplus")
def softplus(x: Edge) -> Edge:
    require_float(x)
    return SOFTPLUS(x)


@operator("Softsign")
def softsign(x: Edge) -> Edge:
    require_float(x)
    return x / (abs(x) + 1)


@operator("Mish")
def mish(x: Edge) -> Edge:
    require_float(x)
    return MISH(x)


@operator("Asinh")
def asinh(x: Edge) -> Edge:
    require_float(x)
    return ASINH(x)


def _one_axis(x: Edge, index: int) -> tuple[int]:
    require_float(x)
    return (axis(index, x.ndim),)


@operator("Softmax")
def softmax(x: Edge, *, axis: int = -1) -> Edge:
    return SOFTMAX(x, axes=_one_axis(x, axis))


@operator("LogSoftmax")
def log_softmax(x: Edge, *, axis: int = -1) -> Edge:
    return LOG_SOFTMAX(x, axes=_one_axis(x, axis))
