"""NNPACK's convolution: Winograd for 3x3 kernels and the FFT for larger ones, in all three passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

from ....graph import Node
from ....ops.primitives import CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from ....system.forking import cached_property
from ...implementation import BackendType, Claim, Refusal, Surroundings
from ...view import View
from .. import native
from ..cost_model import CostModel, overlapped
from ..kernel import HostImplementation, Linker
from .lowering import Algorithm, ConvShape, conv_claim, has_few_results, weight_grad_claim, without_axis


class Scheme(NamedTuple):
    """One transform: `tile` is its name in csrc/nnpack/nnpack.h, and the costs are measured."""

    name: str
    tile: int
    side: int  # of the input that a tile reads
    positions: int
    transform_cycles: float  # per position and vector of an image
    weight_cycles: float  # per transformed weight
    private_tiles: int  # the fewest in a block: with fewer, reading the weights costs more than spilling from L2
    shared_tiles: int


WINOGRAD = [
    Scheme(f"winograd F({m},3)", m, m + 2, (m + 2) ** 2, cycles, 0.7, 36, 64)
    for m, cycles in [(2, 5.5), (4, 5.5), (6, 8)]
]
FFT = [
    Scheme(f"fft {n}x{n}", n, n, 3 * n * n // 2 - 2, cycles, 2.5, 18, 36) for n, cycles in [(8, 10), (16, 12), (32, 21)]
]

_MAX_WEIGHTS = 32 << 20  # floats: a larger tile is not worth more memory than this
_MAX_GROUPS, _MIN_GROUP_CHANNELS = 8, 16  # each group is a step of its own


@dataclass(frozen=True)
class Tiled(Algorithm):
    """The last three fields are those of Blocking in csrc/nnpack/nnpack.h."""

    takes_groups: ClassVar[bool] = False

    planes: int  # of the kernel
    tile: int
    tiles: int = 0
    shared: bool = False

    def packing(self) -> Algorithm:
        return Tiled(self.planes, self.tile)

    def packed_size(self, target: native.Target, shape: Sequence[int]) -> int:
        return native.transformed_weights_size(target, shape[1], shape[2], self.planes, self.tile)

    def pack(self, linker: Linker, weights: View, packed: View) -> native.Step:
        return native.transform_weights(
            linker.target, linker.view(without_axis(weights, 0)), self.planes, self.tile, linker.view(packed)
        )

    def convolve(
        self, linker: Linker, conv: native.ConvDescriptor, packed: View | None, epilogue: native.Epilogue
    ) -> native.Step:
        assert packed is not None
        blocking = native.Blocking(self.tile, self.tiles, self.shared)
        return native.tiled_conv(linker.target, conv, linker.view(packed), epilogue, blocking)


class _Work:
    """What one pass of one group costs with one scheme."""

    def __init__(self, costs: CostModel, shape: ConvShape, is_input_grad: bool, scheme: Scheme) -> None:
        size, inputs, outputs = shape.window.output, shape.in_channels, shape.out_channels
        if is_input_grad:
            size, inputs, outputs = shape.window.input, outputs, inputs
        inputs, outputs = inputs // shape.groups, outputs // shape.groups
        self.costs, self.scheme, self.positions = costs, scheme, scheme.positions
        down, across = (math.ceil(size[axis] / (scheme.side - shape.window.kernel[axis] + 1)) for axis in (-2, -1))
        self.tiles, self.planes = (
            shape.batch * math.prod(size[:-2]) * down * across,
            math.prod(shape.window.kernel[:-2]),
        )
        self.channels = costs.whole_vectors(inputs) + costs.whole_vectors(outputs)
        inputs *= self.planes
        self.widest = max(inputs, outputs)
        self.weights = self.positions * inputs * costs.whole_vectors(outputs)
        self.multiply_adds = self.weights * (1 + 10 / inputs)  # per tile; storing a sum costs about ten steps of depth
        self.weight_transform = costs.vector_seconds(scheme.weight_cycles * self.weights)

    def _transforms(self, handover: float = 0) -> float:
        """Shared stages hand their results from core to core, which costs `handover` cycles for each vector."""
        cycles_per_vector = self.scheme.transform_cycles + handover * (self.costs.threads > 1)
        vectors = self.channels / self.costs.lanes
        return self.costs.vector_seconds(self.tiles * self.positions * (cycles_per_vector * vectors + 4))

    def _gemms(self, block: float) -> float:
        """Every block of tiles reads all the weights: the first from memory, the others from the last cache."""
        costs, blocks = self.costs, self.tiles / block
        arithmetic = costs.gemm_seconds(max(block, 4) * self.multiply_adds)
        from_memory = overlapped(arithmetic, costs.memory_seconds(self.weights))
        from_cache = overlapped(arithmetic, costs.cache_seconds(self.weights))
        return from_memory + (blocks - 1) * (from_cache if self.weights < self.costs.cached_floats else from_memory)

    @cached_property
    def private(self) -> tuple[Tiled, float]:
        mr = self.costs.gemm.mr
        fitting = self.costs.cache_bytes * 3 // 4 // (4 * self.positions * self.channels)
        tiles = min(max(fitting // mr * mr, self.scheme.private_tiles), 96)
        blocks = math.ceil(self.tiles / tiles / self.costs.threads) * self.costs.threads
        idle = blocks / min(blocks, self.tiles)
        seconds = self._transforms() + self._gemms(max(self.tiles / blocks, 1))
        return Tiled(self.planes, self.scheme.tile, tiles, shared=False), seconds * idle

    @cached_property
    def shared(self) -> tuple[Tiled, float]:
        fitting = self.costs.cache_bytes // 2 // (4 * self.widest)
        tiles = max(
            self.scheme.shared_tiles, min(fitting, self.costs.cached_floats // (self.positions * self.channels))
        )
        blocks = math.ceil(self.tiles / tiles)
        barriers = 3e-6 * blocks if self.costs.threads > 1 else 0
        seconds = self._transforms(handover=12) + self._gemms(self.tiles / blocks) + barriers
        return Tiled(self.planes, self.scheme.tile, tiles, shared=True), seconds

    def weight_grad(self) -> float:
        sums = 2 * self.costs.memory_seconds(self.weights) if self.weights > self.costs.cached_floats else 0
        gemms = 1.1 * self.costs.gemm_seconds(self.tiles * self.weights)
        return self._transforms(handover=2) + gemms + sums + self.weight_transform


_work = lru_cache(64)(_Work)  # a network's blocks repeat


class Conv2dNNPackOp(HostImplementation):
    backend = BackendType.NNPACK

    def claims(self, node: Node, surroundings: Surroundings) -> list[Claim] | Refusal:
        window, groups = node.attrs["window"], node.attrs["groups"]
        for name, found in (("stride", window.stride), ("dilation", window.dilation)):
            if max(found) > 1:
                return Refusal(f"needs {name} 1, got {found}")
        shape = ConvShape.of(node)
        if groups > 1 and (
            groups > _MAX_GROUPS or min(shape.in_channels, shape.out_channels) < groups * _MIN_GROUP_CHANNELS
        ):
            return Refusal(
                f"needs one group, or up to {_MAX_GROUPS} of {_MIN_GROUP_CHANNELS} channels or more, got {groups}"
            )
        plane = window.kernel[-2:]
        winograd = WINOGRAD[:1] if has_few_results(node) else WINOGRAD  # the smallest rounds least
        schemes = winograd if plane == (3, 3) else [scheme for scheme in FFT if 3 < max(plane) <= scheme.side]
        if not schemes or window.taps > FFT[-1].side ** 2:
            return Refusal(f"needs a 3x3 kernel, or one whose longer side is 4 to {FFT[-1].side}, got {window.kernel}")

        works = [_work(self.costs, shape, node.op is CONV_INPUT_GRAD, scheme) for scheme in schemes]
        works[1:] = [work for work in works[1:] if work.scheme in WINOGRAD or groups * work.weights <= _MAX_WEIGHTS]
        conversions, claims = self.costs.conversion_seconds(shape.elements), []
        if node.op is CONV_WEIGHT_GRAD:
            for work in works:
                (name, tile, *_), total = work.scheme, groups * work.weight_grad() + conversions
                claims.append(
                    weight_grad_claim(
                        name, total, self.costs, Tiled(work.planes, tile), node, native.tiled_weight_grad, tile
                    )
                )
            return claims

        follower, static = surroundings.epilogue(node), surroundings.is_static(node.inputs[1])
        for work in works:
            for algorithm, seconds in (work.private, work.shared):
                name = work.scheme.name + " shared" * algorithm.shared
                total = groups * (seconds + (0 if static else work.weight_transform)) + conversions
                claims.append(conv_claim(name, total, self.costs, algorithm, node, follower))
        return claims
