"""TINYCNN's convolution: portable im2col, for any geometry and any strides."""

from __future__ import annotations

from collections.abc import Callable

from ... import _native
from ...graph import Node, Primitive
from ...ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from ...ops.window import Window
from ..implementation import BackendType, Builder, Claim, Layout, Surroundings
from ..view import View
from .correlation import Geometry
from .kernel import HostImplementation, Kernel, Linker


def _output(linker: Linker, window: Window, groups: int, x: View, weight: View, *rest: View) -> _native.Step:
    *bias, y = rest
    conv = linker.sliding(x, y, window, groups)
    return _native.tiny_conv(linker.target, conv, linker.view(weight), linker.view(bias[0]) if bias else None)


def _input_grad(linker: Linker, window: Window, groups: int, y: View, weight: View, x: View) -> _native.Step:
    return _native.tiny_conv_input_grad(linker.target, linker.sliding(x, y, window, groups), linker.view(weight))


def _weight_grad(linker: Linker, window: Window, groups: int, x: View, y: View, weight: View) -> _native.Step:
    return _native.tiny_conv_weight_grad(linker.target, linker.sliding(x, y, window, groups), linker.view(weight))


_PASSES: dict[Primitive, tuple[Callable[..., _native.Step], Layout]] = {
    CONV: (_output, Layout.IMAGE),
    CONV_INPUT_GRAD: (_input_grad, Layout.IMAGE),
    CONV_WEIGHT_GRAD: (_weight_grad, Layout.DENSE),
}


class Conv2dTinyOp(HostImplementation):
    backend = BackendType.TINYCNN

    def claims(self, node: Node, surroundings: Surroundings) -> list[Claim]:
        prepare, layout = _PASSES[node.op]
        shape = Geometry.of(node)

        def emit(builder: Builder) -> None:
            reads = [builder.read(edge, Layout.DENSE if edge.ndim == 1 else Layout.ANY) for edge in node.inputs]
            builder.add(Kernel(prepare, (shape.window, shape.groups)), reads, [builder.write(node.output, layout)])

        gathered = shape.pixels * shape.window.taps * shape.in_channels
        cycles = gathered * (shape.out_channels / shape.groups + 8)
        return [Claim("im2col", self.machine.cycles(cycles) + 4 * self.machine.streaming(shape.weights), emit)]
