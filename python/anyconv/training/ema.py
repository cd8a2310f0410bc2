"""An exponential moving average (EMA) of the weights, as PyTorch's AveragedModel keeps it with `use_buffers=True`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ..compiler import Computation, Placement, make_plan
from ..graph import FLOAT, Edge, Origin, State, Tape, assign, snapshot
from ..graph.state import adopt, held_value
from ..layers.base.layer import Layer
from ..ops.functional.arguments import real
from ..runtime import Executor, Plan
from .optimizer import Optimizer
from .progress import Weights

Decay = float | Callable[[int], float]


def _checked(decay: object) -> float:
    return real(decay, "ema", 0, 1, "fit")


class MovingAverage:
    """It stays on the device, and covers only what training has changed."""

    def __init__(self, model: Layer, decay: Decay, placement: Placement) -> None:
        self._model, self._placement, self._executor = model, placement, Executor()
        self._decay = decay if callable(decay) else _checked(decay)
        self._averages: dict[State, State] = {}
        self._unchanged: Weights = {}
        self._plan: Plan | None = None

    def start(self, stored: Weights) -> None:
        self._averages = {state: adopt(State, value) for state, value in stored.items()}
        others = [state for state in self._model._states().values() if state.dtype == FLOAT and state not in stored]
        self._unchanged = dict(zip(others, snapshot(others), strict=True))

    def update(self, optimizer: Optimizer) -> None:
        """After each step. The first one's weights start the average."""
        steps, is_first = optimizer._steps, not self._averages
        decay = _checked(self._decay(steps.total - 1)) if callable(self._decay) else self._decay
        for state in [state for state, value in self._unchanged.items() if held_value(state) is not value]:
            self._averages[state], self._plan = adopt(State, self._unchanged.pop(state)), None
        self._plan = self._plan or self._new_plan()
        assign(self._executor.run(self._plan, [np.array(0 if is_first else decay, FLOAT)], steps.check)[1])

    def _new_plan(self) -> Plan:
        with Tape().active() as tape, tape.within(Origin("ema", "EMA"), "ema"):
            decay = Edge(())
            updates = {average: state + (average - state) * decay for state, average in self._averages.items()}
        return make_plan(Computation(tape.nodes, [decay], [], updates), self._placement)

    def weights(self) -> Weights:
        return dict(zip(self._averages, snapshot(self._averages.values()), strict=True))


@contextmanager
def swapped_in(weights: Weights) -> Iterator[None]:
    own = dict(zip(weights, snapshot(weights), strict=True))
    try:
        assign(weights)
        yield
    finally:
        assign(own)
