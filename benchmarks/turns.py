"""Times several contenders fairly.

Each lives in its own process. They take turns in short rounds, so that a drift in the machine's speed reaches all
alike, and pause in between, so that one's spinning threads are asleep before the next one starts.
"""

from __future__ import annotations

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

ROUND_SECONDS = 0.2
PAUSE_SECONDS = 0.1

Work = Callable[[], Any]
Name = TypeVar("Name")


class Measured(NamedTuple):
    seconds: float  # the median
    result: Any  # of the first call
    megabytes: float  # the peak of the whole process
    rounds: list[float]  # the median of each


_work: list[Work] = []  # in a contender's process


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # Linux hands ru_maxrss down from the parent
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _prepare(prepare: Callable[[], Work]) -> Any:
    _work.clear()
    _work.append(prepare())
    return _work[0]()


def _time_round() -> list[float]:
    """The first call wakes the threads and refills the caches, and does not count."""
    (work,) = _work
    work()
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < ROUND_SECONDS:
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds


def _call() -> Any:
    return _work[0]()


def _in_turns(
    processes: Mapping[Name, ProcessPoolExecutor], one_round: Callable[[], Any], rounds: int
) -> dict[Name, list[Any]]:
    results: dict[Name, list[Any]] = {name: [] for name in processes}
    for _ in range(rounds):
        for name, process in processes.items():
            time.sleep(PAUSE_SECONDS)
            results[name].append(process.submit(one_round).result())
    return results


def results_in_turns(contenders: Mapping[Name, Callable[[], Work]], rounds: int) -> dict[Name, list[Any]]:
    """For work that times itself: what it returns in each round, after a first call that does not count."""
    with ExitStack() as stack:
        processes = {name: stack.enter_context(new_process()) for name in contenders}
        for ready in [process.submit(_prepare, contenders[name]) for name, process in processes.items()]:
            ready.result()
        return _in_turns(processes, _call, rounds)


def take_turns(contenders: Mapping[str, Callable[[], Work]], rounds: int) -> dict[str, Measured]:
    """Each contender is a function that can be pickled, and that returns the work to time."""
    with ExitStack() as stack:
        processes = {name: stack.enter_context(new_process()) for name in contenders}
        return take_turns_in(processes, contenders, rounds)


def take_turns_in(
    processes: Mapping[str, ProcessPoolExecutor], contenders: Mapping[str, Callable[[], Work]], rounds: int
) -> dict[str, Measured]:
    """In processes that have other work before or after, for libraries that are slow to start."""
    results = {name: process.submit(_prepare, contenders[name]).result() for name, process in processes.items()}
    seconds = _in_turns(processes, _time_round, rounds)
    return {
        name: Measured(
            statistics.median(chain.from_iterable(seconds[name])),
            results[name],
            process.submit(peak_megabytes).result(),
            list(map(statistics.median, seconds[name])),
        )
        for name, process in processes.items()
    }
