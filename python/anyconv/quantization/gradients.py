"""Gradients that tell how much an error in each tensor moves the outputs.

They are those of a random projection of the outputs. By Hutchinson's estimator, the square of such a gradient's product
with a small error is, on average, the squared change of the outputs. It needs no labels, and no knowledge of the task.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .. import ops
from ..compiler import Placement
from ..errors import ModelError
from ..graph import Edge, Graph, current_tape
from ..layers.base.ports import Port
from ..onnx.network import Call, Network
from ..ops.autodiff import backpropagate, zeros_like
from ..ops.primitives.scalar import WHERE, number
from ..ops.primitives.views import RESHAPE
from .folding import Folded
from .layout import Layout, before_layers
from .probe import Edges, Probe, Sample, apply, replay, require_finite


@dataclass(frozen=True)
class Objective:
    """The mean squared error of the last layers' results, each relative to its variance.

    These stand for the outputs, since what follows them may have no useful gradient, as ArgMax and NMS have not.
    """

    network: Network  # up to those results
    variances: Mapping[str, float]

    def record(self, inputs: Edges, layout: Layout, wrt: Iterable[str]) -> tuple[Edges, Edges]:
        """All tensors, and the gradients for some. Those of an 8-bit tensor count only the readers that get 8 bits."""
        taps: Edges = {}

        def step(call: Call, edges: Edges) -> Edges:
            if (operation := layout.by_call.get(call.outputs[0])) is None:
                return apply(call, edges)
            for name in set(operation.inputs) - layout.writers.keys() - taps.keys():
                taps[name] = RESHAPE(edges[name], shape=edges[name].shape)
            return apply(call, edges | taps)

        edges = replay(self.network, inputs, step)
        seeds = {}
        for name, variance in self.variances.items():
            size = (len(self.variances) * math.prod(edges[name].shape) * variance) ** -0.5
            seeds[edges[name]] = WHERE(ops.rand_like(edges[name]) < 0.5, number(-size), number(size))
        edges |= taps
        wanted = {name: edges[name] for name in wrt}
        grads = backpropagate(Graph(current_tape().nodes, list(seeds)), seeds, set(wanted.values()))
        return edges, {name: _finite(grads[x]) if x in grads else zeros_like(x) for name, x in wanted.items()}


def _finite(grad: Edge) -> Edge:
    """A sound model may have no derivative at a point, as a square root after a ReLU has none at 0."""
    return WHERE(abs(grad) < math.inf, grad, number(0))


def find_objective(folded: Folded, layout: Layout, placement: Placement, samples: Sequence[Sample]) -> Objective:
    inner, needed = before_layers(folded), {port.name for port in folded.network.outputs}
    last = []
    for call in reversed(folded.network.calls):
        for name in filter(needed.__contains__, call.outputs):
            if name in layout.writers or (name in inner and name in folded.activations):
                last.append(name)
            else:
                needed.update(call.value_inputs)
    if not last:
        raise ModelError("No output depends on the values of a convolution or linear layer: nothing to quantize.")
    network = folded.network.up_to([Port(name) for name in (*last, *layout.writers)])

    def measure(inputs: Edges) -> Edges:
        edges = replay(network, inputs)
        return {name: edges[name] for name in last}

    runs = Probe(network.inputs, placement, measure).run(samples)
    with np.errstate(invalid="ignore"):
        moments = np.array([[(y.mean(dtype=float), y.var(dtype=float)) for y in found.values()] for found in runs])
    for name, each in zip(last, moments.swapaxes(0, 1), strict=True):
        require_finite(name, each)
    variances = moments[..., 0].var(0) + moments[..., 1].mean(0)
    return Objective(network, {name: float(each) or 1.0 for name, each in zip(last, variances, strict=True)})
