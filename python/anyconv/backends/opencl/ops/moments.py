"""Normalization statistics: each channel's mean and variance, in one pass and a small launch that joins chunks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....graph import Node
from ....ops.primitives import Instruction, Program, Result
from ... import Builder, Claim, Layout, Refusal, Surroundings, View
from ..implementation import OpenCLOp, estimate
from ..runtime.launchers import CLCudaAPIKernelLauncher
from ..runtime.limits import Limits, ceil_div
from ..runtime.source import Source, integers
from .loops import image_width
from .map import add_map

_WIDEST = 16  # vectors side by side in a work-group
_LONGEST_CHUNK = 4096  # pixels; it bounds the rounding error where a chunk starts with an outlier
_MOST_PARTS = 2**16 - 1  # of a grid's second dimension


def _program(steps: Sequence[tuple[str, tuple[int, ...]]], inputs: int, constant: float) -> tuple[Instruction, ...]:
    """The inputs, then the constant, then the steps."""
    reads = (Instruction("input", (), index) for index in range(inputs))
    return *reads, Instruction("constant", (), constant), *(Instruction(*step) for step in steps)


def _sets(node: Node) -> tuple[int, int]:
    """How many sets of pixels have moments of their own, and the pixels in one."""
    sets = node.outputs[0].shape[0]
    return sets, math.prod(node.inputs[0].shape) // node.inputs[0].shape[1] // sets


def _emit(builder: Builder, limits: Limits, node: Node) -> None:
    x = builder.read(node.inputs[0], Layout.IMAGE)
    (sets, pixels), channels, vector = _sets(node), x.shape[1], image_width(x)
    vectors = channels // vector
    # A width that divides the vectors leaves no work-item idle, but one of less than 64 bytes wastes cache lines.
    width = min(_WIDEST, limits.group_size, max(vectors & -vectors, 4))
    across = ceil_div(vectors, width)
    wanted = min(limits.busy_items // (limits.group_size * across * sets), pixels * width // (8 * limits.group_size))
    chunk = min(ceil_div(pixels, max(min(wanted, _MOST_PARTS // sets // 2), 1)), _LONGEST_CHUNK)
    chunks = ceil_div(pixels, chunk)

    shape = (sets, chunks, channels)
    means, deviations, counts = builder.scratch(shape), builder.scratch(shape), builder.scratch((sets, chunks, 1))
    flight = 4 if limits.gpu else 1
    source = Source.of(
        "opencl/moments.cl",
        VECTOR=vector,
        LARGEST_GROUP=limits.group_size,
        LOADS_IN_FLIGHT=flight,
        SOURCE_TYPE=x.type.opencl,
    )
    record = integers(vectors, width, pixels, x.pixel_stride, chunks, chunk)
    launcher = CLCudaAPIKernelLauncher(source, "moments", (record,), across * limits.group_size, sets * chunks)
    builder.add(launcher, [x], [means, deviations, counts])
    join_moments(builder, limits, node, means, deviations, counts)


def join_moments(builder: Builder, limits: Limits, node: Node, means: View, deviations: View, counts: View) -> None:
    """Writes the node's outputs from those of moments.cl. The plan runs both maps as one launch."""
    mean, variance = (builder.write(edge, Layout.DENSE, exact=True) for edge in node.outputs)
    shape, (sets, pixels), channels = means.shape, _sets(node), means.shape[2]
    # The same sums again, around the first chunk's mean.
    total = (sets, 1, channels)
    origin, offset, square = means._replace(shape=total), builder.scratch(total), builder.scratch(total)
    steps = [("sub", (0, 3)), ("mul", (5, 2)), ("mul", (6, 5)), ("add", (7, 1)), ("mul", (6, 4)), ("mul", (8, 4))]
    join = Program(_program(steps, 4, 1 / pixels), (Result(9, "sum"), Result(10, "sum")), (1,))
    add_map(builder, limits, join, shape, [means, deviations, counts, origin], [offset, square], "reduce")
    steps = [("add", (0, 1)), ("mul", (1, 1)), ("sub", (2, 5)), ("max", (6, 3))]
    outputs = [view._replace(shape=total, strides=(view.strides[0], 0, view.strides[1])) for view in (mean, variance)]
    finish = Program(_program(steps, 3, 0), (Result(4), Result(7)))
    add_map(builder, limits, finish, total, [origin, offset, square], outputs, "reduce")


class MomentsOpenCLOp(OpenCLOp):
    def offers(self, node: Node, surroundings: Surroundings) -> Sequence[Claim] | Refusal:
        if node.inputs[0].ndim != 4 or node.attrs["axes"] not in ((0, 2, 3), (2, 3)):
            return Refusal(f"takes the pixels of images, got axes {node.attrs['axes']}")
        sets, pixels = _sets(node)
        if sets * ceil_div(pixels, _LONGEST_CHUNK) > _MOST_PARTS // 2:
            return Refusal(f"takes fewer than {sets:,} sets of {pixels:,} pixels")
        seconds, types = estimate(self.limits, node, 0.5), {self.limits.activations}
        return [Claim("moments", seconds, lambda builder: _emit(builder, self.limits, node), types=types)]
