"""The networks that are timed, written to ONNX files that every engine reads."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

import anyconv as ac

# With the shape of one input. Each is a function of ac.models, or of torch_networks.
NETWORKS = {
    "vgg16": (3, 224, 224),
    "resnet18": (3, 224, 224),
    "resnet50": (3, 224, 224),
    "squeezenet1_1": (3, 224, 224),
    "densenet121": (3, 224, 224),
    "mobilenet_v2": (3, 224, 224),
    "efficientnet_b0": (3, 224, 224),
    "convnext_tiny": (3, 224, 224),
}
_FROM_TORCH = ("squeezenet1_1", "densenet121", "efficientnet_b0", "convnext_tiny")  # as its exporter writes them


def export(name: str, batch: int, path: Path) -> None:
    """Weights are random, at the scale that carries a signal through ReLUs, so that outputs depend on every layer."""
    if name in _FROM_TORCH:
        import torch_networks

        return torch_networks.export(name, (batch, *NETWORKS[name]), path)
    ac.seed(0)  # files for different batches hold the same weights
    model = getattr(ac.models, name)()
    rng = np.random.default_rng(0)
    state = model.state_dict()
    for key, value in state.items():
        if value.ndim > 1:
            state[key] = rng.standard_normal(value.shape, np.float32) * math.sqrt(2 / value[0].size)
    model.load_state_dict(state)
    ac.save(model, path, input_shapes=[(batch, *NETWORKS[name])])
