"""Pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...errors import ModelError
from ...graph import Edge, subject, unsupported
from ..operators.checks import require_images
from .arguments import Ints, call, integer, per_axis


def _geometry(spatial: int, kernel_size: Ints, stride: Ints | None, padding: Ints, ceil_mode: bool) -> dict[str, Any]:
    kernel, pads = per_axis(kernel_size, spatial, "kernel_size"), per_axis(padding, spatial, "padding", 0)
    if any(2 * pad > taps for pad, taps in zip(pads, kernel, strict=True)):
        raise ModelError(f"{subject()} pads by {pads}, more than half of its kernel size {kernel}.")
    strides = kernel if stride is None else per_axis(stride, spatial, "stride")
    return {"kernel_shape": kernel, "strides": strides, "pads": pads * 2, "ceil_mode": int(ceil_mode)}


def max_pool(
    spatial: int, x: Edge, kernel_size: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool
) -> Edge:
    geometry = _geometry(spatial, kernel_size, stride, padding, ceil_mode)
    return call("MaxPool", x, dilations=per_axis(dilation, spatial, "dilation"), **geometry)


def max_pool1d(
    input: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Edge:
    return max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Edge:
    return max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool2d(
    input: Edge,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Edge:
    if divisor_override is not None:
        raise unsupported("sets divisor_override, which is not supported; scale the result instead.")
    geometry = _geometry(2, kernel_size, stride, padding, ceil_mode)
    return call("AveragePool", input, count_include_pad=int(count_include_pad), **geometry)


def adaptive_avg_pool2d(input: Edge, output_size: int | Sequence[int | None]) -> Edge:
    sizes = list(output_size) if isinstance(output_size, (list, tuple)) else [output_size] * 2
    if len(sizes) != 2:
        raise ModelError(f"{subject()} needs one integer or 2 as `output_size`, got {output_size!r}.")
    counts = [None if size is None else integer(size, "output_size") for size in sizes]
    require_images(input, 2)
    if all(type(count) is int and count == 1 for count in counts):  # a subclass of int is a dynamic size
        return call("GlobalAveragePool", input)
    return call("AdaptiveAveragePool", input, output_size=counts)
