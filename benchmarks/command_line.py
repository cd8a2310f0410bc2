"""What the benchmarks' commands share. anyconv is imported late, because a peer's process imports this file too."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Mapping
from importlib.metadata import version

from results import Recorder

PEER_NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "ncnn": "ncnn", "torch": "PyTorch"}  # by package


def usual_parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    from anyconv.backends.cpu.threads import choose_threads

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=choose_threads(None))
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def add_record_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--record", action="store_true", help="store the figures in results.json, for `make figures`")


def add_precision_option(parser: argparse.ArgumentParser, help: str, *more: str) -> None:
    parser.add_argument("--precision", choices=("fp32", "bf16", *more), default="fp32", help=help)


def host_recorder(enabled: bool, name: str, work: str, threads: int, *packages: str) -> Recorder:
    """For a run on the CPU, beside the peers in these packages."""
    machine = host(threads).rpartition(", ")[0].replace("(R)", "")
    versions = [f"{PEER_NAMES[package]} {version(package)}" for package in packages]
    return Recorder(enabled, name, work, machine, threads, versions)


def host(threads: int) -> str:
    """The processor, the instruction set and the threads."""
    from anyconv.backends.cpu import native

    return f"{native.processor_name()}, {instruction_set()}, {threads} thread{'s' * (threads > 1)}"


def instruction_set() -> str:
    from anyconv.backends.cpu.isa import choose_instruction_set

    return choose_instruction_set(None)


def print_summary(speed_ups: Mapping[str, float], peer: str) -> None:
    """Of a speed-up for each network."""
    mean, worst = statistics.geometric_mean(speed_ups.values()), min(speed_ups, key=speed_ups.__getitem__)
    print(f"\nOver {peer}: geometric mean {mean:.2f}x, worst {speed_ups[worst]:.2f}x ({worst})")


def exit_status(differences: list[float], tolerance: float) -> int:
    """Times of results that differ are worth nothing, so that is a failure. So is a NaN."""
    if all(difference <= tolerance for difference in differences):
        return 0
    print(f"\nResults differ by more than {tolerance}.", file=sys.stderr)
    return 1
