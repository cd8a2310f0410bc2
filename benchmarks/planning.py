"""Times loading, planning and saving at 1,000 and 10,000 nodes. A linear stage takes ten times as long."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

from long_graphs import KINDS, stages


def _seconds(kind: str, count: int, folder: Path) -> dict[str, float]:
    found = {}
    for name, stage in stages(kind, count, folder).items():
        start = time.process_time()
        stage()
        found[name] = time.process_time() - start
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"of {', '.join(KINDS)}")
    parser.add_argument("--nodes", type=int, nargs=2, default=[1000, 10_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names = _seconds("convolutions", 10, Path(folder))  # imports all that is needed
        print(f"CPU seconds for {options.nodes[0]:,} and {options.nodes[1]:,} nodes, and their ratio\n")
        print(f"{'':<22}" + "".join(f"{name:>22}" for name in names))
        for kind in options.kinds:
            few, many = (_seconds(kind, count, Path(folder)) for count in options.nodes)
            cells = (f"{few[name]:>9.2f}{many[name]:>7.2f}{many[name] / few[name]:>5.0f}x" for name in names)
            print(f"{kind:<22}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
