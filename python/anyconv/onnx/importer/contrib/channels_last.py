"""The NHWC operators into which ONNX Runtime's layout pass turns a quantized model. The transposes cancel."""

from __future__ import annotations

from typing import Any

from .builder import Builder, Ints, decomposes


def with_channels_first(b: Builder, op: str, *operands: str, channels_last: int, **attrs: Any) -> str:
    """The kernel tells the rank. Without one, Einsum moves the axes, since it need not know their number."""
    x, *inputs = operands
    if not channels_last:
        return b(op, x, *inputs, **attrs)
    if not attrs.get("kernel_shape"):
        return b("Einsum", b(op, b("Einsum", x, equation="n...c->nc..."), *inputs, **attrs), equation="nc...->n...c")
    last = 1 + len(attrs["kernel_shape"])
    y = b(op, b("Transpose", x, perm=[0, last, *range(1, last)]), *inputs, **attrs)
    return b("Transpose", y, perm=[0, *range(2, last + 1), 1])


@decomposes("com.microsoft.QLinearConv")
def quantized_conv(
    b: Builder,
    x: str,
    x_scale: str,
    x_zero: str,
    weight: str,
    weight_scale: str,
    weight_zero: str,
    y_scale: str,
    y_zero: str,
    bias: str = "",
    *,
    channels_last: int = 0,
    auto_pad: str | None = None,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    if not kernel_shape and (filters := b.values(weight)) is not None:
        kernel_shape = list(filters.shape[2:])
    inputs = x, x_scale, x_zero, weight, weight_scale, weight_zero, y_scale, y_zero, bias
    window = {"auto_pad": auto_pad, "dilations": dilations, "kernel_shape": kernel_shape, "pads": pads}
    return with_channels_first(
        b, "QLinearConv", *inputs, channels_last=channels_last, group=group, strides=strides, **window
    )


@decomposes("com.microsoft.NhwcMaxPool")
def max_pool(
    b: Builder,
    x: str,
    *,
    kernel_shape: Ints,
    auto_pad: str | None = None,
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    b.require(kernel_shape, "a kernel")
    window = {"auto_pad": auto_pad, "dilations": dilations, "kernel_shape": kernel_shape, "pads": pads}
    return with_channels_first(b, "MaxPool", x, channels_last=1, ceil_mode=ceil_mode, strides=strides, **window)
