"""Convolution and transposed convolution."""

from __future__ import annotations

from typing import Any

from ...graph import Edge, operator, shape_error
from ..primitives import CONV, CONV_INPUT_GRAD
from ..primitives.views import reshape
from ..window import slide_back
from .checks import require_float, require_images
from .spatial import Sizes, as_2d, pair, sides, window_over, with_rank_of


def _check_weight(weight: Edge, group: int, kernel_shape: Sizes) -> None:
    require_float(weight)
    if weight.ndim < 3 or 0 in weight.shape or group < 1 or weight.shape[0] % group:
        raise shape_error(f"cannot use a weight of shape {weight.shape} with {group} groups.")
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise shape_error(f"declares a kernel of {tuple(kernel_shape)}, but its weight has shape {weight.shape}.")


def _check_bias(bias: Edge | None, channels: int) -> None:
    require_float(bias)
    if bias is not None and bias.shape != (channels,):
        raise shape_error(f"expects a bias of shape ({channels},), got {bias.shape}.")


@operator("Conv")
def conv(
    x: Edge, weight: Edge, bias: Edge | None = None, *, group: int = 1, kernel_shape: Sizes = None, **geometry: Any
) -> Edge:
    _check_weight(weight, group, kernel_shape)
    _check_bias(bias, weight.shape[0])
    require_images(x, weight.ndim - 2, weight.shape[1] * group)
    window = window_over(x, weight.shape[2:], **geometry)
    y = CONV(as_2d(x), as_2d(weight), *([] if bias is None else [bias]), window=window, groups=group)
    return with_rank_of(y, x)


@operator("ConvTranspose")
def conv_transpose(
    x: Edge,
    weight: Edge,
    bias: Edge | None = None,
    *,
    group: int = 1,
    kernel_shape: Sizes = None,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    auto_pad: str = "NOTSET",
) -> Edge:
    _check_weight(weight, group, kernel_shape)
    _check_bias(bias, weight.shape[1] * group)
    spatial = weight.ndim - 2
    require_images(x, spatial, weight.shape[0])
    window = slide_back(
        pair(x.shape[2:], spatial, "size", 1),
        pair(weight.shape[2:], spatial, "kernel size", 1),
        pair(strides, spatial, "stride", 1),
        pair(dilations, spatial, "dilation", 1),
        sides(pads, spatial),
        auto_pad,
        pair(output_padding, spatial, "output padding", 0),
        pair(output_shape, spatial, "output size", 1) if output_shape else None,
    )
    y = CONV_INPUT_GRAD(as_2d(x), as_2d(weight), window=window, groups=group)
    return with_rank_of(y if bias is None else y + reshape(bias, (*bias.shape, 1, 1)), x)
