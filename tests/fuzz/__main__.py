"""`make fuzz`: gives damaged inputs to all that anyconv parses."""

import argparse
import sys
import tempfile

from fuzz import driver


def report(name, tally):
    for place, (first, seeds) in tally.faults.items():
        print(f"--- {name}: {place}, {len(seeds):,} times, with seeds {seeds[:5]}\n{first}")
    results, errors, faults = (tally.outcomes[outcome] for outcome in ("result", "error", "fault"))
    print(
        f"{name}: {tally.outcomes.total():,} cases in {tally.seconds:.0f} CPU seconds: {results:,} results, "
        f"{errors:,} ac.Errors, {faults:,} faults. Slowest: {tally.slowest[0]:.2f} s (seed {tally.slowest[1]}).",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", default=driver.TARGETS, help=f"of {', '.join(driver.TARGETS)}")
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time for each target")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--replay", type=int, metavar="SEED", help="runs one case in this process, and keeps its files")
    options = parser.parse_args()
    faults = 0
    for name in options.targets:
        if options.replay is not None:
            print(f"The files are in {(folder := tempfile.mkdtemp(prefix='anyconv-fuzz-'))}")
            print(driver.run_case(driver.load(name), options.replay, folder))
        else:
            report(name, tally := driver.fuzz(name, options.seconds, first_seed=options.first_seed))
            faults += tally.outcomes["fault"]
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
