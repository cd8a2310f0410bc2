"""Convolution as implicit GEMM: forward, input gradient (dgrad) and weight gradient (wgrad)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ....graph import Edge, Node
from ....ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from ... import BackendType, Builder, Claim, Layout, Refusal, Surroundings, View
from ...precisions import TF32
from ...storage_types import FLOAT16, StorageType, is_reduced
from ..implementation import OpenCLOp, estimate
from ..ops.convolution import read_weight
from ..ops.window import filter_defines, image_record, triple, window_record
from ..runtime.limits import LAUNCH_SECONDS, Limits, ceil_div
from .depthwise import depthwise_claims, is_depthwise, is_sliding
from .epilogue import Epilogue
from .gemm import LONGEST_SUM, Gemm, Operand, Operands, Sizes, fetch_width, gemm_claim, gemm_claims, tf32_alternatives
from .matmul import Strides, matrices
from .packing import padded_channels, read_padded
from .patches import patch_claims
from .pointwise_depthwise import with_fused_depthwise
from .prologue import FEW_PIXELS, Prologue, float32_loop_quantizes
from .stem import stem_claims
from .tiles import roomy_tile
from .winograd import winograd_claims

_WIDEST_PROLOGUE = 256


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


def _read_source(
    builder: Builder, limits: Limits, node: Node, type: StorageType, prologue: Prologue | None, is_padded: bool = False
) -> tuple[View, Prologue | None]:
    """The first input, and the prologue that is still to be applied to it."""
    if prologue:
        return prologue.read(builder, limits, type)
    return (read_padded if is_padded else _read_image)(builder, node.inputs[0], type), None


def takes_prologue(limits: Limits, node: Node) -> bool:
    """In float32 only a quantization is taken: no other prologue has been timed there."""
    return is_reduced(limits.operand_type(node.op)) and _repays_prologue(limits, node)


def _repays_prologue(limits: Limits, node: Node) -> bool:
    """Whether that is faster than a pass of its own. A GEMM repeats it for each tile of its results."""
    weight = node.output if node.op is CONV_WEIGHT_GRAD else node.inputs[1]
    batch, channels, *size = node.inputs[0].shape
    if is_depthwise(node):
        return node.op is not CONV_INPUT_GRAD and is_sliding(limits, node)
    results, pixels = weight.shape[1 if node.op is CONV_INPUT_GRAD else 0], batch * math.prod(size)
    if not (node.attrs["window"].is_pointwise and node.attrs["groups"] == 1 and channels % 8 == results % 4 == 0):
        return False
    if node.op is CONV_INPUT_GRAD:
        tile = roomy_tile(limits, limits.activations)
        is_narrow = tile is not None and 64 <= results <= tile.columns and 4 * results <= channels <= LONGEST_SUM
    else:
        widest = _WIDEST_PROLOGUE * max(pixels, FEW_PIXELS) // pixels  # as many tiles, if there are few pixels
        is_narrow = results <= (widest if channels >= 64 else channels)
    # Between a few pixels, where a launch decides, and many, where the memory does, its loads would be waited for.
    return is_narrow and (pixels <= FEW_PIXELS or channels <= 256 or pixels * channels >= limits.compute_units << 16)


def _takes_quantization(limits: Limits, node: Node) -> bool:
    """A forward pass. An FMA loop does so with any window."""
    window, (batch, channels, *_) = node.attrs["window"], node.inputs[0].shape
    uses = node.output.shape[1] * window.taps / math.prod(window.stride)
    has_vectors = node.attrs["groups"] == 1 and channels % 4 == 0 and not is_depthwise(node)
    rows = batch * math.prod(window.output)
    has_loop = has_vectors and (window.is_pointwise or not limits.tensor_cores_of(limits.activations))
    return _repays_prologue(limits, node) or (has_loop and float32_loop_quantizes(limits, rows, uses))


def _forward(limits: Limits, node: Node, surroundings: Surroundings, prologue: Prologue | None) -> Gemm:
    window, groups = node.attrs["window"], node.attrs["groups"]
    out_channels, in_channels = node.output.shape[1], _read_channels(limits, node)
    pixels = node.output.shape[0] * math.prod(window.output)
    type = limits.operand_type(CONV, in_channels)
    sizes = Sizes(groups, pixels, out_channels // groups, window.taps * in_channels)

    def read(builder: Builder) -> Operands:
        edge, is_padded = node.inputs[1], is_reduced(type) or in_channels > node.inputs[1].shape[1]
        x, fused = _read_source(builder, limits, node, type, prologue, is_padded)
        weight = read_padded(builder, edge, type, is_weight=True) if is_padded else read_weight(builder, edge)
        if window.is_pointwise:
            weight_strides = Strides(sizes.columns * sizes.depth, sizes.depth, 1)
            operands = matrices(sizes, x, Strides(in_channels, x.pixel_stride, 1), weight, weight_strides, True)
            return operands._replace(prologue=fused)
        return Operands(
            ("opencl/window.cl", "libdnn/im2col.cl", "libdnn/forward.cl"),
            filter_defines(window) | ({"PADDED_PROLOGUE": True} if fused else {}),
            window_record(window, x, _unplaced(node, x), groups),
            _channels(x, groups, along_depth=True),
            Operand(weight, fetch_width(weight, sizes.depth), along_depth=True),
            rereads=x.pixel_stride * x.type.itemsize <= 32,
            prologue=fused,
        )

    epilogue = Epilogue.after(node, surroundings, *node.inputs[2:])
    return Gemm(sizes, read, epilogue, type=type, prologue=prologue, is_k_major=sizes.depth > 1)


def _input_grad(limits: Limits, node: Node, surroundings: Surroundings, prologue: Prologue | None) -> Gemm:
    window, groups = node.attrs["window"], node.attrs["groups"]
    out_channels, in_channels, _, _ = node.inputs[1].shape
    phase = list(map(ceil_div, window.input, window.stride))
    steps = [s // math.gcd(s, d) for s, d in zip(window.stride, window.dilation, strict=True)]
    taps = math.prod(map(ceil_div, window.kernel, steps))  # of the phase that has the most
    pixels = node.output.shape[0] * math.prod(phase)
    sizes = Sizes(groups * math.prod(window.stride), pixels, in_channels, taps * out_channels // groups)
    type = limits.operand_type(CONV_INPUT_GRAD, out_channels // groups, in_channels)

    def read(builder: Builder) -> Operands:
        (y, fused), edge = _read_source(builder, limits, node, type, prologue), node.inputs[1]
        weight = read_padded(builder, edge, type, is_weight=True) if is_reduced(type) else read_weight(builder, edge)
        if window.is_pointwise:
            weight_strides = Strides(sizes.depth * in_channels, 1, in_channels)
            operands = matrices(sizes, y, Strides(sizes.depth, y.pixel_stride, 1), weight, weight_strides, True)
            return operands._replace(prologue=fused)
        return Operands(
            ("opencl/window.cl", "libdnn/input_grad.cl"),
            filter_defines(window)
            | {f"TAP_STEP_{axis}": step for axis, step in zip("ZYX", triple(steps), strict=True)},
            window_record(window, _unplaced(node, y), y, groups) + image_record(phase, in_channels, 0),
            _channels(y, groups, along_depth=True),
            Operand(weight, fetch_width(weight, in_channels), along_depth=False),
        )

    return Gemm(sizes, read, Epilogue.after(node, surroundings), type=type, prologue=prologue)


def _weight_grad(limits: Limits, node: Node, surroundings: Surroundings, prologue: Prologue | None) -> Gemm:
    window, groups = node.attrs["window"], node.attrs["groups"]
    out_channels, in_channels = node.output.shape[0], _read_channels(limits, node)
    pixels = node.inputs[0].shape[0] * math.prod(window.output)
    sizes = Sizes(groups, out_channels // groups, window.taps * in_channels, pixels)
    type = limits.operand_type(CONV_WEIGHT_GRAD, sizes.rows, in_channels)

    def read(builder: Builder) -> Operands:
        x, fused = _read_source(builder, limits, node, type, prologue, in_channels > node.output.shape[1])
        y = _read_image(builder, node.inputs[1], type)
        if window.is_pointwise:
            y_strides, x_strides = Strides(sizes.rows, 1, y.pixel_stride), Strides(in_channels, 1, x.pixel_stride)
            return matrices(sizes, y, y_strides, x, x_strides, False)._replace(prologue=fused)
        return Operands(
            ("opencl/window.cl", "libdnn/im2col.cl", "libdnn/weight_grad.cl"),
            filter_defines(window),
            window_record(window, x, y, groups),
            _channels(y, groups, along_depth=False),
            _channels(x, groups, along_depth=False),
        )

    return Gemm(sizes, read, Epilogue(node.output), is_weight=True, type=type, prologue=prologue)


def _storing_claims(limits: Limits, node: Node, gemm: Gemm, surroundings: Surroundings, seconds: float) -> list[Claim]:
    """With a prologue an input gradient takes as long as both passes do, and saves a launch. `seconds` are its own."""
    tile = roomy_tile(limits, gemm.type) if takes_prologue(limits, node) else None
    if not (tile and (prologue := Prologue.shared(node, (node, *gemm.absorbed)[-1], surroundings))):
        return []
    claim = gemm_claim(limits, _input_grad(limits, node, surroundings, prologue).followed(node, surroundings), 0, tile)
    return [replace(claim, algorithm=f"{claim.algorithm} prologue", seconds=seconds - LAUNCH_SECONDS)]


_PASSES = {CONV: _forward, CONV_INPUT_GRAD: _input_grad, CONV_WEIGHT_GRAD: _weight_grad}
_LARGEST_BATCH = 2**20
_DEPTH_REGISTERS = 10  # in a volume, the Place of each fetch has a third coordinate


class Conv2dLibDNNOp(OpenCLOp):
    backend = BackendType.LIBDNN

    def offers(self, node: Node, surroundings: Surroundings) -> Sequence[Claim] | Refusal:
        limits = self.limits.for_operands_of(node)
        may_lead = node.op is not CONV_INPUT_GRAD and takes_prologue(limits, node)
        prologue = Prologue.before(node, surroundings) if may_lead else None
        quantization = Prologue.quantization(limits, node, surroundings) if node.op is CONV else None
        if quantization and _takes_quantization(limits, node):
            prologue = quantization
        if is_depthwise(node):
            return depthwise_claims(limits, node, surroundings, prologue)
        gemm = _PASSES[node.op](limits, node, surroundings, prologue)
        if gemm.sizes.batch > _LARGEST_BATCH:
            return Refusal(f"takes up to {_LARGEST_BATCH:,} groups and phases of the stride, got {gemm.sizes.batch:,}")
        writes_ungrouped_image = node.op is not CONV_WEIGHT_GRAD and node.attrs["groups"] == 1
        if node.op is not CONV_WEIGHT_GRAD:
            gemm = gemm.ranged(node, surroundings)
        if writes_ungrouped_image:
            gemm = gemm.followed(node, surroundings, has_phases=gemm.sizes.batch > 1)
        registers = _DEPTH_REGISTERS * node.attrs["window"].has_depth
        claims = gemm_claims(limits, gemm, registers)
        if isinstance(claims, Refusal):
            return claims
        if writes_ungrouped_image and node.op is CONV and node.attrs["window"].is_pointwise:
            plain = _forward(limits, node, surroundings, None) if prologue else gemm
            return with_fused_depthwise(limits, node, plain, surroundings, claims)
        if writes_ungrouped_image and node.op is CONV:
            claims = [*claims, *stem_claims(limits, node, gemm)]
        elif writes_ungrouped_image and gemm.sizes.batch == 1:
            least = min(claim.seconds for claim in claims)
            claims = [*claims, *_storing_claims(limits, node, gemm, surroundings, least)]
        if node.op is CONV_INPUT_GRAD and gemm.type is FLOAT16:  # tuning files name these for transposed convolutions
            wide = replace(limits, precision=TF32.name)
            wider = gemm_claims(wide, _input_grad(wide, node, surroundings, None), registers)
            claims = [*claims, *tf32_alternatives(wide, node, wider)]
        winograd = winograd_claims(limits, node, gemm, quantization)
        if winograd and quantization and not prologue:  # the others leave it to a pass of its own
            apart = estimate(limits, quantization.node, 0.5)
            claims = [replace(claim, seconds=claim.seconds + apart) for claim in claims]
        return [*claims, *patch_claims(limits, node, gemm), *winograd]
