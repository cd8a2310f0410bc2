"""Pooling and max unpooling layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..graph import Edge
from ..ops.functional.arguments import Ints, per_axis
from ..ops.functional.pooling import OutputSize, adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool, max_unpool
from .base.layer import Layer


class _Windowed(Layer):
    _spatial = 2

    def __init__(self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0) -> None:
        super().__init__()
        who, spatial = self.layer_type, self._spatial
        self.kernel_size = per_axis(kernel_size, spatial, "kernel_size", who=who)
        self.stride = self.kernel_size if stride is None else per_axis(stride, spatial, "stride", who=who)
        self.padding = per_axis(padding, spatial, "padding", 0, who)

    def _describe(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"


class MaxPoolingLayer(_Windowed):
    """The base of MaxPool1d, MaxPool2d and MaxPool3d."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.dilation = per_axis(dilation, self._spatial, "dilation", who=self.layer_type)
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Edge) -> Any:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return max_pool(self._spatial, input, *geometry, self.return_indices)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, 16) + (16 + max(self.kernel_size) * max(self.dilation),) * self._spatial


class MaxPool1d(MaxPoolingLayer):
    """The maximum of each window of (batch, channels, length)."""

    _spatial = 1


class MaxPool2d(MaxPoolingLayer):
    """The maximum of each window of (batch, channels, height, width)."""


class MaxPool3d(MaxPoolingLayer):
    """The maximum of each window of (batch, channels, depth, height, width)."""

    _spatial = 3


class _AvgPool(_Windowed):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding)
        self.ceil_mode, self.count_include_pad, self.divisor_override = ceil_mode, count_include_pad, divisor_override

    def forward(self, input: Edge) -> Edge:
        geometry = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool(self._spatial, input, *geometry, self.count_include_pad, self.divisor_override)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, 16) + (16 + max(self.kernel_size),) * self._spatial


class AvgPool1d(_AvgPool):
    """The mean of each window of (batch, channels, length)."""

    _spatial = 1

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)


class AvgPool2d(_AvgPool):
    """The mean of each window of (batch, channels, height, width)."""


class AvgPool3d(_AvgPool):
    """The mean of each window of (batch, channels, depth, height, width)."""

    _spatial = 3


class _MaxUnpool(_Windowed):
    def forward(self, input: Edge, indices: Edge, output_size: Sequence[int] | None = None) -> Edge:
        return max_unpool(self._spatial, input, indices, self.kernel_size, self.stride, self.padding, output_size)


class MaxUnpool1d(_MaxUnpool):
    """Puts values back where MaxPool1d found its maxima, among zeros."""

    _spatial = 1


class MaxUnpool2d(_MaxUnpool):
    """Puts values back where MaxPool2d found its maxima, among zeros."""


class MaxUnpool3d(_MaxUnpool):
    """Puts values back where MaxPool3d found its maxima, among zeros."""

    _spatial = 3


class _AdaptivePool(Layer):
    _spatial = 2

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size

    def _describe(self) -> str:
        return str(self.output_size)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, 16) + (16,) * self._spatial


class _AdaptiveAvgPool(_AdaptivePool):
    def forward(self, input: Edge) -> Edge:
        return adaptive_avg_pool(self._spatial, input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Averages (batch, channels, length) of any length down to `output_size`."""

    _spatial = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages an image of any size down to `output_size`."""


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Averages a volume of any size down to `output_size`."""

    _spatial = 3


class _AdaptiveMaxPool(_AdaptivePool):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size)
        self.return_indices = return_indices

    def forward(self, input: Edge) -> Any:
        return adaptive_max_pool(self._spatial, input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """The maxima of `output_size` windows over (batch, channels, length)."""

    _spatial = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """The maxima of `output_size` windows over an image of any size."""


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """The maxima of `output_size` windows over a volume of any size."""

    _spatial = 3
