"""Times networks with attention or on volumes beside other engines, with the peak memory of each one's process.

attention_networks.py writes the files.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from command_line import (
    PEER_NAMES,
    add_precision_option,
    add_record_option,
    exit_status,
    host,
    host_recorder,
    instruction_set,
    print_summary,
    usual_parser,
)
from engines import PEERS, Array, Run, load_anyconv
from inference import BF16_TOLERANCE, TOLERANCE, largest_difference
from results import comparison
from turns import Work, take_turns
from zoo import random_inputs

NETWORKS = ("unet3d", "r3d_18", "mobilevit_s", "vit_s", "swin_t")
PEERS_BY_PRECISION = {"fp32": ("onnxruntime", "openvino"), "bf16": ("openvino-bf16",)}


def _prepare(load: Callable[[], Run], x: Array) -> Work:
    return partial(load(), x)


def main() -> int:
    parser = usual_parser(__doc__, rounds=5)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--networks", nargs="+", default=NETWORKS, help="the stems of files in the folder")
    add_precision_option(parser, "with bf16 the peer is OpenVINO at its defaults")
    add_record_option(parser)
    options = parser.parse_args()

    chosen = map(PEERS.__getitem__, PEERS_BY_PRECISION[options.precision])
    peers = {PEER_NAMES[peer.package] + " bf16" * peer.bf16: peer for peer in chosen}
    print(f"{host(options.threads)}; {options.precision}, batch 1")
    print("\nMedian milliseconds, peak megabytes, and the largest difference relative to the largest output")
    print(f"{'network':<14}" + "".join(f"{title:>16}" for title in ("anyconv", *peers)) + f"{'difference':>12}")
    status, speed_ups = 0, {}
    for name in options.networks:
        path = options.folder / f"{name}.onnx"
        (x,) = random_inputs(path).values()
        loads = {"anyconv": partial(load_anyconv, path, options.threads, precision=options.precision)}
        loads |= {title: partial(peer.load, path, options.threads) for title, peer in peers.items()}
        found = take_turns({title: partial(_prepare, load, x) for title, load in loads.items()}, options.rounds)
        cells = "".join(f"{each.seconds * 1e3:>10.2f}{each.megabytes:>6.0f}" for each in found.values())
        own = found.pop("anyconv")
        differences = [largest_difference(own.result, each.result) for each in found.values()]
        print(f"{name:<14}{cells}{np.max(differences):>12.1e}", flush=True)
        times = {title: each.seconds for title, each in found.items()}
        speed_ups[name] = min(times.values()) / own.seconds
        if exit_status(differences, BF16_TOLERANCE if options.precision == "bf16" else TOLERANCE):
            status = 1
            continue
        memory = {"MB": own.megabytes, **{f"{title} MB": each.megabytes for title, each in found.items()}}
        run = f"attention {options.precision} {instruction_set()} {name}"
        packages = (peer.package for peer in peers.values())
        recorder = host_recorder(options.record, run, "batch 1", options.threads, *packages)
        recorder.add(name, comparison(own.seconds, times) | {key: round(value) for key, value in memory.items()})
    print_summary(speed_ups, "the fastest peer" if len(peers) > 1 else next(iter(peers)))
    return status


if __name__ == "__main__":
    sys.exit(main())
