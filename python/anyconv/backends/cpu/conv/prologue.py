"""Prologue fusion: a 1x1 convolution computes the MAP before it on each block of pixels, and never stores its input.

That is the BatchNorm and ReLU of a pre-activation network, or the scaling that ends a squeeze-and-excite block.
"""

from __future__ import annotations

from dataclasses import replace

from ....graph import Node
from ....ops.primitives import CONV, Program
from ....ops.window import Window
from ...implementation import Builder, Claim, Layout, Surroundings
from ...view import View
from .. import native
from ..cost_model import CostModel
from ..epilogue import EpilogueForm, program_from, split_epilogue
from ..kernel import Kernel, Linker, native_program
from .lowering import ConvShape, GemmAlgorithm, WeightSlice


def _prepare(
    linker: Linker,
    algorithm: GemmAlgorithm,
    window: Window,
    program: Program,
    count: int,
    form: EpilogueForm,
    x: View,
    packed: View,
    *views: View,
) -> native.Step:
    """The other views are the prologue's `count` operands, the epilogue's, and the output."""
    prologue = native_program(program), [linker.view(view) for view in views[:count]]
    conv, epilogue = linker.conv_descriptor(x, views[-1], window, 1), form.link(linker, views[count:-1])
    return algorithm.convolve(linker, conv, packed, epilogue, prologue)


def with_prologue(
    claim: Claim, costs: CostModel, algorithm: GemmAlgorithm, node: Node, surroundings: Surroundings
) -> Claim:
    """The algorithm's claim on a convolution, with the MAP before it if that suits."""
    shape = ConvShape.of(node)
    suits = node.op is CONV and shape.is_gemm and shape.pixels >= algorithm.prologue_pixels * costs.threads
    leader = surroundings.prologue(node) if suits else None
    if leader is None:
        return claim

    def emit(builder: Builder) -> None:
        source, weight, *bias = node.inputs
        image = next(edge for edge in leader.inputs if edge.shape == source.shape)
        code = leader.attrs["program"].instructions
        loads = [i for i, (op, _, number) in enumerate(code) if op == "input" and leader.inputs[int(number)] is image]
        program, others = program_from(leader, loads)
        x, operands = builder.read(image, Layout.IMAGE), [builder.read(edge).broadcast(image.shape) for edge in others]
        packed = algorithm.add_packing(builder, costs.target, WeightSlice(1, range(1), range(1)), builder.read(weight))
        epilogue = split_epilogue(node, claim.epilogue, 1, *bias)
        placed = epilogue.place(builder, Layout.IMAGE)
        kernel = Kernel(_prepare, (algorithm, node.attrs["window"], program, len(operands), epilogue.form))
        builder.add(kernel, [x, packed, *operands, *placed.operands], [placed.output])

    return replace(claim, emit=emit, prologue=leader)
