"""The fused float operators of ONNX Runtime's optimizer. The compiler fuses their parts again."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from .builder import Builder, Floats, Ints, UnsupportedFormError, decomposes
from .retired import parametric_softplus, scaled_tanh

# The activations that a Conv or a Gemm absorbs, and the names of their numbers in order.
_NUMBERS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Silu", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("low", "high"),
    "Selu": ("alpha", "gamma"),
}
_COMPOSITE: dict[str, Callable[..., str]] = {
    "Clip": lambda b, x, low, high: b("Clip", x, low, high),
    "ParametricSoftplus": parametric_softplus,
    "ScaledTanh": scaled_tanh,
    "Silu": lambda b, x: b("Mul", x, b("Sigmoid", x)),
}


def _numbers_of(activation: str) -> tuple[str, ...]:
    if activation and activation not in _NUMBERS:
        raise UnsupportedFormError(f"activation={activation}")
    return _NUMBERS.get(activation, ())


def _activated(b: Builder, x: str, activation: str, numbers: Mapping[str, float | None]) -> str:
    own = {name: numbers.get(name) for name in _numbers_of(activation)}
    if activation in _COMPOSITE:
        b.require(None not in own.values(), f"the numbers {list(own)} for {activation}")
        return _COMPOSITE[activation](b, x, **own)
    return b(activation, x, **own) if activation else x


@decomposes("com.microsoft.FusedConv")
def fused_conv(
    b: Builder,
    x: str,
    weight: str,
    bias: str = "",
    residual: str = "",
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: str | None = None,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> str:
    window = {"auto_pad": auto_pad, "dilations": dilations, "kernel_shape": kernel_shape, "pads": pads}
    y = b.plus(b("Conv", x, weight, bias, group=group, strides=strides, **window), residual)
    return _activated(b, y, activation, dict(zip(_numbers_of(activation), activation_params, strict=False)))


@decomposes("com.microsoft.FusedGemm")
def fused_gemm(
    b: Builder,
    left: str,
    right: str,
    bias: str = "",
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803 (ONNX's spelling)
    transB: int = 0,  # noqa: N803
) -> str:
    y = b("Gemm", left, right, bias, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(b, y, activation, {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma})


@decomposes("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    b: Builder,
    left: str,
    right: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> str:
    def arranged(x: str, is_transposed: int, has_rows_first: int) -> str:
        """Unlike Transpose, Einsum need not know the rank."""
        equation = f"{'i...j' if has_rows_first else '...ij'}->{'...ji' if is_transposed else '...ij'}"
        return b("Einsum", x, equation=equation) if is_transposed or has_rows_first else x

    y = b("MatMul", arranged(left, transA, transBatchA), arranged(right, transB, transBatchB))
    return y if alpha == 1 else b("Mul", y, alpha)


@decomposes("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(b: Builder, x: str, bias: str = "") -> str:
    return b("Gelu", b.plus(x, bias))


@decomposes("com.microsoft.FastGelu")
def fast_gelu(b: Builder, x: str, bias: str = "") -> str:
    return b("Gelu", b.plus(x, bias), approximate="tanh")


@decomposes("com.microsoft.QuickGelu")
def quick_gelu(b: Builder, x: str, *, alpha: float = 1.702) -> str:
    return b("Mul", x, b("Sigmoid", x if alpha == 1 else b("Mul", x, alpha)))


@decomposes("LayerNormalization", before=17)
def layer_norm(
    b: Builder, x: str, scale: str, bias: str = "", *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[str, ...]:
    return b.several(3, "LayerNormalization", x, scale, bias, axis=axis, epsilon=epsilon)


@decomposes("SimplifiedLayerNormalization")
def rms_norm(b: Builder, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> str:
    return b("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)


@decomposes("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    b: Builder, x: str, skip: str, scale: str, shift: str = "", bias: str = "", *, epsilon: float = 1e-12
) -> tuple[str, ...]:
    total = b("Add", b.plus(x, bias), skip)
    return *layer_norm(b, total, scale, shift, epsilon=epsilon), total


@decomposes("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    b: Builder, x: str, skip: str, scale: str, bias: str = "", *, epsilon: float = 1e-12
) -> tuple[str, ...]:
    total = b("Add", b.plus(x, bias), skip)
    return rms_norm(b, total, scale, epsilon=epsilon), "", "", total


@decomposes("com.microsoft.GridSample")
def grid_sample(
    b: Builder, x: str, grid: str, *, align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros"
) -> str:
    """PyTorch's exporter wrote it before opset 16."""
    return b(
        "GridSample", x, grid, align_corners=align_corners, mode=mode.removeprefix("bi"), padding_mode=padding_mode
    )
