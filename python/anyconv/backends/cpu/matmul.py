"""Matmul. With static weights, or in bf16, it is a 1x1 convolution and shares its kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ...graph import Node
from ..implementation import BackendType, Builder, Claim, Layout, Refusal, Surroundings
from ..precisions import MIN_ROUNDED_DEPTH
from ..view import View
from . import native
from .conv import amx
from .conv.avx import MAX_DOT_PIXELS, pointwise_window, prepare_dot
from .conv.direct import Direct, Paired, direct_seconds, paired_seconds
from .conv.lowering import Algorithm, WeightSlice, convolution_kernel, prepare_weight_grad, without_axis
from .cost_model import CostModel
from .elementwise import prepare_copy
from .epilogue import split_epilogue
from .kernel import HostImplementation, Kernel, Linker


def _prepare(linker: Linker, step: Callable[..., native.Step], *views: View) -> native.Step:
    return step(linker.target, native.MatmulDescriptor(*map(linker.view, views)))


def _emit(step: Callable[..., native.Step], node: Node, builder: Builder) -> None:
    reads = [builder.read(edge) for edge in node.inputs]
    builder.add(Kernel(_prepare, (step,)), reads, [builder.write(node.output, Layout.DENSE)])


def _as_image(matrix: View) -> View:
    """(batch, rows, columns) as one row of pixels for each sample, with the columns as channels."""
    (batch, rows, columns), strides = matrix.shape, matrix.strides
    return matrix._replace(shape=(batch, columns, 1, rows), strides=(strides[0], strides[2], 0, strides[1]))


def _as_filters(matrix: View) -> View:
    """(batch, depth, columns) as the weights of a 1x1 convolution, with a group for each sample."""
    (batch, depth, columns), strides = matrix.shape, matrix.strides
    return matrix._replace(shape=(batch, columns, depth, 1, 1), strides=(strides[0], strides[2], strides[1], 0, 0))


def _has_contiguous(matrix: View, axis: int) -> bool:
    return matrix.shape[axis] == 1 or matrix.strides[axis] == 1


def _emit_conv(costs: CostModel, algorithm: Algorithm, node: Node, follower: Node | None, builder: Builder) -> None:
    left, right = node.inputs
    x = builder.read(left)
    x = _as_image(x if _has_contiguous(x, 2) else builder.read(left, Layout.DENSE))
    everything = WeightSlice(x.shape[0], range(1), range(1))
    weights = algorithm.add_packing(builder, costs.target, everything, _as_filters(builder.read(right)))
    epilogue = split_epilogue(node, follower, 2)
    vectors, matrices, y, _ = epilogue.place(builder, Layout.DENSE)
    kernel = convolution_kernel(algorithm, pointwise_window(x), 1, epilogue.form)
    builder.add(kernel, [x, weights, *vectors, *map(_as_image, matrices)], [_as_image(y)])


def _emit_dot(node: Node, follower: Node | None, builder: Builder) -> None:
    x = _as_image(builder.read(node.inputs[0], Layout.DENSE))
    weights = without_axis(_as_filters(builder.read(node.inputs[1])), 0)
    if not _has_contiguous(weights, 1):
        source, weights = weights, builder.scratch(weights.shape)
        builder.add(Kernel(prepare_copy), [source], [weights], "pack")
    epilogue = split_epilogue(node, follower, 2)
    vectors, matrices, y, _ = epilogue.place(builder, Layout.DENSE)
    builder.add(
        Kernel(prepare_dot, (epilogue.form,)), [x, weights, *vectors, *map(_as_image, matrices)], [_as_image(y)]
    )


def _emit_bf16(costs: CostModel, algorithm: amx.Bf16, node: Node, follower: Node | None, builder: Builder) -> None:
    """Where both operands are contiguous across the depth, it is the weight gradient of a 1x1 convolution."""
    left, right = map(builder.read, node.inputs)
    is_transposed = _has_contiguous(left, 1) and _has_contiguous(right, 2) and not _has_contiguous(left, 2)
    if follower is not None or algorithm.per_sample or not is_transposed:
        _emit_conv(costs, algorithm, node, follower, builder)
        return
    x, y_grad = _as_image(right), _as_image(left.permuted((0, 2, 1)))
    result = builder.write(node.output, Layout.DENSE, exact=True)
    weights = without_axis(_as_filters(result.permuted((0, 2, 1))), 0)
    builder.add(
        Kernel(prepare_weight_grad, (algorithm.weight_grad, pointwise_window(x), 1, ())), [x, y_grad], [weights]
    )


class MatmulTinyOp(HostImplementation):
    backend = BackendType.TINYCNN

    def claims(self, node: Node, surroundings: Surroundings) -> list[Claim]:
        cycles = 16 * math.prod(node.output.shape) * (node.inputs[0].shape[2] + 8)
        return [Claim("loops", self.costs.seconds(cycles), partial(_emit, native.tiny_matmul, node))]


class MatmulAvxOp(HostImplementation):
    backend = BackendType.AVX

    def claims(self, node: Node, surroundings: Surroundings) -> list[Claim]:
        costs = self.costs
        (batch, rows, depth), columns = node.inputs[0].shape, node.output.shape[2]
        conversions = costs.conversion_seconds(batch * rows * (depth + columns))
        gemm = direct_seconds(costs, rows, depth, columns, batch)
        packing = costs.seconds(batch * depth * (rows + columns) / 2)
        claims = [Claim("blocked", 1.05 * gemm + packing + conversions, partial(_emit, native.matmul, node))]
        if batch == 1 and surroundings.is_static(node.inputs[1]):
            follower = surroundings.epilogue(node)
            gemms = ("gemm", Direct(), gemm), ("paired gemm", Paired(), paired_seconds(costs, rows, depth, columns))
            claims += [
                Claim(name, seconds + conversions, partial(_emit_conv, costs, algorithm, node, follower), follower)
                for name, algorithm, seconds in gemms
                if seconds is not None
            ]
            if rows <= MAX_DOT_PIXELS:
                seconds = 0.9 * costs.memory_seconds(depth * columns)
                claims.append(Claim("dot", seconds, partial(_emit_dot, node, follower), follower))
        return claims


class MatmulAmxOp(HostImplementation):
    backend = BackendType.AMX

    def claims(self, node: Node, surroundings: Surroundings) -> list[Claim] | Refusal:
        costs, kind = self.costs, amx.algorithm_for(self.costs)
        (batch, rows, depth), columns = node.inputs[0].shape, node.output.shape[2]
        if kind is None:
            return []
        if depth < MIN_ROUNDED_DEPTH:
            return Refusal(f"needs a depth of {MIN_ROUNDED_DEPTH} or more, got {depth}")
        if kind is amx.Split and batch > 1:
            return Refusal("needs one matrix on the right in float32")
        if refusal := amx.refusal_of_few_results(kind, node):
            return refusal
        algorithm, is_static = kind(per_sample=batch > 1), surroundings.is_static(node.inputs[1])
        follower = surroundings.epilogue(node) if is_static else None
        seconds = amx.gemm_seconds(costs, algorithm, batch, rows, depth, columns, is_static)
        emit = partial(_emit_bf16, costs, algorithm, node, follower)
        return [Claim(kind.name, seconds, emit, follower, types=costs.types, rounds_more=kind is amx.Split)]
