"""The generator behind initial weights, shuffling and dropout."""

from __future__ import annotations

import numpy as np

from .errors import ModelError
from .system import hold_across_fork

_generator: np.random.Generator | None = None  # made on first use: importing numpy.random takes milliseconds


def seed(n: int) -> None:
    """Makes initial weights, shuffling and dropout repeatable from here on."""
    generator().bit_generator.state = np.random.default_rng(checked_seed(n)).bit_generator.state


def checked_seed(n: object) -> int:
    if not isinstance(n, (int, np.integer)) or n < 0:
        raise ModelError(f"A seed is an integer of at least 0, got {n!r}.")
    return int(n)


def generator() -> np.random.Generator:
    global _generator
    if _generator is None:
        _generator = np.random.default_rng()
        hold_across_fork(_generator.bit_generator.lock)
    return _generator


def fresh_seed(source: np.random.Generator | None = None) -> int:
    return int((source or generator()).integers(1 << 63))
