"""A classifier for new classes, made of a trained network less its last layer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .. import init
from ..errors import ModelError
from ..graph import Edge, Parameter, set_frozen
from ..layers import Linear
from ..layers.layer import Layer
from ..onnx import OnnxModel
from .opening import is_channels_last

_WEIGHTED = ("Conv", "Gemm", "MatMul")


def _last_features(model: OnnxModel) -> str:
    """The tensor that the last layer with weights reads."""
    network = model._network
    fixed = {"", *network.stored}
    for call in network.calls:
        if fixed.issuperset(call.inputs):  # such as a weight that is reshaped before use
            fixed.update(call.outputs)
    for call in reversed(network.calls):
        if call.op in _WEIGHTED and call.inputs[1] in fixed and call.inputs[0] not in fixed:
            return call.inputs[0]
    raise ModelError("The model has no layer with weights to replace. Name the tensor to cut at with --features.")


class Classifier(Layer):
    """Takes NCHW, whatever the network does."""

    def __init__(self, network: OnnxModel, features: str | None, shape: Sequence[int], classes: int) -> None:
        super().__init__()
        self.backbone = network.cut(outputs=[features or _last_features(network)])
        self._order = (0, 2, 3, 1) if is_channels_last(network._input_ports()[0]) else (0, 1, 2, 3)
        specs = self.backbone._signature.specs_for([np.take(shape, self._order).tolist()])
        self.head = Linear(self.backbone._traces.get(self.backbone, specs, training=False).outputs[0].shape[1], classes)
        for parameter in self.head._parameters().values():
            init.constant_(parameter, 0)  # so that the first gradients, which would be noise, leave the backbone alone
        # The statistics of a few small batches are worse than the stored ones.
        stored = self.backbone._network.stored
        for call in self.backbone._network.calls:
            for edge in map(stored.get, call.inputs if call.op == "BatchNormalization" else ()):
                if isinstance(edge, Parameter):
                    set_frozen(edge, True)

    def forward(self, image: Edge) -> Edge:
        features = self.backbone(image if self._order[1] == 1 else image.permute(self._order))
        logits: Edge = self.head(features.mean(range(2, features.ndim)) if features.ndim > 2 else features)
        return logits
