"""Normalization and softmax. Each has a VJP of its own, and then decomposes into reductions and element-wise work."""

from __future__ import annotations

import math

from ...graph import Edge, Node, Primitive, Spec
from .activations import log_of_one_plus
from .reduction import MAX, SUM
from .scalar import EQUAL, EXP, SQRT, WHERE, number
from .views import broadcast, reshape, sum_to

Axes = tuple[int, ...]


def _count(x: Edge, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _pooled(means: Edge, groups: int) -> Edge:
    """Each channel's mean replaced by its group's. So every pass over x can run along whole rows of channels."""
    split = (means.shape[0], groups, means.shape[1] // groups)
    return reshape(broadcast(SUM(reshape(means, split), axes=(2,)), split) / split[2], means.shape)


def _mean(x: Edge, axes: Axes) -> Edge:
    return SUM(x, axes=axes) / _count(x, axes)


def _statistics(x: Edge, *, axes: Axes) -> list[Spec]:
    reduced = SUM.infer(x, axes=axes)
    assert isinstance(reduced, Spec)
    return [reduced, reduced]


def _normalized(x: Edge, scale: Edge, bias: Edge, *, axes: Axes, epsilon: float, groups: int = 0) -> list[Spec]:
    return [Spec(x.shape), *_statistics(x, axes=axes)]


def _is_constant_along(scale: Edge, axes: Axes) -> bool:
    return all(scale.shape[axis] == 1 for axis in axes)


def _moments(x: Edge, *, axes: Axes) -> list[Edge]:
    mean = _mean(x, axes)
    centered = x - mean  # a second pass: E[x²] - E[x]² cancels to nothing in float32
    return [mean, _mean(centered * centered, axes)]


# `x - mean` is written out at each use, so that each pass over memory recomputes it and none stores it.
def _normalize(x: Edge, scale: Edge, bias: Edge, *, axes: Axes, epsilon: float, groups: int = 0) -> list[Edge]:
    mean, variance = MOMENTS.apply(x, axes=axes)
    if groups:
        channel_mean, mean = mean, _pooled(mean, groups)
        variance = _pooled(variance + (channel_mean - mean) * (channel_mean - mean), groups)
    inverse = 1 / SQRT(variance + epsilon)
    if _is_constant_along(scale, axes):
        factor = inverse * scale
        return [(x - mean) * factor + bias, mean, variance]
    return [(x - mean) * inverse * scale + bias, mean, variance]


def _normalize_vjp(node: Node, grad: Edge, *unused: Edge | None) -> list[Edge]:
    (x, scale, bias), (_, mean, variance), axes = node.inputs, node.outputs, node.attrs["axes"]
    inverse, groups = 1 / SQRT(variance + node.attrs["epsilon"]), node.attrs.get("groups", 0)
    # As in BatchNorm: the same two sums serve all three gradients.
    if not groups and _is_constant_along(scale, axes) and _is_constant_along(bias, axes):
        total = SUM(grad, axes=axes)
        along = SUM(grad * (x - mean), axes=axes) * inverse
        offset, slope, factor = total / _count(x, axes), along * inverse / _count(x, axes), scale * inverse
        return [(grad - offset - (x - mean) * slope) * factor, sum_to(along, scale.shape), sum_to(total, bias.shape)]
    parameter_grads = [sum_to(grad * (x - mean) * inverse, scale.shape), sum_to(grad, bias.shape)]
    sums = SUM(grad * scale, axes=axes), SUM(grad * scale * (x - mean), axes=axes)  # side by side, so that they fuse
    offset, along = (_pooled(total / _count(x, axes), groups) if groups else total / _count(x, axes) for total in sums)
    slope = along * inverse * inverse
    return [(grad * scale - offset - (x - mean) * slope) * inverse, *parameter_grads]


def _log_softmax(x: Edge, *, axes: Axes) -> Edge:
    """The largest value's 1 is kept out of the sum, where it would round the others away."""
    largest, zero = MAX(x, axes=axes), number(0)
    centered = x - largest
    is_largest = EQUAL(centered, zero)
    ties, others = WHERE(is_largest, number(1), zero), WHERE(is_largest, zero, EXP(centered))
    ties, others = SUM(ties, axes=axes), SUM(others, axes=axes)
    log_total = log_of_one_plus(ties - 1 + others)
    return x - largest - log_total


def _softmax(x: Edge, *, axes: Axes) -> Edge:
    powers = EXP(x - MAX(x, axes=axes))
    return powers / SUM(powers, axes=axes)


# (x) -> (mean, biased variance), over `axes`. It arises only after autodiff.
MOMENTS = Primitive("moments", _statistics, expand=_moments)
# (x, scale, bias) -> (y, mean, biased variance), over `axes`. Scale and bias have x's rank. Only y carries a gradient.
# With `groups`, `axes` are all after the channels, and the channels of a group share their statistics.
NORMALIZE = Primitive("normalize", _normalized, _normalize_vjp, expand=_normalize)
SOFTMAX = Primitive(
    "softmax",
    lambda x, *, axes: Spec(x.shape),
    lambda node, grad: [(grad - SUM(grad * node.output, **node.attrs)) * node.output],
    expand=_softmax,
)
LOG_SOFTMAX = Primitive(
    "log_softmax",
    lambda x, *, axes: Spec(x.shape),
    lambda node, grad: [grad - SUM(grad, **node.attrs) * EXP(node.output)],
    expand=_log_softmax,
)
