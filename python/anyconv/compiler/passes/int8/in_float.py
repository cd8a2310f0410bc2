"""Quantized inference on a device without integer kernels: what lets its layers take the fast float ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ....graph import FLOAT, Edge, Graph, Node
from ....ops.primitives import AVG_POOL, CONV, MATMUL, MAX_POOL
from ....ops.primitives.integers import EXACT_CONV, EXACT_MATMUL
from ....ops.primitives.quantization import DEEPEST_SUM, DEQUANTIZE, QUANTIZE
from ....ops.primitives.reduction import SUM
from ....ops.primitives.scalar import CAST, MUL, Function, number, single_value
from ....ops.primitives.views import ASSEMBLE, RESHAPE, VIEWS, reshape
from ..rewriting import rewrite
from ..scope import operands
from .dynamic import fuse_dynamic_quantization
from .forms import is_usual

_IN_FLOAT = {EXACT_CONV: CONV, EXACT_MATMUL: MATMUL}
_SHRINK = 2.0**-14  # so that sums fit float16, under a precision that stores them in it


def keep_in_float(nodes: Sequence[Node], outputs: Sequence[Edge]) -> Sequence[Node]:
    if not any(node.op is DEQUANTIZE for node in nodes):
        return nodes
    graph = Graph(nodes, outputs)
    graph = Graph([new for node in graph.nodes for new in _with_float_sums(graph, node)], outputs)
    requantized, after_layers = _requantized(graph), set[Edge]()
    kept: list[Node] = []
    for node in graph.nodes:
        is_between = isinstance(node.op, Function) or node.op in VIEWS
        if node.op in (CONV, MATMUL) or (is_between and not after_layers.isdisjoint(node.inputs)):
            after_layers.add(node.output)
        if node.op is CONV and node.output in requantized:
            kept.append(_marked(graph, node))
        elif node.op is QUANTIZE and node.output in after_layers:
            kept += _without_division(node)
        else:
            kept.append(node)
    return fuse_dynamic_quantization(Graph(kept, outputs))


def _dequantization(graph: Graph, edge: Edge) -> Node | None:
    """The DEQUANTIZE of 8-bit values that an edge has, perhaps moved or pooled."""
    while (writer := graph.prev(edge)) and (writer.op in VIEWS or writer.op is MAX_POOL):
        edge = writer.inputs[0]
    return writer if writer and writer.op is DEQUANTIZE and writer.attrs["dtype"].itemsize == 1 else None


def _integer_layer(graph: Graph, edge: Edge) -> Node | None:
    """The ConvInteger or MatMulInteger whose sums the edge is a cast of, if those cannot wrap around."""
    cast = graph.prev(edge)
    layer = graph.prev(cast.inputs[0]) if cast and cast.op is CAST and edge.dtype == FLOAT else None
    if layer and layer.op is RESHAPE:
        layer = graph.prev(layer.inputs[0])
    if layer is None or layer.op not in _IN_FLOAT or not all(_dequantization(graph, each) for each in layer.inputs):
        return None
    weight = layer.inputs[1]
    return (
        layer if (math.prod(weight.shape[1:]) if layer.op is EXACT_CONV else weight.shape[1]) <= DEEPEST_SUM else None
    )


def _with_float_sums(graph: Graph, node: Node) -> list[Node]:
    """Dynamic quantization casts int32 sums to float32 and scales them. That rounds, so they need not be exact."""
    pairs = operands(node) if node.op is MUL else ()
    found = [(sums, scale, layer) for sums, scale in pairs if (layer := _integer_layer(graph, sums))]
    if not found:
        return [node]
    sums, scale, layer = found[0]
    (x, weight), shrunk = layer.inputs, Edge(sums.shape, FLOAT)
    attrs = {name: value for name, value in layer.attrs.items() if name != "dtype"}

    def compute() -> Edge:
        return reshape(_IN_FLOAT[layer.op](x, weight * _SHRINK, **attrs, fits_tf32=True), sums.shape)

    def rescale() -> Edge:
        """Scales for each filter stay apart from the input's, or their products would take a launch."""
        product = graph.prev(scale)
        for single, each in operands(product) if product and product.op is MUL else ():
            if math.prod(single.shape) == 1 < math.prod(each.shape):
                return shrunk * (single / _SHRINK) * each
        return shrunk * (scale / _SHRINK)

    return [*rewrite(replace(layer, outputs=(shrunk,)), compute), *rewrite(node, rescale)]


def _without_division(quantize: Node) -> list[Node]:
    """A division costs a GPU more than the rest of an epilogue. A layer's sums are rounded as much as a reciprocal."""
    x, scale, zero = quantize.inputs
    step = single_value(scale)
    if step is None or step == 1 or not is_usual(step):
        return [quantize]
    return rewrite(quantize, lambda: QUANTIZE(x * (1 / step), number(1), zero, **quantize.attrs))


def _requantized(graph: Graph) -> set[Edge]:
    """The edges that lead to a QUANTIZE with no layer in between."""
    found: set[Edge] = set()
    for node in reversed(graph.nodes):
        is_between = isinstance(node.op, Function) or node.op in (*VIEWS, ASSEMBLE, MAX_POOL, AVG_POOL, SUM)
        if node.op is QUANTIZE or (is_between and node.output in found):
            found.update(node.inputs)
    return found


def _marked(graph: Graph, conv: Node) -> Node:
    """With an `input_grain`, if its input has 8 bits and one known scale."""
    source = _dequantization(graph, conv.inputs[0])
    scale = single_value(source.inputs[1]) if source else None
    if scale is None or not is_usual(scale):
        return conv
    numerator, denominator = scale.as_integer_ratio()
    return replace(conv, attrs={**conv.attrs, "input_grain": (numerator & -numerator) / denominator})
