"""Times inference and training on a GPU beside PyTorch with cuDNN, and checks that they agree.

A row's name has the work, anyconv's precision and the batch size, and then PyTorch's precision if that differs.
Errors are in relative L2 from PyTorch's float32 result: of the logits, or of a training step's update.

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

from command_line import add_record_option
from gpu_engines import (
    EXPORTED,
    Case,
    Loaded,
    Result,
    anyconv_model,
    driver_version,
    float32_result,
    load_anyconv,
    load_torch,
    torch_setup,
    write_weights,
)
from results import Recorder, Row, comparison
from turns import new_process, take_turns_in

NETWORKS = ("resnet50", "resnet18", "mobilenet_v2", *EXPORTED)
SAME_PRECISION = {
    f"{work}-{precision}-{batch}": (work, precision, batch, precision)
    for work, precision, batch in [
        ("inference", "fp32", 64),
        ("inference", "fp32", 1),
        ("inference", "fp16", 64),
        ("inference", "fp16", 1),
        ("inference", "bf16", 64),
        ("training", "fp32", 64),
        ("training", "tf32", 64),
        ("training", "bf16", 64),
        ("numpy", "fp32", 64),
        ("numpy", "fp32", 1),
    ]
}
# Beside PyTorch's default, tf32, and its usual mixed precision.
ROWS = SAME_PRECISION | {
    "-".join(map(str, row)): row
    for row in [
        ("inference", "fp32", 64, "tf32"),
        ("inference", "fp32", 1, "tf32"),
        ("training", "fp32", 64, "tf32"),
        ("training", "tf32", 64, "bf16"),
    ]
}
# The allowed error is twice PyTorch's own at that precision, clamped to these bounds.
# Even in float32 rounding flips some ReLUs, and that moves a deep network's gradients.
LOGIT_TOLERANCES = 1e-3, 0.1
UPDATE_TOLERANCES = 0.1, 0.5
LOSS_TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "bf16": 1e-2}


def errors(ours: Result, theirs: Result, exact: Result, precision: str) -> tuple[float, float, bool]:
    """anyconv's, PyTorch's, and whether rounding explains anyconv's."""
    found, peer, expected = (each.values if each.update is None else each.update for each in (ours, theirs, exact))
    own_error, peer_error = (
        float(np.linalg.norm(each - expected) / np.linalg.norm(expected)) for each in (found, peer)
    )
    least, most = LOGIT_TOLERANCES if exact.update is None else UPDATE_TOLERANCES
    has_loss = exact.update is None or abs(ours.values / exact.values - 1) <= LOSS_TOLERANCES[precision]
    return own_error, peer_error, bool(has_loss) and own_error <= min(max(2 * peer_error, least), most)


def _time_start(case: Case, cache: str) -> tuple[float, float]:
    """Seconds to import anyconv and make the model, and from there to the first result."""
    os.environ.update(ANYCONV_CACHE_DIR=cache, CUDA_CACHE_PATH=cache)  # the second is the driver's own cache
    _ = case.data
    start = time.perf_counter()
    model = anyconv_model(case)
    made = time.perf_counter()
    load_anyconv(case, model=model).wait()
    return made - start, time.perf_counter() - made


def time_starts(case: Case) -> Row:
    row: Row = {}
    with tempfile.TemporaryDirectory() as cache:
        for which in ("first", "second"):
            with new_process() as process:
                model, session = process.submit(_time_start, case, cache).result()
            print(f"{case.network} {case.work}, {which} start: {session:.2f} s, after {model:.2f} s to make the model")
            row[f"{which} start, s"] = session
    return row


def _recorder(row: str, options: argparse.Namespace, machine: str, versions: list[str]) -> Recorder:
    work, precision, batch, _ = ROWS[row]
    name = f"gpu {row}" + " compile" * options.compile + " tune" * options.tune
    title = f"{'NumPy' if work == 'numpy' else work}, {precision}, {batch}" + ", tuned" * options.tune
    return Recorder(options.record, name, title, machine, None, versions)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tune", action="store_true", help="call tune_kernels before inference")
    parser.add_argument("--compile", action="store_true", help="give PyTorch's models to torch.compile")
    parser.add_argument("--no-starts", action="store_true", help="do not time start-up")
    add_record_option(parser)
    options = parser.parse_args()

    agree = True
    with tempfile.TemporaryDirectory() as folder, new_process() as own, new_process() as peer:
        os.environ.setdefault("ANYCONV_CACHE_DIR", folder)  # so that no earlier tuning counts unasked
        driver = own.submit(driver_version)
        weights = {network: Path(folder, f"{network}.safetensors") for network in options.networks}
        for network, path in weights.items():
            peer.submit(write_weights, network, path).result()
        machine, versions = peer.submit(torch_setup).result()
        versions.append(driver.result())
        print(f"{machine}; {', '.join(versions)}; median milliseconds\n")
        print(f"{'row':<24}{'network':<17}{'anyconv':>9}{'PyTorch':>9}{'speed-up':>10}{'error':>10}{'peer error':>12}")
        for row in options.rows:
            ratios, recorder = [], _recorder(row, options, machine, versions)
            for network, path in weights.items():
                case = Case(network, path, *ROWS[row])
                contenders: dict[str, Callable[[], Loaded]] = {
                    "own": functools.partial(load_anyconv, case, options.tune),
                    "peer": functools.partial(load_torch, case, options.compile),
                }
                ours, theirs = take_turns_in({"own": own, "peer": peer}, contenders, options.rounds).values()
                exact = peer.submit(float32_result, case).result()
                error, peer_error, is_rounding = errors(ours.result, theirs.result, exact, case.precision)
                agree &= is_rounding
                ratios.append(theirs.seconds / ours.seconds)
                times = "".join(f"{1e3 * each.seconds / case.burst:>9.2f}" for each in (ours, theirs))
                print(f"{row:<24}{network:<17}{times}{ratios[-1]:>9.2f}x{error:>10.1e}{peer_error:>12.1e}", flush=True)
                if is_rounding:
                    title = "torch.compile" if options.compile else "PyTorch"
                    peers = {f"{title} {case.peer_precision}": theirs.seconds / case.burst}
                    recorder.add(network, comparison(ours.seconds / case.burst, peers))
            print(f"{row:<24}{'geometric mean':<35}{statistics.geometric_mean(ratios):>9.2f}x\n", flush=True)
        if not options.no_starts:
            first = options.networks[0]
            recorder = Recorder(options.record, "start-up", f"{first}, fp32, batch 64", machine, None, versions)
            for work in ("inference", "training"):
                recorder.add(work, time_starts(Case(first, weights[first], work, "fp32", 64, "fp32")))
    if not agree:
        print("\nThe engines' results differ by more than rounding.", file=sys.stderr)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
