"""LayerNorm over the last axis or an image's channels, in one launch. Other normalizations expand to MAP nodes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ....graph import Node
from ... import Builder, Claim, Layout, Refusal, Surroundings
from ..implementation import OpenCLOp, estimate
from ..runtime.launchers import CLCudaAPIKernelLauncher, KernelLauncher, Launch
from ..runtime.limits import Limits, ceil_div, power_of_two_above
from ..runtime.source import Source, floats, integers
from .expression import storage
from .loops import vector_width

_LONGEST_ROW = 8192  # that stays in cache
_LANE_VECTORS = 4


@dataclass(frozen=True)
class _Launcher(KernelLauncher):
    source: Source
    record: bytes
    rows: int
    lanes: int

    def configure(self, group_size: int) -> Launch:
        items = self.rows * min(self.lanes, group_size)
        return CLCudaAPIKernelLauncher(self.source, "layer_norm", (self.record,), items).configure(group_size)


def _emit(builder: Builder, limits: Limits, node: Node, layout: Layout) -> None:
    x = builder.read(node.inputs[0], layout)
    scale, bias = (builder.read(edge, Layout.DENSE) for edge in node.inputs[1:])
    y = builder.write(node.outputs[0], layout)
    statistics = [builder.write(edge, Layout.DENSE, exact=True) for edge in node.outputs[1:]]
    length = scale.size
    strides = [view.pixel_stride if layout is Layout.IMAGE else length for view in (x, y)]
    offsets = (view.offset for view in (x, scale, bias, y))
    vector = vector_width(length, *strides, *offsets, widest=16 // y.type.itemsize)
    rows, vectors = x.size // length, length // vector
    lanes = min(power_of_two_above(ceil_div(vectors, _LANE_VECTORS)), limits.group_size)
    source = Source.of(
        "opencl/layer_norm.cl",
        VECTOR=vector,
        LARGEST_GROUP=limits.group_size,
        LOADS_IN_FLIGHT=_LANE_VECTORS if limits.gpu else 1,
        WEIGHT_TYPE=scale.type.opencl,
        BIAS_TYPE=bias.type.opencl,
        **storage(x.type, y.type),
    )
    record = integers(rows, vectors, lanes, strides) + floats([node.attrs["epsilon"]])
    builder.add(_Launcher(source, record, rows, lanes), [x, scale, bias], [y, *statistics])


class LayerNormOpenCLOp(OpenCLOp):
    def offers(self, node: Node, surroundings: Surroundings) -> Sequence[Claim] | Refusal:
        (x, *weights), axes = node.inputs, node.attrs["axes"]
        layout = Layout.IMAGE if x.ndim == 4 and axes == (1,) else Layout.DENSE if axes == (x.ndim - 1,) else None
        if layout is None or x.shape[axes[0]] > _LONGEST_ROW:
            return Refusal(f"needs one contiguous axis of up to {_LONGEST_ROW} elements")
        row = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
        if node.attrs.get("groups") or any(weight.shape != row for weight in weights):
            return Refusal("needs no groups, and a scale and a bias along its axis")
        emit = functools.partial(_emit, limits=self.limits, node=node, layout=layout)
        return [Claim("rows", estimate(self.limits, node, 0.5), emit, types={self.limits.activations})]
