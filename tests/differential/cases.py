"""One case of either kind, from its seed. Each counts what it ran in `tally`, and raises if a value is wrong.

A side is a module like host.py, with `REQUIRED`, `engines`, `claims` and `compute`.
"""

import copy
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import numpy as np

import anyconv as ac
from anyconv.backends import BackendType, Implementation, Refusal, Target
from anyconv.compiler import checking
from differential.problems import random_problems
from onnx_oracle import runtime
from random_graphs import assert_agree, random_graph


@contextmanager
def _during(*what):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{', '.join(map(str, what))}: {type(error).__name__}: {error}") from error


def check_kernels(side, seed, tally):
    """Every claim of every engine, on every pass of one convolution or pooling."""
    rng = np.random.default_rng(seed)
    problems = random_problems(rng)
    for name, engine in side.engines(rng).items():
        for problem in problems:
            for backend, claim in side.claims(engine, problem):
                tally[f"{problem.node.op} {backend} {claim.algorithm}", name] += 1
                with _during(engine.identity, backend, claim.algorithm, problem):
                    problem.check(claim, side.compute(engine, problem, claim))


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
            self.count(f"{node.op} {self.backend} {claim.algorithm}{' with a prologue' * bool(claim.prologue)}")
            claim.emit(builder)

        odds = 4 if claim.between or claim.prologue else 1  # these are seldom on offer
        return replace(claim, emit=emit, seconds=self.rng.random() / odds if self.rng else claim.seconds)


class _DeviceOf(ac.Device):
    def __init__(self, engine):
        super().__init__("cpu")
        backends = {entry.backend for entries in engine.implementations.values() for entry in entries}
        self._target = Target(lambda settings: engine, frozenset(map(BackendType, backends)))


def check_graph(side, seed, tally):
    """One graph on one engine. Two times in three its claims are drawn by lot, and every other time it is checked."""
    rng = np.random.default_rng(seed)
    name, engine = list((engines := side.engines(rng)).items())[rng.integers(len(engines))]
    watch = partial(_Watched, count=lambda row: tally.update([(row, name)]), rng=rng if seed % 3 else None)
    engine = copy.copy(engine)
    engine.implementations = {op: list(map(watch, entries)) for op, entries in engine.implementations.items()}
    model, inputs = random_graph(seed)
    with _during(engine.identity), mock.patch.object(checking, "enabled", seed % 2 == 0):
        assert_agree(ac.Session(model, _DeviceOf(engine)).run(*inputs), runtime(model)(*inputs))


KINDS = {"kernels": check_kernels, "graphs": check_graph}
