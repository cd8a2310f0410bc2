"""Transfer learning: a classifier or a segmenter for new classes, made of a trained network less its head."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..errors import ModelError, UnsupportedError, some
from ..graph import Array, Edge, Parameter, set_frozen
from ..layers import BatchNorm2d, Conv2d, Linear, ModuleList, Sequential
from ..layers.base.layer import Layer
from ..layers.base.tracing import flattened
from ..onnx import OnnxModel
from ..training.provenance import recorded_classes
from .network import LABEL_SET_SIZES, Dataflow, is_vector, tensor_shapes
from .opening import is_channels_last

_DECODER_WIDTHS = (24, 32, 48, 64, 96)  # from the finest level to the coarsest
_MOMENTUM = 0.25  # so that running statistics have forgotten their start after a short run


def _default_features(model: OnnxModel, shape: Sequence[int]) -> str:
    """What a classifier's head reads; or a backbone's output, and of several feature maps the deepest."""
    flow, shapes = Dataflow(model), tensor_shapes(model, shape)
    outputs = [port.name for port in model._network.outputs]
    scores = [name for name in outputs if len(outputs) == 1 or is_vector(shapes.get(name, ()))]
    class_counts = (*LABEL_SET_SIZES, len(recorded_classes(model) or ()))
    if heads := [found for name in scores if (found := flow.head_input(name, shapes, class_counts))]:
        return heads[0]
    if len(outputs) == 1 or all(len(shapes.get(name, ())) == 4 for name in outputs):
        computed = [name for call in model._network.calls for name in call.outputs if name in outputs]
        return (computed or outputs)[-1]
    last = flow.last_layer_input()
    raise ModelError(
        f"The model has the outputs {some(outputs)}, and is neither a classifier nor a backbone. Name the tensor to "
        "cut at with --features" + (f'; its last layer reads "{last}".' if last else ".")
    )


class Transfer(Layer):
    """A trained backbone and new layers. It takes NCHW, whatever the network does."""

    reading: str  # what the new layers read, as the start of a sentence that ends in `features`

    def __init__(self, network: OnnxModel, outputs: Sequence[str]) -> None:
        super().__init__()
        self.backbone, self.features = network.cut(outputs=outputs), outputs[-1]
        self.cut_off = sorted(network._parameters().keys() - self.backbone._parameters().keys())
        if integers := sorted(self.backbone._inventory.quantized):
            raise UnsupportedError(
                f"The model has quantised weights, which cannot be trained: {some(integers)}. Give --model the float "
                "model that it was made from."
            )
        self._is_channels_last = is_channels_last(network._input_ports()[0])
        # The statistics of a few small batches are worse than the stored ones.
        stored = self.backbone._network.stored
        for call in self.backbone._network.calls:
            for edge in map(stored.get, call.inputs if call.op == "BatchNormalization" else ()):
                if isinstance(edge, Parameter):
                    set_frozen(edge, True)

    def _backbone(self, image: Edge) -> Any:
        return self.backbone(image.permute(0, 2, 3, 1) if self._is_channels_last else image)


class Classifier(Transfer):
    def __init__(self, network: OnnxModel, features: str | None, shape: Sequence[int], classes: int) -> None:
        super().__init__(network, [features := features or _default_features(network, shape)])
        shapes = tensor_shapes(self.backbone, shape) if self.backbone._input_ports() else {}
        is_batched = shapes.get(features, ())[:1] == (1,)
        axis = Dataflow(self.backbone).channel_axis(features, shapes) if is_batched else None
        if not axis:
            raise ModelError(
                f'Cannot tell the batch and channel axes of "{features}". Name another tensor with --features; '
                "anyconv inspect lists them."
            )
        self._pooled_axes = [index for index in range(1, len(shapes[features])) if index != axis]
        self.head = Linear(shapes[features][axis], classes)
        self.set_head(np.zeros(self.head.weight.shape), np.zeros(classes))
        self.reading = f"The new head reads the {shapes[features][axis]:,} channels of"

    def set_head(self, weight: Array, bias: Array) -> None:
        self.head.load_state_dict({"weight": weight, "bias": bias})

    def embed(self, image: Edge) -> Edge:
        features: Edge = self._backbone(image)
        return features.mean(self._pooled_axes) if self._pooled_axes else features

    def forward(self, image: Edge) -> Edge:
        logits: Edge = self.head(self.embed(image))
        return logits


class _Map(NamedTuple):
    name: str
    channels: int
    is_channels_last: bool


def _pyramid(network: OnnxModel, shape: Sequence[int]) -> list[_Map]:
    """The last feature map at each stride, from the finest to the coarsest."""
    shapes, flow = tensor_shapes(network, shape) if network._input_ports() else {}, Dataflow(network)
    axes, by_stride = flow.channel_axes(shapes), dict[int, _Map]()
    for name in (name for call in network._network.calls for name in call.outputs):
        if len(own := shapes.get(name, ())) == 4 and own[0] == 1 and axes.get(name) in (1, 3):
            height, width = own[2:] if axes[name] == 1 else own[1:3]
            strides = {round(math.log2(side / length)) for side, length in zip(shape[2:], (height, width), strict=True)}
            if height * width > 1 and len(strides) == 1:
                by_stride[strides.pop()] = _Map(name, own[axes[name]], axes[name] == 3)
    if not by_stride:
        raise ModelError(
            "The model has no feature maps, which a segmenter needs. Give --model a convolutional network."
        )
    return [by_stride[stride] for stride in sorted(by_stride)][-len(_DECODER_WIDTHS) :]


def _conv_norm(in_channels: int, out_channels: int, kernel: int) -> Sequential:
    conv = Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, bias=False)
    return Sequential(conv, BatchNorm2d(out_channels, momentum=_MOMENTUM))


def _enlarged(x: Edge, like: Edge) -> Edge:
    return ops.interpolate(x, size=like.shape[2:], mode="bilinear")


class Level(Layer):
    """Of a feature pyramid's decoder: adds a map of the backbone to what the coarser levels have found."""

    def __init__(self, channels: int, coarser: int, width: int) -> None:
        super().__init__()
        self.lateral, self.mix = _conv_norm(channels, width, 1), _conv_norm(width, width, 3)
        self.narrow = _conv_norm(coarser, width, 1) if coarser else None

    def forward(self, skip: Edge, coarser: Edge | None = None) -> Edge:
        x = self.lateral(skip)
        return ops.relu(self.mix(ops.relu(x if self.narrow is None else x + _enlarged(self.narrow(coarser), x))))


class Segmenter(Transfer):
    def __init__(self, network: OnnxModel, features: str | None, shape: Sequence[int], classes: int) -> None:
        maps = _pyramid(network.cut(outputs=[features or _default_features(network, shape)]), shape)
        super().__init__(network, [each.name for each in maps])
        self._are_channels_last = tuple(each.is_channels_last for each in maps)
        widths = _DECODER_WIDTHS[-len(maps) :]
        self.decoder = ModuleList(map(Level, (each.channels for each in maps), (*widths[1:], 0), widths))
        self.head = Conv2d(widths[0], classes, 1)
        self.reading = f"The new decoder reads {len(maps)} feature maps, down to"

    def _maps(self, image: Edge) -> list[Edge]:
        maps = zip(flattened(self._backbone(image)), self._are_channels_last, strict=True)
        return [x.permute(0, 3, 1, 2) if is_channels_last else x for x, is_channels_last in maps]

    def forward(self, image: Edge) -> Edge:
        x = None
        for level, skip in reversed(list(zip(self.decoder, self._maps(image), strict=True))):
            x = level(skip, x)
        return _enlarged(self.head(x), image)


class Embedding(Layer):
    """What a classifier's head reads."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Edge) -> Edge:
        return self.model.embed(image)
