"""How far a run of `fit` has come."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..graph import Array

History = dict[str, list[float]]


class Best(NamedTuple):
    epoch: int  # from 1
    weights: dict[str, Array]


@dataclass
class Progress:
    """Each epoch's randomness follows from the seed and the epoch's number alone."""

    seed: int
    history: History = field(default_factory=lambda: {"loss": []})
    best: Best | None = None

    @property
    def epochs(self) -> int:
        return len(self.history["loss"])

    def add_epoch(self, measured: Mapping[str, float]) -> None:
        """A series that only some of a resumed run's epochs measured has NaN for the others."""
        earlier = self.epochs
        for name in {**self.history, **measured}:
            self.history.setdefault(name, [math.nan] * earlier).append(measured.get(name, math.nan))
