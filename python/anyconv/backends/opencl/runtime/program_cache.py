"""The disk cache of program binaries and known-answer test results, so that a second start repeats neither."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from ....system.files import atomic_write, cache_directory

_FORMAT = b"anyconv program 1\n"


def _path(key: str, folder: str = "programs") -> Path:
    return cache_directory() / folder / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.bin"


def _header(key: str, binary: bytes) -> bytes:
    """Some drivers crash on a damaged binary, and all would run another program's. So neither must reach them."""
    return _FORMAT + hashlib.sha256(key.encode() + b"\0" + binary).digest()


def load_binary(key: str, folder: str = "programs") -> bytes | None:
    """The bytes that were stored under `key`; None if they are absent, stale or damaged."""
    try:
        contents = _path(key, folder).read_bytes()
    except OSError:
        return None
    binary = contents[len(_header("", b"")) :]
    return binary if contents.startswith(_header(key, binary)) else None


def is_writable() -> bool:
    folder = _path("").parent
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def store_binary(key: str, binary: bytes, folder: str = "programs") -> None:
    path = _path(key, folder)
    with contextlib.suppress(OSError):  # a cache that cannot be written costs time, nothing else
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary:
            temporary.write_bytes(_header(key, binary) + binary)
