"""Activations and dropout."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from .. import ops
from ..graph import Edge, Parameter
from ..graph.inplace import in_place_of
from ..ops.functional.arguments import integer, real
from .base.layer import Layer


class _Activation(Layer):
    """Calls a function of `ac.ops` with the attributes named in `_options`."""

    _function: ClassVar[Callable[..., Edge]]
    _options: ClassVar[tuple[str, ...]] = ()

    def forward(self, input: Edge) -> Edge:
        return type(self)._function(input, *(getattr(self, option) for option in self._options))

    def _describe(self) -> str:
        return ", ".join(f"{option}={getattr(self, option)!r}" for option in self._options)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, 16, 16, 16)


class _InPlaceActivation(_Activation):
    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Edge) -> Edge:
        return in_place_of(input, super().forward(input), self.inplace)


class ReLU(_InPlaceActivation):
    """max(x, 0)"""

    _function = ops.relu


class ReLU6(_InPlaceActivation):
    """min(max(x, 0), 6)"""

    _function = ops.relu6


class Sigmoid(_InPlaceActivation):
    """1 / (1 + exp(-x))"""

    _function = ops.sigmoid


class Tanh(_InPlaceActivation):
    """tanh(x)"""

    _function = ops.tanh


class SiLU(_InPlaceActivation):
    """x * sigmoid(x)"""

    _function = ops.silu


class Hardsigmoid(_InPlaceActivation):
    """relu6(x + 3) / 6"""

    _function = ops.hardsigmoid


class Hardswish(_InPlaceActivation):
    """x * relu6(x + 3) / 6"""

    _function = ops.hardswish


class LeakyReLU(_InPlaceActivation):
    """x where it is positive, else negative_slope * x"""

    _function, _options = ops.leaky_relu, ("negative_slope",)

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope


class GELU(_Activation):
    """x times the standard normal distribution function at x"""

    _function, _options = ops.gelu, ("approximate",)

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate


class ELU(_InPlaceActivation):
    """x where it is positive, else alpha * (exp(x) - 1)"""

    _function, _options = ops.elu, ("alpha",)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha


class SELU(_InPlaceActivation):
    """ELU, with the alpha and the scale that keep a mean of 0 and a variance of 1"""

    _function = ops.selu


class Mish(_InPlaceActivation):
    """x * tanh(softplus(x))"""

    _function = ops.mish


class Softplus(_Activation):
    """log(1 + exp(beta * x)) / beta, or x where beta * x is above `threshold`"""

    _function, _options = ops.softplus, ("beta", "threshold")

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold


class Softsign(_InPlaceActivation):
    """x / (1 + |x|)"""

    _function = ops.softsign


class Asinh(_InPlaceActivation):
    """asinh(x)"""

    _function = ops.asinh


class ScaledTanh(_Activation):
    """alpha * tanh(beta * x). The defaults are LeCun's."""

    _options = ("alpha", "beta")

    def __init__(self, alpha: float = 1.7159, beta: float = 2 / 3) -> None:
        super().__init__()
        self.alpha, self.beta = alpha, beta

    def forward(self, input: Edge) -> Edge:
        return ops.tanh(input * self.beta) * self.alpha


class PReLU(_Activation):
    """LeakyReLU with a trained slope: one in all, or one for each channel"""

    _options = ("num_parameters",)

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        super().__init__()
        self.num_parameters = integer(num_parameters, "num_parameters", who=self.layer_type)
        self.weight = Parameter([init] * self.num_parameters)

    def forward(self, input: Edge) -> Edge:
        return ops.prelu(input, self.weight)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, self.num_parameters, 16, 16)


class _AlongAxis(_Activation):
    _options = ("dim",)

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim


class Softmax(_AlongAxis):
    """exp(x), scaled to sum to 1 along `dim`"""

    _function = ops.softmax


class LogSoftmax(_AlongAxis):
    """The logarithm of Softmax, computed without overflow"""

    _function = ops.log_softmax


class Dropout(_InPlaceActivation):
    """In training, zeroes each element with probability `p` and scales the others by 1 / (1 - p)."""

    _options = ("p",)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.p = real(p, "p", 0, 1, self.layer_type)

    def forward(self, input: Edge) -> Edge:
        return ops.dropout(input, self.p, self.training, self.inplace)


class Dropout1d(Dropout):
    """In training, zeroes whole channels of (batch, channels, length)."""

    def forward(self, input: Edge) -> Edge:
        return ops.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(Dropout):
    """In training, zeroes whole channels of (batch, channels, height, width)."""

    def forward(self, input: Edge) -> Edge:
        return ops.dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(Dropout):
    """In training, zeroes whole channels of (batch, channels, depth, height, width)."""

    def forward(self, input: Edge) -> Edge:
        return ops.dropout3d(input, self.p, self.training, self.inplace)
