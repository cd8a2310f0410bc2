"""Parallel compilation in child processes, which fill the disk cache. NVIDIA's driver builds one program at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

import pyopencl as cl

from ....system.portability import usable_processors
from .children import most_children, run_children
from .context import DeviceContext, cache_key
from .driver import check_process
from .program_cache import is_writable, load_binary
from .source import Source

_SERIAL_PLATFORMS = ("NVIDIA CUDA",)
_LEAST_SHARE = 5  # programs that pay for starting a child
_SECONDS = 10  # for each program. Giving up early loses nothing that a child has finished.


def precompile(context: DeviceContext, device: cl.Device, sources: Iterable[Source]) -> None:
    """Whatever a child does not finish is left to the caller's own build, which also reports its errors."""
    check_process()
    absent = [source for source in dict.fromkeys(sources) if (device, source) not in context.programs]
    if context.platform.name not in _SERIAL_PLATFORMS or len(absent) < 2 * _LEAST_SHARE:
        return
    uncached = sorted((source for source in absent if not _is_cached(device, source)), key=str)
    children = min(len(uncached) // _LEAST_SHARE, usable_processors(), most_children(device))
    if children > 1 and is_writable():
        jobs = [(uncached[index::children],) for index in range(children)]
        with contextlib.suppress(OSError):
            run_children(_compile, device, jobs, _SECONDS * len(uncached) / children)
        context.compiled += [source for source in uncached if _is_cached(device, source)]


def _is_cached(device: cl.Device, source: Source) -> bool:
    return bool(load_binary(cache_key(device, source.text)))


def _compile(device: cl.Device, sources: Sequence[Source]) -> None:
    DeviceContext([device]).build(device, sources)
