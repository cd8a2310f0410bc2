"""Calling the callbacks of `fit`, and finding the counters of theirs that a checkpoint can resume.

A callback's variables are compared before and after each call. What it has changed is stored only if it all follows
from the history, as the best loss and the count of bad epochs do. A clock's reading must not be resumed, nor may a best
loss be without the copy of the weights that goes with it.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..errors import ModelError
from ..graph.state import held_value
from ..layers.base.layer import Layer
from .checkpoints.stages import Counters
from .progress import History

Callback = Callable[[History], object]
StepCallback = Callable[[dict[str, Any]], object]
Function = TypeVar("Function", bound=Callable[..., object])
_Setter = Callable[[Any], None]

_MOST_VARIABLES, _MOST_ITEMS = 5000, 100
_LIBRARIES = sys.stdlib_module_names | {"anyconv", "numpy"}  # whose objects are not looked into


def listed_callbacks(callbacks: Iterable[Function] | Function | None, name: str, argument: str) -> list[Function]:
    """Checked now, and not after an epoch's work."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    if not all(map(callable, listed)):
        raise ModelError(f"fit needs functions of {argument} as `{name}`, got {callbacks!r}.")
    return listed


def says_stop(verdicts: Iterable[object]) -> bool:
    return any(isinstance(verdict, (bool, np.bool_)) and bool(verdict) for verdict in verdicts)


def parse_counter(text: str) -> float | None:
    """Raises ValueError."""
    return None if text == "None" else int(text) if text.lstrip("-").isdecimal() else float(text)


class _Variable(NamedTuple):
    value: object  # held, so that its id stays its own
    mark: object  # changes when the value does. A counter's is its text.
    set: _Setter | None


def _members(value: Any) -> Iterator[tuple[str, object, _Setter | None]]:
    """What the user's code can reach from a value in one step, found without running any of that code."""
    kind = type(value)
    if kind is FunctionType:
        if str(value.__module__).partition(".")[0] not in _LIBRARIES:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # it is empty
                    yield name, cell.cell_contents, partial(setattr, cell, "cell_contents")
            yield from _entries(value.__globals__, value.__code__.co_names)
            yield from (("defaults", value.__defaults__, None), ("keywords", value.__kwdefaults__, None))
    elif kind is MethodType:
        yield from (("self", value.__self__, None), ("function", value.__func__, None))
    elif kind is partial:
        yield from (("function", value.func, None), ("arguments", value.args, None), ("keywords", value.keywords, None))
    elif issubclass(kind, (dict, list, tuple)):
        if len(value) <= _MOST_ITEMS and issubclass(kind, dict):
            yield from _entries(value, [key for key in list(value) if type(key) in (str, int)])
        elif len(value) <= _MOST_ITEMS:
            for index, item in enumerate(value):
                yield str(index), item, partial(value.__setitem__, index) if kind is list else None
    elif not issubclass(kind, (type, ModuleType, Layer)) and kind.__dictoffset__:
        bases = [base for base in kind.__mro__ if str(base.__module__).partition(".")[0] not in _LIBRARIES]
        if bases or kind is SimpleNamespace:
            found = {name: member for base in reversed(bases) for name, member in vars(base).items()} | vars(value)
            for name, member in found.items():
                yield name, member, partial(vars(value).__setitem__, name)


def _entries(mapping: dict[Any, Any], keys: Iterable[Any]) -> Iterator[tuple[str, object, _Setter]]:
    return ((str(key), mapping[key], partial(mapping.__setitem__, key)) for key in keys if key in mapping)


def _mark(value: Any, trained: set[int]) -> object:
    kind = type(value)
    if kind in (bool, np.bool_):  # a flag may come from a signal or a clock, and a verdict is reached again
        return bool
    if value is None or (kind is int and abs(value) <= 2**53):
        return repr(value)
    if issubclass(kind, (float, np.floating, np.integer)):
        return repr(int(value) if issubclass(kind, np.integer) else float(value))
    if kind is str:
        return (value,)
    if kind is np.ndarray:
        return id(value), value.flat[:: value.size // _MOST_ITEMS + 1].tobytes()
    if issubclass(kind, Layer):
        return id(value), [held_value(each).version for each in value._states().values() if id(each) not in trained]
    return id(value), issubclass(kind, (dict, list, set, deque)) and len(value)


def _variables(callback: Callback, model: Layer) -> dict[str, _Variable]:
    """By their path from the callback. There are none if it reaches too many to tell what it changes."""
    trained, seen = set(map(id, model._states().values())), {id(callback)}
    found: dict[str, _Variable] = {}
    pending: deque[tuple[str, object]] = deque([(type(callback).__name__, callback)])
    while pending:
        path, owner = pending.popleft()
        for name, value, setter in _members(owner):
            found[f"{path}.{name}"] = _Variable(value, _mark(value, trained), setter)
            if id(value) not in seen:
                seen.add(id(value))
                pending.append((f"{path}.{name}", value))
        if len(found) > _MOST_VARIABLES:
            return {}
    return found


class _Watched:
    """One callback, and what it has changed."""

    def __init__(self, callback: Callback, model: Layer) -> None:
        self._callback, self._model = callback, model
        self.counters: Counters | None = None
        self._first: dict[str, object] = {}  # the marks of what it has changed, from before that
        self._ticking: set[str] | None = None  # what every call has changed

    def __call__(self, history: History, measures: set[str]) -> object:
        before, epochs = _variables(self._callback, self._model), len(history["loss"])
        verdict = self._callback(history)
        after = _variables(self._callback, self._model)
        old, new = ({path: each.mark for path, each in variables.items()} for variables in (before, after))
        changed = {path for path in old | new if old.get(path) != new.get(path)}
        self._first = {path: old.get(path) for path in sorted(changed)} | self._first
        self._ticking = changed if self._ticking is None else self._ticking & changed
        counters = {
            path: [first, now]
            for path, first in self._first.items()
            if isinstance(first, str) and isinstance(now := new.get(path), str) and after[path].set
        }
        # One that keeps no measure and counts each call has a budget for this process, as one with a clock has.
        judges = not self._ticking or any(now.lstrip("-") in measures for _, now in counters.values())
        is_whole = len(counters) == len(self._first)
        follows = all(_follows_from(first, now, measures, epochs) for first, now in counters.values())
        self.counters = counters if judges and is_whole and follows else None
        return verdict

    def resume(self, counters: Counters) -> None:
        """Unless the callback now starts from other values, or has its own already."""
        variables = _variables(self._callback, self._model) if counters else {}
        setters = {path: setter for path in counters if path in variables and (setter := variables[path].set)}
        if len(setters) < len(counters):
            return
        if all(variables[path].mark == first for path, (first, _) in counters.items()):
            for path, (_, now) in counters.items():
                setters[path](parse_counter(now))
        self.counters, self._ticking = counters, set()
        self._first = {path: first for path, (first, _) in counters.items()}


def _follows_from(first: str, now: str, measures: set[str], epochs: int) -> bool:
    """Whether a value is a measure of the history, or can be a count of its epochs."""
    value = parse_counter(now)
    if isinstance(value, int):
        return min(abs(value), abs(value - (parse_counter(first) or 0))) <= epochs
    return value is None or now == first or now.lstrip("-") in measures


class Callbacks:
    """Those of one call of `fit`. They are watched only if there is a checkpoint to keep their counters."""

    def __init__(self, callbacks: list[Callback], model: Layer, *, is_watched: bool) -> None:
        self._callbacks = callbacks
        self._watched = [_Watched(callback, model) for callback in callbacks] if is_watched else []

    def __len__(self) -> int:
        return len(self._callbacks)

    @property
    def counters(self) -> list[Counters | None]:
        return [each.counters for each in self._watched]

    def resume(self, counters: list[Counters | None]) -> None:
        for each, own in zip(self._watched, counters, strict=False):
            if own is not None:
                each.resume(own)

    def stop(self, history: History) -> bool:
        """Asks them all."""
        copy = deepcopy(history)  # what a callback writes there must not reach a checkpoint
        if self._watched:
            measures = {repr(abs(float(value))) for series in history.values() for value in series}
            verdicts = [each(copy, measures) for each in self._watched]
        else:
            verdicts = [callback(copy) for callback in self._callbacks]
        return says_stop(verdicts)
