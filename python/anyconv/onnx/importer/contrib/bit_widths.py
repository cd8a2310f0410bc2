"""What ONNX Runtime's quantizers write for other widths than 8 bits: QDQ pairs of 16, and packed weights of 2 or 4."""

from __future__ import annotations

import numpy as np

from ....graph import Array
from .builder import Builder, UnsupportedFormError, decomposes


@decomposes("com.microsoft.QuantizeLinear")
def quantize(b: Builder, x: str, scale: str, zero: str = "", *, axis: int = 1) -> str:
    return b("QuantizeLinear", x, scale, zero, axis=axis)


@decomposes("com.microsoft.DequantizeLinear")
def dequantize(b: Builder, x: str, scale: str, zero: str = "", *, axis: int = 1) -> str:
    return b("DequantizeLinear", x, scale, zero, axis=axis)


def _unpacked(b: Builder, name: str, bits: int, rows: int, length: int) -> Array:
    """A byte for each value, as (length, rows). Each row begins a byte, and the low bits come first."""
    packed = b.values(name)
    if packed is None or packed.dtype != np.uint8:
        raise UnsupportedFormError("weights or zero points that are not stored as bytes")
    b.require(packed.size % rows == 0 and packed.size * 8 >= rows * length * bits, f'more values in "{name}"')
    values = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.ascontiguousarray(values.reshape(rows, -1)[:, :length].T)


@decomposes("com.microsoft.MatMulNBits")
def matmul_of_packed(
    b: Builder,
    x: str,
    weight: str,
    scales: str,
    zeros: str = "",
    group_indices: str = "",
    bias: str = "",
    *,
    K: int,  # noqa: N803 (ONNX Runtime's spelling)
    N: int,  # noqa: N803
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> str:
    """`accuracy_level` allows x to be rounded. Here it stays float32."""
    if group_indices or bits not in (2, 4, 8):
        raise UnsupportedFormError("g_idx" if group_indices else f"bits={bits}")
    b.require(min(K, N, block_size) > 0, "a positive K, N and block_size")
    steps, blocks = _unpacked(b, weight, bits, N, K), -(-K // block_size)
    origins = _unpacked(b, zeros, bits, N, blocks) if zeros else np.full((blocks, N), 2 ** (bits - 1), np.uint8)
    scales = b("Transpose", b("Reshape", scales, [N, blocks]))
    operands = b.constant(steps, steps.dtype), scales, b.constant(origins, origins.dtype)
    return b.plus(b("MatMul", x, b("DequantizeLinear", *operands, axis=0, block_size=block_size)), bias)
