"""A claim's nodes at the size of a known-answer test: a few tiles with ragged edges, whatever the size of the job.

Sizes are a kernel's arguments, but their alignment and whether they are 1 decide its program. So those are kept.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...backends import Buffer, View
from ...backends.attention import scores_shape
from ...graph import HOST, Edge, Graph, Node, Origin, Shape
from ...ops.primitives import AVG_POOL_GRAD, CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD, MAP, MATMUL, MAX_POOL_GRAD
from ...ops.primitives.attention import ATTENTIONS
from ...ops.window import Window, stacked

_ALIGNMENT = 8  # elements in the widest vector
_CHANNELS, _ROWS = 40, 136  # over two K-tiles, and over one tile of rows
_PIXELS = ((), (_ROWS + 5,), (11, 13), (4, 5, 7))  # by the number of axes that are longer than 1
_SMALL_ELEMENTS, _SMALL_FLOPS = 2**20, 2**26  # up to which a test may be larger than its job


class Miniature(NamedTuple):
    graph: Graph
    originals: dict[Edge, Edge]  # what each edge stands for
    static: Container[Edge]

    @property
    def node(self) -> Node:
        return _claimed(self.graph.nodes)


def _claimed(nodes: Sequence[Node]) -> Node:
    """The first, but for a prologue."""
    return next((node for node in nodes if node.op is not MAP or node.attrs["program"].axes), nodes[0])


def miniatures(nodes: Sequence[Node], static: Container[Edge]) -> Iterator[Miniature]:
    """Of a node and those that its claim fuses: first at a test's size, then ever more like the job itself."""
    most_elements, most_flops = _cost(nodes)
    # A reduction that takes in convolutions does so only where they are small.
    scales = () if _claimed(nodes).op is MAP else (_Scale(grows=True), _Scale(), _Scale(keeps_channels=True))
    for scale in (*scales, None):
        miniature = _resized(nodes, static, scale)
        if miniature is not None:
            elements, flops = _cost(miniature.graph.nodes)
            if elements <= max(most_elements, _SMALL_ELEMENTS) and flops <= max(most_flops, _SMALL_FLOPS):
                yield miniature


def _cost(nodes: Sequence[Node]) -> tuple[int, int]:
    elements = sum(math.prod(edge.shape) for node in nodes for edge in (*node.inputs, *node.outputs))
    return elements, sum(node.flops for node in nodes)


class _Scale(NamedTuple):
    grows: bool = False  # whether an axis may be enlarged
    keeps_channels: bool = False  # for a kernel whose work-group follows their number

    def size(self, size: int, wanted: int) -> int:
        return size if size == 1 else wanted if self.grows else min(size, wanted)

    def aligned(self, size: int, wanted: int) -> int:
        return self.size(size, wanted + size % _ALIGNMENT)

    def channels(self, size: int, wanted: int) -> int:
        return size if self.keeps_channels else self.aligned(size, wanted)

    def inputs(self, node: Node) -> tuple[list[Shape], dict[str, Any]]:
        """The shapes of the claimed node's inputs, and its attributes."""
        if node.op is MATMUL:
            (count, rows, depth), columns = node.inputs[0].shape, node.output.shape[2]
            count, depth = self.size(count, 2), self.aligned(depth, 2 * _CHANNELS)
            rows, columns = self.aligned(rows, _ROWS), self.aligned(columns, _CHANNELS)
            return [(count, rows, depth), (count, depth, columns)], node.attrs
        if node.op in ATTENTIONS:
            return self._attention(node), {
                **node.attrs,
                "scale": node.inputs[ATTENTIONS[node.op] - 2].shape[-1] ** -0.5,
            }
        old: Window = node.attrs["window"]
        wanted = iter(_PIXELS[sum(size > 1 for size in old.output)])
        output = tuple(self.size(size, next(wanted)) if size > 1 else 1 for size in old.output)
        batch = self.size(node.inputs[0].shape[0], 2 if max(output) > 1 else _ROWS + 5)
        source = tuple(old.input[i] + (n - old.output[i]) * old.stride[i] for i, n in enumerate(output))
        window = replace(old, input=source, output=output) if min(source) > 0 else old
        attrs, sizes = {**node.attrs, "window": window}, (stacked(window.input), stacked(window.output))
        if "groups" not in attrs:
            x, y = ((batch, self.channels(node.inputs[0].shape[1], 8), *size) for size in sizes)
            return [x, y] if node.op is MAX_POOL_GRAD else [y] if node.op is AVG_POOL_GRAD else [x], attrs
        groups, weight = attrs["groups"], (node.output if node.op is CONV_WEIGHT_GRAD else node.inputs[1]).shape
        outs, ins = (self.channels(each, _CHANNELS) for each in (weight[0] // groups, weight[1]))
        groups = attrs["groups"] = self.channels(groups, 8) if min(outs, ins) == 1 else self.size(groups, 2)
        x, y = (batch, groups * ins, *sizes[0]), (batch, groups * outs, *sizes[1])
        weight = (groups * outs, ins, *stacked(window.kernel))
        if node.op is CONV:
            return [x, weight, weight[:1]], attrs
        return [y, weight] if node.op is CONV_INPUT_GRAD else [x, y], attrs

    def _attention(self, node: Node) -> list[Shape]:
        """A token keeps its features. The keys and the values are the last of the matmuls' operands."""
        count, (*batch, queries, keys) = ATTENTIONS[node.op], scores_shape(node)
        batch = [self.size(size, 2) for size in batch]
        queries, keys = self.aligned(queries, _ROWS), self.aligned(keys, _ROWS + _ALIGNMENT)
        shapes = []
        for index, edge in enumerate(node.inputs):
            last = (queries, keys) if index >= count else (keys if index >= count - 2 else queries, edge.shape[-1])
            wanted = (*batch, *last)[len(batch) + 2 - edge.ndim :]
            shapes.append(tuple(1 if size == 1 else other for size, other in zip(edge.shape, wanted, strict=True)))
        return shapes


def _following(node: Node, old: Shape, new: Shape) -> tuple[list[Shape], dict[str, Any]] | None:
    """The same for an absorbed node, whose main input has changed from one shape to another."""
    if node.op is CONV:  # a depthwise one
        window: Window = node.attrs["window"]
        down, across = (window.output[i] + (new[2 + i] - old[2 + i]) // window.stride[i] for i in range(2))
        window = replace(window, input=(new[2], new[3]), output=(down, across))
        shapes = [new, (new[1], 1, *window.kernel), new[1:2]]
        return (shapes, {"window": window, "groups": new[1]}) if min(down, across) > 0 else None
    shapes = [
        tuple(1 if size == 1 else other for size, other in zip(edge.shape, new[len(new) - edge.ndim :], strict=True))
        for edge in node.inputs
    ]
    return shapes, {**node.attrs, "shape": new} if node.op is MAP else node.attrs


def _resized(nodes: Sequence[Node], static: Container[Edge], scale: _Scale | None) -> Miniature | None:
    originals: dict[Edge, Edge] = {}
    results: dict[Edge, Edge] = {}
    leaves: dict[tuple[Edge, Shape], Edge] = {}  # a kernel reads once what two of its nodes share
    resized: list[Node] = []
    claimed = _claimed(nodes)
    for node in nodes:
        if scale is None:
            shapes, attrs = [edge.shape for edge in node.inputs], node.attrs
        elif node is claimed:
            shapes, attrs = scale.inputs(node)
        elif not resized and (leading := _following(node, node.output.shape, scale.inputs(claimed)[0][0])):
            shapes, attrs = leading
        elif following := _following(node, originals[resized[-1].output].shape, resized[-1].output.shape):
            shapes, attrs = following
        else:
            return None
        if "input_grain" in attrs:
            attrs = {**attrs, "input_grain": 1 / 8}  # that of a test's values
        pairs = zip(node.inputs, shapes, strict=False)  # there may be no bias
        inputs = [
            results[edge] if edge in results else leaves.setdefault((edge, shape), Edge(shape, edge.dtype))
            for edge, shape in pairs
        ]
        specs = node.op.infer(*inputs, **attrs)
        outputs = [Edge(*spec) for spec in (specs if isinstance(specs, list) else [specs])]
        results.update(zip(node.outputs, outputs, strict=True))
        originals.update(zip((*inputs, *outputs), (*node.inputs, *node.outputs), strict=True))
        resized.append(Node(node.op, tuple(inputs), tuple(outputs), attrs, Origin(), node.parts))
    sizes = (pair for edge, original in originals.items() for pair in zip(original.shape, edge.shape, strict=True))
    if any(
        old == 1 < new for old, new in sizes
    ):  # padding can bring that about, and such an axis has no stride to copy
        return None
    fixed = {edge for edge, original in originals.items() if original in static}
    return Miniature(Graph(resized, resized[-1].outputs), originals, fixed)


def laid_out_like(view: View, shape: Shape) -> View:
    """A view of a new buffer, with this one's type, order of axes, broadcasts, alignment and small gaps."""
    strides, old_span, span = list(view.strides), 1, 1
    for axis in reversed(view.order):
        if view.shape[axis] > 1 and strides[axis]:
            gap = max(strides[axis] - old_span, 0)
            old_span = strides[axis] * view.shape[axis]
            strides[axis] = span + min(gap, 2 * _ALIGNMENT + gap % _ALIGNMENT)
            span = strides[axis] * shape[axis]
    offset = view.offset % _ALIGNMENT
    extent = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return View(Buffer(HOST, extent * view.type.itemsize), view.type, shape, tuple(strides), offset)
