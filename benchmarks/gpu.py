"""Times float32 inference and training on a GPU beside PyTorch with cuDNN (TF32 off), and checks that they agree.

Each engine lives in its own process, and they take turns. Start-up is timed too: from importing pyopencl to the first
result, in a new process, with empty caches and then with full ones.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gpu_engines import Array, Case, Loaded, anyconv_model, load_anyconv, load_torch, versions, write_weights
from turns import new_process

NETWORKS = ("resnet50", "resnet18", "mobilenet_v2")
WORK = (("inference", 64), ("inference", 1), ("numpy", 64), ("numpy", 1), ("training", 64))
TOLERANCE = 1e-3  # of the largest logit, or of the loss
DROPOUT_TOLERANCE = 2e-2  # of the loss of a network whose dropout masks differ between the engines
ROUND_SECONDS = 0.2

_loaded: list[Loaded] = []  # in an engine's process


def _load(load: Callable[[Case], Loaded], case: Case) -> Array:
    _loaded.clear()
    _loaded.append(load(case))
    return _loaded[0].result


def _time_round() -> float:
    (loaded,) = _loaded
    return loaded.seconds(max(3, round(ROUND_SECONDS / loaded.seconds(2))))


def _time_start(case: Case, cache: str) -> tuple[float, float]:
    """Seconds to import anyconv and make the model, and from there to the first result."""
    os.environ.update(ANYCONV_CACHE_DIR=cache, CUDA_CACHE_PATH=cache)  # the second is the driver's own cache
    _ = case.data
    start = time.perf_counter()
    model = anyconv_model(case)
    made = time.perf_counter()
    load_anyconv(case, model=model).wait()
    return made - start, time.perf_counter() - made


def report_starts(case: Case) -> None:
    with tempfile.TemporaryDirectory() as cache:
        for which in ("first", "second"):
            with new_process() as process:
                model, session = process.submit(_time_start, case, cache).result()
            print(f"{case.network} {case.work}, {which} start: {session:.2f} s, after {model:.2f} s to make the model")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tune", action="store_true", help="call tune_kernels before inference")
    parser.add_argument("--no-starts", action="store_true", help="do not time start-up")
    options = parser.parse_args()

    agree = True
    with tempfile.TemporaryDirectory() as folder, new_process() as own, new_process() as peer:
        engines = {own: functools.partial(load_anyconv, tune=options.tune), peer: functools.partial(load_torch)}
        print(f"{peer.submit(versions).result()}; median milliseconds\n")
        print(f"{'network':<14}{'work':<11}{'batch':>5}{'anyconv':>9}{'PyTorch':>9}{'speed-up':>10}{'difference':>12}")
        for network in options.networks:
            weights = Path(folder, f"{network}.safetensors")
            peer.submit(write_weights, network, weights).result()
            for work, batch in WORK:
                case = Case(network, weights, work, batch)
                ours, theirs = (process.submit(_load, load, case).result() for process, load in engines.items())
                rounds = [[process.submit(_time_round).result() for process in engines] for _ in range(options.rounds)]
                own_ms, peer_ms = (1e3 * statistics.median(seconds) for seconds in zip(*rounds, strict=True))
                difference = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
                agree &= difference <= (
                    DROPOUT_TOLERANCE if (network, work) == ("mobilenet_v2", "training") else TOLERANCE
                )
                figures = f"{own_ms:>9.2f}{peer_ms:>9.2f}{peer_ms / own_ms:>9.2f}x{difference:>12.1e}"
                print(f"{network:<14}{work:<11}{batch:>5}{figures}", flush=True)
        if not options.no_starts:
            print()
            first = options.networks[0]
            for work in ("inference", "training"):
                report_starts(Case(first, Path(folder, f"{first}.safetensors"), work, 64))
    if not agree:
        print("\nThe engines' results differ by more than rounding.", file=sys.stderr)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
