"""Pooling."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from ...errors import ModelError
from ...graph import Edge, call, shape_error, subject, unsupported
from ..operators.checks import require_images
from ..operators.unpooling import unpooled_sizes
from .arguments import Ints, integer, per_axis

OutputSize = int | Sequence[int | None]


def _geometry(spatial: int, kernel_size: Ints, stride: Ints | None, padding: Ints, ceil_mode: bool) -> dict[str, Any]:
    kernel, pads = per_axis(kernel_size, spatial, "kernel_size"), per_axis(padding, spatial, "padding", 0)
    if any(2 * pad > taps for pad, taps in zip(pads, kernel, strict=True)):
        raise ModelError(f"{subject()} pads by {pads}, more than half of its kernel size {kernel}.")
    strides = kernel if stride is None else per_axis(stride, spatial, "stride")
    return {"kernel_shape": kernel, "strides": strides, "pads": pads * 2, "ceil_mode": int(ceil_mode)}


def max_pool(
    spatial: int,
    x: Edge,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    geometry = _geometry(spatial, kernel_size, stride, padding, ceil_mode)
    dilations = per_axis(dilation, spatial, "dilation")
    return call("PlaneMaxPool" if return_indices else "MaxPool", x, dilations=dilations, **geometry)


def max_pool1d(
    input: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    return max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    return max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    return max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_unpool(
    spatial: int,
    x: Edge,
    indices: Edge,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    output_size: Sequence[int] | None,
) -> Edge:
    require_images(x, spatial)
    geometry = _geometry(spatial, kernel_size, stride, padding, False)
    sizes = unpooled_sizes(x.shape[2:], geometry["kernel_shape"], geometry["strides"], geometry["pads"])
    if output_size is not None:
        usual, sizes = sizes, list(output_size)[2 if len(output_size) == spatial + 2 else 0 :]
        differences = (abs(int(size) - int(other)) for size, other in zip(sizes, usual, strict=True))
        if len(sizes) != spatial or any(map(operator.ge, differences, geometry["strides"])):
            raise shape_error(f"needs an `output_size` within a stride of {tuple(usual)}, got {tuple(output_size)}.")
    return call("PlaneMaxUnpool", x, indices, sizes)


def max_unpool1d(
    input: Edge,
    indices: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Edge:
    return max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Edge,
    indices: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Edge:
    return max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Edge,
    indices: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Edge:
    return max_unpool(3, input, indices, kernel_size, stride, padding, output_size)


def avg_pool(
    spatial: int,
    x: Edge,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    ceil_mode: bool,
    count_pads: bool,
    divisor_override: int | None = None,
) -> Edge:
    if divisor_override is not None:
        raise unsupported("sets divisor_override, which is not supported; scale the result instead.")
    geometry = _geometry(spatial, kernel_size, stride, padding, ceil_mode)
    return call("AveragePool", x, count_include_pad=int(count_pads), **geometry)


def avg_pool1d(
    input: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Edge:
    return avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Edge:
    return avg_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Edge:
    return avg_pool(3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def _counts(spatial: int, x: Edge, output_size: OutputSize) -> list[int | None]:
    sizes = list(output_size) if isinstance(output_size, (list, tuple)) else [output_size] * spatial
    if len(sizes) != spatial:
        raise ModelError(f"{subject()} needs one integer or {spatial} as `output_size`, got {output_size!r}.")
    counts = [None if size is None else integer(size, "output_size") for size in sizes]
    require_images(x, spatial)
    return counts


def adaptive_avg_pool(spatial: int, x: Edge, output_size: OutputSize) -> Edge:
    counts = _counts(spatial, x, output_size)
    if all(type(count) is int and count == 1 for count in counts):  # anything else is a dynamic size
        return call("GlobalAveragePool", x)
    return call("AdaptiveAveragePool", x, output_size=counts)


def adaptive_max_pool(spatial: int, x: Edge, output_size: OutputSize, return_indices: bool) -> Any:
    return call("AdaptiveMaxPool", x, output_size=_counts(spatial, x, output_size), outputs=1 + bool(return_indices))


def adaptive_avg_pool1d(input: Edge, output_size: OutputSize) -> Edge:
    return adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Edge, output_size: OutputSize) -> Edge:
    return adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Edge, output_size: OutputSize) -> Edge:
    return adaptive_avg_pool(3, input, output_size)


def adaptive_max_pool1d(input: Edge, output_size: OutputSize, return_indices: bool = False) -> Any:
    return adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Edge, output_size: OutputSize, return_indices: bool = False) -> Any:
    return adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Edge, output_size: OutputSize, return_indices: bool = False) -> Any:
    return adaptive_max_pool(3, input, output_size, return_indices)
