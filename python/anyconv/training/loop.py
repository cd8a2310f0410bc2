"""The loop of `Session.fit`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import ModelError
from ..graph import is_trainable
from . import checkpoint as checkpoints
from .batches import Batches
from .evaluation import validate
from .objective import Loss
from .optimizer import Optimizer
from .progress import History, Progress
from .ranks import MpiRanks, Ranks
from .runner import Runner
from .stopping import EarlyStopping

Callback = Callable[[History], object]


def listed_callbacks(callbacks: Iterable[Callback] | Callback | None) -> list[Callback]:
    """Checked now, and not after an epoch's work."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    if not all(map(callable, listed)):
        raise ModelError(f"fit needs functions of the history as `callbacks`, got {callbacks!r}.")
    return listed


@dataclass(frozen=True)
class Fit:
    runner: Runner
    data: Batches
    loss: Loss
    optimizer: Optimizer
    epochs: int
    shuffle: bool
    validation: Batches | None
    callbacks: Sequence[Callback]
    stopping: EarlyStopping | None
    checkpoint: Path | None
    show_bar: bool | None
    ranks: Ranks

    def _start(self, seed: int, path: Path | None) -> Progress:
        """Rank 0 alone reads the checkpoint, and the others start from all that it has."""
        model, ranks, progress = self.runner.model, self.ranks, Progress(seed)
        if path is not None and os.path.exists(path):
            progress = checkpoints.load(path, model, self.optimizer)
        if path is not None and progress.epochs < self.epochs:
            checkpoints.prepare_folder(path)
        if isinstance(ranks, MpiRanks):
            what = f"the start of {self.epochs} epochs"
            contents = ranks.broadcast(what, *checkpoints.contents(model, self.optimizer, progress))
            progress = checkpoints.restore(*contents, model, self.optimizer, "the state of rank 0")
        return progress

    def run(self, seed: int) -> History:
        model, path, stopping = self.runner.model, None if self.ranks.rank else self.checkpoint, self.stopping
        progress = self._start(seed, path)
        if stopping is None:
            progress.best = None  # it would go stale
        elif progress.epochs:
            stopping.note(progress, model)
        while progress.epochs < self.epochs and not (stopping and stopping.is_due(progress)):
            measured = self._epoch(progress)
            progress.add_epoch(measured)
            if stopping is not None:
                stopping.note(progress, model)
            if path is not None:
                checkpoints.save(path, model, self.optimizer, progress)
            if stopping is not None and stopping.monitor not in measured:
                raise ModelError(f'fit cannot monitor "{stopping.monitor}": the targets are not integer class labels.')
            history = deepcopy(progress.history)  # what a callback writes there must not reach a checkpoint
            verdicts = [callback(history) for callback in self.callbacks]
            is_stopped = any(isinstance(verdict, (bool, np.bool_)) and bool(verdict) for verdict in verdicts)
            if any(self.ranks.gather("the end of an epoch", is_stopped)):
                break
        if progress.best is not None:
            model.load_state_dict(progress.best.weights)
        return progress.history

    def _epoch(self, progress: Progress) -> dict[str, float]:
        from .bar import Bar  # importing tqdm takes long

        number = progress.epochs + 1
        ranks = self.ranks
        # Ranks that differ in these would drift apart unnoticed, as after a callback that only one of them runs.
        ranks.gather(f"epoch {number} with shuffle={bool(self.shuffle)} and {self.optimizer!r}", None)
        common, own = (np.random.default_rng([progress.seed, number, stream]) for stream in (0, 1 + ranks.rank))
        hidden = True if ranks.rank else None if self.show_bar is None else not self.show_bar
        with Bar(total=self.data.count, desc=f"epoch {number}/{self.epochs}", unit="batch", disable=hidden) as bar:
            total, samples = 0.0, 0
            for x, y, part in self.data.epoch(ranks, common, self.shuffle):
                value = self.runner.step(x, y, self.loss, self.optimizer, part, own)
                if not math.isfinite(value):
                    raise ModelError(
                        f"The loss became {value} in epoch {number}, after {samples:,} samples, and that step was not "
                        "applied. Check the data for NaN and infinity, or lower the learning rate."
                    )
                total, samples = total + value * part.samples, samples + part.samples
                if not bar.disable:
                    bar.set_postfix(loss=f"{total / samples:.4f}", refresh=False)
                    bar.update()
            if self.checkpoint is not None:
                self._require_finite_weights(number)
            measured = {"loss": total / samples}
            if self.validation is not None:
                measured |= validate(self.runner, self.validation, self.loss, ranks)
            bar.set_postfix({name: f"{value:.4f}" for name, value in measured.items()}, refresh=False)
        return measured

    def _require_finite_weights(self, epoch: int) -> None:
        """No later loss shows that an epoch's last step overflowed, and its weights would replace a good checkpoint."""
        for name, parameter in self.runner.model._parameters().items():
            if is_trainable(parameter) and not np.isfinite(parameter.data).all():
                raise ModelError(
                    f'"{name}" became NaN or infinite in epoch {epoch}, and the checkpoint is left as it was. Lower '
                    "the learning rate."
                )
