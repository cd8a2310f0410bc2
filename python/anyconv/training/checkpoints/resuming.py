"""Resuming: what one call of `fit` takes from its checkpoint, and what it leaves there."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...errors import ModelError, UnwritableFileError
from ...graph import snapshot
from ...layers.base.layer import Layer
from ...layers.base.metadata import record_in
from ...system.files import remove_leftovers
from ...text import printable
from ..callbacks import Callbacks
from ..early_stopping import EarlyStopping
from ..fingerprint import Fingerprint
from ..optimizer import Optimizer
from ..progress import Best, History, Progress, Weights
from . import checkpoint, pretrained, settings
from .checkpoint import Stored, Tensors
from .locking import claimed
from .settings import Settings
from .stage_weights import StageWeights
from .stages import Stage, place


class _Ended(NamedTuple):
    """A call that has returned."""

    seed: int
    losses: list[float]  # with the seed, they tell its run from others
    stages: list[Stage]
    stage: int
    unwritten: dict[str, Tensors]  # as `StageWeights` has them


class _Past(NamedTuple):
    """What this process knows of a model's calls with a checkpoint."""

    given: Settings  # to the last one
    left: Settings  # by it
    ended: _Ended | None
    is_interrupted: bool  # as by Ctrl-C: one has made steps that the file may lack, and none has returned since


_pasts: WeakKeyDictionary[object, _Past] = WeakKeyDictionary()  # by the model's traces, since it may not be hashable


class Request(NamedTuple):
    """The arguments of `fit` that bear on resuming."""

    epochs: int
    data: Fingerprint
    validation: Fingerprint
    has_validation: bool
    stopping: EarlyStopping | None
    has_callbacks: bool  # on any rank


class Resumable:
    """One call's use of a checkpoint: `begin`, `save` after each epoch, and `end`."""

    def __init__(self, path: Path, model: Layer, optimizer: Optimizer, callbacks: Callbacks, request: Request) -> None:
        self._given_path, self._path = path, path.absolute()  # a callback may change the working directory
        self._model, self._optimizer, self._callbacks, self._request = model, optimizer, callbacks, request
        past = _pasts.get(model._traces, _Past({}, {}, None, False))
        self._ended, self._is_interrupted = past.ended, past.is_interrupted
        # What an earlier call's callbacks have changed is not the script's choice.
        given = {
            name: past.given.get(name, value) if past.left.get(name) == value else value
            for name, value in settings.current(model, optimizer).items()
        }
        kind = checkpoint.optimizer_type(optimizer)
        self._call = Stage(
            request.epochs, 0, kind, request.data, request.validation, given, pretrained=pretrained.checksums(model)
        )
        self._checksum: str | None = None  # of the file, as this call last saw it
        self._write_error: OSError | None = None
        self._replayed: _Ended | None = None
        self._stage_weights = StageWeights(self._path)
        self._written: set[int] = set()  # the versions of the file's final weights

    @contextmanager
    def held(self) -> Iterator[None]:
        path = self._path
        with ExitStack() as stack:
            try:
                if self._request.epochs:  # or else it only reads, and may do so beside a run
                    path.parent.mkdir(parents=True, exist_ok=True)
                    if not stack.enter_context(claimed(path)):
                        raise ModelError(f'Another run of fit is using "{path}". Wait for it, or pass another path.')
                    remove_leftovers(path)
            except OSError as error:  # a run that has ended may still be read from there
                self._write_error = error
            steps = self._optimizer._steps.total
            try:
                yield
            except BaseException:
                self._is_interrupted |= self._optimizer._steps.total != steps
                raise
            else:
                self._is_interrupted = False
            finally:
                left = settings.current(self._model, self._optimizer)
                _pasts[self._model._traces] = _Past(self._call.settings, left, self._ended, self._is_interrupted)

    def begin(self, seed: int) -> Progress:
        """Gives the model and the optimizer their state, or after an error leaves them as they were."""
        if not os.path.exists(self._path):
            self._require_writable()
            return Progress(seed, stages=[self._call])
        stored = checkpoint.load(self._path, self._model)
        self._checksum, epochs, done = stored.checksum, self._request.epochs, stored.progress.epochs
        try:
            stages, previous = self._recall(stored.progress)
            index = place(self._call, epochs, stages, previous) if epochs else len(stages) - 1
            if epochs and index < len(stages):
                reached = self._reached(stored, stages)
                pretrained.require_same(stages[index].pretrained, self._call.pretrained, self._model, reached)
            if index < len(stages) - 1 or epochs < done or not epochs:
                progress = self._replay(stored, stages, index)
            else:
                self._written = _versions(stored.final)
                progress = self._go_on(stored, stages, follows=index == len(stages))
        except ModelError as error:
            raise ModelError(f'Cannot resume from "{self._path}": {error}') from None
        if epochs and progress.is_over:
            news = f": this call had ended after epoch {progress.epochs}"
            if progress.epochs < stages[index].end:
                news += ", but gets the weights of a later one, since format version 1 kept no others"
        else:
            news = f" after epoch {done}" + (f" of {epochs}" if done < epochs else ", with no epoch left to train")
        print(printable(f"Resuming from {self._given_path}{news}."), file=sys.stderr)
        return progress

    def save(self, progress: Progress) -> None:
        if checkpoint.checksum_in(self._path) not in (None, self._checksum):  # where the file system has no locks
            raise ModelError(f'Another run has written "{self._path}" meanwhile. Pass a path of its own to each.')
        self._update_stage(progress)
        finished = [stage.weights for stage in progress.stages if stage.weights]
        self._stage_weights.write(finished)
        checkpoint.save(self._path, self._model, self._optimizer, progress)
        self._stage_weights.remove_all_but(finished)
        self._checksum = checkpoint.checksum_in(self._path)
        self._written = _versions(progress.final(self._weights()))

    def end(self, progress: Progress) -> None:
        if progress.is_over:
            self._ended = self._replayed
            return
        self._update_stage(progress)
        *stages, last = progress.stages
        if self._written != _versions(weights := self._weights()):  # as when a callback that stopped it has set them
            last = self._with_weights(last, weights)
        self._ended = self._as_ended(progress, [*stages, last], len(stages))

    def _as_ended(self, progress: Progress, stages: list[Stage], index: int) -> _Ended:
        return _Ended(progress.seed, [*progress.history["loss"]], stages, index, self._stage_weights.unwritten)

    def _with_weights(self, stage: Stage, weights: Weights) -> Stage:
        return replace(stage, weights=self._stage_weights.add(checkpoint.tensors_of(weights, self._model)))

    def _weights(self) -> Weights:
        states = self._model._states().values()
        return dict(zip(states, snapshot(states), strict=True))

    def _update_stage(self, progress: Progress) -> None:
        progress.stages[-1] = replace(
            progress.stages[-1],
            end=progress.epochs,
            changes=settings.changed(self._call.settings, settings.current(self._model, self._optimizer)),
            counters=self._callbacks.counters,
            record=record_in(self._model.metadata),
        )

    def _require_writable(self) -> None:
        """Fails now, and not after an epoch's work."""
        if (error := self._write_error) is not None:
            raise UnwritableFileError(f'A checkpoint cannot be written in "{self._path.parent}": {error.strerror}.')

    def _recall(self, progress: Progress) -> tuple[list[Stage], int | None]:
        """The run's stages, and the one that this model has just been through."""
        ended, losses = self._ended, progress.history["loss"]
        if ended is not None and (ended.seed, ended.losses) == (progress.seed, losses[: len(ended.losses)]):
            if len(ended.losses) == len(losses) and len(ended.stages) >= len(progress.stages):
                self._stage_weights.unwritten = ended.unwritten
                return ended.stages, ended.stage  # with any that trained nothing, and so wrote nothing
            if ended.stage < len(progress.stages) - 1:
                return progress.stages, ended.stage
        return progress.stages, None

    def _final_weights(self, stored: Stored, stage: Stage) -> Weights:
        if stage.weights is None:
            return stored.final
        try:
            return checkpoint.weights_of(self._stage_weights.get(stage.weights), self._model)
        except ModelError as error:
            raise ModelError(
                f"this call had ended after epoch {stage.end}, and its weights cannot be restored. {error} Put back a "
                f'copy of "{self._stage_weights.folder}", or leave out the finished calls: the run has reached epoch '
                f"{stored.progress.epochs}."
            ) from None

    def _reached(self, stored: Stored, stages: list[Stage]) -> Iterator[Weights]:
        """All the weights of the run that can still be had, read one stage at a time."""
        yield stored.weights
        for stage in reversed(stages):
            with suppress(ModelError):
                yield self._final_weights(stored, stage)

    def _replay(self, stored: Stored, stages: list[Stage], index: int) -> Progress:
        """For a call that the run has left behind, or one of no epochs. It gets all that it had at its end."""
        progress, stage, epochs = stored.progress, stages[index], self._request.epochs
        end = min(stage.end, epochs or stage.end)
        history = {name: series[:end] for name, series in progress.history.items()}
        measured = {name: each for name, each in history.items() if name == "loss" or not all(map(math.isnan, each))}
        if epochs and not stage.validation:
            self._require_validated(measured)
        takes_optimizer = not epochs and stage.optimizer == self._call.optimizer
        weights = self._final_weights(stored, stage)
        stored.restore(weights, stage.record, self._optimizer if takes_optimizer else None)
        self._restore_settings(stage)
        if not epochs or index < len(stages) - 1:  # version 1 does not tell how far the next stage had come
            self._replayed = self._as_ended(progress, stages, index)
        self._callbacks.resume(stage.counters)
        return Progress(progress.seed, measured, is_over=True)

    def _require_validated(self, history: History) -> None:
        """Of a call that will train no epoch."""
        if self._request.has_validation and "val_loss" not in history:
            raise ModelError(
                "it was written without `validation`, and this call has no epoch left in which to measure it. Leave it "
                "out and call `evaluate`, or pass another path."
            )

    def _go_on(self, stored: Stored, stages: list[Stage], *, follows: bool) -> Progress:
        """Resumes the last stage; or, if this call `follows` it in the script, starts from what that has in hand."""
        progress, last, call, request = stored.progress, stages[-1], self._call, self._request
        steps, final = self._optimizer._steps.total, stored.final  # before `progress.best` changes
        is_ahead = self._is_interrupted and last.optimizer == call.optimizer and steps not in (0, stored.steps.total)
        is_replaced = bool(progress.best or progress.average)  # the stage did not end with its latest weights
        would_rewind = follows and not is_ahead and (is_replaced or progress.awaits_callbacks)
        is_edited = would_rewind and not _are_current(self._final_weights(stored, last))
        is_new = is_edited or (follows and bool(last.conflict(call) or not last.has_settings_of(call)))
        is_askable = request.has_callbacks and (not request.has_validation or "val_loss" in progress.history)
        is_known = last.epochs is not None or progress.epochs < request.epochs  # version 1 does not say if they ran
        progress.awaits_callbacks &= is_askable and is_known and not is_new
        is_due = not is_new and request.stopping is not None and request.stopping.is_due(progress)
        trains = progress.epochs < request.epochs and not is_due
        if trains or progress.awaits_callbacks:
            self._require_writable()
        if not trains:
            self._require_validated(progress.history)

        is_in_hand = follows and not is_ahead and (is_new or not (is_replaced or progress.awaits_callbacks))
        has_own_optimizer = is_in_hand and not last.has_task_of(call)
        weights, record = ({}, {}) if is_in_hand else (stored.weights, progress.stages[-1].record)
        stored.restore(weights, record, None if has_own_optimizer else self._optimizer)
        if is_new:
            best = progress.best or Best(progress.epochs, final)
            is_comparable = (last.data, last.validation) == (call.data, call.validation) and best.epoch > 0
            progress.best = best if is_comparable and (is_ahead or _are_current(best.weights)) else None
            progress.patience_from, progress.average = progress.epochs, {}
        else:
            call = replace(call, data=call.data or last.data, validation=call.validation or last.validation)
            resumed = progress.stages[-1] if progress.awaits_callbacks else last
            if not (is_in_hand and steps):
                self._restore_settings(resumed)
            if not follows:
                self._callbacks.resume(resumed.counters)
                call = replace(call, pretrained=last.pretrained or call.pretrained)
        has_ended = follows or last.epochs is None or last.end == last.epochs != call.epochs
        ended = [last if last.weights else self._with_weights(last, final)] if has_ended else []
        progress.stages = [*stages[:-1], *ended, call]
        return progress

    def _restore_settings(self, stage: Stage) -> None:
        """A setting that the script now gives another value stays as it is."""
        same = [name for name, value in stage.settings.items() if self._call.settings.get(name) == value]
        wanted = {name: stage.changes.get(name, stage.settings[name]) for name in same}
        model, optimizer = self._model, self._optimizer
        settings.apply(settings.changed(settings.current(model, optimizer), wanted), model, optimizer)


def _versions(weights: Weights) -> set[int]:
    return {value.version for value in weights.values()}


def _are_current(weights: Weights) -> bool:
    pairs = zip(weights.values(), snapshot(weights), strict=True)
    return all(checkpoint.are_equal(value, current) for value, current in pairs)
