"""Reading and writing safetensors files."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np

from ..errors import ModelError
from ..files import PathLike, atomic_write, diagnose, fitting, read_file
from ..graph import Array

_TYPES = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": "?",
}


def read_safetensors(path: PathLike) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays and the metadata."""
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
