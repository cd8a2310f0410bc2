"""Pooling layers."""

from __future__ import annotations

from collections.abc import Sequence

from .. import ops
from ..errors import UnsupportedError
from ..graph import Edge
from ..ops.functional.arguments import Ints, per_axis
from ..ops.functional.pooling import max_pool
from .layer import Layer


class _WindowPool(Layer):
    _spatial = 2

    def __init__(self, kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool) -> None:
        super().__init__()
        who, spatial = self.layer_type, self._spatial
        self.kernel_size = per_axis(kernel_size, spatial, "kernel_size", who=who)
        self.stride = self.kernel_size if stride is None else per_axis(stride, spatial, "stride", who=who)
        self.padding = per_axis(padding, spatial, "padding", 0, who)
        self.dilation = per_axis(dilation, spatial, "dilation", who=who)
        self.ceil_mode = ceil_mode

    def _describe(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"

    def _example_shape(self) -> tuple[int, ...]:
        return (2, 16) + (16 + max(self.kernel_size) * max(self.dilation),) * self._spatial


class MaxPoolingLayer(_WindowPool):
    """The base of MaxPool1d and MaxPool2d."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)
        if return_indices:
            raise UnsupportedError(f"{self.layer_type} does not support return_indices.")

    def forward(self, input: Edge) -> Edge:
        return max_pool(
            self._spatial, input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


class MaxPool1d(MaxPoolingLayer):
    """The maximum of each window of (batch, channels, length)."""

    _spatial = 1


class MaxPool2d(MaxPoolingLayer):
    """The maximum of each window of (batch, channels, height, width)."""


class AvgPool2d(_WindowPool):
    """The mean of each window."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Edge) -> Edge:
        return ops.avg_pool2d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )


class AdaptiveAvgPool2d(Layer):
    """Averages an image of any size down to `output_size`."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Edge) -> Edge:
        return ops.adaptive_avg_pool2d(input, self.output_size)

    def _describe(self) -> str:
        return str(self.output_size)

    def _example_shape(self) -> tuple[int, ...]:
        return (2, 16, 16, 16)
