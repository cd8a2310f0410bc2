"""Takes from a gradient's error the part that is no fault: ReLUs and maxima that rounding decides the other way.

One such tie moves a network's gradients by a thousandth or more, in PyTorch's float32 as well. But it moves them along
one direction, the gradient of that unit's distance from its kink. A few of those, from float64, are fitted to the
error. A wrong gradient has thousands of dimensions, and stays.
"""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from torch_parity import scales

_MOST_TIES = 256
_FITTED_ENTRIES = 1024  # of each parameter


def _leads(x, kernel_size, stride=None, padding=0, **_):
    """Of each window's maximum over its runner-up. The further padding covers `ceil_mode`."""
    (rows, columns), (down, across), (top, left) = map(_pair, (kernel_size, stride or kernel_size, padding))
    padded = F.pad(x, (left, left + across - 1, top, top + down - 1), value=-math.inf)
    return [padded.unfold(2, rows, down).unfold(3, columns, across).flatten(4).topk(2).values.diff()]


_DISTANCES = {
    **dict.fromkeys(("relu", "leaky_relu"), lambda x, *_, **__: [x]),
    **dict.fromkeys(("hardsigmoid", "hardswish"), lambda x, *_, **__: [x + 3, x - 3]),
    "relu6": lambda x, *_, **__: [x, x - 6],
    "hardtanh": lambda x, min_val, max_val, **_: [x - min_val, x - max_val],
    "max_pool2d": _leads,
}


class _Ties(TorchFunctionMode):
    """Collects the distances from a kink that are under `near`, as a share of their tensor's root mean square."""

    def __init__(self, near):
        super().__init__()
        self.near, self.distances = near, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (distances := _DISTANCES.get(function.__name__.rstrip("_"))) and args[0].requires_grad:
            size = args[0].detach().square().mean().sqrt()
            for each in (each / size for each in distances(*args, **(kwargs or {}))):
                self.distances += each[(each.abs() < self.near) & (each != 0)].unbind()
        return function(*args, **(kwargs or {}))


def without_ties(found, expected, module, inputs, near):
    """Yields the gradients `found` less their best fit, by ever more of the nearest ties. `expected` are float64's."""
    module = copy.deepcopy(module).double().train()
    torch.manual_seed(0)
    with _Ties(near) as ties:
        module(*(each.double() for each in inputs))
    nearest = sorted(ties.distances, key=lambda distance: abs(distance.item()))[:_MOST_TIES]
    parameters, norms = dict(module.named_parameters()), scales("gradients", expected)

    def gradients(distance):
        grads = torch.autograd.grad(
            distance, [parameters[name] for name in expected], retain_graph=True, materialize_grads=True
        )
        return {name: grad.numpy() for name, grad in zip(expected, grads, strict=True)}

    def sample(tensors):
        steps = {name: -(-each.size // _FITTED_ENTRIES) for name, each in tensors.items()}
        return np.concatenate([tensors[name].ravel()[::step] * step**0.5 / norms[name] for name, step in steps.items()])

    error, directions = sample({name: found[name] - each for name, each in expected.items()}), []
    while len(directions) < len(nearest):
        directions += [sample(gradients(each)) for each in nearest[len(directions) : 2 * len(directions) + 2]]
        weights = np.linalg.lstsq(np.transpose(directions), error)[0]
        fit = gradients(sum(weight * each for weight, each in zip(weights.tolist(), nearest, strict=False)))
        yield {name: found[name] - each for name, each in fit.items()}
