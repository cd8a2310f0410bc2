"""Convolution as implicit GEMM: forward, input gradient (dgrad) and weight gradient (wgrad)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ....graph import Edge, Node
from ....ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from ... import BackendType, Builder, Claim, Layout, Refusal, Surroundings, View
from ...storage_types import StorageType, is_reduced
from ..implementation import OpenCLOp
from ..ops.convolution import read_weight
from ..ops.window import filter_define, image_record, window_record
from ..runtime.limits import Limits, ceil_div
from .depthwise import depthwise_claims, is_depthwise
from .epilogue import Epilogue
from .fused_statistics import FusedStatistics
from .gemm import Gemm, Operand, Operands, Sizes, fetch_width, gemm_claims
from .matmul import Strides, matrices
from .packing import padded_channels, read_padded
from .pointwise_depthwise import with_fused_depthwise
from .winograd import winograd_claims


def _channels(image: View, groups: int, along_depth: bool) -> Operand:
    """An image that is read along its channels."""
    return Operand(image, fetch_width(image, image.pixel_stride, image.shape[1] // groups), along_depth)


def _unplaced(node: Node, like: View) -> View:
    """Stands for the node's output in a window's record, which needs only its shape: gemm.cl has its strides."""
    return View.new(like.buffer.space, node.output.shape, like.type)


def _read_channels(limits: Limits, node: Node) -> int:
    """The input's channels in one group. They are padded to whole vectors, since scalar loads starve tensor cores."""
    channels, groups = node.inputs[0].shape[1], int(node.attrs["groups"])
    needs_vectors = limits.tensor_cores_of(limits.activations) or is_reduced(limits.activations)
    return padded_channels(channels) if groups == 1 and needs_vectors else channels // groups


def _read_image(builder: Builder, edge: Edge, type: StorageType) -> View:
    return read_padded(builder, edge, type) if is_reduced(type) else builder.read(edge, Layout.IMAGE)


def _forward(limits: Limits, node: Node, surroundings: Surroundings) -> Gemm:
    window, groups = node.attrs["window"], node.attrs["groups"]
    out_channels, in_channels = node.output.shape[1], _read_channels(limits, node)
    pixels = node.output.shape[0] * math.prod(window.output)
    type = limits.operand_type(CONV, in_channels)
    sizes = Sizes(groups, pixels, out_channels // groups, window.taps * in_channels)

    def read(builder: Builder) -> Operands:
        if is_reduced(type) or in_channels > node.inputs[1].shape[1]:
            x = read_padded(builder, node.inputs[0], type)
            weight = read_padded(builder, node.inputs[1], type, is_weight=True)
        else:
            x, weight = builder.read(node.inputs[0], Layout.IMAGE), read_weight(builder, node.inputs[1])
        if window.is_pointwise:
            weight_strides = Strides(sizes.columns * sizes.depth, sizes.depth, 1)
            return matrices(sizes, x, Strides(in_channels, x.pixel_stride, 1), weight, weight_strides, True)
        return Operands(
            ("opencl/window.cl", "libdnn/im2col.cl", "libdnn/forward.cl"),
            {"FILTER": filter_define(window)},
            window_record(window, x, _unplaced(node, x), groups),
            _channels(x, groups, along_depth=True),
            Operand(weight, fetch_width(weight, sizes.depth), along_depth=True),
            rereads=x.pixel_stride * x.type.itemsize <= 32,
        )

    return Gemm(sizes, read, Epilogue.after(node, surroundings, *node.inputs[2:]), type=type)


def _input_grad(limits: Limits, node: Node, surroundings: Surroundings) -> Gemm:
    window, groups = node.attrs["window"], node.attrs["groups"]
    out_channels, in_channels, _, _ = node.inputs[1].shape
    height, width = (ceil_div(size, stride) for size, stride in zip(window.input, window.stride, strict=True))
    step_y, step_x = (s // math.gcd(s, d) for s, d in zip(window.stride, window.dilation, strict=True))
    taps = ceil_div(window.kernel[0], step_y) * ceil_div(window.kernel[1], step_x)  # of the phase that has the most
    pixels = node.output.shape[0] * height * width
    sizes = Sizes(groups * math.prod(window.stride), pixels, in_channels, taps * out_channels // groups)
    type = limits.operand_type(CONV_INPUT_GRAD, out_channels // groups, in_channels)

    def read(builder: Builder) -> Operands:
        y, edge = _read_image(builder, node.inputs[0], type), node.inputs[1]
        weight = read_padded(builder, edge, type, is_weight=True) if is_reduced(type) else read_weight(builder, edge)
        if window.is_pointwise:
            weight_strides = Strides(sizes.depth * in_channels, 1, in_channels)
            return matrices(sizes, y, Strides(sizes.depth, y.pixel_stride, 1), weight, weight_strides, True)
        return Operands(
            ("opencl/window.cl", "libdnn/input_grad.cl"),
            {"FILTER": filter_define(window), "TAP_STEP_Y": step_y, "TAP_STEP_X": step_x},
            window_record(window, _unplaced(node, y), y, groups) + image_record((height, width), in_channels, 0),
            _channels(y, groups, along_depth=True),
            Operand(weight, fetch_width(weight, in_channels), along_depth=False),
        )

    return Gemm(sizes, read, Epilogue.after(node, surroundings), type=type)


def _weight_grad(limits: Limits, node: Node, surroundings: Surroundings) -> Gemm:
    window, groups = node.attrs["window"], node.attrs["groups"]
    out_channels, in_channels = node.output.shape[0], _read_channels(limits, node)
    pixels = node.inputs[0].shape[0] * math.prod(window.output)
    sizes = Sizes(groups, out_channels // groups, window.taps * in_channels, pixels)
    type = limits.operand_type(CONV_WEIGHT_GRAD, sizes.rows, in_channels)

    def read(builder: Builder) -> Operands:
        is_padded = in_channels > node.output.shape[1]
        x = (read_padded if is_padded else _read_image)(builder, node.inputs[0], type)
        y = _read_image(builder, node.inputs[1], type)
        if window.is_pointwise:
            y_strides, x_strides = Strides(sizes.rows, 1, y.pixel_stride), Strides(in_channels, 1, x.pixel_stride)
            return matrices(sizes, y, y_strides, x, x_strides, False)
        return Operands(
            ("opencl/window.cl", "libdnn/im2col.cl", "libdnn/weight_grad.cl"),
            {"FILTER": filter_define(window)},
            window_record(window, x, y, groups),
            _channels(y, groups, along_depth=False),
            _channels(x, groups, along_depth=False),
        )

    return Gemm(sizes, read, Epilogue(node.output), is_weight=True, type=type)


_PASSES = {CONV: _forward, CONV_INPUT_GRAD: _input_grad, CONV_WEIGHT_GRAD: _weight_grad}
_LARGEST_BATCH = 2**20


class Conv2dLibDNNOp(OpenCLOp):
    backend = BackendType.LIBDNN

    def offers(self, node: Node, surroundings: Surroundings) -> Sequence[Claim] | Refusal:
        if is_depthwise(node):
            return depthwise_claims(self.limits, node, surroundings)
        gemm = _PASSES[node.op](self.limits, node, surroundings)
        if gemm.sizes.batch > _LARGEST_BATCH:
            return Refusal(f"takes up to {_LARGEST_BATCH:,} groups and phases of the stride, got {gemm.sizes.batch:,}")
        writes_ungrouped_image = node.op is not CONV_WEIGHT_GRAD and node.attrs["groups"] == 1
        if writes_ungrouped_image:
            last, has_phases = gemm.epilogue.node or node, gemm.sizes.batch > 1
            gemm = replace(gemm, statistics=FusedStatistics.after(last, surroundings, has_phases))
        claims = gemm_claims(self.limits, gemm)
        if isinstance(claims, Refusal):
            return claims
        if writes_ungrouped_image and node.op is CONV and node.attrs["window"].is_pointwise:
            return with_fused_depthwise(self.limits, node, gemm, surroundings, claims)
        return [*claims, *winograd_claims(self.limits, node, gemm.epilogue)]
