"""Parallel compilation in child processes, which fill the disk cache. NVIDIA's driver builds one program at a time."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Iterable, Sequence

import pyopencl as cl

from ....system.portability import usable_processors
from ....system.thread_pool import ThreadPool
from .children import run_child
from .context import DeviceContext, cache_key
from .driver import check_process
from .program_cache import is_writable, load_binary
from .source import Source

_SERIAL_PLATFORMS = ("NVIDIA CUDA",)
_LEAST_SHARE = 5  # programs that pay for starting a child
_MOST_CHILDREN = 4  # each has a context, which takes some hundred MB of the device's memory
_SECONDS = 60  # for each program
_PARENTS = ThreadPool(_MOST_CHILDREN - 1)


def precompile(context: DeviceContext, device: cl.Device, sources: Iterable[Source]) -> None:
    """Whatever a child does not finish is left to the caller's own build, which also reports its errors."""
    check_process()
    absent = [source for source in dict.fromkeys(sources) if (device, source) not in context.programs]
    if context.platform.name not in _SERIAL_PLATFORMS or len(absent) < 2 * _LEAST_SHARE:
        return
    uncached = sorted((source for source in absent if not load_binary(cache_key(device, source.text))), key=str)
    children = min(len(uncached) // _LEAST_SHARE, usable_processors(), _MOST_CHILDREN)

    def start(share: Sequence[Source]) -> None:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            run_child(_compile, device, share, seconds=_SECONDS * len(share))

    if children > 1 and is_writable():
        _PARENTS.map(start, [uncached[index::children] for index in range(children)])
        context.compiled += uncached


def _compile(device: cl.Device, sources: Sequence[Source]) -> None:
    DeviceContext([device]).build(device, sources)
