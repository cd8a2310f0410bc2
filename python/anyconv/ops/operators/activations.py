"""Activations."""

from __future__ import annotations

import math

import numpy as np

from ...graph import FLOAT, Edge, as_edge, axis, operator, shape_error, unsupported
from ..primitives.activations import ASINH, CLIP, ELU, GELU, MISH, SOFTPLUS
from ..primitives.normalization import LOG_SOFTMAX, SOFTMAX
from ..primitives.random import uniform
from ..primitives.scalar import MAXIMUM, MINIMUM, TANH, WHERE, broadcast_shape, number, single_value
from ..primitives.views import broadcast
from .casts import converted
from .checks import require_float, require_same_type, values


@operator("Relu")
def relu(x: Edge) -> Edge:
    return CLIP(x, low=0.0, high=math.inf) if x.dtype == FLOAT else MAXIMUM(x, as_edge(0, x.dtype))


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


@operator("ThresholdedRelu")
def threshold(x: Edge, *, alpha: float = 1.0) -> Edge:
    require_float(x)
    return WHERE(x > alpha, x, number(0))


@operator("Shrink")
def shrink(x: Edge, *, bias: float = 0.0, lambd: float = 0.5) -> Edge:
    y = converted(x, FLOAT)
    return converted(WHERE(y < -lambd, y + bias, WHERE(y > lambd, y - bias, number(0))), x.dtype)


@operator("PRelu")
def prelu(x: Edge, slope: Edge) -> Edge:
    require_float(x, slope)
    if broadcast_shape(x.shape, slope.shape) != x.shape:
        raise shape_error(f"cannot apply slopes of shape {slope.shape} to shape {x.shape}.")
    return WHERE(x > 0, x, x * slope)


@operator("Dropout")
def dropout(
    x: Edge, ratio: Edge | None = None, training_mode: Edge | None = None, *, seed: int | None = None, outputs: int = 1
) -> Edge | tuple[Edge, Edge]:
    """It drops only with `training_mode`. In training, a loaded model calls `ops.dropout` in its place."""
    is_forced = training_mode is not None and values(training_mode, "mode").any()
    ratios = values(ratio, "ratio") if is_forced and ratio is not None else np.array(0.5 * is_forced)
    if ratios.size != 1 or not 0 <= ratios.item() < 1:
        raise shape_error(f"needs one ratio from 0 to below 1, got {ratios.tolist()}.")
    if not ratios.item():
        return x if outputs == 1 else (x, broadcast(as_edge(True), x.shape))
    if seed is not None:
        raise unsupported("asks for the draws of its own `seed`, which is not supported. Remove that, and use ac.seed.")
    require_float(x)
    is_kept = uniform(x.shape) >= ratios.item()
    y = x * (is_kept * (1 / (1 - ratios.item())))
    return y if outputs == 1 else (y, is_kept)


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
