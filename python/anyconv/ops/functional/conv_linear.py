"""Convolution, linear and embedding."""

from __future__ import annotations

from ...errors import ModelError
from ...graph import Edge, as_edge, call, shape_error, subject
from .arguments import Ints, choice, integer, per_axis


def conv_pads(
    padding: Ints | str,
    kernel: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    who: str | None = None,
) -> list[int]:
    """PyTorch's `padding` as ONNX's pads."""
    if not isinstance(padding, str):
        return list(per_axis(padding, len(kernel), "padding", 0) * 2)
    if choice(padding, "padding", ("same", "valid"), who) == "valid":
        return [0] * (2 * len(kernel))
    if set(strides) != {1}:
        raise ModelError(f'{who or subject()} takes padding="same" only with stride 1, got {strides}.')
    totals = [(taps - 1) * dilation for taps, dilation in zip(kernel, dilations, strict=True)]
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _kernel(weight: Edge, spatial: int) -> tuple[int, ...]:
    shape = as_edge(weight).shape
    if len(shape) != spatial + 2:
        raise shape_error(f"expects a weight with {spatial + 2} axes, got shape {shape}.")
    return tuple(int(size) for size in shape[2:])


def convolve(
    spatial: int,
    x: Edge,
    weight: Edge,
    bias: Edge | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Edge:
    kernel = _kernel(weight, spatial)
    strides, dilations = per_axis(stride, spatial, "stride"), per_axis(dilation, spatial, "dilation")
    pads = conv_pads(padding, kernel, strides, dilations)
    group = integer(groups, "groups")
    return call(
        "Conv", x, weight, bias, kernel_shape=kernel, strides=strides, dilations=dilations, pads=pads, group=group
    )


def conv1d(
    input: Edge,
    weight: Edge,
    bias: Edge | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Edge:
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Edge,
    weight: Edge,
    bias: Edge | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Edge:
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Edge,
    weight: Edge,
    bias: Edge | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Edge:
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Edge,
    weight: Edge,
    bias: Edge | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Edge:
    return convolve_transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Edge,
    weight: Edge,
    bias: Edge | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Edge:
    return convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Edge,
    weight: Edge,
    bias: Edge | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Edge:
    return convolve_transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def convolve_transposed(
    spatial: int,
    x: Edge,
    weight: Edge,
    bias: Edge | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Edge:
    return call(
        "ConvTranspose",
        x,
        weight,
        bias,
        kernel_shape=_kernel(weight, spatial),
        strides=per_axis(stride, spatial, "stride"),
        dilations=per_axis(dilation, spatial, "dilation"),
        pads=per_axis(padding, spatial, "padding", 0) * 2,
        output_padding=per_axis(output_padding, spatial, "output_padding", 0),
        group=integer(groups, "groups"),
    )


def linear(input: Edge, weight: Edge, bias: Edge | None = None) -> Edge:
    input, weight = as_edge(input), as_edge(weight)
    if weight.ndim != 2:
        raise shape_error(f"expects a weight of (out_features, in_features), got shape {weight.shape}.")
    features = int(weight.shape[1])
    if not input.shape or int(input.shape[-1]) != features:
        raise shape_error(f"expects {features} input features on the last axis, got shape {input.shape}.")
    if input.ndim == 2:
        return call("Gemm", input, weight, bias, transB=1)
    y = call("MatMul", input, weight.transpose(0, 1))
    return y if bias is None else y + bias


def padding_row(padding_idx: int | None, rows: int, who: str | None = None) -> int | None:
    """Counted from the front."""
    if padding_idx is not None and integer(padding_idx, "padding_idx", -rows, who) >= rows:
        raise ModelError(f"{who or subject()} has {rows} rows, so {padding_idx} cannot be its `padding_idx`.")
    return None if padding_idx is None else int(padding_idx) % rows


def embedding(input: Edge, weight: Edge, padding_idx: int | None = None) -> Edge:
    """The row of `weight` for each id. The row `padding_idx` gets no gradient."""
    return call("Embedding", weight, input, padding_idx=padding_row(padding_idx, int((*weight.shape, 1)[0])))
