"""ConvNeXt (Liu et al., 2022), with timm's structure and names."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..graph import Edge, Parameter
from ..layers import GELU, AdaptiveAvgPool2d, Conv2d, Flatten, Identity, LayerNorm, Linear, Sequential
from ..layers.base.layer import Layer
from ..ops.functional.arguments import integer
from .hub import load_pretrained
from .initial import redraw_weights

_EPS = 1e-6
_FIRST_SCALE = 1e-6  # of a block's branch


class LayerNorm2d(LayerNorm):
    """Over the channels of an NCHW image."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, _EPS)

    def forward(self, input: Edge) -> Edge:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(Layer):
    def __init__(self, channels: int, conv_mlp: bool) -> None:
        """`conv_mlp` gives the MLP's weights the shape of 1x1 convolutions, as timm's smaller models have them."""
        super().__init__()
        linear = partial(Conv2d, kernel_size=1) if conv_mlp else Linear
        self._conv_mlp = conv_mlp
        self.gamma = Parameter(np.full(channels, _FIRST_SCALE))
        self.conv_dw = Conv2d(channels, channels, 7, padding=3, groups=channels)
        self.norm = LayerNorm2d(channels) if conv_mlp else LayerNorm(channels, _EPS)
        self.mlp = Sequential(
            {"fc1": linear(channels, 4 * channels), "act": GELU(), "fc2": linear(4 * channels, channels)}
        )

    def forward(self, x: Edge) -> Edge:
        y = self.conv_dw(x)
        if self._conv_mlp:
            y = self.mlp(self.norm(y)) * self.gamma.reshape(-1, 1, 1)
        else:
            y = (self.mlp(self.norm(y.permute(0, 2, 3, 1))) * self.gamma).permute(0, 3, 1, 2)
        out: Edge = x + y
        return out


class ConvNeXt(Layer):
    def __init__(self, width: int, depths: Sequence[int], conv_mlp: bool, num_classes: int) -> None:
        super().__init__()
        self.stem = Sequential(Conv2d(3, width, 4, 4), LayerNorm2d(width))
        self.stages = Sequential()
        for index, depth in enumerate(depths):
            downsample = (
                Sequential(LayerNorm2d(width), Conv2d(width, width := 2 * width, 2, 2)) if index else Identity()
            )
            blocks = Sequential(*(ConvNeXtBlock(width, conv_mlp) for _ in range(depth)))
            self.stages.append(Sequential({"downsample": downsample, "blocks": blocks}))
        pooling = {"global_pool": AdaptiveAvgPool2d(1), "flatten": Flatten()}
        self.head = Sequential({**pooling, "norm": LayerNorm(width, _EPS), "fc": Linear(width, num_classes)})
        redraw_weights(self, std=0.02)

    def forward(self, x: Edge) -> Edge:
        logits: Edge = self.head(self.stages(self.stem(x)))
        return logits


def convnext_atto(*, num_classes: int = 1000, pretrained: bool = False) -> ConvNeXt:
    """ConvNeXt-Atto. `pretrained` takes the ImageNet weights of timm/convnext_atto.d2_in1k."""
    model = ConvNeXt(40, (2, 2, 6, 2), True, integer(num_classes, "num_classes", who="convnext_atto"))
    if pretrained:
        load_pretrained(model, "timm/convnext_atto.d2_in1k", head="head.fc")
    return model


def convnext_tiny(*, num_classes: int = 1000, pretrained: bool = False) -> ConvNeXt:
    """ConvNeXt-Tiny. `pretrained` takes the ImageNet weights of timm/convnext_tiny.fb_in1k."""
    model = ConvNeXt(96, (3, 3, 9, 3), False, integer(num_classes, "num_classes", who="convnext_tiny"))
    if pretrained:
        load_pretrained(model, "timm/convnext_tiny.fb_in1k", head="head.fc")
    return model
