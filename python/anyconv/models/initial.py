"""The initial weights that torchvision gives its networks, where those differ from a layer's own."""

from __future__ import annotations

import math

import numpy as np

from ..graph import FLOAT
from ..layers import Conv2d, Linear
from ..layers.layer import Layer
from ..randomness import generator


def redraw_convolutions(model: Layer) -> None:
    """He's normal distribution, by fan-out."""
    for _, layer in model._walk():
        if isinstance(layer, Conv2d):
            _redraw(layer, math.sqrt(2 / (layer.out_channels * math.prod(layer.kernel_size))))


def redraw_linears(model: Layer) -> None:
    for _, layer in model._walk():
        if isinstance(layer, Linear):
            _redraw(layer, 0.01)


def _redraw(layer: Conv2d | Linear, deviation: float) -> None:
    values = generator().standard_normal(layer.weight.shape, np.float32)
    values *= deviation
    layer.weight.data = values
    if layer.bias is not None:
        layer.bias.data = np.zeros(layer.bias.shape, FLOAT)
