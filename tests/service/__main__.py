"""`make long-runs`: each chore of a service, in a new process, must leave what that process holds level."""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path

from service import chores, gauges

IDLE_SECONDS = 25


def main():
    known = {chore.set_up.__name__: chore for chore in chores.CHORES}
    parser = argparse.ArgumentParser(prog="python -m service", description=__doc__)
    parser.add_argument("names", nargs="*", default=[*known, "idle"], help=f"of {', '.join(known)} and idle")
    parser.add_argument("--device", default="cpu")
    options, context, failures = parser.parse_args(), multiprocessing.get_context("spawn"), 0
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder, context.Pool(1, chores.use_device, [options.device]) as pool:
            if name == "idle":
                seconds, wakings = pool.apply(gauges.idle_cost, (IDLE_SECONDS, Path(folder)))
                # NVIDIA's driver has threads of its own that poll.
                is_right = seconds < 0.005 and not wakings if options.device == "cpu" else seconds < IDLE_SECONDS / 500
                facts = f"for {IDLE_SECONDS} s: {seconds * 1e3:.1f} ms of CPU time, {wakings} wakings"
            else:
                set_up, count, _ = known[name]
                grown = pool.apply(gauges.growth, (set_up, count // 5, count, Path(folder)))
                is_level = grown.peak_bytes <= gauges.MOST_BYTES and grown.objects <= gauges.MOST_OBJECTS
                is_right = is_level and grown.threads <= 0 and grown.open_files <= 0
                facts = (
                    f"{count:7,} times: {grown.peak_bytes / 2**20:+.1f} MiB at the peak, "
                    f"{grown.threads:+} threads, {grown.open_files:+} open files, {grown.objects:+} objects"
                )
        print(f"{name:18} {facts}{'' if is_right else '  FAILED'}", flush=True)
        failures += not is_right
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
