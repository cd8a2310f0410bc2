"""Prologue fusion: a convolution applies the MAP before it as it reads its input, which is then never stored.

That is BatchNorm's apply with its ReLU, in the forward pass and again in the weight gradient, or squeeze-and-excite's
scaling. An input gradient applies BatchNorm's backward pass, and also stores that for the weight gradient.
Or it is the rounding of dynamic quantization, which float32 kernels and Winograd's transform take too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ....graph import Edge, Node
from ....ops.primitives.program import is_cheap
from ... import Builder, Layout, Surroundings, View
from ...storage_types import StorageType, is_reduced
from ...view import CHANNELS_LAST
from ..ops.loops import image_width, vector_width
from ..ops.map import add_map
from ..runtime.limits import Limits
from .epilogue import Printer, is_printable
from .packing import packed

FEW_PIXELS = 1024  # at which a launch costs more than any prologue
_MOST_USES = 1024  # products of an element. With more, a GEMM's tiles repeat its rounding too often.


def _costly(node: Node) -> set[str]:
    return {each.op for each in node.attrs["program"].instructions if not is_cheap(each.op)}


def _quantizes(node: Node) -> bool:
    """Whether a MAP rounds one tensor, and all else that it reads are single values."""
    return _costly(node) == {"round"} and sum(math.prod(edge.shape) > 1 for edge in node.inputs) == 1


def float32_loop_quantizes(limits: Limits, rows: int, uses: float) -> bool:
    """Whether GEMMs read float32, and this one would round its input in less time than a pass of its own."""
    return not is_reduced(limits.activations) and (uses <= _MOST_USES or rows <= FEW_PIXELS)


def _images(node: Node | None) -> list[Edge]:
    """The inputs that have its result's shape, if it is a MAP that could be a prologue."""
    if node is None or (_costly(node) and not _quantizes(node)):
        return []
    return [edge for edge in node.inputs if edge.shape == node.output.shape] if is_printable(node, node.output) else []


class Prologue(NamedTuple):
    node: Node  # a MAP
    image: Edge  # its input that the kernel reads in place of its result
    is_stored: bool = False

    @classmethod
    def before(cls, node: Node, surroundings: Surroundings) -> Prologue | None:
        leader = surroundings.prologue(node)
        images = _images(leader)
        return cls(leader, images[0]) if leader and len(images) == 1 else None

    @classmethod
    def quantization(cls, limits: Limits, node: Node, surroundings: Surroundings) -> Prologue | None:
        """On a GPU. A CPU rounds more slowly than it reads, and a prologue does so several times for each element."""
        prologue = cls.before(node, surroundings) if limits.gpu else None
        return prologue if prologue and _quantizes(prologue.node) else None

    @classmethod
    def shared(cls, node: Node, last: Node, surroundings: Surroundings) -> Prologue | None:
        """Of a claim that runs in the place of `last`. It may read a second image."""
        leader = surroundings.shared_prologue(node, last)
        images = _images(leader)
        return cls(leader, images[0], is_stored=True) if leader and 0 < len(images) <= 2 else None

    def read(self, builder: Builder, limits: Limits, type: StorageType) -> tuple[View, Prologue | None]:
        """For a GEMM, which needs whole vectors of its operands' type. Otherwise the MAP runs on its own."""
        view, widest = builder.read(self.image), 16 // type.itemsize
        if view.type is type and view.is_image() and image_width(view, widest=widest) == widest:
            return view, self
        reads = [builder.read(edge) for edge in self.node.inputs]
        if self.is_stored:
            result = builder.write(self.node.output, Layout.IMAGE)
        else:
            result = builder.scratch(tuple(view.shape[axis] for axis in CHANNELS_LAST), type).permuted((0, 3, 1, 2))
        add_map(builder, limits, self.node.attrs["program"], view.shape, reads, [result], self.node.parts[0])
        return result if result.type is type and image_width(result) == 4 else packed(builder, result, type), None

    def read_matrices(self, builder: Builder, limits: Limits) -> tuple[View, Prologue | None]:
        """The same for a float32 matmul, whose vectors must run along the rows."""
        view = builder.read(self.image)
        if (
            view.strides[2] == 1
            and vector_width(view.offset, view.shape[2], *view.broadcast(view.shape).strides[:2]) == 4
        ):
            return view, self
        reads, result = [builder.read(edge) for edge in self.node.inputs], builder.scratch(view.shape)
        add_map(builder, limits, self.node.attrs["program"], view.shape, reads, [result], self.node.parts[0])
        return result, None


def read_source(builder: Builder, node: Node, prologue: Prologue | None) -> View:
    return builder.read(prologue.image if prologue else node.inputs[0], Layout.IMAGE)


def printed(printer: Printer, prologue: Prologue | None) -> str:
    return printer.program(prologue.node, prologue.image, ["value"]) if prologue else ""
