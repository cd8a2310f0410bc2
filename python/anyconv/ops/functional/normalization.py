"""Batch, layer, group, local response and L2 normalization."""

from __future__ import annotations

import math

import numpy as np

from ...graph import FLOAT, Edge, State, as_edge, call, current_tape, shape_error, unsupported
from ...graph.inplace import latest
from ..operators.normalization import per_channel
from ..primitives.normalization import NORMALIZE
from ..primitives.views import reshape
from .arguments import Ints, integer
from .tensors import maximum, pad, sqrt


def _standardized(
    x: Edge, axes: tuple[int, ...], eps: float, weight: Edge | None, bias: Edge | None, shape: tuple[int, ...]
) -> Edge:
    """Decomposed, so that any runtime can read an export. The compiler recognizes it, weight and bias included."""
    centered = x - x.mean(axes, keepdim=True)
    y = centered / sqrt((centered * centered).mean(axes, keepdim=True) + eps)
    y = y if weight is None else y * as_edge(weight).reshape(shape)
    return y if bias is None else y + as_edge(bias).reshape(shape)


def batch_norm(
    input: Edge,
    running_mean: Edge | None,
    running_var: Edge | None,
    weight: Edge | None = None,
    bias: Edge | None = None,
    training: bool = False,
    momentum: float | Edge = 0.1,
    eps: float = 1e-5,
) -> Edge:
    """With `training`, normalizes by the batch's statistics; a training step then updates the running ones."""
    if not training:
        scale, shift = _scale_and_shift(input, weight, bias, running_mean, running_var)
        if running_mean is None or running_var is None:
            raise shape_error("needs running_mean and running_var, unless it is training.")
        kept = {"momentum": 1 - momentum} if isinstance(momentum, float) and momentum else {}  # for a saved file
        return call("BatchNormalization", input, scale, shift, running_mean, running_var, epsilon=float(eps), **kept)

    updates, running = current_tape().updates, (running_mean, running_var)
    mean, variance = (updates.get(each, each) if isinstance(each, State) else each for each in running)
    y, *statistics = batch_norm_training(input, mean, variance, weight, bias, momentum, eps)
    for state, new in zip(running, statistics, strict=True):
        if isinstance(state, State) and new is not None:
            updates[state] = new
    return y


def _scale_and_shift(x: Edge, weight: Edge | None, bias: Edge | None, *statistics: Edge | None) -> tuple[Edge, Edge]:
    if as_edge(x).ndim < 2:
        raise shape_error(f"expects a shape of (batch, channels, ...), got {x.shape}.")
    given = [as_edge(vector) for vector in (weight, bias, *statistics) if vector is not None]
    channels = tuple(int(size) for size in (given[0].shape if given else x.shape[1:2]))
    scale = as_edge(np.ones(channels, FLOAT) if weight is None else weight)
    return scale, as_edge(np.zeros(channels, FLOAT) if bias is None else bias)


def batch_norm_training(
    x: Edge,
    running_mean: Edge | None,
    running_var: Edge | None,
    weight: Edge | None,
    bias: Edge | None,
    momentum: float | Edge,
    eps: float,
) -> tuple[Edge, Edge | None, Edge | None]:
    """The result, and the new values of the running statistics that there are. An export has none of those."""
    scale, shift = _scale_and_shift(x, weight, bias, running_mean, running_var)
    tape, axes = current_tape(), (0, *range(2, x.ndim))
    if tape.recorder is not None:  # an exported file has only operators
        return _standardized(x, axes, eps, scale, shift, (-1,) + (1,) * (x.ndim - 2)), None, None
    x = latest(as_edge(x))

    def moved(old: Edge | None, batch: Edge) -> Edge | None:
        if old is None:
            return None
        return reshape(reshape(as_edge(old), batch.shape) * (1 - momentum) + batch * momentum, x.shape[1:2])

    with tape.within(tape.origin, "batch_norm"):
        running = [as_edge(vector) for vector in (running_mean, running_var) if vector is not None]
        scale, shift, *_ = per_channel(x, scale, shift, *running)
        count = math.prod(x.shape[axis] for axis in axes)
        if count < 2:
            raise shape_error(
                f"needs more than one value for each channel to train, got shape {x.shape}. Give each batch at least "
                "two samples."
            )
        y, mean, variance = NORMALIZE.apply(x, scale, shift, axes=axes, epsilon=eps)
        unbiased = variance * (count / (count - 1))
        return y, moved(running_mean, mean), moved(running_var, unbiased)


def layer_norm(
    input: Edge, normalized_shape: Ints, weight: Edge | None = None, bias: Edge | None = None, eps: float = 1e-5
) -> Edge:
    shape = tuple(int(size) for size in np.atleast_1d(normalized_shape))
    if not shape or tuple(int(size) for size in as_edge(input).shape[-len(shape) :]) != shape:
        raise shape_error(f"expects a shape that ends in {shape}, got {input.shape}.")
    scale = np.ones(shape, FLOAT) if weight is None else weight
    return call("LayerNormalization", input, scale, bias, axis=-len(shape), epsilon=float(eps))


def group_norm(
    input: Edge, num_groups: int, weight: Edge | None = None, bias: Edge | None = None, eps: float = 1e-5
) -> Edge:
    if input.ndim < 2 or int(input.shape[1]) % integer(num_groups, "num_groups"):
        raise shape_error(f"cannot split the channels of shape {input.shape} into {num_groups} groups.")
    grouped = input.reshape(input.shape[0], num_groups, input.shape[1] // num_groups, *input.shape[2:])
    per_channel_shape = (num_groups, -1) + (1,) * (input.ndim - 2)
    return _standardized(grouped, tuple(range(2, grouped.ndim)), eps, weight, bias, per_channel_shape).reshape(
        input.shape
    )


def local_response_norm(input: Edge, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Edge:
    if input.ndim < 3:
        raise shape_error(f"expects a shape of (batch, channels, ...) with a spatial axis, got {input.shape}.")
    squares = pad(input * input, [0, 0] * (input.ndim - 2) + [integer(size, "size") // 2, (size - 1) // 2])
    first, *others = (squares[:, start : start + input.shape[1]] for start in range(size))
    return input / (sum(others, first) * (alpha / size) + k) ** beta


def normalize(input: Edge, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Edge:
    """Scales to an L2 norm of 1 along `dim`."""
    if p != 2:
        raise unsupported(f"normalizes with p={p}; only the L2 norm is supported.")
    return input / sqrt(maximum((input * input).sum(dim, keepdim=True), eps * eps))
