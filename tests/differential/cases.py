"""One case of each kind, from its seed. Each raises if a value is wrong.

It counts its kernels in `tally` by (algorithm, engine), and anything else by a phrase.

A side is a module like host.py, with `FULL`, `required`, `problems`, `engines`, `quantized_engines`, `claims`,
`compute`, `attend`, `precision` and `tolerance`.
"""

import copy
import importlib
import math
import re
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

import anyconv as ac
from anyconv.backends import Implementation, Refusal
from anyconv.backends.storage_types import is_reduced
from anyconv.training.batches import several
from arena_checking import checked_arenas
from backends.attention_cases import assert_near, random_case
from backends.cpu.rig import is_fast_algorithm
from differential import torch_graphs
from differential.blocks import random_block
from differential.volumes import random_network
from onnx_oracle import runtime
from placements import DeviceOf
from quantized_graphs import integer_convolution, quantized_graph
from random_graphs import assert_agree, random_graph
from torch_oracle import assert_close, check, normal

_ATTENTION_TOLERANCES = {"fp16": 2e-3, "bf16": 2e-2}


@contextmanager
def _during(*what):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{', '.join(map(str, what))}: {type(error).__name__}: {error}") from error


def _row(node, backend, claim):
    algorithm = re.sub(r"(split) \d+|^(depthwise) \d+x\d$", r"\1\2", claim.algorithm)
    has_statistics = claim.epilogue is not None and len(claim.epilogue.outputs) > 1
    forms = " with a prologue" * bool(claim.prologue) + " with statistics" * has_statistics
    forms += "".join(f" on {type}" for type in claim.types if is_reduced(type) and not type.is_mask)
    forms += " in 3-D" * ("window" in node.attrs and node.attrs["window"].has_depth)
    return f"{node.op} {backend} {algorithm}{forms}"


def check_kernels(side, seed, tally):
    """Every claim of every engine, on every pass of the seed's convolutions or poolings."""
    rng = np.random.default_rng(seed)
    problems = side.problems(rng)
    for name, engine in side.engines(rng).items():
        for problem in problems:
            for backend, claim in side.claims(engine, problem):
                if not problem.is_exact and not is_fast_algorithm(claim.algorithm):
                    continue
                tally[_row(problem.node, backend, claim), name] += 1
                with _during(engine.identity, backend, claim.algorithm, problem):
                    problem.check(claim, side.compute(engine, problem, claim))


def check_attention(side, seed, tally):
    """Fused attention and its gradients, against float64 PyTorch."""
    rng = np.random.default_rng(seed)
    case = random_case(rng, longest=300)
    passes = list(case.nodes())
    for name, engine in side.engines(rng).items():
        for node, values, expected in passes:
            for backend, claim, found in side.attend(engine, node, values, rng):
                tally[f"{node.op} {backend} flash", name] += 1
                with _during(engine.identity, node.op, claim.algorithm, case):
                    assert_near(found, expected, _ATTENTION_TOLERANCES.get(side.precision(engine), 5e-6))


@dataclass
class _Watched(Implementation):
    """An entry whose claims are counted when a plan takes them. With `rng`, any of them may be the cheapest."""

    entry: Implementation
    count: object
    rng: np.random.Generator | None

    @property
    def backend(self):
        return self.entry.backend

    def claims(self, node, surroundings):
        claims = self.entry.claims(node, surroundings)
        return claims if isinstance(claims, Refusal) else [self._watched(node, claim) for claim in claims]

    def _watched(self, node, claim):
        def emit(builder):
            self.count(_row(node, self.backend, claim))
            claim.emit(builder)

        odds = 4 if claim.between or claim.prologue else 1  # these are seldom on offer
        return replace(claim, emit=emit, seconds=self.rng.random() / odds if self.rng else claim.seconds)


@contextmanager
def _session(side, seed, tally, model, only_float32=False):
    """On one engine. Two times in three its claims are random, and every other time its arenas are checked."""
    rng = np.random.default_rng(seed)
    name, engine = list((engines := side.engines(rng, only_float32)).items())[rng.integers(len(engines))]
    watch = partial(_Watched, count=lambda row: tally.update([(row, name)]), rng=rng if seed % 3 else None)
    engine = copy.copy(engine)
    engine.implementations = {op: list(map(watch, entries)) for op, entries in engine.implementations.items()}
    with _during(engine.identity), nullcontext() if seed % 2 else checked_arenas():
        yield ac.Session(model, DeviceOf(engine), precision=side.precision(engine)), engine


def check_graph(side, seed, tally):
    """One graph's outputs, against ONNX Runtime."""
    model, inputs = random_graph(seed)
    with _session(side, seed, tally, model) as (session, engine):
        assert_agree(session.run(*inputs), runtime(model)(*inputs), tolerance=side.tolerance(engine))


def check_gradients(side, seed, tally):
    """One graph's gradients, against PyTorch. BatchNorm trains if it has pixels enough.

    Where a value lies within rounding of a kink or a tie, either side's gradient is right. So the oracle runs twice,
    with opposite noise, and a gradient on which the two disagree is left out. So is one that PyTorch misses in float32.
    """
    model, inputs = random_graph(seed, steps=8)
    graph, shapes, layer = model.graph, torch_graphs.shapes_in(model), ac.load(model)
    normalised = [shapes[node.output[0]] for node in graph.node if node.op_type == "BatchNormalization"]
    training = all(math.prod(shape) >= 8 * shape[1] for shape in normalised)
    weights = [normal(*shapes[port.name], seed=seed) for port in graph.output]
    wrt = [*(port.name for port in graph.input), *layer._parameters()]

    def loss(outputs, _):
        return sum((y * weight).sum() for y, weight in zip(several(outputs), weights, strict=True))

    with _session(side, seed, tally, layer, only_float32=True) as (session, _):
        found = session.gradients(tuple(inputs), loss=loss, wrt=wrt, training=training)[1]
        above, below = (torch_graphs.gradients(model, inputs, weights, wrt, training, sign * 1e-5) for sign in (1, -1))
        single = torch_graphs.gradients(model, inputs, weights, wrt, training, 0, torch.float32)
        largest = max(1, *map(np.linalg.norm, above.values()))
        for name in wrt:
            expected = (above[name] + below[name]) / 2
            is_residue = np.linalg.norm(expected) < 1e-6 * largest  # as for a bias before a BatchNorm
            floor = largest if is_residue else largest / 100
            spread = max(np.linalg.norm(other[name] - expected) for other in (above, single))
            if spread <= 2.5e-4 * max(np.linalg.norm(expected), floor):
                assert_close(found[name], expected, 5e-4, f"the gradient for {name}", floor)
                tally["gradients compared"] += 1
            else:
                tally["gradients ill-conditioned"] += 1


def check_network(generate, side, seed, tally):
    """A network from `generate`, and all its gradients, against float64 PyTorch."""
    build, x = generate(np.random.default_rng(seed))
    with ExitStack() as stack:
        session = partial(_session, side, seed, tally, only_float32=True)
        check(
            build,
            x,
            place=SimpleNamespace(session=lambda model: stack.enter_context(session(model))[0]),
            tolerance=1e-4,
        )


def check_quantized(side, seed, tally):
    """A quantized graph against ONNX Runtime, and integer sums against float64 PyTorch. Every bit must agree."""
    graph, x = quantized_graph(seed)
    cases = [(graph, x, runtime(graph)(x)), integer_convolution(seed)]
    for name, engine in side.quantized_engines(np.random.default_rng(seed)).items():
        for model, x, expected in cases:
            with _during(name, engine.identity), nullcontext() if seed % 2 else checked_arenas():
                session = ac.Session(model, DeviceOf(engine))
                for ours, theirs in zip(several(session.run(x)), several(expected), strict=True):
                    np.testing.assert_array_equal(ours, theirs, strict=True)
                rows = (row for row in session.explain(x) if row.algorithm.startswith(name))
                tally.update((row.op + row.algorithm.removeprefix(name), name) for row in rows)


KINDS = {
    "kernels": check_kernels,
    "attention": check_attention,
    "graphs": check_graph,
    "gradients": check_gradients,
    "blocks": partial(check_network, random_block),
    "volumes": partial(check_network, random_network),
    "quantized": check_quantized,
}


def run(side, kind, deadline, seeds):
    """What ran, and how many cases failed of how many."""
    module, tally, failed = importlib.import_module(f"differential.{side}"), Counter(), 0
    seeds = seeds if time.time() < deadline else ()
    for seed in seeds:
        try:
            KINDS[kind](module, seed, tally)
        except AssertionError as error:
            failed += 1
            print(f"MISMATCH in --{kind} 1 --first {seed}: {error}", flush=True)
    return tally, failed, len(seeds)
