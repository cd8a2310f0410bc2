"""Times ResNet-50's training step on a GPU through torch.compile's anyconv backend, beside Session.train_step.

Both start from the same module, and from a batch in host memory. The backend's weights, gradients and optimizer stay on
the host too, so they cross the bus in every step. Eager PyTorch on CUDA, in float32, is the judge of the losses.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from command_line import add_record_option, exit_status
from gpu_engines import driver_version, torch_setup
from results import Recorder, comparison
from torch_compile import network
from turns import Work, new_process, take_turns_in

RATE, MOMENTUM = 2e-4, 0.9
CHECKED_STEPS = 3
TOLERANCE = 0.05  # of the fall of the loss in those steps. Rounding flips some ReLUs, which moves the gradients.

Step = Callable[[], float]


def _in_a_pytorch_loop(model: Any, forward: Any, x: Any, y: Any, device: str) -> Step:
    import torch

    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _backend(model: Any, x: Any, y: Any, device: str) -> Step:
    import torch

    return _in_a_pytorch_loop(model, torch.compile(model, backend="anyconv", options={"devices": device}), x, y, "cpu")


def _session(model: Any, x: Any, y: Any, device: str) -> Step:
    import anyconv as ac

    loss, optimizer = ac.losses.CrossEntropy(), ac.optim.SGD(RATE, momentum=MOMENTUM)
    return partial(ac.Session(model, device).train_step, x.numpy(), y.numpy(), loss=loss, optimizer=optimizer)


def _cuda(model: Any, x: Any, y: Any, device: str) -> Step:
    import torch

    torch.backends.cudnn.allow_tf32 = False
    return _in_a_pytorch_loop(model.cuda(), model, x, y, "cuda")


CONTENDERS = {"anyconv": _backend, "Session.train_step": _session, "PyTorch on CUDA": _cuda}
_steps: list[Step] = []  # in a contender's process


def _fall_of_the_loss(title: str, batch: int, device: str) -> float:
    import torch

    model = network("resnet50").train()
    x, y = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    _steps[:] = [CONTENDERS[title](model, x, y, device)]
    losses = [_steps[0]() for _ in range(CHECKED_STEPS)]
    print(f"{title}: losses", *(f"{loss:.4f}" for loss in losses), flush=True)
    return losses[0] - losses[-1]


def _work() -> Work:
    return _steps[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--rounds", type=int, default=5)
    add_record_option(parser)
    options = parser.parse_args()

    with ExitStack() as stack:
        processes = {title: stack.enter_context(new_process()) for title in CONTENDERS}
        started = {
            title: process.submit(_fall_of_the_loss, title, options.batch, options.device)
            for title, process in processes.items()
        }
        *falls, expected = (each.result() for each in started.values())
        measured = take_turns_in(processes, dict.fromkeys(processes, _work), options.rounds)
        machine, versions = processes["PyTorch on CUDA"].submit(torch_setup).result()
        versions.append(processes["anyconv"].submit(driver_version).result())
    seconds = {title: each.seconds for title, each in measured.items()}
    differences = [abs(fall / expected - 1) for fall in falls]
    times = ", ".join(f"{title} {each * 1e3:.1f}" for title, each in seconds.items())
    print(f"{machine}; float32; batch {options.batch}; ms: {times}; difference {max(differences):.0e}")
    if max(differences) <= TOLERANCE:
        work = f"an SGD step at batch {options.batch}"
        recorder = Recorder(options.record, "backend gpu", work, machine, None, versions)
        recorder.add("resnet50", comparison(seconds.pop("anyconv"), seconds))
    return exit_status(differences, TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
