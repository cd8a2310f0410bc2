"""The initial weights that torchvision and timm give their networks, where those differ from a layer's own."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from .. import init
from ..graph import Parameter
from ..layers import Conv2d, Linear
from ..layers.base.layer import Layer


def redraw_convolutions(model: Layer) -> None:
    _redraw(model, Conv2d, partial(init.kaiming_normal_, mode="fan_out"))


def redraw_linears(model: Layer) -> None:
    _redraw(model, Linear, partial(init.normal_, std=0.01))


def redraw_grouped_convolutions(model: Layer) -> None:
    """As `redraw_convolutions`, with the fan-out of one group."""
    for _, layer in model._walk():
        if isinstance(layer, Conv2d):
            fan_out = math.prod(layer.weight.shape) // (layer.weight.shape[1] * layer.groups)
            _redraw(layer, Conv2d, partial(init.normal_, std=math.sqrt(2 / fan_out)))


def redraw_weights(model: Layer, std: float) -> None:
    for kind in (Conv2d, Linear):
        _redraw(model, kind, partial(init.normal_, std=std))


def _redraw(model: Layer, kind: type[Conv2d | Linear], draw: Callable[[Parameter], object]) -> None:
    for _, layer in model._walk():
        if isinstance(layer, kind):
            draw(layer.weight)
            if layer.bias is not None:
                init.constant_(layer.bias, 0)
