"""Weights by name, and safetensors files."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..errors import ModelError
from ..files import PathLike, atomic_write, diagnose, fitting, read_file
from ..graph import Array, State, assign, value_for

_TYPES = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": "?",
}


def some(names: Collection[str]) -> str:
    """A few of the names, for a message."""
    shown = ", ".join(f'"{name}"' for name in list(names)[:4])
    return f"{shown} and {len(names) - 4} more" if len(names) > 4 else shown or "none"


def load(states: Mapping[str, State], source: Mapping[str, Any] | PathLike, *, strict: bool, owner: str) -> None:
    if isinstance(source, (str, os.PathLike)):
        source = read_safetensors(source)
    if not isinstance(source, Mapping):
        raise ModelError(
            f"Weights come as a dict of arrays or the path of a safetensors file, got {type(source).__name__}."
        )
    # A file names a shared tensor once, and files from before PyTorch 0.4.1 have no num_batches_tracked.
    given = {states[name] for name in source if name in states}
    missing = [
        name for name, state in states.items() if state not in given and not name.endswith("num_batches_tracked")
    ]
    unexpected = [name for name in source if name not in states]
    if strict and (missing or unexpected):
        raise ModelError(f"The weights do not fit {owner}. Missing: {some(missing)}. Unexpected: {some(unexpected)}.")
    assign(
        {
            states[name]: value_for(states[name], source[name], f'"{name}" of {owner}')
            for name in source
            if name in states
        }
    )


def read_safetensors(path: PathLike) -> dict[str, Array]:
    return read_safetensors_with_metadata(path)[0]


def read_safetensors_with_metadata(path: PathLike) -> tuple[dict[str, Array], dict[str, str]]:
    import safetensors

    contents = read_file(path)
    try:
        with fitting(path, 2 * len(contents)):
            tensors = safetensors.deserialize(contents)
        # The library gives the metadata only of a file that it opens, and by now that may be another one.
        header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
    except (safetensors.SafetensorError, ValueError) as error:
        raise ModelError(f'"{path}" is not a whole safetensors file: {diagnose(contents) or error}.') from None
    arrays = {}
    for name, tensor in tensors:
        if tensor["dtype"] == "BF16":  # NumPy has no such type; it is the upper half of a float32
            flat = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif tensor["dtype"] in _TYPES:
            flat = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]])
        else:
            raise ModelError(f'"{name}" in "{path}" has the type {tensor["dtype"]}, which is not supported.')
        try:
            arrays[name] = flat.reshape(tensor["shape"])
        except ValueError as error:
            raise ModelError(f'"{name}" in "{path}" has a shape that no array can have: {error}') from None
    return arrays, header.get("__metadata__") or {}


def write_safetensors(path: PathLike, arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> None:
    import safetensors.numpy

    with atomic_write(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(dict(arrays), dict(metadata) if metadata else None))
