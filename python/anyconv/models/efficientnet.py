"""EfficientNet-B0 (Tan and Le, 2019) and MobileNetV3 (Howard et al., 2019), which share the MBConv block.

The structure and the names are timm's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import ops
from ..graph import Edge
from ..layers import BatchNorm2d, Conv2d, Linear, Sequential
from ..layers.base.layer import Layer
from ..ops.functional.arguments import integer
from .hub import load_pretrained
from .initial import redraw_grouped_convolutions

Activation = Callable[[Edge], Edge]


class _Block(NamedTuple):
    kernel: int
    stride: int
    hidden: int  # channels
    out: int
    squeezed: int  # 0 for no squeeze-and-excitation


class _Stage(NamedTuple):
    activation: Activation
    blocks: Sequence[tuple[int, int, int, int, int]]  # as a _Block


_MOBILENET_V3_SMALL = (
    _Stage(ops.relu, [(3, 2, 16, 16, 8)]),
    _Stage(ops.relu, [(3, 2, 72, 24, 0), (3, 1, 88, 24, 0)]),
    _Stage(ops.hardswish, [(5, 2, 96, 40, 24), (5, 1, 240, 40, 64), (5, 1, 240, 40, 64)]),
    _Stage(ops.hardswish, [(5, 1, 120, 48, 32), (5, 1, 144, 48, 40)]),
    _Stage(ops.hardswish, [(5, 2, 288, 96, 72), (5, 1, 576, 96, 144), (5, 1, 576, 96, 144)]),
)
_MOBILENET_V3_LARGE = (
    _Stage(ops.relu, [(3, 1, 16, 16, 0)]),
    _Stage(ops.relu, [(3, 2, 64, 24, 0), (3, 1, 72, 24, 0)]),
    _Stage(ops.relu, [(5, 2, 72, 40, 24), (5, 1, 120, 40, 32), (5, 1, 120, 40, 32)]),
    _Stage(ops.hardswish, [(3, 2, 240, 80, 0), (3, 1, 200, 80, 0), (3, 1, 184, 80, 0), (3, 1, 184, 80, 0)]),
    _Stage(ops.hardswish, [(3, 1, 480, 112, 120), (3, 1, 672, 112, 168)]),
    _Stage(ops.hardswish, [(5, 2, 672, 160, 168), (5, 1, 960, 160, 240), (5, 1, 960, 160, 240)]),
)
_EFFICIENTNET_B0 = (
    _Stage(ops.silu, [(3, 1, 32, 16, 8)]),
    _Stage(ops.silu, [(3, 2, 96, 24, 4), (3, 1, 144, 24, 6)]),
    _Stage(ops.silu, [(5, 2, 144, 40, 6), (5, 1, 240, 40, 10)]),
    _Stage(ops.silu, [(3, 2, 240, 80, 10), *[(3, 1, 480, 80, 20)] * 2]),
    _Stage(ops.silu, [(5, 1, 480, 112, 20), *[(5, 1, 672, 112, 28)] * 2]),
    _Stage(ops.silu, [(5, 2, 672, 192, 28), *[(5, 1, 1152, 192, 48)] * 3]),
    _Stage(ops.silu, [(3, 1, 1152, 320, 48)]),
)


class SqueezeExcite(Layer):
    def __init__(self, channels: int, squeezed: int, activation: Activation, gate: Activation) -> None:
        super().__init__()
        self.conv_reduce, self.conv_expand = Conv2d(channels, squeezed, 1), Conv2d(squeezed, channels, 1)
        self._activation, self._gate = activation, gate

    def forward(self, x: Edge) -> Edge:
        return x * self._gate(self.conv_expand(self._activation(self.conv_reduce(ops.adaptive_avg_pool2d(x, 1)))))


class MBConv(Layer):
    """A pointwise expansion, a depthwise convolution, squeeze-and-excitation, and a pointwise projection."""

    def __init__(self, channels: int, block: _Block, activation: Activation, excitation: Sequence[Activation]) -> None:
        super().__init__()
        kernel, stride, hidden, out, squeezed = block
        self._activation, self._expands = activation, hidden != channels
        self._has_skip = stride == 1 and channels == out
        if self._expands:
            self.conv_pw, self.bn1 = Conv2d(channels, hidden, 1, bias=False), BatchNorm2d(hidden)
        self.conv_dw = Conv2d(hidden, hidden, kernel, stride, kernel // 2, groups=hidden, bias=False)
        self.se = SqueezeExcite(hidden, squeezed, *excitation) if squeezed else None
        norm, projection, last = BatchNorm2d(hidden), Conv2d(hidden, out, 1, bias=False), BatchNorm2d(out)
        if self._expands:
            self.bn2, self.conv_pwl, self.bn3 = norm, projection, last
        else:
            self.bn1, self.conv_pw, self.bn2 = norm, projection, last

    def forward(self, x: Edge) -> Edge:
        if self._expands:
            y = self._activation(self.bn1(self.conv_pw(x)))
            norm, projection, last = self.bn2, self.conv_pwl, self.bn3
        else:
            y, norm, projection, last = x, self.bn1, self.conv_pw, self.bn2
        y = self._activation(norm(self.conv_dw(y)))
        out: Edge = last(projection(y if self.se is None else self.se(y)))
        return x + out if self._has_skip else out


def _blocks(channels: int, stages: Sequence[_Stage], *excitation: Activation) -> Sequential:
    layers = Sequential()
    for activation, blocks in stages:
        layers.append(stage := Sequential())
        for block in map(_Block._make, blocks):
            stage.append(MBConv(channels, block, activation, excitation))
            channels = block.out
    return layers


class EfficientNet(Layer):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.conv_stem, self.bn1 = Conv2d(3, 32, 3, 2, 1, bias=False), BatchNorm2d(32)
        self.blocks = _blocks(32, _EFFICIENTNET_B0, ops.silu, ops.sigmoid)
        self.conv_head, self.bn2 = Conv2d(320, 1280, 1, bias=False), BatchNorm2d(1280)
        self.classifier = Linear(1280, num_classes)
        redraw_grouped_convolutions(self)

    def forward(self, x: Edge) -> Edge:
        x = ops.silu(self.bn2(self.conv_head(self.blocks(ops.silu(self.bn1(self.conv_stem(x)))))))
        logits: Edge = self.classifier(ops.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits


class ConvNormHardswish(Layer):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv, self.bn1 = Conv2d(in_channels, out_channels, 1, bias=False), BatchNorm2d(out_channels)

    def forward(self, x: Edge) -> Edge:
        return ops.hardswish(self.bn1(self.conv(x)))


class MobileNetV3(Layer):
    def __init__(self, stages: Sequence[_Stage], features: int, num_classes: int) -> None:
        super().__init__()
        channels = _Block(*stages[-1].blocks[-1]).out
        self.conv_stem, self.bn1 = Conv2d(3, 16, 3, 2, 1, bias=False), BatchNorm2d(16)
        self.blocks = _blocks(16, stages, ops.relu, ops.hardsigmoid)
        self.blocks.append(Sequential(ConvNormHardswish(channels, 6 * channels)))
        self.conv_head = Conv2d(6 * channels, features, 1)
        self.classifier = Linear(features, num_classes)
        redraw_grouped_convolutions(self)

    def forward(self, x: Edge) -> Edge:
        x = ops.adaptive_avg_pool2d(self.blocks(ops.hardswish(self.bn1(self.conv_stem(x)))), 1)
        logits: Edge = self.classifier(ops.hardswish(self.conv_head(x)).flatten(1))
        return logits


def efficientnet_b0(*, num_classes: int = 1000, pretrained: bool = False) -> EfficientNet:
    """EfficientNet-B0. `pretrained` takes the ImageNet weights of timm/efficientnet_b0.ra_in1k."""
    model = EfficientNet(integer(num_classes, "num_classes", who="efficientnet_b0"))
    if pretrained:
        load_pretrained(model, "timm/efficientnet_b0.ra_in1k", head="classifier")
    return model


def mobilenet_v3_small(*, num_classes: int = 1000, pretrained: bool = False) -> MobileNetV3:
    """MobileNetV3-Small. `pretrained` takes the ImageNet weights of timm/mobilenetv3_small_100.lamb_in1k."""
    model = MobileNetV3(_MOBILENET_V3_SMALL, 1024, integer(num_classes, "num_classes", who="mobilenet_v3_small"))
    if pretrained:
        load_pretrained(model, "timm/mobilenetv3_small_100.lamb_in1k", head="classifier")
    return model


def mobilenet_v3_large(*, num_classes: int = 1000, pretrained: bool = False) -> MobileNetV3:
    """MobileNetV3-Large. `pretrained` takes the ImageNet weights of timm/mobilenetv3_large_100.ra_in1k."""
    model = MobileNetV3(_MOBILENET_V3_LARGE, 1280, integer(num_classes, "num_classes", who="mobilenet_v3_large"))
    if pretrained:
        load_pretrained(model, "timm/mobilenetv3_large_100.ra_in1k", head="classifier")
    return model
