"""Attention."""

from __future__ import annotations

import math
from functools import partial

from ...graph import Edge, as_edge
from ..operators.attention import attend, with_heads_of
from .activations import dropout
from .arguments import real


def scaled_dot_product_attention(
    query: Edge,
    key: Edge,
    value: Edge,
    attn_mask: Edge | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Edge:
    """`attn_mask` is added to the scores, or is true for the keys that count. A query with none gives zeros.

    Without dropout, memory grows linearly in the tokens.
    """
    query, key, value = as_edge(query), as_edge(key), as_edge(value)
    if enable_gqa:
        key, value = with_heads_of(query, key), with_heads_of(query, value)
    mask = None if attn_mask is None else as_edge(attn_mask)
    scale = None if scale is None else real(scale, "scale", -math.inf)
    return attend(query, key, value, mask, scale=scale, is_causal=is_causal, drop=partial(dropout, p=dropout_p))[0]
