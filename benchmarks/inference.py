"""Times inference beside other engines, and checks that they agree."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from bandwidth import measure_bandwidth
from command_line import exit_status, usual_parser
from engines import ENGINES, PEERS, SAMPLE_BY_SAMPLE, Array, Run
from turns import Work, take_turns

TOLERANCE = 1e-4  # of the largest output
FILES = Path(__file__).parents[1] / "build" / "networks"


def _prepare(load: Callable[[], Run], x: Array) -> Work:
    return partial(load(), x)


def measure(loads: Mapping[str, Callable[[], Run]], x: Array, rounds: int) -> dict[str, tuple[float, Array]]:
    """Each engine's median time, and its output."""
    contenders = {engine: partial(_prepare, load, x) for engine, load in loads.items()}
    return {engine: (found.seconds, found.result) for engine, found in take_turns(contenders, rounds).items()}


def network_file(name: str, batch: int) -> Path:
    """Files are kept, because exporting and converting take longer than timing."""
    from networks import export

    path = FILES / f"{name}_batch{batch}.onnx"
    if not path.exists():
        FILES.mkdir(parents=True, exist_ok=True)
        export(name, batch, path)
    return path


def main() -> int:
    # Imported here, because the engines' processes import this file too.
    from anyconv.backends.cpu import host_engine
    from networks import NETWORKS

    parser = usual_parser(__doc__, rounds=9)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--json", type=Path, help="where to save the times, for chart.py")
    options = parser.parse_args()

    host = host_engine(threads=options.threads)
    setting = f"{host.identity}; float32, batch {options.batch}"
    print(setting)
    print(
        f"FMA peak {host.measure_peak() / 1e9:.0f} GFLOP/s, memory {measure_bandwidth(options.threads) / 1e9:.0f} GB/s"
    )
    print(", ".join(f"{peer} {version(peer)}" for peer in options.peers))
    print("\nMedian milliseconds, anyconv's speed-up, and the largest difference relative to the largest output")
    print(f"{'network':<16}{'anyconv':>9}" + "".join(f"{peer:>18}" for peer in options.peers) + f"{'difference':>12}")
    times, differences = {}, []
    for name in options.networks:
        x = np.random.default_rng(1).standard_normal((options.batch, *NETWORKS[name]), np.float32)
        batches = {engine: 1 if engine in SAMPLE_BY_SAMPLE else options.batch for engine in ["anyconv", *options.peers]}
        paths = {engine: network_file(name, batch) for engine, batch in batches.items()}
        loads = {engine: partial(ENGINES[engine], path, options.threads) for engine, path in paths.items()}
        results = measure(loads, x, options.rounds)
        times[name] = {engine: seconds for engine, (seconds, _) in results.items()}
        own_seconds, own = results.pop("anyconv")
        difference = np.max([np.abs(own - output).max() / np.abs(output).max() for _, output in results.values()])
        differences.append(float(difference))
        peers = "".join(f"{seconds * 1e3:>11.2f}{seconds / own_seconds:>6.2f}x" for seconds, _ in results.values())
        print(f"{name:<16}{own_seconds * 1e3:>9.2f}{peers}{difference:>12.1e}", flush=True)
    if options.json:
        options.json.write_text(json.dumps({"setting": setting, "seconds": times}))
    return exit_status(differences, TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
