"""ONNX Runtime's attention operators, without a cache. The compiler recognizes the result as attention again."""

from __future__ import annotations

import math
from typing import Any

from ....graph import FLOAT, INT
from .builder import Builder, Ints, UnsupportedFormError, decomposes
from .dynamic_quantization import matmul_to_float


def _in_three(b: Builder, x: str, sizes: Ints = ()) -> tuple[str, ...]:
    """The queries, keys and values that lie side by side."""
    b.require(len(sizes) in (0, 3), "three sizes or none")
    return b.several(3, "Split", x, list(sizes) or "", axis=-1, num_outputs=None if sizes else 3)


def _positions(b: Builder, x: str) -> str:
    """Those of the tokens in (batch, tokens, features)."""
    return b("Range", 0, b("Gather", b("Shape", x), 1), 1)


def _counting_keys(b: Builder, mask: str, key: str) -> str:
    """Bools of (batch, 1, 1 or queries, keys), from a mask of (batch, keys) or (batch, queries, keys).

    A mask with one axis has each sample's end, and then perhaps each one's start. Only a trace knows the rank.
    """
    has_ranges = b("Equal", b("Size", b("Shape", mask)), 1)  # first: only the calls after it go into a branch
    batch, ranges = b("Shape", key, end=1), b("Concat", mask, b("Sub", mask, mask), axis=0)
    ranges = b("Cast", b("Reshape", ranges, b("Concat", [-1], batch, [1, 1, 1], axis=0)), to=INT)
    ends, starts, positions = b("Gather", ranges, 0), b("Gather", ranges, 1), _positions(b, key)
    is_within = b("And", b("Less", positions, ends), b("Not", b("Less", positions, starts)))
    flags = b("Reshape", mask, b("Concat", [0, 1, -1], b("Shape", mask, start=-1), axis=0))
    is_set = b("Greater", b("Cast", flags, to=FLOAT), 0.0)
    return b("If", has_ranges, is_within, is_set)


@decomposes("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    b: Builder,
    query: str,
    key: str,
    value: str,
    bias: str = "",
    key_padding_mask: str = "",
    attention_bias: str = "",
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> str:
    """Of (batch, tokens, features). Einsum refuses any other rank, which means another layout."""
    b.require(num_heads > 0, "at least one head")
    parts = [b("Einsum", x, equation="btf->btf") for x in (query, key, value)]
    if bias:
        sizes = b("Concat", *(b("Shape", x, start=2) for x in parts), axis=0)
        parts = list(map(b.plus, parts, b.several(3, "Split", bias, sizes)))
    q, k, v = (b("Reshape", x, [0, 0, num_heads, -1]) for x in parts)
    scores = b("MatMul", b("Transpose", q, perm=[0, 2, 1, 3]), b("Transpose", k, perm=[0, 2, 3, 1]))
    depth = b("Cast", b("Shape", q, start=3), to=FLOAT)
    scores = b.plus(b("Mul", scores, scale) if scale else b("Div", scores, b("Sqrt", depth)), attention_bias)
    if key_padding_mask:
        scores = b("Add", scores, b("Where", _counting_keys(b, key_padding_mask, key), 0.0, mask_filter_value))
    if unidirectional:
        is_later = b("Less", b("Unsqueeze", _positions(b, query), [1]), _positions(b, key))
        scores = b("Where", is_later, -math.inf, scores)
    mixed = b("MatMul", b("Softmax", scores, axis=-1), b("Transpose", v, perm=[0, 2, 1, 3]))
    return b("Reshape", b("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


@decomposes("com.microsoft.Attention")
def attention(
    b: Builder,
    x: str,
    weight: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    attention_bias: str = "",
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> str:
    if past:
        raise UnsupportedFormError("a past state")
    query, key, value = _in_three(b, b.plus(b("MatMul", x, weight), bias), qkv_hidden_sizes)
    options = {"scale": scale, "mask_filter_value": mask_filter_value}
    return multi_head_attention(
        b, query, key, value, "", mask, attention_bias, num_heads=num_heads, unidirectional=unidirectional, **options
    )


@decomposes("com.microsoft.QAttention")
def quantized_attention(
    b: Builder,
    x: str,
    weight: str,
    bias: str,
    x_scale: str,
    weight_scale: str,
    mask: str = "",
    x_zero: str = "",
    zero: str = "",
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> str:
    query, key, value = _in_three(b, matmul_to_float(b, x, weight, x_scale, weight_scale, x_zero, zero, bias))
    options: dict[str, Any] = {"scale": scale, "mask_filter_value": mask_filter_value}
    return multi_head_attention(
        b, query, key, value, "", mask, num_heads=num_heads, unidirectional=unidirectional, **options
    )
