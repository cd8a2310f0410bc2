"""Random numbers. They are new in each call and follow `ac.seed`, so a file's own `seed` is not used."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ...graph import Edge, operator, shape_error
from ..primitives.random import uniform
from ..primitives.scalar import COS, LOG, SQRT


@operator("RandomUniformLike")
def rand_like(x: Edge, *, low: float = 0.0, high: float = 1.0, dtype: object = None, seed: float = 0) -> Edge:
    draws = uniform(x.shape)
    return draws if (low, high) == (0, 1) else draws * (high - low) + low


@operator("RandomNormalLike")
def randn_like(x: Edge, *, mean: float = 0.0, scale: float = 1.0, dtype: object = None, seed: float = 0) -> Edge:
    """By the Box-Muller transform."""
    radii, turns = uniform(x.shape), uniform(x.shape)
    draws = SQRT(LOG(1 - radii) * -2) * COS(turns * math.tau)
    return draws if (mean, scale) == (0, 1) else draws * scale + mean


def _of_shape(shape: Sequence[int]) -> Edge:
    if min(shape, default=0) < 0:
        raise shape_error(f"cannot fill shape {tuple(shape)}.")
    return Edge(tuple(shape))


@operator("RandomUniform")
def rand(*, shape: Sequence[int], **attrs: Any) -> Edge:
    draws: Edge = rand_like(_of_shape(shape), **attrs)
    return draws


@operator("RandomNormal")
def randn(*, shape: Sequence[int], **attrs: Any) -> Edge:
    draws: Edge = randn_like(_of_shape(shape), **attrs)
    return draws
