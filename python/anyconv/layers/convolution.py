"""Convolutional layers."""

from __future__ import annotations

import math

from ..errors import ModelError
from ..graph import Edge
from ..ops.functional import conv_linear, tensors
from ..ops.functional.arguments import Ints, choice, integer, per_axis
from ..ops.operators.checks import require_images
from .base.initial import fan_in_uniform
from .base.layer import Layer


class ConvolutionalLayer(Layer):
    """The base of the convolutions and the transposed convolutions."""

    _spatial = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__()
        who, spatial = self.layer_type, self._spatial
        self.in_channels = integer(in_channels, "in_channels", who=who)
        self.out_channels = integer(out_channels, "out_channels", who=who)
        self.kernel_size = per_axis(kernel_size, spatial, "kernel_size", who=who)
        self.stride = per_axis(stride, spatial, "stride", who=who)
        self.dilation = per_axis(dilation, spatial, "dilation", who=who)
        self.padding = padding if isinstance(padding, str) else per_axis(padding, spatial, "padding", 0, who)
        self.groups = integer(groups, "groups", who=who)
        self.padding_mode = choice(padding_mode, "padding_mode", ("zeros", "reflect", "replicate", "circular"), who)
        if in_channels % groups or out_channels % groups:
            raise ModelError(f"{who} cannot split {in_channels} and {out_channels} channels into {groups} groups.")
        self._pads()
        shape = self._weight_shape()
        self.weight = fan_in_uniform(shape, math.prod(shape[1:]))
        self.bias = fan_in_uniform((self.out_channels,), math.prod(shape[1:])) if bias else None

    def _weight_shape(self) -> tuple[int, ...]:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel_size)

    def _pads(self) -> list[int]:
        return conv_linear.conv_pads(self.padding, self.kernel_size, self.stride, self.dilation, self.layer_type)

    def forward(self, input: Edge) -> Edge:
        spatial, padding = self._spatial, self.padding
        if self.padding_mode != "zeros":
            require_images(input, spatial)
            pads, padding = self._pads(), (0,) * spatial
            amounts = [pads[axis + side] for axis in reversed(range(spatial)) for side in (0, spatial)]
            input = tensors.pad(input, amounts, self.padding_mode)
        return conv_linear.convolve(
            spatial, input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )

    def _describe(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, stride={self.stride}, groups={self.groups}"
        )

    def _example_shape(self) -> tuple[int, ...]:
        reach = max(self.kernel_size) * max(self.dilation) + max(self._pads())
        return (2, self.in_channels) + (16 + 2 * reach,) * self._spatial


class Conv1d(ConvolutionalLayer):
    """A convolution over (batch, channels, length)."""

    _spatial = 1


class Conv2d(ConvolutionalLayer):
    """A convolution over (batch, channels, height, width)."""


class Conv3d(ConvolutionalLayer):
    """A convolution over (batch, channels, depth, height, width)."""

    _spatial = 3


class _ConvTranspose(ConvolutionalLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
    ) -> None:
        who = self.layer_type
        choice(padding_mode, "padding_mode", ("zeros",), who)
        padding = per_axis(padding, self._spatial, "padding", 0, who)
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.output_padding = per_axis(output_padding, self._spatial, "output_padding", 0, who)

    def _weight_shape(self) -> tuple[int, ...]:
        return (self.in_channels, self.out_channels // self.groups, *self.kernel_size)

    def forward(self, input: Edge) -> Edge:
        geometry = self.stride, self._pads()[: self._spatial], self.output_padding, self.groups, self.dilation
        return conv_linear.convolve_transposed(self._spatial, input, self.weight, self.bias, *geometry)


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution. Its weight is (in_channels, out_channels / groups, length)."""

    _spatial = 1


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution. Its weight is (in_channels, out_channels / groups, height, width)."""


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution. Its weight is (in_channels, out_channels / groups, depth, height, width)."""

    _spatial = 3
