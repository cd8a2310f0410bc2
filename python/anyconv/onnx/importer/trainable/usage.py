"""Dataflow analysis of how a network uses each stored tensor: where it, or what is computed from it, meets the data."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from enum import Flag, auto

from ....errors import Error
from ....graph import FLOAT, Constant, Edge, Shape, Tape
from ...network import Call, Network
from ..subgraphs import ENTER
from .patterns import is_color_shift, is_flat
from .weight_operands import STATISTICS, VIEWS, WEIGHTS, Channels, is_per_channel, output_channels, transposed_channels


class Use(Flag):
    NONE = 0
    WEIGHT = auto()  # an operand in a weight's position, perhaps rearranged
    TABLE = auto()  # an embedding
    STATISTIC = auto()
    LEARNED = auto()  # goes into a weight, or scales or shifts the data where networks learn to
    INPUT = auto()  # element-wise, before the first weights
    INNER = auto()
    OUTPUT = auto()  # element-wise, after the last weights
    REMOVED = auto()  # subtracted or divided by, as a mean and a deviation are
    EXPONENT = auto()
    ROOT = auto()  # an exponent after a reciprocal
    COLOR_SHIFT = auto()  # in a first or last convolution that only scales and shifts each color
    FOURIER = auto()  # a matrix whose product goes into both a sine and a cosine
    PLANE = auto()  # one map that is added to every channel
    SETTING = auto()  # an operator needs its values in order to be planned


_INTEGER_WEIGHTS = {"ConvInteger": (1,), "MatMulInteger": (0, 1), "QLinearConv": (3,), "QLinearMatMul": (0, 3)}
_SETTINGS = {"Dropout": (1,), "NonMaxSuppression": (3, 4), "Range": (0, 1, 2), "Resize": (1, 2)}
_ELEMENTWISE = frozenset({"Add", "Concat", "Div", "Mul", "Sub", "Sum", "Where"})
_PIECES = VIEWS | {"Concat", "Gather", "Slice", "Split"}
_REPEATS = frozenset({"Expand", "Tile"})
# The operators whose results do not follow their operands' values smoothly, and those that follow only the first.
_STEPS = frozenset({"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"})
_FIRST_ONLY = (_PIECES - {"Concat"}) | _REPEATS | {"Clip", "Dropout", "GatherElements", "GatherND", "GridSample"}
_FIRST_ONLY |= {"Pad", "Resize", "RoiAlign", "TopK"}
_SHAPED = _PIECES | _REPEATS | _ELEMENTWISE  # what is worth following to learn an operand's shape
# What follows these is no longer a feature map with channels: scores, or the sizes of boxes.
_DECODING = frozenset({"Concat", "Exp", "Flatten", "Gather", "Reshape", "Sigmoid", "Slice", "Softmax", "Split"})


def is_uniform(edge: Edge) -> bool:
    """Whether all values are equal, as in a bias or a scale that has not been trained."""
    return isinstance(edge, Constant) and edge.array.size > 0 and is_flat(edge.array)


def _carried(call: Call) -> tuple[str, ...]:
    """The operands that a gradient would reach. They are the first so many."""
    return () if call.op in _STEPS else call.inputs[:1] if call.op in _FIRST_ONLY else call.inputs


def _is_removed(call: Call, position: int) -> bool:
    return call.op in ("Reciprocal", "Sqrt") or (call.op in ("Div", "Sub") and position == 1)


def _is_plane(shape: Shape, channels: Channels | None) -> bool:
    if channels is None or channels.size == 1 or channels.trailing != 2 or len(shape) < 2:
        return False
    return min(shape[-2:]) > 1 and math.prod(shape[:-2]) == 1


class Usage:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.data = {port.name for port in network.inputs}  # the tensors that depend on the inputs' values
        self.data.update(name for call in network.calls if call.op == ENTER for name in call.outputs)
        self.uses: dict[str, Use] = defaultdict(lambda: Use.NONE)
        # For data, a number for the way that it has come since its last weights with distinct values. The branches of
        # a siamese network have equal lineages.
        self.lineages: dict[str, int] = {}
        self._ways: dict[Hashable, int] = {}
        self._after_weights: set[str] = set()
        self._before_weights: set[str] = set()
        self._waves: dict[str, set[str]] = defaultdict(set)  # which of Sin and Cos each tensor goes into
        self._channels: dict[str, Channels] = {}
        self._fixed = {  # with no values, so that nothing is computed
            name: Edge(edge.shape, FLOAT) if edge.dtype == FLOAT else edge for name, edge in network.stored.items()
        }
        with Tape().active():
            for call in network.calls:
                self._forward(call)
        for call in reversed(network.calls):
            self._backward(call)

    def _weights(self, call: Call) -> list[str]:
        positions = WEIGHTS.get(call.op) or _INTEGER_WEIGHTS.get(call.op, ())
        return [name for at, name in enumerate(call.inputs) if at in positions and name and name not in self.data]

    def _is_lookup(self, call: Call) -> bool:
        """Indices that the network has computed pick anchors or classes, and no embeddings."""
        if call.op != "Gather" or call.attrs.get("axis", 0) or call.inputs[1] in self._after_weights:
            return False
        return call.inputs[0] in self._fixed and self._fixed[call.inputs[0]].ndim > 1

    def _forward(self, call: Call) -> None:
        outputs, data = list(filter(None, call.outputs)), [name for name in call.value_inputs if name in self.data]
        if not data:
            if call.op in _SHAPED and all(name in self._fixed for name in call.inputs if name):
                with suppress(Error):
                    self._fixed.update(call.apply(call.operands(self._fixed)))
            return
        self.data.update(outputs)
        if self._weights(call) or self._is_lookup(call) or not self._after_weights.isdisjoint(data):
            self._after_weights.update(outputs)
        self.lineages.update(dict.fromkeys(outputs, self._lineage(call, data)))
        if channels := self._channels_after(call, data):
            self._channels[call.outputs[0]] = channels

    def _lineage(self, call: Call, data: list[str]) -> int:
        stored, before = self._network.stored, tuple(self.lineages.get(name, -1) for name in data)
        floats = [name for name in call.inputs if name in stored and stored[name].dtype == FLOAT and stored[name].ndim]
        distinct = next((name for name in floats if not is_uniform(stored[name])), None)
        if not floats and len(set(before)) == 1:
            return before[0]
        return self._ways.setdefault(distinct or before, len(self._ways))

    def _channels_after(self, call: Call, data: list[str]) -> Channels | None:
        if call.op in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            weight = self._fixed.get(call.inputs[1])
            return output_channels(call, weight.shape) if weight is not None else None
        before = next((self._channels[name] for name in data if name in self._channels), None)
        if before is None or call.op in _DECODING:
            return None
        return transposed_channels(call, before) if call.op == "Transpose" else before

    def _backward(self, call: Call) -> None:
        for position in _SETTINGS.get(call.op, ()):
            for name in call.inputs[position : position + 1]:
                self.uses[name] |= Use.SETTING
        if not self.data.isdisjoint(call.outputs):
            self._meet(call)
            return
        later = Use.NONE
        for name in filter(None, call.outputs):
            later |= self.uses[name]
        for position, name in enumerate(_carried(call)):
            use = later if call.op in _PIECES else later & ~(Use.WEIGHT | Use.TABLE | Use.STATISTIC)
            if _is_removed(call, position) or position in STATISTICS.get(call.op, ()):
                use = use & ~(Use.LEARNED | Use.EXPONENT) | (Use.ROOT if use & Use.EXPONENT else Use.NONE)
            self.uses[name] |= use

    def _meet(self, call: Call) -> None:
        weights, is_inner = self._weights(call), not self._before_weights.isdisjoint(call.outputs)
        if weights or is_inner:
            self._before_weights.update(_carried(call))
        special = self._special(call, is_inner)
        for position, name in enumerate(call.inputs):
            if not name or name in self.data:
                continue
            if position in STATISTICS.get(call.op, ()):
                self.uses[name] |= Use.STATISTIC
            elif name in weights:
                self.uses[name] |= Use.WEIGHT | Use.LEARNED | special
            elif position == 0 and self._is_lookup(call):
                self.uses[name] |= Use.TABLE | Use.LEARNED
            elif (call.op, position) == ("Pow", 1):
                self.uses[name] |= Use.EXPONENT
            elif call.op in _ELEMENTWISE or (call.op, position) == ("Gather", 0):
                self.uses[name] |= self._elementwise(call, position, is_inner)

    def _special(self, call: Call, is_inner: bool) -> Use:
        """What sets the weights of this call apart from those of a layer."""
        waves = self._waves.get(call.outputs[0], set())
        if call.op in ("Cos", "Sin"):
            self._waves[call.inputs[0]].add(call.op)
        elif waves and (call.op == "Mul" or call.op in VIEWS):
            for name in call.inputs:
                self._waves[name] |= waves
        elif call.op == "MatMul" and len(waves) == 2:
            return Use.FOURIER
        elif call.op == "Conv" and is_inner != (call.inputs[0] in self._after_weights):
            edges = (self._network.stored.get(name) for name in (*call.inputs, "")[1:3])
            weight, bias = (edge.array if isinstance(edge, Constant) else None for edge in edges)
            if weight is not None and is_color_shift(weight, bias):
                return Use.COLOR_SHIFT
        return Use.NONE

    def _elementwise(self, call: Call, position: int, is_inner: bool) -> Use:
        is_after = not self._after_weights.isdisjoint(call.inputs)
        place = Use.INPUT if not is_after else Use.INNER if is_inner else Use.OUTPUT
        if _is_removed(call, position):
            return place | Use.REMOVED
        edge = self._fixed.get(call.inputs[position])
        if call.op == "Add" and edge is not None and _is_plane(edge.shape, self._channels.get(call.outputs[0])):
            return place | Use.PLANE | (Use.LEARNED if place is Use.INNER else Use.NONE)
        if call.op == "Concat":  # tokens are learned; channels of zeros or coordinates are not
            is_learned = place is Use.INNER and (edge is None or edge.ndim == 3)
        elif place is Use.OUTPUT:
            is_learned = edge is not None and is_per_channel(edge.shape, self._channels.get(call.outputs[0]))
        else:
            is_learned = place is Use.INNER and call.op != "Where"
        return place | Use.LEARNED if is_learned else place
