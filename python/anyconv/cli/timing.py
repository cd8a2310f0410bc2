"""`anyconv bench` and `anyconv tune`: benchmarking and autotuning a model."""

from __future__ import annotations

import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass

from tqdm import tqdm

from ..backends import Engine
from ..compiler import tuning_files
from ..graph import Array
from ..runtime import Table
from ..runtime.reports import TimedRow
from ..session import Session
from ..text import printable
from . import options as shared
from .command import Command, Report
from .opening import open_model


@dataclass(frozen=True)
class _Line:
    layer: str
    op: str
    backend: str | None
    algorithm: str
    milliseconds: str
    share: str
    gflops: str
    of_peak: str


def _line(row: TimedRow, total: float, peak: float) -> _Line:
    """Each number is as wide as its column's name."""
    rate = row.flops / row.seconds if row.seconds else 0
    speed = (f"{rate / 1e9:6.0f}", f"{rate / peak:7.0%}") if rate else ("", "")
    duration = f"{row.seconds * 1e3:12.3f}", f"{row.seconds / total:5.1%}"
    return _Line(row.layer, " + ".join((row.op, *row.fused)), row.backend, row.algorithm, *duration, *speed)


def _add_subject(parser: ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_shapes(parser)
    shared.add_device(parser)


def _subject(options: Namespace) -> tuple[Session, list[Array], Engine]:
    model = open_model(options.model, trained=False)
    session = shared.session_for(model.layer, options)
    with model.at_shapes(options.shape) as shapes:
        session.explain(*model.blanks(shapes))  # refuses a size that cannot fit, before it is filled
    return session, model.examples(shapes), shared.runner_for(model.layer, options).engine


def _median_seconds(session: Session, arrays: Sequence[Array], duration: float) -> float:
    """From NumPy to NumPy, after one run that does not count."""
    session.run(*arrays)
    times: list[float] = []
    end = time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        session.run(*arrays)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _status(text: str) -> tqdm[None]:
    return tqdm([None], text, bar_format="{desc}...", leave=False, disable=None)


def _add_bench_arguments(parser: ArgumentParser) -> None:
    _add_subject(parser)
    parser.add_argument("--seconds", type=shared.positive, default=2.0, help="for which to time whole runs (2)")


def _bench(options: Namespace) -> Report:
    with _status("timing"):
        session, arrays, engine = _subject(options)
        seconds, profile = _median_seconds(session, arrays, options.seconds), session.profile(*arrays)
        peak = engine.measure_peak()
    flops, total = sum(row.flops for row in profile), sum(row.seconds for row in profile) or 1
    shapes = [array.shape for array in arrays]
    footer = (
        f"\n{engine.identity}: a measured float32 peak of {peak / 1e9:,.0f} GFLOP/s.\n"
        f"A run at {', '.join(map(str, shapes))} takes {seconds * 1e3:.3f} ms: {flops / seconds / 1e9:,.1f} GFLOP/s, "
        f"{flops / seconds / peak:.0%} of the peak.\n"
        "Rates count the operations of direct convolution, so Winograd, FFT and tensor cores can pass 100%."
    )
    facts = {"device": engine.identity, "shapes": shapes, "seconds": seconds, "flops": flops, "peak_flops": peak}
    lines = [_line(row, total, peak) for row in profile]
    return Report({**facts, "steps": [vars(row) for row in profile]}, str(Table(_Line, lines, footer)))


def _add_tune_arguments(parser: ArgumentParser) -> None:
    _add_subject(parser)
    parser.add_argument("--effort", type=int, choices=(1, 2, 3), default=2, help="higher tries more, for longer (2)")
    parser.add_argument("--seconds", type=shared.positive, help="after which to keep what has been found, and stop")


def _tune(options: Namespace) -> Report:
    with _status("tuning"):
        session, arrays, engine = _subject(options)
        before, old = _median_seconds(session, arrays, 0.5), session.explain(*arrays)
        session.tune_kernels(*arrays, effort=options.effort, seconds=options.seconds)
        after, new = _median_seconds(session, arrays, 0.5), session.explain(*arrays)
    unchanged = {(row.layer, row.op, row.backend, row.algorithm) for row in old}
    changed = [row for row in new if (row.layer, row.op, row.backend, row.algorithm) not in unchanged]
    path = tuning_files.path_for(engine)
    file = str(path) if path.exists() else None
    facts = {"device": engine.identity, "seconds_before": before, "seconds_after": after, "file": file}
    return Report(
        {**facts, "changed": [vars(row) for row in changed]},
        f"{len(changed)} of {len(new)} steps changed. A run went from {before * 1e3:.3f} to {after * 1e3:.3f} ms.\n"
        + printable(f"The choices are in {file}." if file else f"Nothing was stored in {path.parent}."),
    )


BENCH = Command(
    "bench",
    "time a model, step by step, against the device's peak",
    "resnet50 --shape 8x3x224x224 --device gpu",
    _add_bench_arguments,
    _bench,
)
TUNE = Command(
    "tune",
    "find a model's fastest kernels on this machine, for all later runs",
    "model.onnx --device gpu --seconds 60",
    _add_tune_arguments,
    _tune,
)
