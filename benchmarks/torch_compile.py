"""Times torch.compile's anyconv backend beside eager channels-last PyTorch and its default backend, Inductor.

All three run the same module in the same loop: a step of torch.optim.SGD at batch 16, or inference at batch 1.
Inductor takes minutes to compile a network that is not in its cache.
"""

from __future__ import annotations

import os
import runpy
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from typing import Any

from command_line import add_record_option, exit_status, host, host_recorder, usual_parser
from results import comparison
from training import TWINS
from turns import Work, new_process, take_turns

NETWORKS = ("resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0")
BACKENDS = {"anyconv": "anyconv", "PyTorch": None, "torch.compile": "inductor"}
WORKS = {"training": "an SGD step at batch 16", "inference": "inference at batch 1"}
TOLERANCE = 1e-4  # of the first loss


def network(name: str) -> Any:
    """With dropout off, so that the losses can be compared.

    BatchNorm gets the statistics of a batch. With its initial ones the signal fades, and any result would agree.
    """
    import torch

    import torch_networks

    torch.manual_seed(0)
    model = torch_networks.efficientnet_b0() if name == "efficientnet_b0" else runpy.run_path(str(TWINS))[name](1000)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
        elif hasattr(module, "inplace"):
            vars(module)["inplace"] = True
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 224, 224))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _work(name: str, work: str, backend: str | None, threads: int) -> Work:
    import torch

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    model, batch = network(name).train(work == "training"), 16 if work == "training" else 1
    forward = model if backend is None else torch.compile(model, backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    x, y = torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last), torch.randint(1000, (batch,))

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def infer() -> float:
        return float(forward(x).square().sum())

    return step if work == "training" else infer


def _first_call_seconds(name: str, work: str, backend: str, threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        call, start = _work(name, work, backend, threads), time.perf_counter()
        call()
        return time.perf_counter() - start


def main() -> int:
    parser = usual_parser(__doc__, rounds=5)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--first-call", action="store_true", help="time the compilation instead, with an empty cache")
    parser.add_argument("--eager-only", action="store_true", help="leave Inductor out")
    add_record_option(parser)
    options = parser.parse_args()
    work, threads = options.work, options.threads
    backends = {title: each for title, each in BACKENDS.items() if each != "inductor" or not options.eager_only}

    print(f"{host(threads)}; float32; torch {version('torch')}; {WORKS[work]}")
    differences = []
    for name in options.networks:
        run, seconds, difference = f"backend {work} {name}", {}, 0.0
        if options.first_call:
            run += " first call"
            for title, backend in backends.items():
                if backend is not None:
                    with new_process() as process:
                        seconds[title] = process.submit(_first_call_seconds, name, work, backend, threads).result()
        else:
            contenders = {title: partial(_work, name, work, backend, threads) for title, backend in backends.items()}
            measured = take_turns(contenders, options.rounds)
            seconds = {title: each.seconds for title, each in measured.items()}
            difference = abs(measured["anyconv"].result / measured["PyTorch"].result - 1)
        ours = seconds.pop("anyconv")
        peers = ", ".join(f"{title} {each * 1e3:.1f} ({each / ours:.2f}x)" for title, each in seconds.items())
        print(f"{name:<16} ms: anyconv {ours * 1e3:.1f}, {peers}; difference {difference:.0e}", flush=True)
        differences.append(difference)
        if difference <= TOLERANCE:  # a run for each network, since one may take minutes
            host_recorder(options.record, run, WORKS[work], threads, "torch").add(name, comparison(ours, seconds))
    return exit_status(differences, TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
