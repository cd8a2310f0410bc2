"""Activations that have a gradient of their own. One that does not need it is only an operator."""

from __future__ import annotations

import math

from ...graph import Edge
from .scalar import ERF, EXP, MAXIMUM, MINIMUM, SIGMOID, WHERE, function, number


def _clip(x: Edge, *, low: float, high: float) -> Edge:
    x = MAXIMUM(x, number(low)) if low > -math.inf else x
    return MINIMUM(x, number(high)) if high < math.inf else x


def _clip_derivative(grad: Edge, y: Edge, x: Edge, *, low: float, high: float) -> Edge:
    """Reads the output, which the next layer keeps anyway, so that the input need never be stored."""
    grad = WHERE(y <= low, number(0), grad) if low > -math.inf else grad
    return WHERE(y >= high, number(0), grad) if high < math.inf else grad


def _silu_derivative(grad: Edge, y: Edge, x: Edge) -> Edge:
    gate = SIGMOID(x)
    return grad * gate * (1 + x * (1 - gate))


def _normal_cdf(x: Edge) -> Edge:
    return ERF(x * math.sqrt(0.5)) * 0.5 + 0.5


def _gelu_derivative(grad: Edge, y: Edge, x: Edge) -> Edge:
    return grad * (_normal_cdf(x) + x * EXP(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))


CLIP = function("clip", derivative=_clip_derivative, expand=_clip)  # ReLU and ReLU6 too
SILU = function("silu", derivative=_silu_derivative, expand=lambda x: x * SIGMOID(x))
GELU = function("gelu", derivative=_gelu_derivative, expand=lambda x: x * _normal_cdf(x))
