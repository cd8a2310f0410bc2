"""Times inference beside other engines, and checks that they agree.

Each engine lives in its own process. They take turns in short rounds, so that a drift in the machine's speed reaches
all alike, and pause in between, so that one's spinning threads are asleep before the next one starts.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import numpy as np

from engines import ENGINES, PEERS, Array, Run

TOLERANCE = 1e-4  # of the largest output
ROUND_SECONDS = 0.3
PAUSE_SECONDS = 0.15

_loaded: list[tuple[Run, Array]] = []  # in an engine's process


def _load(engine: str, path: Path, threads: int, x: Array) -> Array:
    run = ENGINES[engine](path, threads)
    _loaded.append((run, x))
    return run(x)


def _time_round() -> list[float]:
    """The first runs wake the threads and refill the caches, and do not count."""
    ((run, x),) = _loaded
    for _ in range(2):
        run(x)
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < ROUND_SECONDS:
        start = time.perf_counter()
        run(x)
        seconds.append(time.perf_counter() - start)
    return seconds


def measure(engines: Sequence[str], path: Path, x: Array, threads: int, rounds: int) -> dict[str, tuple[float, Array]]:
    """Each engine's median time, and its output."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = {engine: stack.enter_context(ProcessPoolExecutor(1, spawn)) for engine in engines}
        outputs = {
            engine: process.submit(_load, engine, path, threads, x).result() for engine, process in processes.items()
        }
        seconds: dict[str, list[float]] = {engine: [] for engine in engines}
        for _ in range(rounds):
            for engine, process in processes.items():
                time.sleep(PAUSE_SECONDS)
                seconds[engine] += process.submit(_time_round).result()
    return {engine: (statistics.median(seconds[engine]), outputs[engine]) for engine in engines}


def main() -> int:
    # Imported here, because the engines' processes import this file too.
    from anyconv.backends.cpu import host_engine
    from anyconv.backends.cpu.machine import choose_threads
    from networks import NETWORKS, export

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=choose_threads(None))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    print(f"{host_engine(threads=options.threads).identity}; float32, batch {options.batch}; median milliseconds")
    print(", ".join(f"{peer} {version(peer)}" for peer in options.peers))
    print(
        f"\n{'network':<14}{'anyconv':>9}"
        + "".join(f"{peer:>13}{'speed-up':>10}{'difference':>12}" for peer in options.peers)
    )
    agree = True
    for name in options.networks:
        x = np.random.default_rng(1).standard_normal((options.batch, *NETWORKS[name]), np.float32)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{name}.onnx")
            export(name, options.batch, path)
            results = measure(["anyconv", *options.peers], path, x, options.threads, options.rounds)
        own_seconds, own_output = results.pop("anyconv")
        row = f"{name:<14}{own_seconds * 1e3:>9.2f}"
        for seconds, output in results.values():
            difference = float(np.abs(own_output - output).max() / np.abs(output).max())
            agree &= difference <= TOLERANCE
            row += f"{seconds * 1e3:>13.2f}{seconds / own_seconds:>9.2f}x{difference:>12.1e}"
        print(row, flush=True)
    if not agree:
        print(f"\nOutputs differ by more than {TOLERANCE} of the largest.", file=sys.stderr)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
