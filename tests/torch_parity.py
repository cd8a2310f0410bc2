"""Compares a PyTorch module, compiled with anyconv or loaded by it, with the same module in eager float64."""

import copy

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import anyconv as ac


def randomized(module):
    """With no weight or statistic at a value that could hide a fault, such as a BatchNorm's scale of 0 or 1."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
                is_scale = name.endswith(("weight", "gamma", "scale", "gain", "var"))
                tensor.uniform_(*((0.4, 0.8) if is_scale else (-0.1, 0.1)))
    return module


def projections(outputs):
    """The loss is the sum of the outputs times these, so that each element has a gradient of its own."""
    return [np.random.default_rng(0).standard_normal(tuple(each.shape), np.float32) for each in outputs]


def outcome(module, inputs, training, wrap=lambda module: module, dtype=torch.float32):
    """Arrays by name, under "outputs", "gradients" and "buffers". The module stays as it is."""
    module = copy.deepcopy(module).to(dtype).train(training)
    inputs = [each.to(dtype) if each.is_floating_point() else each for each in inputs]
    torch.manual_seed(0)
    with torch.set_grad_enabled(training):
        outputs = [each for each in tree_leaves(wrap(module)(*inputs)) if each is not None]
    if training:
        weights = map(torch.from_numpy, projections(outputs))
        sum((each * weight).sum() for each, weight in zip(outputs, weights, strict=True)).backward()
    grads = {name: each.grad.numpy() for name, each in module.named_parameters() if each.grad is not None}
    return {
        "outputs": {str(index): each.detach().numpy() for index, each in enumerate(outputs)},
        "gradients": grads,
        "buffers": _buffers(module, module.state_dict()),
    }


def _buffers(module, state):
    return {name: np.asarray(state[name]) for name, _ in module.named_buffers() if name in state}


def compiled_outcome(module, inputs, training, **options):
    return outcome(module, inputs, training, lambda own: torch.compile(own, backend="anyconv", options=options))


def loaded_outcome(module, inputs, training, devices="cpu"):
    layer, arrays = ac.load(module), tuple(each.numpy() for each in inputs)
    session, grads = ac.Session(layer, devices), {}
    outputs = layer.forward_propagation(*arrays) if training else session.run(*arrays)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if training:
        layer.backward_propagation(*projections(outputs))
        grads = {name: each.grad for name, each in layer._parameters().items() if each.grad is not None}
    buffers = _buffers(module, layer.state_dict())
    return {"outputs": {str(index): each for index, each in enumerate(outputs)}, "gradients": grads, "buffers": buffers}


def scales(kind, tensors):
    """The L2 norm against which each tensor's error is measured.

    A gradient that is only the residue of a cancellation, such as that of a bias before a BatchNorm, gets a hundredth
    of the largest.
    """
    norms = {name: np.linalg.norm(each.astype(np.float64)) for name, each in tensors.items()}
    floor = max(norms.values(), default=0) * (0.01 if kind == "gradients" else 0) or 1e-30
    return {name: max(norm, floor) for name, norm in norms.items()}


def errors(found, expected):
    """For each kind, the largest relative L2 error of a tensor."""
    result = {}
    for kind, tensors in expected.items():
        assert found[kind].keys() >= tensors.keys(), kind
        assert all(found[kind][name].shape == each.shape for name, each in tensors.items()), kind
        relative = (
            np.linalg.norm(found[kind][name] - tensors[name].astype(np.float64)) / scale
            for name, scale in scales(kind, tensors).items()
        )
        result[kind] = float(np.max([0, *relative]))
    return result
