"""Known-answer tests in a child process, so that a driver that crashes or hangs takes only that with it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pyopencl as cl

from ....system.thread_pool import ThreadPool
from ...engine import KnownAnswerTest
from .children import run_child
from .context import DeviceContext
from .known_answer import Verdict, run_all
from .limits import Limits

if TYPE_CHECKING:
    from ..engine import OpenCLEngine

_MARK = "\nanyconv: "  # drivers print too
_SECONDS = 300  # for each test, with its compilation
_STOPPED = (-2, -9, -15)  # by SIGINT, SIGKILL or SIGTERM, which are not the driver's doing
_PARENTS = ThreadPool(min(os.cpu_count() or 1, 4) - 1 or 1)


def run_isolated(engine: OpenCLEngine, tests: Sequence[KnownAnswerTest]) -> list[Verdict | None]:
    """A verdict for each test; None where no child could give one, as in a frozen application.

    One child tries them all. A bad kernel can spoil it for the rest, so each that did not pass gets a child of its own.
    """
    verdicts = _in_child(engine, tests)
    if len(tests) > 1 and verdicts[0] is not None:
        doubtful = [index for index, verdict in enumerate(verdicts) if verdict != Verdict()]
        alone = _PARENTS.map(lambda index: _in_child(engine, [tests[index]])[0], doubtful)
        for index, verdict in zip(doubtful, alone, strict=True):
            verdicts[index] = verdict
    return verdicts


def _in_child(engine: OpenCLEngine, tests: Sequence[KnownAnswerTest]) -> list[Verdict | None]:
    unknown: list[Verdict | None] = [None] * len(tests)
    job = type(engine), engine.name, engine.limits, tests
    try:
        done = run_child(_run_tests, engine.device, *job, seconds=_SECONDS * len(tests))
        output, ending = done.stdout, Verdict("crashes the driver", is_lasting=done.returncode not in _STOPPED)
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", Verdict("hangs the driver")
    except OSError:
        return unknown
    reports = [json.loads(part.splitlines()[0]) for part in output.decode(errors="replace").split(_MARK)[1:]]
    if not reports or reports[-1] == "gave up":
        return unknown
    return [Verdict(*reports[number]) if number < len(reports) else ending for number in range(1, len(tests) + 1)]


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
