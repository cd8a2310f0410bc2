"""Checkpoints: a safetensors file with the weights and the optimizer's state, and the rest as JSON in its metadata.

docs/training.md describes the format. Every later release must read it, so it holds no name that is not public.
"""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .. import layers
from ..errors import Error, ModelError, UnwritableFileError, some
from ..files import PathLike, remove_leftovers
from ..graph import Array, Parameter, State, Value, assign, value_for
from ..layers.layer import Layer
from ..layers.weight_files import read_safetensors, write_safetensors
from .optimizer import Optimizer, Steps
from .progress import Best, Progress

FORMAT_VERSION = 1
_KEY = "anyconv_checkpoint"


def checked_path(path: object) -> Path | None:
    if path is not None and not isinstance(path, (str, os.PathLike)):
        raise ModelError(f"fit needs a path as `checkpoint`, got {path!r}.")
    return None if path is None else Path(path).expanduser()


def prepare_folder(path: Path) -> None:
    """Fails now, and not after an epoch's work."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        remove_leftovers(path)
    except OSError as error:
        raise UnwritableFileError(f'A checkpoint cannot be written in "{path.parent}": {error.strerror}.') from None


def save(path: PathLike, model: Layer, optimizer: Optimizer, progress: Progress) -> None:
    arrays, text = contents(model, optimizer, progress)
    write_safetensors(path, arrays, {_KEY: text})


def load(path: PathLike, model: Layer, optimizer: Optimizer) -> Progress:
    arrays, metadata = read_safetensors(path)
    if _KEY not in metadata:
        raise ModelError(f'"{path}" holds weights but is not a checkpoint. Give the checkpoint another path.')
    return restore(arrays, metadata[_KEY], model, optimizer, f'"{path}"')


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "anyconv"


def _optimizer_type(optimizer: Optimizer) -> str:
    """Its name in `ac.optim`, for a user's subclass too."""
    return next(filter(_is_ours, type(optimizer).__mro__)).__name__


def _layer_types(model: Layer) -> dict[str, str | None]:
    """What tells apart two models whose weights have the same names and shapes. Our internal classes have None."""
    return {
        name: None if _is_ours(type(layer)) and layer.layer_type not in layers.__all__ else layer.layer_type
        for name, layer in model._walk()
        if name
    }


def contents(model: Layer, optimizer: Optimizer, progress: Progress) -> tuple[dict[str, Array], str]:
    parameters, steps = model._parameters(), optimizer._steps
    arrays = {f"model/{name}": array for name, array in model.state_dict().items()}
    if progress.best is not None:
        arrays |= {f"best/{name}": array for name, array in progress.best.weights.items()}
    for name, parameter in parameters.items():
        for slot, state in optimizer._slots.get(parameter, {}).items():
            arrays[f"optimizer/{slot}/{name}"] = state.data
    facts = {
        "version": FORMAT_VERSION,
        "optimizer": _optimizer_type(optimizer),
        "layers": _layer_types(model),
        "steps": steps.total,
        "parameter_steps": {name: steps.by_parameter.get(parameter, 0) for name, parameter in parameters.items()},
        "seed": progress.seed,
        "history": {
            name: [value if math.isfinite(value) else str(value) for value in series]
            for name, series in progress.history.items()
        },
        "best_epoch": progress.best and progress.best.epoch,
    }
    return arrays, json.dumps(facts)


def restore(arrays: Mapping[str, Array], text: str, model: Layer, optimizer: Optimizer, source: str) -> Progress:
    """Gives `contents` to the model and the optimizer, or after an error leaves them as they were."""
    states, parameters = model._states(), model._parameters()
    try:
        facts = _facts(text)
        if facts["optimizer"] != _optimizer_type(optimizer):
            raise ModelError(f"it was written with {facts['optimizer']}, not {_optimizer_type(optimizer)}.")
        _require_same_model(facts["layers"], _below("model/", arrays), model)
        values = {states[name]: value for name, value in _values("model/", arrays, states).items()}
        progress = Progress(facts["seed"], {name: list(map(float, each)) for name, each in facts["history"].items()})
        if facts["best_epoch"] is not None:
            weights = {name: value.array for name, value in _values("best/", arrays, states).items()}
            progress.best = Best(facts["best_epoch"], weights)
        slots = _slot_values(arrays, parameters, optimizer)
        if facts["parameter_steps"].keys() != parameters.keys():
            raise ModelError("it is from another model, which has other parameters.")
    except Error as error:
        raise ModelError(f"Cannot resume from {source}: {error}") from None
    counts = {parameters[name]: count for name, count in facts["parameter_steps"].items()}
    steps = Steps(facts["steps"], {**optimizer._steps.by_parameter, **counts})
    values |= optimizer._fresh_slots(parameters.values())  # it may have gone further than the checkpoint
    assign(values | {optimizer._slot(*owner): value for owner, value in slots.items()}, (optimizer, "_steps", steps))
    return progress


def _is_integer(value: object, least: int, most: float) -> bool:
    return type(value) is int and least <= value <= most


def _is_dict_of(value: object, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(map(is_item, value.values()))


def _is_series(value: object) -> bool:
    """JSON has no numbers for NaN and infinity."""
    return isinstance(value, list) and all(
        type(each) is float or _is_integer(each, -(2**53), 2**53) or each in ("nan", "inf", "-inf") for each in value
    )


def _is_history(value: Any) -> bool:
    return _is_dict_of(value, _is_series) and "loss" in value and len(set(map(len, value.values()))) == 1


def _facts(text: str) -> dict[str, Any]:
    """The metadata, with every field known to be in order. Fields that a later release has added are passed over."""
    try:
        facts = json.loads(text)
    except (ValueError, RecursionError):
        facts = None
    if not isinstance(facts, dict):
        raise ModelError("it is damaged: its metadata is not a JSON object.")
    if _is_integer(facts.get("version"), FORMAT_VERSION + 1, math.inf):
        raise ModelError(
            f"it has format version {facts['version']}, and this anyconv reads up to {FORMAT_VERSION}. Upgrade anyconv."
        )
    checks: dict[str, Callable[[Any], bool]] = {  # each may rely on those before it
        "version": lambda value: _is_integer(value, 1, FORMAT_VERSION),
        "optimizer": lambda value: isinstance(value, str),
        "layers": lambda value: _is_dict_of(value, lambda kind: kind is None or isinstance(kind, str)),
        "steps": lambda value: _is_integer(value, 0, 2**53),
        "parameter_steps": lambda value: _is_dict_of(value, lambda count: _is_integer(count, 0, facts["steps"])),
        "seed": lambda value: _is_integer(value, 0, math.inf),
        "history": _is_history,
        "best_epoch": lambda value: value is None or _is_integer(value, 1, len(facts["history"]["loss"])),
    }
    for name, is_right in checks.items():
        if name not in facts or not is_right(facts[name]):
            raise ModelError(f'it is damaged: "{name}" in its metadata is missing or wrong.')
    return facts


def _below(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}


def _require_same_model(stored_types: Mapping[str, str | None], stored: Mapping[str, Array], model: Layer) -> None:
    types = _layer_types(model)
    changed = {name for name, kind in types.items() if kind and stored_types.get(name) not in (kind, None)}
    if differences := stored.keys() ^ model._states().keys() or changed | (stored_types.keys() ^ types.keys()):
        raise ModelError(f"it is from another model, which differs in {some(sorted(differences))}.")


def _values(prefix: str, arrays: Mapping[str, Array], states: Mapping[str, State]) -> dict[str, Value]:
    """For each state, the tensor that has its name after `prefix`."""
    values = {}
    for name, state in states.items():
        array = arrays.get(prefix + name)
        if array is None or array.dtype != state.dtype:
            raise ModelError(f'it is damaged: it has no tensor "{prefix}{name}" of {state.dtype}.')
        values[name] = value_for(state, array, f'it is from another model: "{name}"')
    return values


def _slot_values(
    arrays: Mapping[str, Array], parameters: Mapping[str, Parameter], optimizer: Optimizer
) -> dict[tuple[Parameter, str], Value]:
    """A parameter that has not been trained has none, and the optimizer's settings decide on some of the others."""
    values: dict[tuple[Parameter, str], Value] = {}
    others = {key for key in arrays if not key.startswith(("model/", "best/"))}
    for slot in optimizer._slot_names:
        prefix = f"optimizer/{slot}/"
        owners = {name: parameter for name, parameter in parameters.items() if prefix + name in arrays}
        values |= {(owners[name], slot): value for name, value in _values(prefix, arrays, owners).items()}
        others -= {prefix + name for name in owners}
    if others:
        raise ModelError(f"it is damaged: nothing here has a use for {some(sorted(others))}.")
    return values
