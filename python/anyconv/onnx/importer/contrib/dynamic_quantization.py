"""Dynamic quantization: integer weights, activations that are quantized as they come, and float results."""

from __future__ import annotations

from collections.abc import Sequence

from ....graph import FLOAT
from .builder import Builder, Floats, decomposes


@decomposes("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    b: Builder, x: str, weight: str, x_scale: str, scale: str, x_zero: str = "", zero: str = "", bias: str = ""
) -> str:
    sums = b("Cast", b("MatMulInteger", x, weight, x_zero, zero), to=FLOAT)
    return b.plus(b("Mul", sums, b("Mul", x_scale, scale)), bias)


@decomposes("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(b: Builder, x: str, weight: str, scale: str, zero: str = "", bias: str = "") -> str:
    steps, x_scale, x_zero = b.several(3, "DynamicQuantizeLinear", x)
    return matmul_to_float(b, steps, weight, x_scale, scale, x_zero, zero, bias)


def _recurrent_weight(b: Builder, weight: str, scale: str, zero: str) -> str:
    """From (directions, inputs, gates' units), with a scale for each direction or for each of its units."""
    rows = b("Transpose", weight, perm=[0, 2, 1])
    shape = b("Shape", rows, end=2)
    scale, zero = (b("Reshape", b("Expand", b("Reshape", each, [0, -1]), shape), [-1]) for each in (scale, zero))
    return b("Reshape", b("DequantizeLinear", b("Flatten", rows, axis=2), scale, zero, axis=0), b("Shape", rows))


@decomposes("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    b: Builder,
    x: str,
    w: str,
    r: str,
    bias: str = "",
    lengths: str = "",
    h: str = "",
    c: str = "",
    peepholes: str = "",
    w_scale: str = "",
    w_zero: str = "",
    r_scale: str = "",
    r_zero: str = "",
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[str, ...]:
    """ONNX Runtime also rounds the hidden state to 8 bits before each step. Here it stays float32."""
    b.require(w_scale and w_zero and r_scale and r_zero, "a scale and a zero point for each weight")
    x = b("DequantizeLinear", *b.several(3, "DynamicQuantizeLinear", x))
    w, r = _recurrent_weight(b, w, w_scale, w_zero), _recurrent_weight(b, r, r_scale, r_zero)
    gates = {"activations": activations, "activation_alpha": activation_alpha, "activation_beta": activation_beta}
    cell = {"clip": clip, "direction": direction, "hidden_size": hidden_size, "input_forget": input_forget}
    return b.several(3, "LSTM", x, w, r, bias, lengths, h, c, peepholes, **gates, **cell)
