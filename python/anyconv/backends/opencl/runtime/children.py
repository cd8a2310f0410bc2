"""Child processes that use a device on this process's behalf, with its kernel sources."""

from __future__ import annotations

import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from . import source
from .context import describe
from .driver import list_devices

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def run_child(
    work: Callable[..., None], device: cl.Device, *arguments: Any, seconds: float
) -> subprocess.CompletedProcess[bytes]:
    """Runs `work(device, *arguments)`. Raises an OSError if no child can start, and TimeoutExpired after `seconds`."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("This application has no Python interpreter to start.")
    job = pickle.dumps((work, describe(device), dict(source.texts), arguments))
    command = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
    return subprocess.run(command, input=job, capture_output=True, timeout=seconds, check=False)


def serve() -> None:
    work, description, texts, arguments = pickle.load(sys.stdin.buffer)
    source.texts.update(texts)
    work(next(each for each in list_devices() if describe(each) == description), *arguments)
