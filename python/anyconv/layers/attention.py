"""Multi-head attention."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from .. import ops
from ..errors import ModelError
from ..graph import BOOL, FLOAT, Edge, Parameter, as_edge, call, shape_error
from ..graph.state import adopt
from ..ops.functional.arguments import integer, real
from ..ops.operators.attention import attend, split_heads
from .base import initial
from .base.layer import Layer
from .linear import Linear


def _xavier_uniform(rows: int, columns: int) -> Parameter:
    bound = math.sqrt(6 / (rows + columns))
    return adopt(Parameter, initial.uniform((rows, columns), -bound, bound))


def _as_bias(mask: Edge, name: str, *shapes: tuple[int, ...]) -> Edge:
    """True hides a key here, unlike in `scaled_dot_product_attention`."""
    allowed = [tuple(map(int, shape)) for shape in shapes]
    if tuple(map(int, mask.shape)) not in allowed or mask.dtype not in (BOOL, FLOAT):
        raise shape_error(f"needs bools or floats of shape {' or '.join(map(str, allowed))} as `{name}`, got {mask}.")
    return ops.where(mask, -math.inf, 0.0) if mask.dtype == BOOL else mask


class MultiheadAttention(Layer):
    """Returns the result and the attention weights. Weights that nothing reads are never stored."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        who = self.layer_type
        self.embed_dim = width = integer(embed_dim, "embed_dim", who=who)
        self.num_heads = integer(num_heads, "num_heads", who=who)
        if width % num_heads:
            raise ModelError(f"{who} cannot split {width} features into {num_heads} heads.")
        self.head_dim = width // num_heads
        self.kdim = width if kdim is None else integer(kdim, "kdim", who=who)
        self.vdim = width if vdim is None else integer(vdim, "vdim", who=who)
        self.dropout = real(dropout, "dropout", 0, 1, who)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        is_packed = self.kdim == self.vdim == width
        self.in_proj_weight = _xavier_uniform(3 * width, width) if is_packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if is_packed else _xavier_uniform(width, features) for features in (width, self.kdim, self.vdim)
        )
        self.in_proj_bias = Parameter(np.zeros(3 * width)) if bias else None
        self.bias_k, self.bias_v = (
            adopt(Parameter, initial.normal((1, 1, width), 0, width**-0.5)) if add_bias_kv else None for _ in "kv"
        )
        self.out_proj = Linear(width, width, bias)
        self.out_proj.bias = Parameter(np.zeros(width)) if bias else None

    def forward(
        self,
        query: Edge,
        key: Edge,
        value: Edge,
        key_padding_mask: Edge | None = None,
        need_weights: bool = True,
        attn_mask: Edge | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Edge, Edge | None]:
        """`is_causal` says that `attn_mask` is the causal mask, which can then be left out."""
        if not query.ndim == key.ndim == value.ndim or query.ndim not in (2, 3):
            raise shape_error(f"expects two or three axes, got shapes {query.shape}, {key.shape} and {value.shape}.")
        is_batched = query.ndim == 3
        q, k, v = (
            x[None] if not is_batched else x if self.batch_first else x.transpose(0, 1)
            for x in self._projected(query, key, value)
        )
        if not int(q.shape[0]) == int(k.shape[0]) == int(v.shape[0]):
            raise shape_error(f"needs one batch size, got shapes {query.shape}, {key.shape} and {value.shape}.")
        mask = self._mask(q, k, key_padding_mask, attn_mask, is_batched)
        is_causal = is_causal and attn_mask is None
        if is_causal and (self.bias_k is not None or self.add_zero_attn):
            raise shape_error("adds keys of its own, so `is_causal` needs the `attn_mask` too.")
        k, v, mask = self._with_extra_keys(k, v, mask)
        q, k, v = (split_heads(x, self.num_heads) for x in (q, k, v))
        drop = partial(ops.dropout, p=self.dropout, training=self.training)
        y, weights = attend(q, k, v, mask, is_causal=is_causal, drop=drop)

        y = self.out_proj(y.transpose(1, 2).flatten(2))
        y = y[0] if not is_batched else y if self.batch_first else y.transpose(0, 1)
        if not need_weights:
            return y, None
        weights = weights.mean(1) if average_attn_weights else weights
        return y, weights if is_batched else weights[0]

    def _projected(self, query: Edge, key: Edge, value: Edge) -> tuple[Edge, ...]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and query is key is value:
            return ops.linear(query, packed, bias).split([self.embed_dim] * 3, -1)
        own = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        weights = [as_edge(each) for each in own] if packed is None else packed.chunk(3)
        return tuple(map(ops.linear, (query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3)))

    def _mask(self, q: Edge, k: Edge, padding: Edge | None, mask: Edge | None, is_batched: bool) -> Edge | None:
        (batch, queries, _), keys = q.shape, k.shape[1]
        if mask is not None:
            mask = _as_bias(as_edge(mask), "attn_mask", (queries, keys), (batch * self.num_heads, queries, keys))
            mask = mask if mask.ndim == 2 else mask.reshape(batch, self.num_heads, queries, keys)
        if padding is None:
            return mask
        padding = _as_bias(as_edge(padding), "key_padding_mask", (batch, keys) if is_batched else (keys,))
        padding = padding[..., None, None, :]
        return padding if mask is None else mask + padding

    def _with_extra_keys(self, k: Edge, v: Edge, mask: Edge | None) -> tuple[Edge, Edge, Edge | None]:
        extras = [] if self.bias_k is None else [(self.bias_k, self.bias_v)]
        for pair in [*extras, *[(0.0, 0.0)] * self.add_zero_attn]:
            shape = [k.shape[0], 1, self.embed_dim]
            k, v = (ops.cat([x, call("Expand", extra, shape)], 1) for x, extra in zip((k, v), pair, strict=True))
            mask = None if mask is None else ops.pad(mask, (0, 1))
        return k, v, mask

    def _describe(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}"
