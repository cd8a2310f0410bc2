"""MATMUL as a strided batched GEMM, which reads its operands with whatever strides they have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....graph import Node
from ....ops.primitives import MATMUL
from ... import BackendType, Builder, Claim, Refusal, Surroundings, View
from ...precisions import MIN_ROUNDED_DEPTH
from ...storage_types import FLOAT32, StorageType, is_reduced
from ..implementation import OpenCLOp
from ..runtime.limits import Limits
from ..runtime.source import integers
from .epilogue import Epilogue
from .gemm import Gemm, Operand, Operands, Sizes, fetch_width, gemm_claims, tf32_alternatives
from .packing import packed
from .prologue import Prologue, float32_loop_quantizes


class Strides(NamedTuple):
    batch: int
    line: int
    depth: int


def _operand(view: View, strides: Strides, count: int, lines: int, depth: int) -> Operand:
    along_depth = depth > 1 and (lines == 1 or strides.depth <= strides.line)
    inner, outer = ((depth, strides.depth), (lines, strides.line))[:: 1 if along_depth else -1]
    steps = [stride for size, stride in (outer, (count, strides.batch)) if size > 1]
    return Operand(view, fetch_width(view, inner[0], *steps) if inner[1] == 1 else 1, along_depth)


def matrices(sizes: Sizes, a: View, a_strides: Strides, b: View, b_strides: Strides, side_by_side: bool) -> Operands:
    """The problem of matrices.cl. Results lie side by side, as groups of channels do, or one below another."""
    steps = (0, sizes.columns) if side_by_side else (sizes.rows, 0)
    return Operands(
        ("libdnn/matrices.cl",),
        {},
        integers(sizes.depth, a_strides, b_strides, steps),
        _operand(a, a_strides, sizes.batch, sizes.rows, sizes.depth),
        _operand(b, b_strides, sizes.batch, sizes.columns, sizes.depth),
    )


def _operand_type(limits: Limits, sizes: Sizes) -> StorageType:
    """Each operand needs one axis that vectors can run along."""
    axes = (sizes.rows, sizes.columns) if sizes.depth % 4 else (sizes.depth,)
    return limits.operand_type(MATMUL, *axes) if sizes.depth >= MIN_ROUNDED_DEPTH else FLOAT32


def _in_vectors(builder: Builder, view: View, type: StorageType, is_static: bool) -> View:
    """A (batch, lines, depth) view in a 16-bit type, copied unless it can be read in vectors as it is.

    A copy keeps the inner axis if it can, so that it coalesces. Weights go along the depth, which ldmatrix needs.
    """
    count, lines, depth = view.shape
    operand = _operand(view, Strides(*view.strides), *view.shape)
    if view.type is type and operand.width > 1:
        return view
    source = view._replace(shape=(count if view.strides[0] else 1, lines, depth))
    # As an image, whose channels are the copy's inner axis.
    axes = (0, 2, 1) if depth % 4 == 0 and (operand.along_depth or is_static or lines % 4) else (0, 1, 2)
    source = source.permuted(axes)
    image = packed(builder, source._replace(shape=(*source.shape, 1), strides=(*source.strides, 0)), type)
    copy = image.permuted(axes)
    return copy._replace(shape=view.shape, strides=(copy.strides[0] if view.strides[0] else 0, *copy.strides[1:]))


def _claims(
    limits: Limits, node: Node, surroundings: Surroundings, sizes: Sizes, type: StorageType
) -> Sequence[Claim] | Refusal:
    is_static = [surroundings.is_static(edge) for edge in node.inputs]
    may_lead = sizes.depth % 4 == 0 and float32_loop_quantizes(limits, sizes.batch * sizes.rows, sizes.columns)
    prologue = Prologue.quantization(limits, node, surroundings) if may_lead else None

    def read(builder: Builder) -> Operands:
        a, fused = prologue.read_matrices(builder, limits) if prologue else (builder.read(node.inputs[0]), None)
        b = builder.read(node.inputs[1]).permuted((0, 2, 1))
        if is_reduced(type):
            a = _in_vectors(builder, a, type, is_static[0])
            b = _in_vectors(builder, b, type, is_static[1])
        return matrices(sizes, a, Strides(*a.strides), b, Strides(*b.strides), False)._replace(prologue=fused)

    gemm = Gemm(sizes, read, Epilogue.after(node, surroundings), type=type, prologue=prologue).ranged(
        node, surroundings
    )
    return gemm_claims(limits, gemm.followed(node, surroundings) if is_reduced(type) else gemm)


class MatmulLibDNNOp(OpenCLOp):
    backend = BackendType.LIBDNN

    def offers(self, node: Node, surroundings: Surroundings) -> Sequence[Claim] | Refusal:
        limits, (count, rows, columns) = self.limits.for_operands_of(node), node.output.shape
        sizes = Sizes(count, rows, columns, node.inputs[0].shape[2])
        type = _operand_type(limits, sizes)
        claims = _claims(limits, node, surroundings, sizes, type)
        if isinstance(claims, Refusal) or not (is_reduced(type) and limits.tensor_cores_of(type)):
            return claims
        return [*claims, *tf32_alternatives(limits, node, _claims(limits, node, surroundings, sizes, FLOAT32))]
