"""Times inference and training on a GPU beside PyTorch with cuDNN at the same precision, and checks that they agree.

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

from gpu_engines import Case, Loaded, Result, anyconv_model, load_anyconv, load_torch, versions, write_weights
from turns import new_process, take_turns_in

NETWORKS = ("resnet50", "resnet18", "mobilenet_v2")
ROWS = {
    f"{work}-{precision}-{batch}": (work, precision, batch)
    for work, precision, batch in [
        ("inference", "fp32", 64),
        ("inference", "fp32", 1),
        ("inference", "fp16", 64),
        ("inference", "fp16", 1),
        ("training", "fp32", 64),
        ("training", "tf32", 64),
        ("numpy", "fp32", 64),
        ("numpy", "fp32", 1),
    ]
}
# Of the largest logit, or of the loss. With random weights, a network amplifies the rounding of each engine's halves.
TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 1e-1}
# Of a step's update, in relative L2. Rounding flips some ReLUs, and that moves a deep network's gradients.
# In tf32 it moves PyTorch's own by more than half, so there the difference is only shown.
UPDATE_TOLERANCE = 0.1


def differences(ours: Result, theirs: Result, precision: str) -> tuple[str, bool]:
    """The columns of the table, and whether rounding explains them."""
    difference = float(np.abs(ours.values - theirs.values).max() / np.abs(theirs.values).max())
    text, agree = f"{difference:>12.1e}", difference <= TOLERANCES[precision]
    if ours.update is None or theirs.update is None:
        return text, agree
    difference = float(np.linalg.norm(ours.update - theirs.update) / np.linalg.norm(theirs.update))
    return f"{text}{difference:>12.1e}", agree and (precision != "fp32" or difference <= UPDATE_TOLERANCE)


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
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tune", action="store_true", help="call tune_kernels before inference")
    parser.add_argument("--compile", action="store_true", help="give PyTorch's models to torch.compile")
    parser.add_argument("--no-starts", action="store_true", help="do not time start-up")
    options = parser.parse_args()

    agree = True
    with tempfile.TemporaryDirectory() as folder, new_process() as own, new_process() as peer:
        os.environ["ANYCONV_CACHE_DIR"] = folder  # so that no earlier tuning counts
        weights = {network: Path(folder, f"{network}.safetensors") for network in options.networks}
        for network, path in weights.items():
            peer.submit(write_weights, network, path).result()
        print(f"{peer.submit(versions).result()}; median milliseconds\n")
        print(
            f"{'row':<19}{'network':<14}{'anyconv':>9}{'PyTorch':>9}{'speed-up':>10}{'difference':>12}{'of update':>12}"
        )
        for row in options.rows:
            ratios = []
            for network, path in weights.items():
                case = Case(network, path, *ROWS[row])
                contenders: dict[str, Callable[[], Loaded]] = {
                    "own": functools.partial(load_anyconv, case, options.tune),
                    "peer": functools.partial(load_torch, case, options.compile),
                }
                ours, theirs = take_turns_in({"own": own, "peer": peer}, contenders, options.rounds).values()
                columns, is_rounding = differences(ours.result, theirs.result, case.precision)
                agree &= is_rounding
                ratios.append(theirs.seconds / ours.seconds)
                times = "".join(f"{1e3 * each.seconds / case.burst:>9.2f}" for each in (ours, theirs))
                print(f"{row:<19}{network:<14}{times}{ratios[-1]:>9.2f}x{columns}", flush=True)
            print(f"{row:<19}{'geometric mean':<32}{statistics.geometric_mean(ratios):>9.2f}x\n", flush=True)
        if not options.no_starts:
            first = options.networks[0]
            for work in ("inference", "training"):
                report_starts(Case(first, weights[first], work, "fp32", 64))
    if not agree:
        print("\nThe engines' results differ by more than rounding.", file=sys.stderr)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
