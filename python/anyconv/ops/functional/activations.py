"""Activations and dropout."""

from __future__ import annotations

import math

from ...graph import Edge, as_edge, call, current_tape, shape_error, unsupported
from ...graph.inplace import in_place_of, latest
from ..operators.checks import require_channels, require_float
from ..primitives.random import uniform
from ..primitives.views import reshape
from .arguments import real
from .tensors import where


def relu(input: Edge, inplace: bool = False) -> Edge:
    return in_place_of(input, call("Relu", input), inplace)


def relu6(input: Edge, inplace: bool = False) -> Edge:
    return in_place_of(input, call("Clip", input, 0.0, 6.0), inplace)


def leaky_relu(input: Edge, negative_slope: float = 0.01, inplace: bool = False) -> Edge:
    return in_place_of(
        input, call("LeakyRelu", input, alpha=real(negative_slope, "negative_slope", -math.inf)), inplace
    )


def sigmoid(input: Edge) -> Edge:
    return call("Sigmoid", input)


def tanh(input: Edge) -> Edge:
    return call("Tanh", input)


def silu(input: Edge, inplace: bool = False) -> Edge:
    return in_place_of(input, as_edge(input) * sigmoid(input), inplace)


def gelu(input: Edge, approximate: str = "none") -> Edge:
    return call("Gelu", input, approximate=approximate)


def hardsigmoid(input: Edge, inplace: bool = False) -> Edge:
    return in_place_of(input, call("HardSigmoid", input, alpha=1 / 6, beta=0.5), inplace)


def hardswish(input: Edge, inplace: bool = False) -> Edge:
    return in_place_of(input, call("HardSwish", input), inplace)


def prelu(input: Edge, weight: Edge) -> Edge:
    """`weight` is one slope, or one for each channel."""
    input, weight = as_edge(input), as_edge(weight)
    if math.prod(weight.shape) > 1:
        require_channels(input, math.prod(weight.shape))
    return call("PRelu", input, weight.reshape([-1] + [1] * (input.ndim - 2)))


def elu(input: Edge, alpha: float = 1.0, inplace: bool = False) -> Edge:
    return in_place_of(input, call("Elu", input, alpha=real(alpha, "alpha", -math.inf)), inplace)


def selu(input: Edge, inplace: bool = False) -> Edge:
    return in_place_of(input, call("Selu", input), inplace)


def mish(input: Edge, inplace: bool = False) -> Edge:
    return in_place_of(input, call("Mish", input), inplace)


def softplus(input: Edge, beta: float = 1.0, threshold: float = 20.0) -> Edge:
    scaled = input if beta == 1 else input * beta
    smooth = call("Softplus", scaled) if beta == 1 else call("Softplus", scaled) / beta
    return smooth if threshold >= 20 else where(scaled > threshold, input, smooth)  # past 20 they are one float32


def softsign(input: Edge) -> Edge:
    return call("Softsign", input)


def asinh(input: Edge) -> Edge:
    return call("Asinh", input)


def _class_axis(input: Edge, dim: int | None) -> int:
    """PyTorch's choice where `dim` is left out."""
    return dim if dim is not None else 0 if as_edge(input).ndim in (0, 1, 3) else 1


def softmax(input: Edge, dim: int | None = None) -> Edge:
    return call("Softmax", input, axis=_class_axis(input, dim))


def log_softmax(input: Edge, dim: int | None = None) -> Edge:
    return call("LogSoftmax", input, axis=_class_axis(input, dim))


def _dropped(input: Edge, p: float, training: bool, inplace: bool, own_axes: int | None = None) -> Edge:
    """Each position on the first `own_axes` axes has a draw of its own."""
    p = real(p, "p", 0, 1)
    if not training or p == 0:
        return input
    require_float(as_edge(input))
    tape = current_tape()
    if tape.recorder is not None:
        raise unsupported("drops values outside training, so it cannot be saved as ONNX. Pass training=self.training.")
    x = latest(as_edge(input))
    drawn = x.shape[:own_axes]
    with tape.within(tape.origin, "dropout"):
        factors = (uniform(drawn) >= p) * (1 / (1 - p) if p < 1 else 0.0)
        dropped = x * reshape(factors, drawn + (1,) * (x.ndim - len(drawn)))
    return in_place_of(input, dropped, inplace)


def dropout(input: Edge, p: float = 0.5, training: bool = True, inplace: bool = False) -> Edge:
    """Zeroes each element with probability `p`, and scales the others by 1 / (1 - p)."""
    return _dropped(input, p, training, inplace)


def _channel_axes(input: Edge, spatial: int) -> int:
    """The batch, if there is one, and the channels."""
    count = as_edge(input).ndim - spatial
    if count not in (1, 2):
        raise shape_error(f"expects channels with {spatial} spatial axes, in a batch or not; got shape {input.shape}.")
    return count


def dropout1d(input: Edge, p: float = 0.5, training: bool = True, inplace: bool = False) -> Edge:
    return _dropped(input, p, training, inplace, _channel_axes(input, 1))


def dropout2d(input: Edge, p: float = 0.5, training: bool = True, inplace: bool = False) -> Edge:
    """Zeroes whole channels. As in PyTorch, three axes are (batch, channels, length)."""
    return _dropped(input, p, training, inplace, 2)


def dropout3d(input: Edge, p: float = 0.5, training: bool = True, inplace: bool = False) -> Edge:
    return _dropped(input, p, training, inplace, _channel_axes(input, 3))
