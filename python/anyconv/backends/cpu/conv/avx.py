"""AVX's convolutions: direct (indirect GEMM, 1x1 included), depthwise, and GEMV for a few pixels."""

from __future__ import annotations

from dataclasses import replace

from ....graph import Node
from ....ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from ....ops.window import Window, stacked
from ...implementation import BackendType, Builder, Claim, Layout, Surroundings
from ...view import View
from .. import native
from ..epilogue import EpilogueForm, split_epilogue
from ..kernel import HostImplementation, Kernel, Linker
from ..statistics import with_statistics
from .depth_first import depth_first_claims
from .depthwise import depthwise_claim, has_narrow_groups, is_depthwise, is_modestly_padded, narrow_groups_claim
from .direct import Direct, Padded, Paired, direct_seconds, paired_seconds
from .lowering import ConvShape, GemmAlgorithm, conv_claim, has_one_row_step, weight_grad_claim
from .narrow_output import narrow_output_claim
from .prologue import with_prologue

MAX_DOT_PIXELS = 2  # with more, a register tile reuses each weight enough to win
MAX_PADDED_CHANNELS = 16  # with more, a pointer per tap serves enough multiplications


def pointwise_window(image: View) -> Window:
    size = image.shape[2], image.shape[3]
    return Window(size, size, (1, 1))


def prepare_dot(linker: Linker, form: EpilogueForm, x: View, weight: View, *views: View) -> native.Step:
    *operands, y = views
    conv = linker.conv_descriptor(x, y, pointwise_window(x), 1)
    return native.dot_conv(linker.target, conv, linker.view(weight), form.link(linker, operands))


class Conv2dAvxOp(HostImplementation):
    backend = BackendType.AVX

    def claims(self, node: Node, surroundings: Surroundings) -> list[Claim]:
        costs, shape = self.costs, ConvShape.of(node)
        follower = None if node.op is CONV_WEIGHT_GRAD else surroundings.epilogue(node)
        gemms = self._gemms(node, surroundings)
        claims = [with_prologue(claim, costs, algorithm, node, surroundings) for claim, algorithm in gemms]
        if is_depthwise(shape):
            claims.append(depthwise_claim(costs, node, follower))
        else:
            claims += depth_first_claims(
                claims[0], costs, node, surroundings, lambda last: self._gemms(last, surroundings)[0][0]
            )
        if node.op is not CONV_WEIGHT_GRAD and has_narrow_groups(shape, costs.lanes):
            claims.append(narrow_groups_claim(costs, node, follower))
        if has_one_row_step(costs, node, 4):
            claims = [claim if claim.between else with_statistics(claim, costs, node, surroundings) for claim in claims]
        if node.op is not CONV_WEIGHT_GRAD:
            claims += self._narrow_output(node, shape, follower)
        if node.op is CONV and shape.is_gemm and shape.pixels <= MAX_DOT_PIXELS:
            claims.append(self._dot(node, shape, follower))
        if conversions := costs.conversion_seconds(shape.elements):
            claims = [claim if claim.types else replace(claim, seconds=claim.seconds + conversions) for claim in claims]
        return claims

    def _gemms(self, node: Node, surroundings: Surroundings) -> list[tuple[Claim, GemmAlgorithm]]:
        """The fastest first."""
        costs, shape = self.costs, ConvShape.of(node)
        found: list[tuple[Claim, GemmAlgorithm]] = [(self._direct(node, surroundings), Direct())]
        is_static_gemm = (
            node.op is CONV and shape.groups == shape.window.taps == 1 and surroundings.is_static(node.inputs[1])
        )
        if is_static_gemm and (seconds := paired_seconds(costs, shape.pixels, shape.in_channels, shape.out_channels)):
            claim = conv_claim("paired gemm", seconds, costs, Paired(), node, surroundings.epilogue(node))
            found.append((claim, Paired()))
        return sorted(found, key=lambda each: each[0].seconds)

    def _direct(self, node: Node, surroundings: Surroundings) -> Claim:
        shape = ConvShape.of(node)
        costs, taps = self.costs, shape.window.taps
        inputs, outputs = shape.in_channels // shape.groups, shape.out_channels // shape.groups
        name = "gemm" if taps == 1 else "direct"
        is_padded = _suits_padding(node, shape)
        if node.op is CONV_WEIGHT_GRAD and is_padded:
            seconds = direct_seconds(costs, taps * inputs, shape.pixels, outputs)
            return weight_grad_claim(name, seconds, costs, Padded(), node, native.padded_weight_grad)
        if node.op is CONV_WEIGHT_GRAD:
            columns = costs.whole_vectors(inputs * taps)
            seconds = costs.gemm_seconds(1.15 * shape.pixels * shape.groups * (max(outputs, 4) + 8) * columns)
            return weight_grad_claim(name, seconds, costs, Direct(), node, native.direct_weight_grad)
        if node.op is CONV_INPUT_GRAD:
            inputs, outputs = outputs, inputs
        seconds = direct_seconds(costs, shape.pixels, taps * inputs, outputs, shape.groups)
        packing = 0 if surroundings.is_static(node.inputs[1]) else costs.seconds(2 * shape.weights)
        algorithm = Padded() if is_padded else Direct()
        return conv_claim(name, seconds + packing, costs, algorithm, node, surroundings.epilogue(node))

    def _narrow_output(self, node: Node, shape: ConvShape, follower: Node | None) -> list[Claim]:
        costs, window, (height, width) = self.costs, shape.window, stacked(shape.window.kernel)
        (batch, inputs, _, columns), (_, outputs, rows, _) = node.inputs[0].shape, node.output.shape
        is_plain = shape.groups == 1 and not window.is_strided and is_modestly_padded(window)
        if not is_plain or width == 1 or outputs >= costs.lanes or max(2, width // 8) * outputs > inputs:
            return []
        pixels = batch * rows * columns
        summing = costs.vector_seconds(5 * pixels * width) + 2e-6  # a step of its own
        seconds = direct_seconds(costs, pixels, height * inputs, width * outputs) + summing
        return [narrow_output_claim(seconds, costs, node, follower)]

    def _dot(self, node: Node, shape: ConvShape, follower: Node | None) -> Claim:
        def emit(builder: Builder) -> None:
            source, weight, *bias = node.inputs
            epilogue = split_epilogue(node, follower, 1, *bias)
            reads = [builder.read(source, Layout.IMAGE), builder.read(weight, Layout.DENSE)]
            placed = epilogue.place(builder, Layout.IMAGE)
            builder.add(Kernel(prepare_dot, (epilogue.form,)), [*reads, *placed.operands], [placed.output])

        return Claim("dot", 0.9 * self.costs.memory_seconds(shape.weights), emit, follower)


def _suits_padding(node: Node, shape: ConvShape) -> bool:
    """The copy takes in the pixels between windows and between taps, so it leaves out windows that skip many."""
    window, channels = shape.window, shape.in_channels
    if node.op is CONV_INPUT_GRAD:
        if window.is_strided:
            return False
        channels = shape.out_channels
    skips = max(window.dilation) > 4 or any(s > max(k, 4) for s, k in zip(window.stride, window.kernel, strict=True))
    return shape.groups == 1 and window.taps > 1 and channels <= MAX_PADDED_CHANNELS and not skips
