"""The training state of a run of `fit`: its history, its best weights and its stages."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..graph import State, Value
from .checkpoints.stages import Stage

History = dict[str, list[float]]
Weights = dict[State, Value]


class Best(NamedTuple):
    epoch: int  # from 1
    weights: Weights


@dataclass
class Progress:
    """Each epoch's randomness follows from the seed and the epoch's number alone."""

    seed: int
    history: History = field(default_factory=lambda: {"loss": []})
    best: Best | None = None
    average: Weights = field(default_factory=dict)  # with `ema`: that of the States that training has changed
    stages: list[Stage] = field(default_factory=list)  # kept only with a checkpoint
    patience_from: int = 0  # the epochs before the stage in which patience started anew
    awaits_callbacks: bool = False  # they have yet to see the last epoch and let the run go on
    is_over: bool = False  # the call has only its history to return

    @property
    def epochs(self) -> int:
        return len(self.history["loss"])

    def final(self, latest: Weights) -> Weights:
        """What the model is left with, if the run ends here."""
        return self.best.weights if self.best else latest | self.average

    def add_epoch(self, measured: Mapping[str, float]) -> None:
        """A series that only some of a resumed run's epochs measured has NaN for the others."""
        earlier = self.epochs
        for name in {**self.history, **measured}:
            self.history.setdefault(name, [math.nan] * earlier).append(measured.get(name, math.nan))
