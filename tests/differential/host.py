"""The host's side of the differential run."""

import functools
import itertools

from anyconv.backends.cpu import int8, native
from anyconv.backends.cpu.engine import HostEngine
from anyconv.ops.primitives.attention import ATTENTIONS
from backends.cpu import rig
from differential.problems import random_problems
from placements import BF16_SETS, FLOAT32_SETS, SPLIT_SETS

_engine = functools.cache(HostEngine)

_TILED = [*(f"winograd F({m},3)" for m in (2, 4, 6)), *(f"fft {n}x{n}" for n in (8, 16, 32))]
_EVERY_PASS = ["tinycnn im2col", "avx direct", "avx gemm", "avx depthwise", *(f"nnpack {name}" for name in _TILED)]
_IMAGE_PASSES = [*_EVERY_PASS, "avx narrow groups", "avx columns", *(f"nnpack {name} shared" for name in _TILED)]
_CACHES = [None, 2 << 10, 16 << 10, 128 << 10]
_POOLS = ("max_pool", "max_pool_grad", "avg_pool", "avg_pool_grad")

FULL = {
    "kernels": 20_000,
    "attention": 1_000,
    "graphs": 2_000,
    "gradients": 1_000,
    "blocks": 1_000,
    "volumes": 1_000,
    "quantized": 1_000,
}
_FLOAT32 = {
    "kernels": [
        "conv avx dot",
        "conv avx paired gemm",
        *(f"{op} {name}" for op in ("conv", "conv_input_grad") for name in _IMAGE_PASSES),
        *(f"conv_weight_grad {name}" for name in _EVERY_PASS),
        *(f"{op} {name}" for op in _POOLS for name in ("tinycnn loops", "avx vector")),
    ],
    "graphs": [
        "conv avx gemm with a prologue",
        *(f"conv avx {first} + {rest}" for first in ("gemm", "direct") for rest in ("pool", "depthwise")),
        *(f"conv avx gemm + {second} + gemm" for second in ("pool", "depthwise")),
    ],
    "blocks": [
        f"{op} avx {name} with statistics"
        for op in ("conv", "conv_input_grad")
        for name in ("gemm", "direct", "depthwise")
    ],
}
_PASSES = ("conv", "conv_input_grad", "conv_weight_grad")
_SPLIT = {
    "kernels": [f"{op} amx split bf16" for op in _PASSES],
    "graphs": ["conv amx split bf16 with a prologue", "conv amx split bf16 + pool"],
    "blocks": ["conv amx split bf16 with statistics"],
}
_BF16 = {
    "kernels": [
        *(f"{op} {name} on bfloat16" for op in _PASSES for name in ("amx bf16", "avx depthwise")),
        *(f"{op} avx vector on bfloat16" for op in _POOLS),
    ],
    "graphs": [f"conv amx bf16 {rest} on bfloat16" for rest in ("with a prologue", "+ pool", "+ depthwise + bf16")],
}


def required(kind, engine):
    """What a full run must have met on the engine of this name."""
    if kind == "attention":
        return [
            f"{op} {backend} flash" for op in ATTENTIONS for backend in ("avx", "amx")[: 1 + ("bf16" in engine.split())]
        ]
    if kind == "quantized":
        is_widened = next(gemm.kr == 2 for gemm in native.int8_gemms() if gemm.name == engine)
        return [op.name for op in int8.PRIMITIVES] + ["int8_conv winograd"] * is_widened
    tables = [_BF16] if engine.endswith(" bf16") else [_FLOAT32, _SPLIT] if engine in SPLIT_SETS else [_FLOAT32]
    rows = [row for table in tables for row in table.get(kind, ())]
    return rows + [f"{row} in 3-D" for row in rows if kind == "kernels" and row != "conv avx dot"]


problems = random_problems


def engines(rng, only_float32=False):
    """By name. A cache far smaller than any real one makes small images take the paths of large ones."""
    kinds = {isa: (isa, False) for isa in FLOAT32_SETS}
    kinds |= {} if only_float32 else {f"{isa} bf16": (isa, True) for isa in BF16_SETS}
    return {
        name: _engine(isa, int(rng.integers(1, 8)), _CACHES[rng.integers(4)], allows_bf16=allows_bf16)
        for name, (isa, allows_bf16) in kinds.items()
    }


def quantized_engines(rng):
    """One for each int8 micro-kernel."""
    return {
        gemm.name: _engine(gemm.instruction_set.name, int(rng.integers(1, 8)), _CACHES[rng.integers(4)], int8_gemm=gemm)
        for gemm in native.int8_gemms()
    }


def claims(engine, problem):
    """(backend, claim) for every way to compute the problem. In bf16, only those that float32 lacks."""
    found = rig.claims(engine, problem.node, problem.follower)
    return [(backend, claim) for backend, claim in found if claim.types or not engine.costs.uses_bf16]


def compute(engine, problem, claim):
    """The edges that are bf16, where the claim takes it, are all of them or a few, by the problem's sizes."""
    outputs, size = (claim.epilogue or problem.node).outputs, problem.expected.size
    choices = itertools.cycle([size % 3 or (size // 3) >> bit & 1 for bit in range(4)])
    is_bf16 = functools.cache(lambda edge: next(choices))
    return rig.run_claim(engine, claim, problem.arrays, outputs, problem.gap, is_bf16)[0]


def attend(engine, node, values, rng):
    """(backend, claim, outputs) for every claim on a node of attention."""
    for backend, claim in rig.claims(engine, node):
        yield backend, claim, rig.run_claim(engine, claim, values, node.outputs, is_bf16=lambda _: rng.random() < 0.7)


def precision(engine):
    return "bf16" if engine.costs.uses_bf16 else "fp32"


def tolerance(engine):
    """For a graph, as a share of an output's largest magnitude."""
    return 5e-2 if engine.costs.uses_bf16 else 1e-4
