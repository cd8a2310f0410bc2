"""The experimental operators that ONNX dropped in 2019. Converters from Core ML and Caffe wrote them."""

from __future__ import annotations

import numpy as np

from .builder import Builder, Floats, Ints, decomposes

_END = np.iinfo(np.int64).max


@decomposes("Affine")
def affine(b: Builder, x: str, *, alpha: float = 1.0, beta: float = 0.0) -> str:
    return b("Add", b("Mul", x, alpha), beta)


@decomposes("Scale")
def scaled(b: Builder, x: str, *, scale: float = 1.0) -> str:
    return b("Mul", x, scale)


@decomposes("ImageScaler")
def image_scaler(b: Builder, x: str, *, scale: float = 1.0, bias: Floats = ()) -> str:
    y = b("Mul", x, scale)
    return b("Add", y, np.reshape(bias, (-1, 1, 1))) if bias else y


@decomposes("ScaledTanh")
def scaled_tanh(b: Builder, x: str, *, alpha: float, beta: float) -> str:
    return b("Mul", b("Tanh", b("Mul", x, beta)), alpha)


@decomposes("ParametricSoftplus")
def parametric_softplus(b: Builder, x: str, *, alpha: float, beta: float) -> str:
    return b("Mul", b("Softplus", b("Mul", x, beta)), alpha)


@decomposes("ThresholdedRelu", before=10)
def thresholded_relu(b: Builder, x: str, *, alpha: float = 1.0) -> str:
    return b("ThresholdedRelu", x, alpha=alpha)


@decomposes("DynamicSlice")
def dynamic_slice(b: Builder, x: str, starts: str, ends: str, axes: str = "") -> str:
    return b("Slice", x, starts, ends, axes)


@decomposes("Crop")
def crop(b: Builder, x: str, *, border: Ints, scale: Ints = ()) -> str:
    """`scale` is the result's height and width, in place of the bottom and right borders."""
    sizes = [*border, *scale]
    b.require(len(border) == 4 and len(scale) in (0, 2), "four borders, and two sizes or none")
    b.require(0 <= min(sizes) <= max(sizes) < _END // 2, "borders and sizes of at least 0")
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or _END, -right or _END]
    return b("Slice", x, [top, left], ends, [2, 3])


@decomposes("MeanVarianceNormalization", before=9)
def standardize(b: Builder, x: str, *, across_channels: int = 0, normalize_variance: int = 1) -> str:
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    if normalize_variance:
        return b("MeanVarianceNormalization", x, axes=axes)
    return b("Sub", x, b("ReduceMean", x, axes))
