"""Compares random kernels and graphs with outside oracles: `PYTHONPATH=tests python -m differential --help`.

It exits with 1 after a mismatch, or if a run of the full size left out an algorithm.
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before the oracles load, or their idle threads spin
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from differential.cases import KINDS

SIDES = ("host",)  # modules of this folder
FULL = {"kernels": 20_000, "graphs": 2_000, "gradients": 1_000}


def run(side, kind, seeds):
    module, tally, failed = importlib.import_module(f"differential.{side}"), Counter(), 0
    for seed in seeds:
        try:
            KINDS[kind](module, seed, tally)
        except AssertionError as error:
            failed += 1
            print(f"MISMATCH in --{kind} 1 --first {seed}: {error}", flush=True)
    return tally, failed


def report(tally, required):
    """Prints how often each algorithm ran on each engine, and returns whether all the required ones did."""
    rows, columns = sorted({row for row, _ in tally} | set(required)), sorted({column for _, column in tally})
    width = max(map(len, rows))
    print(" " * width, *(f"{column:>10}" for column in columns))
    for row in rows:
        print(row.ljust(width), *(f"{tally[row, column]:>10}" for column in columns))
    return all(tally[row, column] for row in required for column in columns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", choices=SIDES, default=SIDES[0])
    for kind, count in FULL.items():
        parser.add_argument(f"--{kind}", type=int, metavar="CASES", help=f"with no such option, {count:,}")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    counts = {kind: count for kind in FULL if (count := getattr(options, kind))} or FULL
    required, is_good = importlib.import_module(f"differential.{options.side}").REQUIRED, True
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        for kind, count in counts.items():
            start, seeds = time.monotonic(), range(options.first, options.first + count)
            shares = [seeds[index :: options.processes] for index in range(options.processes)]
            results = (pool.map if options.processes > 1 else map)(partial(run, options.side, kind), shares)
            tallies, failed = zip(*results, strict=True)
            tally = sum(tallies, Counter())
            notes = "".join(f"{tally.pop(key):,} {key}, " for key in list(tally) if isinstance(key, str))
            is_complete = report(tally, required.get(kind, ())) or count < FULL[kind]
            print(
                f"{kind}: {count:,} cases, {tally.total():,} kernels, {notes}{sum(failed)} mismatches, "
                f"{time.monotonic() - start:.0f} s{'' if is_complete else '; an algorithm was LEFT OUT'}\n",
                flush=True,
            )
            is_good &= is_complete and not any(failed)
    return int(not is_good)


if __name__ == "__main__":
    sys.exit(main())
