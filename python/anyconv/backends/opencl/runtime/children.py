"""Child processes that use a device on this process's behalf, with its kernel sources."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl

from ....system.thread_pool import background
from . import source
from .context import describe
from .driver import list_devices

_USUAL_CHILDREN, _MOST_CHILDREN = 4, 8
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_HEARTBEAT_SECONDS = 0.5


class Ending(NamedTuple):
    output: bytes  # with stray blank lines
    status: int | None  # None if the child ran out of time


def most_children(device: cl.Device) -> int:
    """At a time. Each has a context, which takes some hundred MB, so only a device with over 16 GiB gets more."""
    return min(max(device.global_mem_size // (4 << 30), _USUAL_CHILDREN), _MOST_CHILDREN)


def run_children(
    work: Callable[..., None], device: cl.Device, jobs: Sequence[tuple[Any, ...]], seconds: float
) -> list[Ending]:
    """Runs each `work(device, *job)` in a child of its own, for up to `seconds`. An OSError says that none can start.

    No child outlives the call, however that ends.
    """
    # An application that is frozen, or that embeds Python, may name its own program as the interpreter.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        raise OSError("This application has no Python interpreter to start.")
    description = describe(device)
    alike = _devices_like(description)
    index = alike.index(device) if device in alike else 0  # or every rank's children would crowd the first GPU
    messages = [pickle.dumps((work, description, index, dict(source.texts), job)) for job in jobs]
    width = most_children(device)
    waves = (messages[first : first + width] for first in range(0, len(messages), width))
    return [ending for wave in waves for ending in _run_together(wave, seconds)]


def _devices_like(description: str) -> list[cl.Device]:
    return [device for device in list_devices() if describe(device) == description]


def _run_together(messages: Sequence[bytes], seconds: float) -> list[Ending]:
    def attend(job: tuple[subprocess.Popen[bytes], bytes]) -> Ending:
        child, message = job
        with child:
            try:
                return Ending(child.communicate(message, seconds)[0], child.returncode)
            except subprocess.TimeoutExpired:
                child.kill()
                return Ending(child.communicate()[0], None)

    command, endings = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)], []
    with contextlib.ExitStack() as cleanup:
        for message in messages:
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            cleanup.callback(child.wait)
            cleanup.callback(child.kill)
            endings.append(background("children", _MOST_CHILDREN).submit(attend, (child, message)))
        return [ending.result() for ending in endings]


def _end_with_parent() -> None:
    """A parent that is killed stops no child. But writing to it then fails, on every system."""
    with contextlib.suppress(OSError):
        while True:
            os.write(1, b"\n")
            time.sleep(_HEARTBEAT_SECONDS)
    os._exit(1)


def serve() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    work, description, index, texts, job = pickle.load(sys.stdin.buffer)
    source.texts.update(texts)
    work(_devices_like(description)[index], *job)
