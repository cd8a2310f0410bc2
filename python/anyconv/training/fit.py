"""The training loop of `Session.fit`: epochs, validation, callbacks, early stopping and checkpoints."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import ModelError
from ..graph import assign
from ..layers.base.layer import Layer
from ..layers.base.metadata import record_in
from .batches import Batch, Batches, require_same_on_all
from .callbacks import Callbacks, StepCallback, says_stop
from .checkpoints import checkpoint as checkpoints
from .checkpoints import settings
from .checkpoints.resuming import Request, Resumable
from .data_parallel.ranks import MpiRanks, Ranks
from .early_stopping import EarlyStopping
from .ema import MovingAverage, swapped_in
from .evaluation import Scorer, validate
from .loss import Loss
from .metric import Metrics
from .optimizer import Optimizer
from .progress import History, Progress


class Stepping(NamedTuple):
    """How batches become an optimizer's steps."""

    batches: int  # in a step
    add: Callable[[Batch, np.random.Generator], float]  # gives the loss. With one batch in a step, it updates too.
    update: Callable[[], None]
    can_train_on: Callable[[Batch], bool]


@dataclass
class _Mean:
    """Of the batches' losses."""

    total: float = 0.0
    samples: int = 0
    batches: int = 0

    def add(self, loss: float, samples: int) -> None:
        self.total, self.samples, self.batches = self.total + loss * samples, self.samples + samples, self.batches + 1

    @property
    def loss(self) -> float:
        return self.total / self.samples


@dataclass(frozen=True)
class Fit:
    model: Layer
    stepping: Stepping
    score: Scorer
    data: Batches
    loss: Loss
    optimizer: Optimizer
    epochs: int
    shuffle: bool
    validation: Batches | None
    callbacks: Callbacks
    step_callbacks: Sequence[StepCallback]
    metrics: Metrics
    ema: MovingAverage | None
    stopping: EarlyStopping | None
    checkpoint: Path | None
    show_bar: bool | None
    ranks: Ranks

    def run(self, seed: int) -> History:
        self.optimizer._confirm()
        has_callbacks = any(self.ranks.gather("the start", bool(self.callbacks)))
        file = self._checkpoint_file(has_callbacks)
        with nullcontext() if file is None else file.held():
            progress = self._start(seed, file)
            if not progress.is_over:
                try:
                    self.data.avoid_lone_sample(self.stepping.can_train_on)
                    self._train(progress, file, has_callbacks)
                    assign(progress.average)
                finally:
                    for data in filter(None, (self.data, self.validation)):
                        data.close()
                    if progress.best is not None:
                        assign(progress.best.weights)
            if file is not None:
                file.end(progress)
        return progress.history

    def _checkpoint_file(self, has_callbacks: bool) -> Resumable | None:
        """Rank 0 alone has one. All ranks compare their data here."""
        if self.checkpoint is None and self.ranks.size == 1:
            return None
        data, validation = self.data.fingerprint(), {} if self.validation is None else self.validation.fingerprint()
        require_same_on_all(self.ranks, data, "the training data")
        require_same_on_all(self.ranks, validation, "the validation data")
        if self.checkpoint is None or self.ranks.rank:
            return None
        request = Request(self.epochs, data, validation, self.validation is not None, self.stopping, has_callbacks)
        return Resumable(self.checkpoint, self.model, self.optimizer, self.callbacks, request)

    def _start(self, seed: int, file: Resumable | None) -> Progress:
        """The other ranks start from all that rank 0 has."""
        model, optimizer, ranks = self.model, self.optimizer, self.ranks
        before = settings.current(model, optimizer)
        progress = Progress(seed) if file is None else file.begin(seed)
        if self.stopping is None:
            progress.best = None  # it would go stale
        if self.ema is None:
            progress.average = {}
        if isinstance(ranks, MpiRanks):
            values, text = checkpoints.contents(model, optimizer, replace(progress, stages=[]))
            resumed = settings.changed(before, settings.current(model, optimizer))
            facts = text, resumed, record_in(model.metadata), self.callbacks.counters, progress.is_over
            arrays, facts = ranks.broadcast(f"the start of {self.epochs} epochs", values, facts)
            if ranks.rank:
                text, resumed, record, counters, is_over = facts
                progress = replace(checkpoints.adopt_all(arrays, text, record, model, optimizer), is_over=is_over)
                settings.apply(resumed, model, optimizer)
                self.callbacks.resume(counters)
        return progress

    def _train(self, progress: Progress, file: Resumable | None, has_callbacks: bool) -> None:
        """A checkpoint has the state from before an epoch's callbacks, so a resumed run starts with those."""
        model, stopping, is_stopped = self.model, self.stopping, False
        if self.ema is not None:
            self.ema.start(progress.average)
        if stopping is not None and progress.epochs > progress.patience_from:
            stopping.note(progress, model)
        while True:
            if progress.awaits_callbacks and self._callbacks_stop(progress):
                return
            if is_stopped or progress.epochs >= self.epochs or (stopping and stopping.is_due(progress)):
                break
            measured, is_stopped = self._epoch(progress)
            progress.add_epoch(measured)
            progress.awaits_callbacks = has_callbacks
            if stopping is not None:
                stopping.note(progress, model)
            if file is not None:
                file.save(progress)
            if stopping is not None and stopping.monitor not in measured:
                raise ModelError(f'fit cannot monitor "{stopping.monitor}": the targets are not integer class labels.')
        if file is not None and progress.awaits_callbacks:  # so that they are not asked again
            progress.awaits_callbacks = False
            file.save(progress)

    def _callbacks_stop(self, progress: Progress) -> bool:
        return any(self.ranks.gather("the end of an epoch", self.callbacks.stop(progress.history)))

    def _epoch(self, progress: Progress) -> tuple[dict[str, float], bool]:
        """What it measured, and whether a step's callback cut it short."""
        from .progress_bar import Bar  # importing tqdm takes long

        number = progress.epochs + 1
        ranks = self.ranks
        # Ranks that differ in these would drift apart unnoticed, as after a callback that only one of them runs.
        recipe = f"shuffle={bool(self.shuffle)}, accumulate={self.stepping.batches} and {self.optimizer!r}"
        is_watched = any(ranks.gather(f"epoch {number} with {recipe}", bool(self.step_callbacks)))
        for_data, for_model = (np.random.default_rng([progress.seed, number, stream]) for stream in (0, 1))
        hidden = True if ranks.rank else None if self.show_bar is None else not self.show_bar
        with Bar(total=self.data.count, desc=f"epoch {number}/{self.epochs}", unit="batch", disable=hidden) as bar:
            epoch, step, is_stopped = _Mean(), _Mean(), False
            for batch in self.data.epoch(ranks, for_data, self.shuffle):
                value = self.stepping.add(batch, for_model)
                if not math.isfinite(value):
                    raise ModelError(
                        f"The loss became {value} in epoch {number}, after {epoch.samples:,} samples, and that step "
                        "was not applied. Check the data for NaN and infinity, or lower the learning rate."
                    )
                epoch.add(value, batch.shard.samples)
                step.add(value, batch.shard.samples)
                if not bar.disable:
                    bar.set_postfix(loss=f"{epoch.loss:.4f}", refresh=False)
                    bar.update()
                if step.batches == self.stepping.batches:
                    is_stopped, step = self._end_step(number, step.loss, is_watched), _Mean()
                    if is_stopped:
                        break
            if step.batches:
                is_stopped = self._end_step(number, step.loss, is_watched)
            self.optimizer._confirm()
            measured = {"loss": epoch.loss} | self._validate(progress)
            bar.set_postfix({name: f"{value:.4f}" for name, value in measured.items()}, refresh=False)
        return measured, is_stopped

    def _end_step(self, epoch: int, loss: float, is_watched: bool) -> bool:
        """Whether a callback stops the run. `is_watched` says that some rank has one."""
        self.stepping.update()
        if self.ema is not None:
            self.ema.update(self.optimizer)
        if not is_watched:
            return False
        facts = {"step": self.optimizer._steps.total, "epoch": epoch, "loss": loss, "lr": self.optimizer._latest_lr}
        verdicts = [callback(dict(facts)) for callback in self.step_callbacks]
        return any(self.ranks.gather("the end of a step", says_stop(verdicts)))

    def _validate(self, progress: Progress) -> dict[str, float]:
        if self.ema is not None:
            progress.average = self.ema.weights()
        if self.validation is None:
            return {}
        with swapped_in(progress.average):
            return validate(self.score, self.validation, self.loss, self.metrics, self.ranks)
