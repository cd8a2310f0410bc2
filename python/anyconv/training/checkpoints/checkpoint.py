"""Checkpoints: a safetensors file with the weights and the optimizer's state, and the rest as JSON in its metadata.

docs/training.md describes the format. Every later release must read it, so it holds no name that is not public.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ... import layers
from ...errors import Error, ModelError, some
from ...graph import Array, Parameter, State, Value, snapshot
from ...graph.state import adopt
from ...layers.base.layer import Layer
from ...layers.base.metadata import Record, assign_weights
from ...layers.base.weight_files import bytes_of, read_metadata, read_safetensors, write_safetensors
from ...layers.base.weights import Match, match
from ...system.files import PathLike
from ..optimizer import Optimizer, Steps
from ..progress import Best, Progress, Weights
from .metadata import FORMAT_VERSION, parsed, progress_facts, progress_of

Tensors = dict[str, Value]

_KEY, _CHECKSUM_KEY = "anyconv_checkpoint", "anyconv_checksum"
_CHUNK = 1 << 16  # bytes that are compared at a time


def checked_path(path: object) -> Path | None:
    if path is not None and not isinstance(path, (str, os.PathLike)):
        raise ModelError(f"fit needs a path as `checkpoint`, got {path!r}.")
    return None if path is None else Path(path).expanduser()


@dataclass(frozen=True)
class Stored:
    """A checkpoint that fits the model, of which nothing is assigned yet."""

    model: Layer
    progress: Progress
    weights: Weights
    steps: Steps
    slots: dict[str, dict[Parameter, Value]]  # by the slot's name
    checksum: str | None

    @property
    def final(self) -> Weights:
        """What the last stage left the model with, or would if it ended here."""
        return self.progress.final(self.weights)

    def restore(self, weights: Weights, record: Record, optimizer: Optimizer | None) -> None:
        """Assigns `weights` with their record and the optimizer's state at once, or after an error nothing."""
        if optimizer is None:
            assign_weights(self.model, weights, record)
            return
        if unknown := self.slots.keys() - optimizer._slot_names:
            raise ModelError(f"it is damaged: {optimizer_type(optimizer)} has no use for {some(sorted(unknown))}.")
        values = dict(weights)
        for parameter in self.steps.by_parameter:
            own = optimizer._slots.setdefault(parameter, {})
            found = {name: each[parameter] for name, each in self.slots.items() if parameter in each}
            own |= {name: adopt(State, value) for name, value in found.items() if name not in own}
            # It may have gone further than the checkpoint, and have more slots. Its plans keep using the same States.
            values |= {slot: found.get(name) or Value.of(optimizer._initial(parameter)) for name, slot in own.items()}
        steps = Steps(self.steps.total, {**optimizer._steps.by_parameter, **self.steps.by_parameter})
        assign_weights(self.model, values, record, (optimizer, "_steps", steps))


def save(path: PathLike, model: Layer, optimizer: Optimizer, progress: Progress) -> None:
    values, text = contents(model, optimizer, progress)
    write_safetensors(path, values, {_KEY: text, _CHECKSUM_KEY: checksum_of_tensors(values, text)})


def load(path: PathLike, model: Layer) -> Stored:
    arrays, metadata = read_safetensors(path)
    if _KEY not in metadata:
        raise ModelError(f'"{path}" holds weights but is not a checkpoint. Give the checkpoint another path.')
    values, checksum = {name: Value.of(array) for name, array in arrays.items()}, metadata.get(_CHECKSUM_KEY)
    try:
        facts = parsed(metadata[_KEY])
        if (facts["version"] > 1 or checksum is not None) and checksum != checksum_of_tensors(values, metadata[_KEY]):
            raise ModelError("it is damaged: its checksum is wrong. Put back a copy, or delete it to start afresh.")
        return _stored(values, facts, model, checksum)
    except Error as error:
        raise ModelError(f'Cannot resume from "{path}": {error}') from None


def checksum_in(path: PathLike) -> str | None:
    """The one that the file states, if it can be read."""
    try:
        return read_metadata(path).get(_CHECKSUM_KEY)
    except Error:
        return None


def adopt_all(arrays: Mapping[str, Array], text: str, record: Record, model: Layer, optimizer: Optimizer) -> Progress:
    """Gives rank 0's `contents` to the model and the optimizer."""
    try:
        facts = parsed(text)
        if facts["optimizer"] != optimizer_type(optimizer):
            raise ModelError(f"it was written with {facts['optimizer']}, not {optimizer_type(optimizer)}.")
        stored = _stored({name: Value.of(array) for name, array in arrays.items()}, facts, model, None)
        stored.restore(stored.weights, record, optimizer)
    except Error as error:
        raise ModelError(f"Cannot start from the state of rank 0: {error}") from None
    return stored.progress


def tensors_of(weights: Weights, model: Layer) -> Tensors:
    return {name: weights[state] for name, state in model._states().items() if state in weights}


def weights_of(tensors: Tensors, model: Layer) -> Weights:
    """For a model that a checkpoint of the same run has been loaded for."""
    found = match(model, tensors)
    return found.implied | _values("", tensors, found.states)


def checksum_of_tensors(values: Mapping[str, Value], text: str = "") -> str:
    names = sorted(values)
    listed = [[name, values[name].dtype.name, values[name].shape] for name in names]
    digest = hashlib.sha256(json.dumps([text, listed]).encode())
    for name in names:
        digest.update(bytes_of(values[name].peek()))
    return digest.hexdigest()


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "anyconv"


def optimizer_type(optimizer: Optimizer) -> str:
    """Its name in `ac.optim`, for a user's subclass too."""
    return next(filter(_is_ours, type(optimizer).__mro__)).__name__


def _layer_types(model: Layer) -> dict[str, str | None]:
    """What tells apart two models whose weights have the same names and shapes. Our internal classes have None."""
    return {
        name: None if _is_ours(type(layer)) and layer.layer_type not in layers.__all__ else layer.layer_type
        for name, layer in model._walk()
        if name
    }


def contents(model: Layer, optimizer: Optimizer, progress: Progress) -> tuple[Tensors, str]:
    """The tensors, none of them copied, and the metadata."""
    named, parameters, steps = model._states(), model._parameters(), optimizer._steps
    counts = steps.by_parameter
    states = {f"model/{name}": state for name, state in named.items()}
    for name, parameter in parameters.items():
        states |= {f"optimizer/{slot}/{name}": state for slot, state in optimizer._slots.get(parameter, {}).items()}
    values = dict(zip(states, snapshot(states.values()), strict=True))
    values |= {f"ema/{name}": value for name, value in tensors_of(progress.average, model).items()}
    aliases = {}
    if progress.best is not None:
        for name, state in named.items():
            latest = values[f"model/{name}"]
            if are_equal(best := progress.best.weights.get(state, latest), latest):
                aliases[f"best/{name}"] = f"model/{name}"
            else:
                values[f"best/{name}"] = best
    facts = {
        "version": FORMAT_VERSION,
        "optimizer": optimizer_type(optimizer),
        "layers": _layer_types(model),
        "steps": steps.total,
        "parameter_steps": {name: counts.get(parameter, 0) for name, parameter in parameters.items()},
    }
    return values, json.dumps(facts | progress_facts(progress) | {"aliases": aliases})


def are_equal(first: Value, second: Value) -> bool:
    if first is second:
        return True
    a, b = (np.asarray(bytes_of(value.peek())) for value in (first, second))
    return all(
        np.array_equal(a[start : start + _CHUNK], b[start : start + _CHUNK]) for start in range(0, a.size, _CHUNK)
    )


def _stored(values: Mapping[str, Value], facts: Mapping[str, Any], model: Layer, checksum: str | None) -> Stored:
    values = {key: values[twin] for key, twin in facts["aliases"].items() if twin in values} | dict(values)
    found = match(model, (key.removeprefix("model/") for key in values if key.startswith("model/")))
    _require_same_model(facts["layers"], found, model)
    used: set[str] = set()

    def weights_under(prefix: str) -> Weights:
        used.update(prefix + name for name in found.states)
        return found.implied | _values(prefix, values, found.states)

    progress, weights = progress_of(facts), weights_under("model/")
    if facts["best_epoch"] is not None:
        progress.best = Best(facts["best_epoch"], weights_under("best/"))
    averaged = {name: states for name, states in found.states.items() if f"ema/{name}" in values}
    progress.average = _values("ema/", values, averaged)
    used.update(f"ema/{name}" for name in averaged)

    # A parameter that has not been trained has no slots, and the optimizer's settings decide on some of the others.
    slots: dict[str, dict[Parameter, Value]] = {}
    for key in sorted(values.keys() - used):
        slot, _, name = key.removeprefix("optimizer/").partition("/")
        if not key.startswith("optimizer/") or name not in found.states:
            raise ModelError(f'it is damaged: nothing here has a use for "{key}".')
        owned = _values(f"optimizer/{slot}/", values, {name: found.states[name]})
        slots.setdefault(slot, {}).update({each: value for each, value in owned.items() if isinstance(each, Parameter)})

    if not facts["parameter_steps"].keys() <= found.states.keys():
        raise ModelError("it is from another model, which has other parameters.")
    found.accept()
    counts = {state: count for name, count in facts["parameter_steps"].items() for state in found.states[name]}
    steps = Steps(facts["steps"], {each: counts.get(each, 0) for each in model._parameters().values()})
    return Stored(model, progress, weights, steps, slots, checksum)


def _require_same_model(stored_types: Mapping[str, str | None], found: Match, model: Layer) -> None:
    types = _layer_types(model)
    changed = {name for name, kind in types.items() if kind and stored_types.get(name) not in (kind, None)}
    if differences := {*found.missing, *found.unexpected} or changed | (stored_types.keys() ^ types.keys()):
        raise ModelError(f"it is from another model, which differs in {some(sorted(differences))}.")


def _values(prefix: str, values: Mapping[str, Value], states: Mapping[str, tuple[State, ...]]) -> Weights:
    """For each state, the tensor that has its name after `prefix`."""
    weights = {}
    for name, state in ((name, state) for name, group in states.items() for state in group):
        value = values.get(prefix + name)
        if value is None or value.dtype != state.dtype:
            raise ModelError(f'it is damaged: it has no tensor "{prefix}{name}" of {state.dtype}.')
        if value.shape != state.shape:
            raise ModelError(f'it is from another model: "{name}" must have shape {state.shape}, got {value.shape}.')
        weights[state] = value
    return weights
