"""The host's side of the differential run."""

import functools

from anyconv.backends.cpu import instruction_sets
from anyconv.backends.cpu.engine import HostEngine
from backends.cpu import rig
from differential.problems import random_problems

_engine = functools.cache(HostEngine)

_TILED = [*(f"winograd F({m},3)" for m in (2, 4, 6)), *(f"fft {n}x{n}" for n in (8, 16, 32))]
_EVERY_PASS = ["tinycnn im2col", "avx direct", "avx gemm", "avx depthwise", *(f"nnpack {name}" for name in _TILED)]
_IMAGE_PASSES = [*_EVERY_PASS, "avx narrow groups", "avx columns", *(f"nnpack {name} shared" for name in _TILED)]
_POOLS = ("max_pool", "max_pool_grad", "avg_pool", "avg_pool_grad")

FULL = {"kernels": 20_000, "graphs": 2_000, "gradients": 1_000}
# What a full run must have met on every engine.
REQUIRED = {
    "kernels": [
        "conv avx dot",
        *(f"{op} {name}" for op in ("conv", "conv_input_grad") for name in _IMAGE_PASSES),
        *(f"conv_weight_grad {name}" for name in _EVERY_PASS),
        *(f"{op} {name}" for op in _POOLS for name in ("tinycnn loops", "avx vector")),
    ],
    "graphs": [
        "conv avx gemm with a prologue",
        *(f"conv avx {first} + {rest}" for first in ("gemm", "direct") for rest in ("pool", "depthwise")),
        *(f"conv avx gemm + {second} + gemm" for second in ("pool", "depthwise")),
    ],
}


problems = random_problems


def engines(rng, only_float32=False):
    """By name. A cache far smaller than any real one makes small images take the paths of large ones."""
    return {
        isa: _engine(isa, int(rng.integers(1, 8)), [None, 2 << 10, 16 << 10, 128 << 10][rng.integers(4)])
        for isa in instruction_sets()
    }


def claims(engine, problem):
    """(backend, claim) for every way to compute the problem."""
    return rig.claims(engine, problem.node, problem.follower)


def compute(engine, problem, claim):
    outputs = (claim.epilogue or problem.node).outputs
    return rig.run_claim(engine, claim, problem.arrays, outputs, problem.gap)[0]


def tolerance(engine):
    """For a graph, as a share of an output's largest magnitude."""
    return 1e-4
