"""Dataflow analysis of an ONNX network: its outputs, its head, and the channel axis of its tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from ..graph import Shape
from ..graph.deferred import Deferred
from ..onnx import OnnxModel
from ..onnx.network import Call
from .opening import is_channels_last

WEIGHTED = ("Conv", "Gemm", "MatMul")
LABEL_SET_SIZES = (365, 1000, 1001, 11221, 11821, 21841, 21843)  # of Places, and of ImageNet's editions
SOFTMAX = ("LogSoftmax", "Softmax")

_RESHAPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_KEEPING_VALUES = (*_RESHAPING, "Cast", "DequantizeLinear", "Dropout", "Identity", "QuantizeLinear")
_AFTER_A_HEAD = (*_KEEPING_VALUES, *SOFTMAX, "Add", "ArgMax", "Div", "Mul", "Sigmoid", "Sub", "TopK")
_CHANNELS_FIRST = ("AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
_RESIZING_CHANNELS = ("Concat", "DepthToSpace", "Pad", "Slice", "SpaceToDepth", "Split")


def is_vector(shape: Shape) -> bool:
    """Whether each sample has at most one axis that is longer than 1."""
    return sum(size > 1 for size in shape[1:]) <= 1


def tensor_shapes(model: OnnxModel, shape: Sequence[int]) -> dict[str, Shape]:
    """By name, for one NCHW input of this shape."""
    order = (0, 2, 3, 1) if is_channels_last(model._input_ports()[0]) else (0, 1, 2, 3)
    trace = model._traces.get(model, model._signature.specs_for([np.take(shape, order).tolist()]), training=False)
    return {name: edge.shape for (_, name), edge in trace.tape.named.items() if not isinstance(edge, Deferred)}


class Dataflow:
    def __init__(self, model: OnnxModel) -> None:
        self._network = network = model._network
        self._producers = {name: call for call in network.calls for name in call.outputs}
        self._varying = {port.name for port in network.inputs}  # the tensors that depend on the image's values
        for call in network.calls:
            if call.op not in ("Shape", "Size") and self._sources(call):
                self._varying.update(filter(None, call.outputs))

    def _sources(self, call: Call) -> list[str]:
        return [name for name in call.inputs if name in self._varying]

    def _is_layer(self, call: Call) -> bool:
        return call.op in WEIGHTED and self._sources(call) == [call.inputs[0]]

    def _chain(self, name: str) -> Iterator[Call]:
        """The calls that lead to a tensor, from the last back to the first that joins two branches."""
        while (call := self._producers.get(name)) is not None:
            yield call
            if len(sources := self._sources(call)) != 1:
                return
            name = sources[0]

    def _last_call(self, name: str, passing: Collection[str]) -> Call | None:
        return next((call for call in self._chain(name) if call.op not in passing), None)

    def ends_in(self, name: str, *ops: str) -> bool:
        return (call := self._last_call(name, _KEEPING_VALUES)) is not None and call.op in ops

    def ends_in_a_layer(self, name: str) -> bool:
        """Then the tensor holds logits, whatever their values look like."""
        call = self._last_call(name, (*_KEEPING_VALUES, "Add", "GlobalAveragePool", "ReduceMean"))
        return call is not None and call.op in WEIGHTED

    def head_input(self, name: str, shapes: Mapping[str, Shape], class_counts: Collection[int]) -> str | None:
        """What the last layer before a tensor reads, if that layer is a classifier's head.

        A softmax, a sigmoid or an output for each class shows that it is. Without those, only its width tells it from
        an embedding: designers choose round widths, and a number of classes is seldom one.
        """
        if (layer := next(filter(self._is_layer, self._chain(name)), None)) is None:
            return None
        if self.ends_in(name, *SOFTMAX, "Sigmoid", "ArgMax", "TopK"):
            return layer.inputs[0]
        axis = 1 if layer.op == "Conv" else -1
        source, width, result = shapes[layer.inputs[0]], shapes[layer.outputs[0]][axis], shapes.get(name, ())
        if not is_vector(result) or math.prod(result[1:]) > width:
            return None
        if layer.op != "Conv" and is_vector(source):
            is_likely = width % 32 != 0 and self._last_call(name, _AFTER_A_HEAD) is layer
        else:  # to keep a layer that does not narrow loses nothing
            is_likely = width % 16 != 0 and width < source[axis]
        return layer.inputs[0] if is_likely or width in class_counts else None

    def last_layer_input(self) -> str | None:
        return next((call.inputs[0] for call in reversed(self._network.calls) if self._is_layer(call)), None)

    def channel_axis(self, name: str, shapes: Mapping[str, Shape]) -> int | None:
        """None where the network does not settle it."""
        if is_vector(shapes[name]) and len(shapes[name]) > 1:
            return 1 + int(np.argmax(shapes[name][1:]))
        return self.channel_axes(shapes).get(name)

    def channel_axes(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """Followed from the layers with weights through all that moves axes."""
        axes = {port.name: 3 if is_channels_last(port) else 1 for port in self._network.inputs}
        for call in self._network.calls:
            known = [(shapes[source], axes[source]) for source in self._sources(call) if source in axes]
            for output in filter(shapes.__contains__, call.outputs):
                shape = shapes[output]
                if call.op in _CHANNELS_FIRST:
                    found = {1}
                elif self._is_layer(call):
                    found = {len(shape) - 1}
                else:
                    found = {axis for source in known for axis in _moved(call, *source, shape)}
                if len(found) == 1:
                    axes[output] = found.pop()
        return axes


def _moved(call: Call, source: Shape, axis: int, result: Shape) -> list[int]:
    """The axes of a call's result that may be the source's `axis`."""
    if call.op == "Transpose":
        return [list(call.attrs.get("perm") or reversed(range(len(source)))).index(axis)]
    if call.op in ("Einsum", *WEIGHTED):
        return []
    alike = [index for index, size in enumerate(result) if size == source[axis]]
    if call.op in _RESHAPING:
        return [index for index in alike if math.prod(result[:index]) == math.prod(source[:axis])]
    if len(result) < len(source):
        return alike
    aligned = axis + len(result) - len(source)  # as broadcasting has it
    return [aligned] if aligned in alike or call.op in _RESIZING_CHANNELS else []
