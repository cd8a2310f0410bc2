"""The QOperator forms that ONNX Runtime's static quantizer writes, such as QLinearAdd and QGemm.

Each dequantizes its operands, applies a float operator, and quantizes the result.
"""

from __future__ import annotations

from ....graph import FLOAT
from .builder import Builder, Ints, UnsupportedFormError, decomposes
from .channels_last import with_channels_first


def _floats(b: Builder, *triples: str) -> list[str]:
    """Each tensor comes with its scale and zero point."""
    b.require(triples and len(triples) % 3 == 0 and all(triples[::3] + triples[1::3]), "a scale for each operand")
    return [b("DequantizeLinear", *triples[first : first + 3]) for first in range(0, len(triples), 3)]


def _quantized(b: Builder, y: str, scale: str, zero: str) -> str:
    """Only a zero point tells the result's type."""
    b.require(scale, "a scale for its output")
    if not zero:
        raise UnsupportedFormError("no zero point for its output")
    return b("QuantizeLinear", y, scale, zero)


@decomposes("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def arithmetic(b: Builder, *inputs: str) -> str:
    b.require(len(inputs) in (7, 8), "7 or 8 inputs")
    y = b(b.call.op.removeprefix("com.microsoft.QLinear"), *_floats(b, *inputs[:6]))
    return _quantized(b, y, *(*inputs, "")[6:8])


@decomposes("com.microsoft.QLinearSigmoid")
def sigmoid(b: Builder, x: str, x_scale: str, x_zero: str = "", y_scale: str = "", y_zero: str = "") -> str:
    return _quantized(b, b("Sigmoid", *_floats(b, x, x_scale, x_zero)), y_scale, y_zero)


@decomposes("com.microsoft.QLinearLeakyRelu")
def leaky_relu(
    b: Builder, x: str, x_scale: str, x_zero: str = "", y_scale: str = "", y_zero: str = "", *, alpha: float = 0.01
) -> str:
    return _quantized(b, b("LeakyRelu", *_floats(b, x, x_scale, x_zero), alpha=alpha), y_scale, y_zero)


@decomposes("com.microsoft.QLinearSoftmax")
def softmax(
    b: Builder,
    x: str,
    x_scale: str,
    x_zero: str = "",
    y_scale: str = "",
    y_zero: str = "",
    *,
    opset: int,
    axis: int = -1,
) -> str:
    """Before opset 13, Softmax takes all axes from `axis` on as one."""
    (x,) = _floats(b, x, x_scale, x_zero)
    if opset >= 13 or axis == -1:
        y = b("Softmax", x, axis=axis)
    else:
        y = b("Reshape", b("Softmax", b("Flatten", x, axis=axis), axis=1), b("Shape", x))
    return _quantized(b, y, y_scale, y_zero)


@decomposes("com.microsoft.QLinearConcat")
def concat(b: Builder, y_scale: str, y_zero: str, *pieces: str, axis: int) -> str:
    return _quantized(b, b("Concat", *_floats(b, *pieces), axis=axis), y_scale, y_zero)


@decomposes("com.microsoft.QLinearWhere")
def where(b: Builder, condition: str, *inputs: str) -> str:
    b.require(len(inputs) == 8, "9 inputs")
    return _quantized(b, b("Where", condition, *_floats(b, *inputs[:6])), *inputs[6:])


@decomposes("com.microsoft.QGemm")
def gemm(
    b: Builder,
    x: str,
    x_scale: str,
    x_zero: str,
    weight: str,
    weight_scale: str,
    weight_zero: str,
    bias: str = "",
    y_scale: str = "",
    y_zero: str = "",
    *,
    alpha: float | None = None,
    transA: int | None = None,  # noqa: N803 (ONNX Runtime's spelling)
    transB: int = 0,  # noqa: N803
) -> str:
    """The weight may have a scale for each column, and the bias is in the units of the sums."""
    operands = _floats(b, x, x_scale, x_zero, b("Transpose", weight) if transB else weight, weight_scale, weight_zero)
    if bias:
        operands.append(b("Mul", b("Cast", bias, to=FLOAT), b("Mul", x_scale, weight_scale)))
    y = b("Gemm", *operands, alpha=alpha, beta=alpha, transA=transA)
    return _quantized(b, y, y_scale, y_zero) if y_scale or y_zero else y


@decomposes("com.microsoft.QLinearAveragePool")
def average_pool(
    b: Builder,
    x: str,
    x_scale: str,
    x_zero: str = "",
    y_scale: str = "",
    y_zero: str = "",
    *,
    kernel_shape: Ints,
    channels_last: int = 0,
    auto_pad: str | None = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    b.require(kernel_shape, "a kernel")
    window = {"auto_pad": auto_pad, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    flags = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    (x,) = _floats(b, x, x_scale, x_zero)
    y = with_channels_first(b, "AveragePool", x, channels_last=channels_last, **window, **flags)
    return _quantized(b, y, y_scale, y_zero)


@decomposes("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(
    b: Builder, x: str, x_scale: str, x_zero: str = "", y_scale: str = "", y_zero: str = "", *, channels_last: int = 0
) -> str:
    y = with_channels_first(b, "GlobalAveragePool", *_floats(b, x, x_scale, x_zero), channels_last=channels_last)
    return _quantized(b, y, y_scale, y_zero)
