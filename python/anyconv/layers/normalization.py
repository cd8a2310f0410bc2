"""Normalization layers."""

from __future__ import annotations

import numpy as np

from .. import ops
from ..errors import ModelError, UnsupportedError
from ..graph import FLOAT, Edge, Parameter, State, as_edge, current_tape, is_trainable, shape_error
from ..ops.functional.arguments import Ints, integer, real
from ..ops.operators.checks import require_channels, require_images
from .base.layer import Layer


def uses_batch_statistics(*parameters: Edge | None) -> bool:
    """A BatchNorm whose parameters are all frozen keeps to its stored statistics, even in training."""
    own = [parameter for parameter in parameters if isinstance(parameter, Parameter)]
    return current_tape().training and (not own or any(map(is_trainable, own)))


class _BatchNorm(Layer):
    running_mean: State | None
    running_var: State | None
    num_batches_tracked: State | None
    _has_frozen_statistics = False  # it counts only where there are no parameters to tell

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        who = self.layer_type
        self.num_features = integer(num_features, "num_features", who=who)
        self.eps = real(eps, "eps", 0, who=who)
        self.momentum = None if momentum is None else real(momentum, "momentum", 0, 1, who)
        ones, zeros = np.ones(num_features, FLOAT), np.zeros(num_features, FLOAT)
        self.weight = Parameter(ones) if affine else None
        self.bias = Parameter(zeros) if affine and bias else None
        for name, initial in (("running_mean", zeros), ("running_var", ones), ("num_batches_tracked", 0)):
            self.register_buffer(name, initial if track_running_stats else None)

    def _normalize(self, input: Edge) -> Edge:
        require_channels(input, self.num_features)
        by_batch = uses_batch_statistics(self.weight, self.bias) and not self._has_frozen_statistics
        counter = self.num_batches_tracked
        momentum: float | Edge = self.momentum or 0.0
        if by_batch and counter is not None:
            counters = current_tape().counters
            counters.append(counter)
            if self.momentum is None:  # a plain average over all batches so far
                momentum = 1 / (ops.cast(counter, FLOAT) + sum(each is counter for each in counters))
        by_batch = by_batch or self.running_mean is None
        return ops.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, by_batch, momentum, self.eps
        )

    def _freeze_buffers(self, frozen: bool) -> None:
        self._has_frozen_statistics = frozen and self.weight is None

    def _describe(self) -> str:
        return str(self.num_features)


class BatchNorm1d(_BatchNorm):
    """Batch normalization of (batch, channels) or (batch, channels, length)."""

    def forward(self, input: Edge) -> Edge:
        if as_edge(input).ndim not in (2, 3):
            raise shape_error(f"expects a shape of (batch, channels) or (batch, channels, length), got {input.shape}.")
        return self._normalize(input)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, self.num_features)


class BatchNorm2d(_BatchNorm):
    """Batch normalization of (batch, channels, height, width)."""

    def forward(self, input: Edge) -> Edge:
        require_images(input, 2)
        return self._normalize(input)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, self.num_features, 16, 16)


class BatchNorm3d(_BatchNorm):
    """Batch normalization of (batch, channels, depth, height, width)."""

    def forward(self, input: Edge) -> Edge:
        require_images(input, 3)
        return self._normalize(input)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, self.num_features, 8, 8, 8)


class LayerNorm(Layer):
    """Normalizes each sample over its last axes."""

    def __init__(
        self, normalized_shape: Ints, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True
    ) -> None:
        super().__init__()
        who = self.layer_type
        self.normalized_shape = tuple(
            integer(size, "normalized_shape", who=who) for size in np.atleast_1d(normalized_shape)
        )
        self.eps = real(eps, "eps", 0, who=who)
        self.weight = Parameter(np.ones(self.normalized_shape)) if elementwise_affine else None
        self.bias = Parameter(np.zeros(self.normalized_shape)) if elementwise_affine and bias else None

    def forward(self, input: Edge) -> Edge:
        return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def _describe(self) -> str:
        return str(self.normalized_shape)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, *self.normalized_shape)


class _GroupedNorm(Layer):
    _spatial = 2

    def __init__(self, channels: int, eps: float, affine: bool, bias: bool) -> None:
        super().__init__()
        self._channels, self.eps = channels, real(eps, "eps", 0, who=self.layer_type)
        self.weight = Parameter(np.ones(channels)) if affine else None
        self.bias = Parameter(np.zeros(channels)) if affine and bias else None

    def _normalize(self, input: Edge, groups: int) -> Edge:
        require_channels(input, self._channels)
        return ops.group_norm(input, groups, self.weight, self.bias, self.eps)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, self._channels) + (16,) * self._spatial


class GroupNorm(_GroupedNorm):
    """Normalizes each sample over each group of its channels."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, bias: bool = True
    ) -> None:
        self.num_channels = integer(num_channels, "num_channels", who=self.layer_type)
        self.num_groups = integer(num_groups, "num_groups", who=self.layer_type)
        if num_channels % num_groups:
            raise ModelError(f"{self.layer_type} cannot split {num_channels} channels into {num_groups} groups.")
        super().__init__(self.num_channels, eps, affine, bias)

    def forward(self, input: Edge) -> Edge:
        return self._normalize(input, self.num_groups)

    def _describe(self) -> str:
        return f"{self.num_groups}, {self.num_channels}"


class _InstanceNorm(_GroupedNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = integer(num_features, "num_features", who=self.layer_type)
        if track_running_stats:
            raise UnsupportedError(f"{self.layer_type} does not support track_running_stats.")
        super().__init__(self.num_features, eps, affine, bias)

    def forward(self, input: Edge) -> Edge:
        require_images(input, self._spatial)
        return self._normalize(input, self.num_features)

    def _describe(self) -> str:
        return str(self.num_features)


class InstanceNorm1d(_InstanceNorm):
    """Normalizes each channel of each signal."""

    _spatial = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalizes each channel of each image."""


class InstanceNorm3d(_InstanceNorm):
    """Normalizes each channel of each volume."""

    _spatial = 3


class LocalResponseNorm(Layer):
    """Divides by (k + alpha * the mean square of `size` neighbouring channels) ** beta."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = integer(size, "size", who=self.layer_type), alpha, beta, k

    def forward(self, input: Edge) -> Edge:
        return ops.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class L2Norm(Layer):
    """Scales to an L2 norm of 1 along `dim`."""

    def __init__(self, dim: int = 1, eps: float = 1e-12) -> None:
        super().__init__()
        self.dim, self.eps = dim, real(eps, "eps", 0, who=self.layer_type)

    def forward(self, input: Edge) -> Edge:
        return ops.normalize(input, dim=self.dim, eps=self.eps)
