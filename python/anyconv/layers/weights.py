"""Giving a model weights by name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..errors import ModelError, some
from ..files import PathLike
from ..graph import State, assign, value_for
from .weight_files import read_safetensors


def load(states: Mapping[str, State], source: Mapping[str, Any] | PathLike, *, strict: bool, owner: str) -> None:
    if isinstance(source, (str, os.PathLike)):
        source = read_safetensors(source)[0]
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
