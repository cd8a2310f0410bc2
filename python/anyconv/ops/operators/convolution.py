"""Convolution and transposed convolution. A 3-D one is a sum of 2-D ones, one for each tap along the depth."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

from ...graph import Edge, operator, shape_error, subject, unsupported
from ...graph.limits import require_nodes
from ..primitives import CONV, CONV_INPUT_GRAD
from ..primitives.scalar import ADD
from ..primitives.views import ASSEMBLE, along, reshape, take, whole
from .checks import require_float, require_images, sizes_in
from .spatial import (
    Sizes,
    as_2d,
    as_planes,
    as_volumes,
    axes_of,
    placed,
    taps,
    windows_back,
    windows_over,
    with_rank_of,
)


def check_weight(weight: Edge, group: int, kernel_shape: Sizes) -> None:
    require_float(weight)
    if weight.ndim < 3 or 0 in weight.shape or group < 1 or weight.shape[0] % group:
        raise shape_error(f"cannot use a weight of shape {weight.shape} with {group} groups.")
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise shape_error(f"declares a kernel of {tuple(kernel_shape)}, but its weight has shape {weight.shape}.")


def _check_bias(bias: Edge | None, channels: int) -> None:
    require_float(bias)
    if bias is not None and bias.shape != (channels,):
        raise shape_error(f"expects a bias of shape ({channels},), got {bias.shape}.")


def _tap(weight: Edge, index: int) -> Edge:
    return as_planes(take(weight, along(weight.shape, 2, range(index, index + 1))))


def convolve(
    primitive: Callable[..., Edge],
    x: Edge,
    weight: Edge,
    bias: Edge | None = None,
    *,
    group: int = 1,
    kernel_shape: Sizes = None,
    **geometry: Any,
) -> Edge:
    """`primitive` is CONV, or another with its operands."""
    check_weight(weight, group, kernel_shape)
    _check_bias(bias, weight.shape[0])
    require_images(x, weight.ndim - 2, weight.shape[1] * group)
    windows = windows_over(x.shape[2:], weight.shape[2:], **geometry)
    depth, window = windows[0], windows[-1]
    biases = [] if bias is None else [bias]
    if x.ndim < 5:
        return with_rank_of(primitive(as_2d(x), as_2d(weight), *biases, window=window, groups=group), x)

    require_nodes(subject(), depth.kernel[0])
    count, stride, before = depth.output[0], depth.stride[0], depth.pad_begin[0]
    x = placed(x, 2, range(before, before + x.shape[2]), before + x.shape[2] + depth.pad_end[0])
    terms = []
    for index in range(depth.kernel[0]):
        first = index * depth.dilation[0]
        planes = as_planes(take(x, along(x.shape, 2, range(first, first + count * stride, stride))))
        terms.append(primitive(planes, _tap(weight, index), *([] if index else biases), window=window, groups=group))
    return as_volumes(reduce(ADD, terms), count)


@operator("Conv")
def conv(x: Edge, weight: Edge, bias: Edge | None = None, **attrs: Any) -> Edge:
    return convolve(CONV, x, weight, bias, **attrs)


@operator("ConvTranspose")
def conv_transpose(
    x: Edge, weight: Edge, bias: Edge | None = None, *, group: int = 1, kernel_shape: Sizes = None, **geometry: Any
) -> Edge:
    check_weight(weight, group, kernel_shape)
    _check_bias(bias, weight.shape[1] * group)
    require_images(x, weight.ndim - 2, weight.shape[0])
    windows = windows_back(x.shape[2:], weight.shape[2:], **geometry)
    depth, window = windows[0], windows[-1]
    if x.ndim < 5:
        y = CONV_INPUT_GRAD(as_2d(x), as_2d(weight), window=window, groups=group)
        return with_rank_of(y if bias is None else y + reshape(bias, (*bias.shape, 1, 1)), x)

    require_nodes(subject(), depth.kernel[0])
    planes, terms = as_planes(x), []
    for index, (sources, targets) in enumerate(taps(depth)):
        y = as_volumes(CONV_INPUT_GRAD(planes, _tap(weight, index), window=window, groups=group), x.shape[2])
        terms.append(placed(take(y, along(y.shape, 2, sources)), 2, targets, depth.input[0]))
    y = reduce(ADD, terms)
    return y if bias is None else y + reshape(bias, (*bias.shape, 1, 1, 1))


@operator("Col2Im")
def fold(columns: Edge, image_shape: Edge, block_shape: Edge, **geometry: Any) -> Edge:
    sizes, kernel = sizes_in(image_shape, "image shape"), sizes_in(block_shape, "block shape")
    if not 1 <= len(sizes) <= 3:
        raise unsupported(f"works over {len(sizes)} spatial axes; one to three are supported.")
    axes = axes_of(windows_over(sizes, kernel, **geometry), len(sizes))
    counts = [window.output[axis] for window, axis in axes]
    if columns.ndim != 3 or columns.shape[1] % math.prod(kernel) or columns.shape[2] != math.prod(counts):
        raise shape_error(f"cannot read shape {columns.shape} as {counts} blocks of {kernel}.")
    require_nodes(subject(), math.prod(kernel))
    images = (columns.shape[0], columns.shape[1] // math.prod(kernel))
    blocks = reshape(columns, (*images, math.prod(kernel), *counts))
    terms = []
    for index, tap in enumerate(product(*(taps(*each) for each in axes))):
        sources, targets = zip(*tap, strict=True)
        piece = take(blocks, (*whole(images), range(index, index + 1), *sources))
        piece = reshape(piece, (*images, *map(len, sources)))
        terms.append(ASSEMBLE(piece, shape=(*images, *sizes), regions=((*whole(images), *targets),), fill=0.0))
    return reduce(ADD, terms)
