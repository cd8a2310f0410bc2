"""Keeps kernels that a driver miscompiles, or cannot build or launch, out of a plan.

A miscompilation can depend on any define: the tile, the filter, the vector widths, the epilogue. So no sample stands
for a family. Each program that a plan has chosen takes a known-answer test itself.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ...backends import BackendType, Builder, Engine, Layout, Step, View
from ...backends.engine import KnownAnswerTest
from ...backends.storage_types import BFLOAT16, FLOAT16, FLOAT32, StorageType
from ...errors import DeviceError
from ...graph import Edge, Node, Primitive, Shape
from ...ops.primitives import MAP, MATMUL
from ...ops.primitives.attention import ATTENTIONS
from ..lowering.selection import Choice
from .known_answers import (
    CASES,
    REDUCED_CASES,
    Reference,
    Rehearsal,
    Views,
    batch_test,
    claims_on,
    rehearse_batch,
    stored_as,
)
from .miniatures import miniatures

_Tests = dict[Hashable, Callable[[], KnownAnswerTest | None]]
_MAP_CASES = tuple(name for name, case in CASES.items() if case.graph.nodes[0].op is MAP)
DRIVER_FAULT = "with this driver,"  # how the reason for such a refusal begins
_LONGEST_REASON = 240  # characters in `explain`; a compiler's log can be pages


def _has_own_test(node: Node) -> bool:
    return node.op in (MATMUL, *ATTENTIONS) or "window" in node.attrs


class _Recording:
    """A `Builder` in front of the plan's, which notes the views that a claim is given and the steps that it adds."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.views: Views = {}
        self.steps: list[Step] = []

    def emit(self, builder: Builder) -> None:
        self._builder = builder
        self.choice.claim.emit(self)
        del self._builder

    def read(self, edge: Edge, layout: Layout = Layout.ANY) -> View:
        view = self.views[edge, layout] = self._builder.read(edge, layout)
        return view

    def write(self, edge: Edge, layout: Layout = Layout.ANY, *, exact: bool = False) -> View:
        view = self.views[edge, layout] = self._builder.write(edge, layout, exact=exact)
        return view

    def scratch(self, shape: Shape, type: StorageType = FLOAT32) -> View:
        return self._builder.scratch(shape, type)

    def add(self, kernel: Hashable, reads: Sequence[View], writes: Sequence[View], label: str | None = None) -> None:
        self.steps.append(Step(kernel, tuple(reads), tuple(writes)))
        self._builder.add(kernel, reads, writes, label)


class Verification:
    """Of one plan, which is selected and emitted again, without its `faults`, until it passes."""

    def __init__(self, static: Container[Edge], reference: Reference) -> None:
        self.faults: dict[tuple[Node, Engine, str], str] = {}
        self._static, self._reference = static, reference
        self._recordings: dict[Engine, list[_Recording]] = {}
        self._ops: dict[Engine, set[Primitive]] = {}

    def watching(self, choices: Mapping[Node, Choice]) -> dict[Node, Choice]:
        """The choices to emit in place of these."""
        self._recordings, self._ops, watched = {}, {}, dict(choices)
        for node, choice in choices.items():
            if choice.engine.verifier:
                recordings = self._recordings.setdefault(choice.engine, [])
                self._ops.setdefault(choice.engine, {MAP}).add(choice.node.op)  # a conversion is a MAP too
                if any(map(_has_own_test, (choice.node, *choice.claim.absorbed))):
                    recordings.append(_Recording(choice))
                    watched[node] = replace(choice, claim=replace(choice.claim, emit=recordings[-1].emit))
        return watched

    def passes(self) -> bool:
        """Raises a DeviceError for a fault in a plain kernel, since nothing on the device can take its place."""
        known = len(self.faults)
        for engine, recordings in self._recordings.items():
            assert engine.verifier
            users: dict[Hashable, list[_Recording]] = {}
            for recording in recordings:
                users.setdefault(engine.verifier.programs(recording.steps), []).append(recording)
            untested: set[Hashable] = set()
            tests = _case_tests(engine, _MAP_CASES, self._reference)
            tests |= _reduced_case_tests(engine, self._ops[engine], self._reference)
            tests |= {programs: partial(self._test, programs, group[0], untested) for programs, group in users.items()}
            needed = {programs: group[0].steps for programs, group in users.items()}
            faults = engine.verifier.faults(tests, needed)
            tiled = (each for each in untested if users[each][0].choice.backend is not BackendType.OPENCL)
            for programs, fault in (dict.fromkeys(tiled, "no known-answer test fits it") | faults).items():
                choices = [recording.choice for recording in users.get(programs, ())]
                if not choices or choices[0].backend is BackendType.OPENCL:
                    raise _unusable(engine, fault)
                for choice in choices:
                    reason = textwrap.shorten(f"{DRIVER_FAULT} {fault}", _LONGEST_REASON)
                    self.faults[choice.node, engine, choice.family] = reason
        return len(self.faults) == known

    def may_batch(self, engine: Engine) -> bool:
        """Whether its batcher's kernel passes the fixed case. If not, the steps keep their own launches."""
        if engine.verifier is None:
            return True
        step, rehearsals = rehearse_batch(engine)
        test = partial(batch_test, step, rehearsals, self._reference)
        return not engine.verifier.faults({engine.verifier.programs([step]): test}, {})

    def _test(self, programs: Hashable, recording: _Recording, untested: set[Hashable]) -> KnownAnswerTest | None:
        """On the first miniature that runs the same programs and fits the device."""
        choice, engine = recording.choice, recording.choice.engine
        assert engine.verifier
        nodes = [*filter(None, [choice.claim.prologue]), choice.node, *choice.claim.absorbed]
        for miniature in miniatures(nodes, self._static):
            claims = claims_on(miniature, engine, choice.backend, {edge for edge, _ in recording.views})
            for claim in sorted(claims, key=lambda claim: claim.algorithm != choice.claim.algorithm):
                if replace(choice, claim=claim).family == choice.family:
                    rehearsal = Rehearsal(miniature, claim, recording.views)
                    if engine.verifier.programs(rehearsal.steps) == programs and rehearsal.fits(engine):
                        return rehearsal.test(self._reference)
        untested.add(programs)
        return None


def require_plain_kernels(engine: Engine, reference: Reference) -> None:
    """Raises a DeviceError unless the plain kernels pass all the fixed cases."""
    assert engine.verifier
    for fault in engine.verifier.faults(_case_tests(engine, CASES, reference), {}).values():
        raise _unusable(engine, fault)


def _case_tests(engine: Engine, names: Iterable[str], reference: Reference) -> _Tests:
    assert engine.verifier
    claims = ((CASES[name], claim) for name in names for claim in claims_on(CASES[name], engine, BackendType.OPENCL))
    rehearsals = (Rehearsal(case, claim, {}) for case, claim in claims)
    return {engine.verifier.programs(each.steps): partial(each.test, reference) for each in rehearsals}


def _reduced_case_tests(engine: Engine, ops: Container[Primitive], reference: Reference) -> _Tests:
    assert engine.verifier
    rehearsals = (
        Rehearsal(case, claim, stored_as(case, type))
        for case in REDUCED_CASES
        if case.graph.nodes[0].op in ops
        for claim in claims_on(case, engine, BackendType.OPENCL)
        for type in (FLOAT16, BFLOAT16)
        if type in claim.types
    )
    return {engine.verifier.programs(each.steps): partial(each.test, reference) for each in rehearsals}


def _unusable(engine: Engine, fault: str) -> DeviceError:
    return DeviceError(
        f'The OpenCL driver of {engine.name} is faulty. Update it, or use devices="cpu". With it, {fault}.'
    )
