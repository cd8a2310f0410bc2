"""Direct convolution in float32, with its weight packing and its cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...implementation import Layout
from ...view import View
from .. import native
from ..cost_model import CostModel, overlapped
from ..kernel import Linker
from .lowering import Algorithm, GemmAlgorithm, Prologue


@dataclass(frozen=True)
class Direct(GemmAlgorithm):
    adds_in_place: ClassVar[bool] = True

    def packed_size(self, target: native.Target, shape: Sequence[int]) -> int:
        return native.direct_weights_size(target, shape[0] * shape[1], shape[2], shape[3] * shape[4], shape[0])

    def pack(self, linker: Linker, weights: View, packed: View) -> native.Step:
        return native.pack_direct_weights(linker.target, linker.view(weights), linker.view(packed))

    def convolve(
        self,
        linker: Linker,
        conv: native.ConvDescriptor,
        packed: View | None,
        epilogue: native.Epilogue,
        prologue: Prologue = None,
    ) -> native.Step:
        return native.direct_conv(linker.target, conv, linker.optional(packed), epilogue, prologue)


@dataclass(frozen=True)
class Padded(Direct):
    """For few input channels. It copies pieces of the input with their padding, and so reads any layout."""

    @property
    def input_layout(self) -> Layout:
        return Layout.ANY

    def packing(self) -> Algorithm:
        return Direct()

    def convolve(
        self,
        linker: Linker,
        conv: native.ConvDescriptor,
        packed: View | None,
        epilogue: native.Epilogue,
        prologue: Prologue = None,
    ) -> native.Step:
        assert packed is not None and prologue is None
        return native.padded_conv(linker.target, conv, linker.view(packed), epilogue)


@dataclass(frozen=True)
class Paired(GemmAlgorithm):
    """Winograd's inner product, for one group and one tap. It trades a third of the FMAs for additions."""

    adds_in_place: ClassVar[bool] = True

    def packed_size(self, target: native.Target, shape: Sequence[int]) -> int:
        return native.paired_weights_size(target, shape[1], shape[2])

    def pack(self, linker: Linker, weights: View, packed: View) -> native.Step:
        return native.pack_paired_weights(linker.target, linker.view(weights), linker.view(packed))

    def convolve(
        self,
        linker: Linker,
        conv: native.ConvDescriptor,
        packed: View | None,
        epilogue: native.Epilogue,
        prologue: Prologue = None,
    ) -> native.Step:
        assert packed is not None
        return native.paired_conv(linker.target, conv, linker.view(packed), epilogue, prologue)


def paired_seconds(costs: CostModel, pixels: int, depth: int, columns: int) -> float | None:
    """None if it cannot run. Threads that have few pixels share them, and each stages them."""
    paired = depth - depth % (3 * costs.lanes)
    if not (paired and costs.gemm.has_paired):
        return None
    steps = paired / costs.core.paired_speed_up(costs.gemm) + depth - paired + 8
    repeats = min(math.ceil(costs.threads / max(pixels // 40, 1)), math.ceil(columns / costs.gemm.nr))
    staging = costs.vector_seconds(repeats * pixels * (10 + 5 * depth / costs.lanes))
    return direct_seconds(costs, pixels, depth, columns, steps=steps) + staging + 1e-6


def direct_seconds(
    costs: CostModel, pixels: int, depth: int, columns: int, groups: int = 1, *, steps: float = 0
) -> float:
    """For each group, [pixels x depth] times packed [depth x columns]. The weights arrive while the kernel computes.

    `steps` is the depth in FMAs, if that differs.
    """
    weights = groups * depth * costs.whole_vectors(columns)
    post_ops = costs.vector_seconds(pixels * groups * costs.whole_vectors(columns) / costs.lanes)
    stalls = 1.5 if columns <= costs.lanes else 1  # a tile of one vector has too few sums to hide their latency
    arithmetic = costs.gemm_seconds(stalls * max(pixels, 4) * groups * (steps or depth) * costs.whole_vectors(columns))
    return overlapped(arithmetic, costs.memory_seconds(weights)) + post_ops
