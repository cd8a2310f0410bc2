"""AMX's convolution, on the bf16 GEMM micro-kernel: in mixed precision, or in float32 as split bf16 products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ....graph import Node
from ....ops.primitives import CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from ....ops.window import Window, stacked
from ...implementation import BackendType, Claim, Layout, Refusal, Surroundings
from ...storage_types import BFLOAT16, StorageType
from ...view import View
from .. import native
from ..cost_model import SPLIT_PRODUCTS, CostModel, overlapped, round_up
from ..kernel import HostImplementation, Linker
from ..statistics import with_statistics
from .depth_first import depth_first_claims
from .depthwise import is_depthwise
from .lowering import (
    MIN_RESULTS,
    Algorithm,
    ConvShape,
    GemmAlgorithm,
    Prologue,
    conv_claim,
    has_few_results,
    has_one_row_step,
    phases,
    weight_grad_claim,
)
from .prologue import with_prologue

_TILE, _CHUNK = 16, 32  # rows and columns, and depth: bf16_tile in csrc/microkernels/gemm.h
_MAX_JOINED = 256  # elements of a kernel row
_MAX_SPLIT_GROUPS = 8  # each is a step of its own


@dataclass(frozen=True)
class Bf16(GemmAlgorithm):
    """The fields are as in csrc/amx/staging.h and conv.h."""

    name: ClassVar[str] = "bf16"
    parts: ClassVar[int] = 1
    takes_bf16: ClassVar[bool] = True
    adds_in_place: ClassVar[bool] = True
    prologue_pixels: ClassVar[int] = 16  # it takes the place of staging
    packed_type: ClassVar[StorageType] = BFLOAT16

    is_joined: bool = False
    per_sample: bool = False

    @property
    def input_layout(self) -> Layout:
        return Layout.ANY if self.is_joined else Layout.IMAGE

    def packing(self) -> Algorithm:
        return replace(self, per_sample=False)

    def packed_size(self, target: native.Target, shape: Sequence[int]) -> int:
        return native.bf16_weights_size(shape, self.is_joined)

    def pack(self, linker: Linker, weights: View, packed: View) -> native.Step:
        return native.pack_bf16_weights(linker.target, linker.view(weights), linker.view(packed), self.is_joined)

    def convolve(
        self,
        linker: Linker,
        conv: native.ConvDescriptor,
        packed: View | None,
        epilogue: native.Epilogue,
        prologue: Prologue = None,
    ) -> native.Step:
        weights = linker.optional(packed)
        return native.bf16_conv(linker.target, conv, weights, epilogue, prologue, self.is_joined, self.per_sample)

    def weight_grad(self, target: native.Target, conv: native.ConvDescriptor, result: native.View) -> native.Step:
        return native.bf16_weight_grad(target, conv, result, self.is_joined, False)


@dataclass(frozen=True)
class Split(Bf16):
    name: ClassVar[str] = "split bf16"
    parts: ClassVar[int] = 2
    takes_groups: ClassVar[bool] = False
    takes_bf16: ClassVar[bool] = False
    adds_in_place: ClassVar[bool] = False  # the guard may compute an output again

    @property
    def input_layout(self) -> Layout:
        return Layout.IMAGE

    def packed_size(self, target: native.Target, shape: Sequence[int]) -> int:
        return native.split_weights_size(shape, self.is_joined)

    def pack(self, linker: Linker, weights: View, packed: View) -> native.Step:
        return native.split_weights(linker.target, linker.view(weights), linker.view(packed), self.is_joined)

    def convolve(
        self,
        linker: Linker,
        conv: native.ConvDescriptor,
        packed: View | None,
        epilogue: native.Epilogue,
        prologue: Prologue = None,
    ) -> native.Step:
        return native.split_conv(linker.target, conv, linker.optional(packed), epilogue, prologue, self.is_joined)

    def weight_grad(self, target: native.Target, conv: native.ConvDescriptor, result: native.View) -> native.Step:
        return native.split_weight_grad(target, conv, result, self.is_joined)


def _suits_joining(window: Window, channels: int) -> bool:
    """Whether a kernel row as one tap fills the micro-kernel's depth much better than a tap for each pixel."""
    width = window.kernel[-1]
    is_dense = window.dilation[-1] == 1 and window.stride[-1] <= width and width * channels <= _MAX_JOINED
    return is_dense and round_up(width * channels, _CHUNK) <= 0.7 * width * round_up(channels, _CHUNK)


@dataclass(frozen=True)
class _Work:
    """The sizes of one forward convolution of one group, as it is staged."""

    algorithm: Bf16
    batch: int
    window: Window
    channels: int
    filters: int

    @property
    def depth(self) -> int:
        height, width = stacked(self.window.kernel)
        if self.algorithm.is_joined:
            return height * round_up(width * self.channels, _CHUNK)
        return height * width * round_up(self.channels, _CHUNK)

    @property
    def positions(self) -> int:
        """Each row and each sample has about half a kernel of padding, up to a quarter of its size."""
        window = self.window
        spans = (
            (kernel - 1) * dilation // stride // 2
            for kernel, dilation, stride in zip(window.kernel, window.dilation, window.stride, strict=True)
        )
        *_, down, across = (
            size + max(min(span, size // 4), 0) for size, span in zip(window.output, spans, strict=True)
        )
        samples = self.batch * math.prod(window.output[:-2])
        return round_up(((samples - 1) * down + window.output[-2]) * across, _TILE)

    @property
    def staged_vectors(self) -> float:
        """Taps of one plane in one phase of the stride share a subimage."""
        (height, width), (down, across) = self.window.kernel[-2:], self.window.stride[-2:]
        width = 1 if self.algorithm.is_joined else width
        subimages_per_tap = min(height, down) * min(width, across) / max(height * width, 1)
        return self.positions * subimages_per_tap * self.depth / _TILE

    def gemm_seconds(self, costs: CostModel) -> float:
        products = SPLIT_PRODUCTS if self.algorithm.parts > 1 else 1
        return costs.bf16_seconds(products * self.positions * self.depth * round_up(self.filters, _TILE))

    def forward_seconds(self, costs: CostModel, is_static: bool) -> float:
        parts, weights = self.algorithm.parts, self.depth * round_up(self.filters, _CHUNK)
        post_ops = costs.seconds(3 * self.positions * round_up(self.filters, _TILE) / _TILE)
        arithmetic = overlapped(self.gemm_seconds(costs), post_ops)
        staging = costs.seconds(parts * parts * self.staged_vectors)
        packing = 0 if is_static else costs.seconds((1.5 + 0.5 * parts) * weights)
        return overlapped(arithmetic, costs.memory_seconds(parts * weights / 2)) + staging + packing

    def weight_grad_seconds(self, costs: CostModel) -> float:
        parts, grads = self.algorithm.parts, self.positions * round_up(self.filters, _CHUNK) / _TILE
        packing = costs.seconds(parts * (3 * self.staged_vectors + 7 * grads) + self.depth * self.filters)
        return 1.1 * self.gemm_seconds(costs) + packing


def algorithm_for(costs: CostModel) -> type[Bf16] | None:
    return Bf16 if costs.uses_bf16 else Split if costs.splits else None


def refusal_of_few_results(kind: type[Bf16], node: Node) -> Refusal | None:
    if kind is Split and has_few_results(node):
        return Refusal(f"needs {MIN_RESULTS} results or more in float32, got shape {node.output.shape}")
    return None


def _charged(costs: CostModel, algorithm: Bf16, seconds: float, steps: int = 1) -> float:
    """Splitting rounds more than a direct sum, so it is charged enough to be chosen only where it clearly gains."""
    return 1.15 * seconds + costs.seconds(steps * 50_000) if isinstance(algorithm, Split) else seconds + steps * 1e-6


def gemm_seconds(
    costs: CostModel, algorithm: Bf16, batch: int, rows: int, depth: int, columns: int, is_static: bool
) -> float:
    work = _Work(algorithm, 1, Window((1, rows), (1, rows), (1, 1)), depth, columns)
    return _charged(costs, algorithm, batch * work.forward_seconds(costs, is_static))


def _claim(costs: CostModel, kind: type[Bf16], node: Node, surroundings: Surroundings) -> tuple[Bf16, Claim]:
    shape = ConvShape.of(node)
    channels, filters = shape.in_channels // shape.groups, shape.out_channels // shape.groups
    steps = 1 if kind.takes_groups else shape.groups
    if node.op is CONV_WEIGHT_GRAD:
        algorithm = kind(_suits_joining(shape.window, channels))
        work = _Work(algorithm, shape.batch, shape.window, channels, filters)
        seconds = _charged(costs, algorithm, shape.groups * work.weight_grad_seconds(costs), steps)
        return algorithm, weight_grad_claim(kind.name, seconds, costs, algorithm, node, algorithm.weight_grad)
    if node.op is CONV_INPUT_GRAD:
        channels, filters = filters, channels
    windows = [phase.window for phase in phases(node)]
    algorithm = kind(all(_suits_joining(window, channels) for window in windows))
    is_static = surroundings.is_static(node.inputs[1])
    works = (_Work(algorithm, shape.batch, window, channels, filters) for window in windows)
    seconds = shape.groups * sum(work.forward_seconds(costs, is_static) for work in works)
    seconds = _charged(costs, algorithm, seconds, len(windows) * steps)
    return algorithm, conv_claim(kind.name, seconds, costs, algorithm, node, surroundings.epilogue(node))


class Conv2dAmxOp(HostImplementation):
    backend = BackendType.AMX

    def claims(self, node: Node, surroundings: Surroundings) -> list[Claim] | Refusal:
        costs, shape, kind = self.costs, ConvShape.of(node), algorithm_for(self.costs)
        if kind is None:
            return []
        if is_depthwise(shape):
            return Refusal("needs groups of more than one channel")
        if kind is Split and shape.groups > _MAX_SPLIT_GROUPS:
            return Refusal(f"needs up to {_MAX_SPLIT_GROUPS} groups in float32, got {shape.groups}")
        if refusal := refusal_of_few_results(kind, node):
            return refusal
        algorithm, claim = _claim(costs, kind, node, surroundings)
        claim = with_prologue(replace(claim, rounds_more=kind is Split), costs, algorithm, node, surroundings)
        stays_cached = 2 * algorithm.parts * shape.weights <= costs.cache_bytes // 2  # each band reads them all
        if not stays_cached or (not algorithm.takes_groups and shape.groups > 1):
            return [claim]

        def claim_gemm(last: Node) -> Claim:
            return _claim(costs, kind, last, surroundings)[1]

        suits = has_one_row_step(costs, node, 2 * algorithm.parts)
        alone = with_statistics(claim, costs, node, surroundings) if suits else claim
        return [alone, *depth_first_claims(claim, costs, node, surroundings, claim_gemm)]
