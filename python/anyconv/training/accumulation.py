"""Gradient accumulation: each batch adds to sums that stay on the device, and a second, small plan makes the update."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from .. import ops
from ..graph import FLOAT, Edge, Origin, Parameter, State, current_tape
from ..ops.autodiff import zeros_like

_ORIGIN = Origin("accumulate", "Accumulate")


class Accumulator:
    """For one call of `fit`. A batch weighs what it does in the mean over their union, so a short one weighs less."""

    def __init__(self, is_sum: bool) -> None:
        """`is_sum` is for a loss that adds up its samples."""
        self._is_sum, self._weight = is_sum, State(np.zeros((), FLOAT))
        self._totals: dict[Parameter, State] = {}
        self.pending: dict[Parameter, None] = {}  # those that have a gradient since the last update

    def record_addition(self, grads: Mapping[Parameter, Edge], weight: Edge | int) -> None:
        tape, weight = current_tape(), 1 if self._is_sum else weight
        with tape.within(_ORIGIN, "accumulate"):
            tape.updates[self._weight] = self._weight + weight
            for parameter, grad in grads.items():
                if parameter not in self._totals:
                    self._totals[parameter] = State(np.zeros(parameter.shape, FLOAT))
                tape.updates[self._totals[parameter]] = self._totals[parameter] + grad * weight

    def record_gradients(self) -> dict[Parameter, Edge]:
        """Those of the union. The sums then start again."""
        tape, totals = current_tape(), {parameter: self._totals[parameter] for parameter in self.pending}
        with tape.within(_ORIGIN, "accumulate"):
            tape.updates |= {state: zeros_like(state) for state in (self._weight, *totals.values())}
            divisor = 1 if self._is_sum else ops.where(abs(self._weight) > 0, self._weight, 1.0)
            return {parameter: total / divisor for parameter, total in totals.items()}
