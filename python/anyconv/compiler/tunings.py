"""The files in which tuning results are kept: one for each engine identity, so one for each device and driver."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..backends import Engine
from ..files import atomic_write, cache_directory

FORMAT_VERSION = 1

_known: dict[Path, dict[str, str]] = {}
revision = 0  # grows when results are added, which outdates plans


def path_for(engine: Engine) -> Path:
    readable = re.sub(r"[^a-z0-9]+", "-", engine.identity.lower())[:48].strip("-")
    return cache_directory() / "tuning" / f"{readable}-{zlib.crc32(engine.identity.encode()):08x}.json"


def _read(path: Path) -> dict[str, str]:
    """A file that is absent, damaged or of another version holds no results."""
    try:
        contents = json.loads(path.read_bytes())
        return dict(contents["winners"]) if contents["version"] == FORMAT_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def stored(engine: Engine) -> Mapping[str, str]:
    path = path_for(engine)
    if path not in _known:
        _known[path] = _read(path)
    return _known[path]


def store(engine: Engine, winners: Mapping[str, str]) -> None:
    """Adds results. If the cache cannot be written, they still hold for this process."""
    global revision
    path = path_for(engine)
    _known[path] = {**stored(engine), **_read(path), **winners}
    revision += 1
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary:
            contents = {"version": FORMAT_VERSION, "device": engine.identity, "winners": _known[path]}
            temporary.write_text(json.dumps(contents, indent=1))
