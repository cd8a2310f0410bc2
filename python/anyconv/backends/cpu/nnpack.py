"""NNPACK's convolution: Winograd F(2,3), F(4,3) and F(6,3), in all three passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ... import _native
from ...graph import Node
from ...ops.primitives import CONV_INPUT_GRAD, CONV_WEIGHT_GRAD
from ..implementation import BackendType, Claim, Refusal, Surroundings
from ..view import View
from .correlation import Algorithm, Geometry, correlation_claim, weight_grad_claim, without_axis
from .kernel import HostImplementation, Linker
from .machine import Machine

TILES = (2, 4, 6)


@dataclass(frozen=True)
class Winograd(Algorithm):
    """The fields are those of Blocking in csrc/nnpack/nnpack.h."""

    tile: int
    tiles: int = 0
    shared: bool = False

    def packing(self) -> Algorithm:
        return Winograd(self.tile)

    def packed_size(self, target: _native.Target, shape: Sequence[int]) -> int:
        return _native.winograd_weights_size(target, shape[1], shape[2], self.tile)

    def pack(self, linker: Linker, weights: View, packed: View) -> _native.Step:
        return _native.transform_weights(
            linker.target, linker.view(without_axis(weights, 0)), self.tile, linker.view(packed)
        )

    def convolve(
        self, linker: Linker, conv: _native.Sliding, packed: View | None, epilogue: _native.Epilogue
    ) -> _native.Step:
        assert packed is not None
        blocking = _native.Blocking(self.tile, self.tiles, self.shared)
        return _native.winograd_conv(linker.target, conv, linker.view(packed), epilogue, blocking)


class _Work:
    """What one pass costs with one size of tile."""

    def __init__(self, machine: Machine, node: Node, tile: int) -> None:
        shape = Geometry.of(node)
        size, inputs, outputs = shape.window.output, shape.in_channels, shape.out_channels
        if node.op is CONV_INPUT_GRAD:
            size, inputs, outputs = shape.window.input, outputs, inputs
        self.machine, self.tile = machine, tile
        self.tiles = shape.batch * math.ceil(size[0] / tile) * math.ceil(size[1] / tile)
        self.positions = (tile + 2) ** 2
        self.channels = machine.whole_vectors(inputs) + machine.whole_vectors(outputs)
        self.widest = max(inputs, outputs)
        self.weights = self.positions * inputs * machine.whole_vectors(outputs)
        self.weight_transform = machine.cycles(0.7 * self.weights)

    def _transforms(self, cycles_per_vector: float) -> float:
        vectors = self.channels / self.machine.lanes
        return self.machine.cycles(self.tiles * self.positions * (cycles_per_vector * vectors + 4))

    def _products(self, block: float) -> float:
        """Every block of tiles reads all the weights: the first from memory, the others from the last cache."""
        machine, blocks = self.machine, self.tiles / block
        arithmetic = machine.multiplying(max(block, 4) * self.weights) * 1.05
        from_memory = max(arithmetic, machine.streaming(self.weights))
        from_cache = max(arithmetic, machine.cycles(self.weights / 3))
        return from_memory + (blocks - 1) * (from_cache if self.weights < 2**21 else from_memory)

    def private(self) -> tuple[Winograd, float]:
        fitting = self.machine.cache_bytes * 3 // 4 // (4 * self.positions * self.channels)
        tiles = min(max(fitting // 6 * 6, 12), 96)
        blocks = math.ceil(self.tiles / tiles / self.machine.threads) * self.machine.threads
        idle = blocks / min(blocks, self.tiles)
        seconds = self._transforms(3 if fitting >= 12 else 4.5) + self._products(max(self.tiles / blocks, 1))
        return Winograd(self.tile, tiles, shared=False), seconds * idle

    def shared(self) -> tuple[Winograd, float]:
        tiles = max(
            48, min(self.machine.cache_bytes // 2 // (4 * self.widest), 2**21 // (self.positions * self.channels))
        )
        blocks = math.ceil(self.tiles / tiles)
        barriers = 3e-6 * blocks if self.machine.threads > 1 else 0
        return Winograd(self.tile, tiles, shared=True), self._transforms(6) + self._products(
            self.tiles / blocks
        ) + barriers

    def weight_grad(self) -> float:
        return self._transforms(6) + 1.1 * self.machine.multiplying(self.tiles * self.weights) + self.weight_transform


class Conv2dNNPackOp(HostImplementation):
    backend = BackendType.NNPACK

    def claims(self, node: Node, surroundings: Surroundings) -> list[Claim] | Refusal:
        window, groups = node.attrs["window"], node.attrs["groups"]
        for needed, wanted, found in (
            ("a 3x3 kernel", (3, 3), window.kernel),
            ("stride 1", (1, 1), window.stride),
            ("dilation 1", (1, 1), window.dilation),
            ("one group", 1, groups),
        ):
            if found != wanted:
                return Refusal(f"needs {needed}, got {found}")

        works = [_Work(self.machine, node, tile) for tile in TILES]
        if node.op is CONV_WEIGHT_GRAD:
            step = _native.winograd_weight_grad
            return [weight_grad_claim(_name(work.tile), work.weight_grad(), node, step, work.tile) for work in works]

        follower, static = surroundings.epilogue(node), surroundings.is_static(node.inputs[1])
        claims = []
        for work in works:
            for algorithm, seconds in (work.private(), work.shared()):
                name = _name(work.tile) + " shared" * algorithm.shared
                total = seconds + (0 if static else work.weight_transform)
                claims.append(correlation_claim(name, total, self.machine, algorithm, node, follower))
        return claims


def _name(tile: int) -> str:
    return f"winograd F({tile},3)"
