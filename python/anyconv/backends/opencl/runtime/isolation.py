"""Known-answer tests in a child process, so that a driver that crashes or hangs takes only that with it."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pyopencl as cl

from ...engine import KnownAnswerTest
from .children import Ending, run_children
from .context import DeviceContext
from .known_answer import Verdict, run_all
from .limits import Limits

if TYPE_CHECKING:
    from ..engine import OpenCLEngine

_MARK = "\nanyconv: "  # drivers print too
_SECONDS = 300  # for each test, with its compilation
_STOPPED = (-2, -9, -15)  # by SIGINT, SIGKILL or SIGTERM, which are not the driver's doing


def run_isolated(engine: OpenCLEngine, tests: Sequence[KnownAnswerTest]) -> list[Verdict | None]:
    """A verdict for each test; None where no child could give one, as in a frozen application.

    One child tries them all. A bad kernel can spoil it for the rest, so each that did not pass gets a child of its own.
    """
    (verdicts,) = _in_children(engine, [tests])
    if len(tests) > 1 and verdicts[0] is not None:
        doubtful = [index for index, verdict in enumerate(verdicts) if verdict != Verdict()]
        alone = _in_children(engine, [[tests[index]] for index in doubtful])
        for index, (verdict,) in zip(doubtful, alone, strict=True):
            verdicts[index] = verdict
    return verdicts


def _in_children(engine: OpenCLEngine, shares: Sequence[Sequence[KnownAnswerTest]]) -> list[list[Verdict | None]]:
    jobs = [(type(engine), engine.name, engine.limits, tests) for tests in shares]
    try:
        endings = run_children(_run_tests, engine.device, jobs, _SECONDS * max(map(len, shares), default=0))
    except OSError:
        return [[None] * len(tests) for tests in shares]
    return [_verdicts(ending, len(tests)) for ending, tests in zip(endings, shares, strict=True)]


def _verdicts(ending: Ending, count: int) -> list[Verdict | None]:
    reports = [json.loads(part.splitlines()[0]) for part in ending.output.decode(errors="replace").split(_MARK)[1:]]
    if not reports or reports[-1] == "gave up":
        return [None] * count
    fault = "hangs the driver" if ending.status is None else "crashes the driver"
    unfinished = Verdict(fault, is_lasting=ending.status not in _STOPPED)
    return [Verdict(*reports[number]) if number < len(reports) else unfinished for number in range(1, count + 1)]


def _report(message: object) -> None:
    os.write(sys.stdout.fileno(), f"{_MARK}{json.dumps(message)}\n".encode())


def _run_tests(
    device: cl.Device, engine_type: type[OpenCLEngine], name: str, limits: Limits, tests: Sequence[KnownAnswerTest]
) -> None:
    """The child. It compiles the parent's texts, and leaves the binaries in the cache for it."""
    engine = engine_type(DeviceContext([device]), device, name, limits)
    _report("ready")
    try:
        for verdict in run_all(engine, tests, [step for test in tests for step in test.steps]):
            _report(verdict)
    except BaseException:  # such as a lack of memory, which the parent will meet too and report
        _report("gave up")
        raise
