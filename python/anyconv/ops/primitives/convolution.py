"""The three passes of a convolution. All have the attributes `window` and `groups`, those of the forward pass.

x is (batch, in_channels, *window.input), y is (batch, out_channels, *window.output), and the weight is
(out_channels, in_channels / groups, *window.kernel). Three spatial axes are `stacked` as two.
"""

from __future__ import annotations

import math

from ...graph import Edge, Node, Primitive, Spec
from ..window import Window, stacked
from .reduction import SUM
from .views import reshape


def _flops(y: Edge, weight: Edge) -> int:
    return 2 * math.prod(y.shape) * math.prod(weight.shape[1:])


def _output(x: Edge, weight: Edge, bias: Edge | None = None, *, window: Window, groups: int, **facts: float) -> Spec:
    return Spec((x.shape[0], weight.shape[0], *stacked(window.output)))


def _input(grad: Edge, weight: Edge, *, window: Window, groups: int) -> Spec:
    return Spec((grad.shape[0], weight.shape[1] * groups, *stacked(window.input)))


def _weight(x: Edge, grad: Edge, *, window: Window, groups: int) -> Spec:
    return Spec((grad.shape[1], x.shape[1] // groups, *stacked(window.kernel)))


def _vjp(node: Node, grad: Edge) -> list[Edge]:
    x, weight, *bias = node.inputs
    bias_grads = [reshape(SUM(grad, axes=(0, 2, 3)), edge.shape) for edge in bias]
    weight_grad = CONV_WEIGHT_GRAD(x, grad, **node.attrs)  # first, so that x can be released before its gradient exists
    return [CONV_INPUT_GRAD(grad, weight, **node.attrs), weight_grad, *bias_grads]


def _transposed_vjp(node: Node, grad: Edge) -> list[Edge]:
    """A transposed convolution is the input gradient used as a forward pass, so the passes trade places."""
    x, weight = node.inputs
    weight_grad = CONV_WEIGHT_GRAD(grad, x, **node.attrs)
    return [CONV(grad, weight, **node.attrs), weight_grad]


# (x, weight) or (x, weight, bias) -> y, where bias is (out_channels,). Quantized inference may add two attributes:
# - `input_grain` says that x has 8-bit values times one scale, and that y is quantized again. It is a power of two that
#   divides all of x.
# - `fits_tf32` says that tf32 holds x and the weight exactly. A MATMUL may have it too.
CONV = Primitive("conv", _output, _vjp, flops=lambda node: _flops(node.output, node.inputs[1]))
# (gradient of y, weight) -> gradient of x
CONV_INPUT_GRAD = Primitive("conv_input_grad", _input, _transposed_vjp, flops=lambda node: _flops(*node.inputs))
# (x, gradient of y) -> gradient of the weight
CONV_WEIGHT_GRAD = Primitive("conv_weight_grad", _weight, flops=lambda node: _flops(node.inputs[1], node.output))
