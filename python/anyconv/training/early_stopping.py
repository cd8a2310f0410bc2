"""Early stopping: which epoch is the best so far, and when to give up on a better one."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..errors import ModelError
from ..graph import Value, snapshot
from ..graph.storage import StoredValue
from ..layers.base.layer import Layer
from ..ops.functional.arguments import choice, integer
from .metric import Metric, Metrics
from .progress import Best, Progress, Weights

_MODES = {"val_loss": "min", "val_accuracy": "max", "loss": "min"}


@dataclass(frozen=True)
class EarlyStopping:
    patience: int
    monitor: str
    mode: str

    def _score(self, progress: Progress, epoch: int) -> float:
        value = progress.history[self.monitor][epoch - 1] if self.monitor in progress.history else math.nan
        return math.inf if math.isnan(value) else value if self.mode == "min" else -value

    def note(self, progress: Progress, model: Layer) -> None:
        """Keeps the model's weights, which are those of the last epoch, or their average, if no epoch was as good."""
        best = math.inf if progress.best is None else self._score(progress, progress.best.epoch)
        if self._score(progress, progress.epochs) < best:
            states = list(model._states().values())
            progress.best = Best(progress.epochs, dict(zip(states, snapshot(states), strict=True)) | progress.average)
            _detach(progress.best.weights)  # only now that the last best ones are freed

    def is_due(self, progress: Progress) -> bool:
        best = progress.best
        return best is not None and progress.epochs - max(best.epoch, progress.patience_from) >= self.patience


def _detach(weights: Weights) -> None:
    """Copies trained values to the host. Each would keep a step's whole block alive, with the optimizer's state."""
    for state, value in weights.items():
        if isinstance(value, StoredValue):
            array = value.peek()
            weights[state] = Value.of(array if array.flags.owndata else array.copy())


def early_stopping(
    patience: object, monitor: str, mode: str | None, metrics: Metrics, *, has_validation: bool
) -> EarlyStopping | None:
    modes = _MODES | {f"val_{name}": each.mode if isinstance(each, Metric) else None for name, each in metrics.items()}
    choice(monitor, "monitor", tuple(modes), "fit")
    if metrics and not has_validation:
        raise ModelError("fit needs `validation` to measure `metrics` on.")
    if patience is None:
        return None
    if monitor != "loss" and not has_validation:
        raise ModelError(f'fit needs `validation` to stop early on "{monitor}". Pass it, or monitor="loss".')
    if (mode := mode or modes[monitor]) is None:
        raise ModelError(f'fit cannot tell whether more or less of "{monitor}" is better. Pass mode="max" or "min".')
    return EarlyStopping(integer(patience, "patience", who="fit"), monitor, choice(mode, "mode", ("min", "max"), "fit"))
