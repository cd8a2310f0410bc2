"""A 1x1 convolution of one-pixel images, as in squeeze-and-excite, in all three passes: one reduction of map.cl.

It is too small to fill a GEMM's tiles, so its time is latency. Here each dot product has work-items of its own, and no
operand needs packing, padding or converting.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ....graph import Node
from ....ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD, Instruction, Program, Result
from ....ops.window import Window
from ... import Builder, Claim, Layout, Surroundings, View
from ..implementation import OpenCLOp
from ..runtime.limits import LAUNCH_SECONDS
from .map import add_reduction

_MOST_PRODUCTS = 2**23

# The work has three axes: images, output channels and input channels. These are the first two of each tensor.
_X, _Y, _WEIGHT = (0, 2), (0, 1), (1, 2)
_AXES = {CONV: (_X, _WEIGHT, _Y), CONV_INPUT_GRAD: (_Y, _WEIGHT, _X), CONV_WEIGHT_GRAD: (_X, _Y, _WEIGHT)}


def is_thin(node: Node) -> bool:
    window: Window = node.attrs["window"]
    return window.is_pointwise and window.input == (1, 1) and node.attrs["groups"] == 1


def _spread(view: View, axes: tuple[int, int]) -> View:
    """A view that broadcasts to (rows, columns, 1, 1), on these two of the three axes."""
    lead = 4 - len(view.shape)
    own = dict(zip(axes, zip((1,) * lead + view.shape, (0,) * lead + view.strides, strict=True), strict=False))
    shape, strides = zip(*(own.get(axis, (1, 0)) for axis in range(3)), strict=True)
    return view._replace(shape=shape, strides=strides)


class ThinConvolutionOpenCLOp(OpenCLOp):
    def offers(self, node: Node, surroundings: Surroundings) -> Sequence[Claim]:
        weight = node.output if node.op is CONV_WEIGHT_GRAD else node.inputs[1]
        products = node.inputs[0].shape[0] * math.prod(weight.shape)
        if not (self.limits.gpu and is_thin(node)) or products > _MOST_PRODUCTS:
            return []
        follower = None if node.op is CONV_WEIGHT_GRAD else surroundings.epilogue(node)
        emit = functools.partial(self._emit, node=node, follower=follower)
        return [Claim("reduction", LAUNCH_SECONDS, emit, follower, types={self.limits.activations})]

    def _emit(self, builder: Builder, node: Node, follower: Node | None) -> None:
        *sources, kept = _AXES[node.op]
        reads = [_spread(builder.read(edge), axes) for edge, axes in zip(node.inputs, sources, strict=False)]
        instructions = [Instruction("input", (), 0), Instruction("input", (), 1), Instruction("mul", (0, 1))]
        tail = len(instructions)

        def append(instruction: Instruction) -> int:
            instructions.append(instruction)
            return len(instructions) - 1

        def load(view: View) -> int:
            reads.append(_spread(view, kept))
            return append(Instruction("input", (), len(reads) - 1))

        value = append(Instruction("total"))
        for bias in map(builder.read, node.inputs[2:]):
            channels = bias._replace(shape=(*bias.shape, 1, 1), strides=(*bias.strides, 0, 0))
            value = append(Instruction("add", (value, load(channels))))
        if follower:
            operands = [value if edge is node.output else load(builder.read(edge)) for edge in follower.inputs]
            program, numbers = follower.attrs["program"], list[int]()
            for op, args, immediate in program.instructions:
                instruction = Instruction(op, tuple(numbers[arg] for arg in args), immediate)
                numbers.append(operands[int(immediate)] if op == "input" else append(instruction))
            value = numbers[program.results[0].instruction]
        output = builder.write((follower or node).output, Layout.DENSE, exact=True)
        writes = [_spread(view, kept) for view in (builder.scratch(output.shape), output)]
        reduced = tuple({0, 1, 2}.difference(kept))
        program = Program(tuple(instructions), (Result(tail - 1, "sum"), Result(value)), reduced)
        add_reduction(builder, self.limits, program, tail, reads, writes)
