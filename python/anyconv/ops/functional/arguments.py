"""Checks of the arguments that users give to ops and to layers' constructors."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from ...errors import ModelError
from ...graph import subject

Ints = int | Sequence[int]


def integer(value: object, name: str, least: int = 1, who: str | None = None) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ModelError(f"{who or subject()} needs an integer of at least {least} as `{name}`, got {value!r}.")
    return value if isinstance(value, int) else int(value)


def listed(value: object) -> list[Any]:
    """The entries of a list, a tuple or an array; or else the one value."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return list(value) if isinstance(value, (list, tuple)) else [value]


def per_axis(value: object, count: int, name: str, least: int = 1, who: str | None = None) -> tuple[int, ...]:
    """An argument such as `stride`: one integer for all axes, or one for each."""
    values = listed(value)
    if len(values) not in (1, count):
        raise ModelError(f"{who or subject()} needs one integer or {count} as `{name}`, got {value!r}.")
    return tuple(integer(each, name, least, who) for each in values) * (count // len(values))


def real(value: object, name: str, least: float, most: float = float("inf"), who: str | None = None) -> float:
    if isinstance(value, np.ndarray) and not value.shape:  # as np.where gives, in a schedule
        value = value.item()
    if not isinstance(value, Real) or not least <= float(value) <= most:
        bounds = f"of at least {least}" if most == float("inf") else f"from {least} to {most}"
        raise ModelError(f"{who or subject()} needs a number {bounds} as `{name}`, got {value!r}.")
    return float(value)


def choice(value: object, name: str, options: Sequence[str], who: str | None = None) -> str:
    if not isinstance(value, str) or value not in options:
        raise ModelError(f"{who or subject()} takes one of {', '.join(map(repr, options))} as `{name}`, got {value!r}.")
    return value
