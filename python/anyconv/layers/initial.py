"""Initial weights."""

from __future__ import annotations

import math

import numpy as np

from ..graph import Parameter
from ..randomness import generator


def fan_in_uniform(shape: tuple[int, ...], fan_in: int) -> Parameter:
    """Uniform within ±1/sqrt(fan_in): what PyTorch gives the weights and biases of convolutions and Linear."""
    values = generator().random(shape, np.float32)
    values -= 0.5
    values *= 2 / math.sqrt(fan_in)
    return Parameter(values)
