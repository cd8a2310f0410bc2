"""The Trainer: gradients, optimizer steps, evaluation and `fit`, for a model on its devices."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..compiler import Computation
from ..data.dataset import Normalization
from ..errors import ModelError, ShapeError
from ..graph import BOOL, FLOAT, HOST, INT, Array, Edge, Space, Spec, Tape, as_edge, assign, snapshot
from ..graph.arrays import edge_type, numbers
from ..graph.locking import exclusive
from ..graph.storage import Provisional
from ..layers.base.layer import Layer
from ..layers.base.tracing import Structure, advanced
from ..ops.functional.arguments import integer
from ..randomness import checked_seed, fresh_seed
from ..runner import PlanCache, Runner
from ..runtime import Plan
from ..system.files import PathLike
from ..system.lru_cache import LRUCache
from .accumulation import Accumulator
from .batches import Batch, Batching, batches, several, validation_batches
from .callbacks import Callback, Callbacks, StepCallback, listed_callbacks
from .checkpoints.checkpoint import checked_path
from .classes import ClassMatcher
from .data_parallel.collectives import Shard
from .data_parallel.ranks import Ranks
from .early_stopping import early_stopping
from .ema import Decay, MovingAverage
from .evaluation import Scored, evaluate
from .finiteness import non_finite_error
from .fit import Fit, Stepping
from .graph import TrainingComputation, TrainingGraph, accumulated_update
from .loss import Loss, Losses, Targets, TracedLoss
from .metric import named_metrics
from .optimizer import Optimizer, require_optimizer
from .plan import TrainingPlan
from .progress import History
from .provenance import Recorder

_UPDATES_KEPT = 4  # plans, for batches that train different parameters


class _Task(NamedTuple):
    """What is wanted of a model and its loss."""

    key: Hashable  # equal for tasks that can share a plan
    finish: Callable[[TrainingGraph], TrainingComputation]
    training: bool = True
    owner: Optimizer | Accumulator | None = None  # of the state that its plans refer to


_EVALUATION = _Task("evaluation", TrainingGraph.for_evaluation, training=False)


def _no_loss(output: Any, target: Any) -> Edge:
    return as_edge(0.0)


class _TracedBatch(NamedTuple):
    loss: TracedLoss
    arrays: list[Array]  # the model's inputs, and then the targets
    specs: tuple[Spec, ...]  # of the model's inputs, for the whole batch
    spaces: tuple[Space, ...]


class _Plans(PlanCache):
    """With the last call, its plan and its loss's constants."""

    last: tuple[object, TrainingPlan, Sequence[Array]] | None = None


class _Caches:
    """For one structure of the model, and one set of tuning results."""

    def __init__(self, model: Layer) -> None:
        self.losses, self._others = Losses(model), _Plans()
        self._steps: WeakKeyDictionary[Optimizer | Accumulator, _Plans] = WeakKeyDictionary()

    def plans(self, owner: Optimizer | Accumulator | None) -> _Plans:
        """A step's plans refer to their owner's state, so they are freed with it."""
        if owner is None:
            return self._others
        return self._steps.get(owner) or self._steps.setdefault(owner, _Plans())


class Trainer:
    """`Session` documents the arguments."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self._model = runner, runner.model
        self._recorder = Recorder(runner.model)
        self._caches: WeakKeyDictionary[PlanCache, _Caches] = WeakKeyDictionary()  # freed with the runner's plans

    def gradients(
        self, x: Any, y: Any, loss: Loss, wrt: Sequence[str] | None, training: bool
    ) -> tuple[float, dict[str, Array]]:
        plan, arrays = self._plan(x, y, loss, self._gradients_task(x, wrt, training))
        value, grads, _ = plan.run(self.runner.executor, plan.inputs(arrays))
        return value, dict(zip(plan.gradient_names, grads, strict=True))

    def step(
        self,
        x: Any,
        y: Any,
        loss: Loss,
        optimizer: Optimizer,
        shard: Shard | None = None,
        random: np.random.Generator | None = None,
        recorder: Recorder | None = None,
        normalization: Normalization | None = None,
    ) -> float:
        """One update. The model is untouched until a single assignment, so an error or Ctrl-C leaves it whole.

        A step that would make a weight NaN or infinite is an error. A GPU runs that check while the host goes on, so
        there the error comes from the optimizer's next step or `_confirm`. No reader ever gets those weights.
        `fit` passes a `shard`, and then a step whose loss is not finite is not applied either.
        """
        plan, arrays = self.step_plan(x, y, loss, optimizer, shard, normalization)
        return self._apply(plan, arrays, optimizer, recorder or self._recorder, random, shard is not None)

    def step_plan(
        self,
        x: Any,
        y: Any,
        loss: Loss,
        optimizer: Optimizer,
        shard: Shard | None = None,
        normalization: Normalization | None = None,
    ) -> tuple[TrainingPlan, list[Array]]:
        return self._plan(x, y, loss, self._step_task(require_optimizer(optimizer)), shard, normalization)

    def _apply(
        self,
        plan: TrainingPlan,
        arrays: Sequence[Array],
        optimizer: Optimizer,
        recorder: Recorder,
        random: np.random.Generator | None = None,
        needs_finite_loss: bool = False,
    ) -> float:
        steps_before = optimizer._steps.total
        try:
            with exclusive((optimizer, *plan.written)):
                return self._update(plan, arrays, optimizer, random, needs_finite_loss)
        finally:
            recorder.after_step(optimizer, steps_before)

    def _update(
        self,
        plan: TrainingPlan,
        arrays: Sequence[Array],
        optimizer: Optimizer,
        random: np.random.Generator | None,
        needs_finite_loss: bool,
    ) -> float:
        counts = optimizer._steps.next_counts(plan.trained)
        inputs = plan.inputs(arrays, optimizer._rows(plan.lr_scales, counts), random)
        value, _, values = plan.run(self.runner.executor, inputs, trusted=optimizer._steps.check)
        optimizer._confirm()
        if needs_finite_loss and not math.isfinite(value):
            return value
        if plan.tape.counters:
            values |= advanced(plan.tape.counters)
        check, provisional = plan.finiteness, None
        if check.is_concurrent:
            provisional = Provisional(check.start(values), snapshot(values), values.values())
        elif name := check.fault(values):
            raise non_finite_error(name, optimizer._steps.total + 1)
        assign(values, (optimizer, "_steps", optimizer._steps.after(plan.trained, counts, provisional)))
        return value

    def _stepping(self, loss: Loss, optimizer: Optimizer, recorder: Recorder, batches: int) -> Stepping:
        """For `fit`, with that many batches in a step."""

        def step(batch: Batch, random: np.random.Generator) -> float:
            return self.step(batch.x, batch.y, loss, optimizer, batch.shard, random, recorder, batch.normalization)

        def can_train_on(batch: Batch) -> bool:
            """BatchNorm over 1x1 maps cannot on one sample."""
            seen = batch.x if batch.normalization is None else batch.x[0].transpose(0, 3, 1, 2)
            with suppress(ShapeError):
                self._trace(seen, batch.y, loss, True, batch.shard)
                return True
            return False

        if batches == 1:
            return Stepping(1, step, lambda: None, can_train_on)
        accumulator = Accumulator(is_sum=getattr(loss, "reduction", None) == "sum")
        updates: LRUCache[Hashable, TrainingPlan] = LRUCache(_UPDATES_KEPT)

        def new_plan() -> TrainingPlan:
            with Tape().active():
                return TrainingPlan(accumulated_update(self._model, optimizer, accumulator), self.runner.placement)

        def update() -> None:
            self._apply(updates.get((optimizer._settings(), *accumulator.pending), new_plan), [], optimizer, recorder)
            accumulator.pending.clear()

        return Stepping(batches, partial(self._accumulate, loss, optimizer, accumulator), update, can_train_on)

    def _accumulate(
        self, loss: Loss, optimizer: Optimizer, accumulator: Accumulator, batch: Batch, random: np.random.Generator
    ) -> float:
        finish = partial(
            TrainingGraph.for_accumulation, model=self._model, optimizer=optimizer, accumulator=accumulator
        )
        task = _Task(tuple(optimizer.lr_scale.items()), finish, True, accumulator)
        plan, arrays = self._plan(batch.x, batch.y, loss, task, batch.shard, batch.normalization)
        with exclusive((optimizer, *plan.written)):
            optimizer._confirm()
            value, _, values = plan.run(self.runner.executor, plan.inputs(arrays, None, random))
            if math.isfinite(value):
                if name := plan.finiteness.fault(values):
                    raise non_finite_error(name, optimizer._steps.total + 1)
                assign(values | advanced(plan.tape.counters))
                accumulator.pending |= dict.fromkeys(plan.trained)
        return value

    def evaluate(
        self, x: Any, y: Any, loss: Loss | None, metrics: Any, batch_size: int, num_workers: int | None
    ) -> dict[str, Any]:
        batching = self._batching(batch_size, num_workers, "evaluate")
        x = ClassMatcher(self.runner, batching.size).evaluation(x)
        with closing(batches(x, y, batching, "the evaluation data")) as data:
            return evaluate(self._score, data, loss, named_metrics(metrics, "evaluate"))

    def _batching(self, batch_size: int, num_workers: int | None, who: str) -> Batching:
        workers = None if num_workers is None else integer(num_workers, "num_workers", 0, who)
        size, threads = integer(batch_size, "batch_size", who=who), self.runner.placement.settings.threads
        return Batching(size, self.runner.structure.signature, workers, threads, self.runner.space is HOST)

    def _score(self, batch: Batch, loss: Loss | None) -> Scored:
        (x, y, shard, normalization), executor = batch, self.runner.executor
        if loss is None and normalization is None:
            return Scored(executor.run(*self.runner.plan(x))[0][0])
        y, loss = ((), _no_loss) if loss is None else (y, loss)
        plan, arrays = self._plan(x, y, loss, _EVALUATION, shard, normalization)
        value, (output, *divisor), _ = plan.run(executor, plan.inputs(arrays))
        return Scored(output, value, float(divisor[0]) if divisor else shard.samples)

    def fit(
        self,
        x: Any,
        y: Any,
        *,
        loss: Loss,
        optimizer: Optimizer,
        epochs: int,
        batch_size: int,
        shuffle: bool,
        validation: Any,
        accumulate: int,
        ema: Decay | None,
        metrics: Any,
        callbacks: Sequence[Callback],
        step_callbacks: Sequence[StepCallback],
        patience: int | None,
        monitor: str,
        mode: str | None,
        checkpoint: PathLike | None,
        seed: int | None,
        progress: bool | None,
        drop_last: bool,
        num_workers: int | None,
        ranks: Ranks,
    ) -> History:
        batching = self._batching(batch_size, num_workers, "fit")._replace(drop_last=bool(drop_last))
        matcher = ClassMatcher(self.runner, batching.size)
        model, x = self._model, matcher.training(x)
        data, recorder = batches(x, y, batching, "the training data"), Recorder(model, x)
        measures = named_metrics(metrics, "fit")
        fit = Fit(
            model=model,
            stepping=self._stepping(loss, optimizer, recorder, integer(accumulate, "accumulate", who="fit")),
            score=self._score,
            data=data,
            loss=loss,
            optimizer=require_optimizer(optimizer),
            epochs=integer(epochs, "epochs", 0, "fit"),
            shuffle=shuffle,
            validation=validation_batches(matcher.validation(validation, x), batching),
            callbacks=Callbacks(
                listed_callbacks(callbacks, "callbacks", "the history"), model, is_watched=checkpoint is not None
            ),
            step_callbacks=listed_callbacks(step_callbacks, "step_callbacks", "a dict"),
            metrics=measures,
            ema=None if ema is None else MovingAverage(model, ema, self.runner.placement),
            stopping=early_stopping(patience, monitor, mode, measures, has_validation=validation is not None),
            checkpoint=checked_path(checkpoint),
            show_bar=progress,
            ranks=ranks,
        )
        return fit.run(fresh_seed() if seed is None else checked_seed(seed))

    def dry_run(
        self, arguments: Sequence[Any], loss: Loss | None, optimizer: Optimizer | None
    ) -> tuple[Plan, list[Array]]:
        """The plan of a step or of `gradients`, and inputs that call on no random stream and no schedule."""
        x, y, loss, task = self._dry_task(arguments, loss, optimizer)
        plan, arrays = self._plan(x, y, loss, task)
        coefficients = None if optimizer is None else np.zeros(plan.plan.inputs[-1].shape, FLOAT)
        return plan.plan, plan.inputs(arrays, coefficients, np.random.default_rng(0))

    def computation(self, arguments: Sequence[Any], loss: Loss | None, optimizer: Optimizer | None) -> Computation:
        """That of `dry_run`, not yet compiled."""
        x, y, loss, task = self._dry_task(arguments, loss, optimizer)
        batch = self._trace(x, y, loss, task.training, None)
        with Tape().active():
            return task.finish(TrainingGraph(batch.loss, batch.spaces, None)).computation

    def _dry_task(
        self, arguments: Sequence[Any], loss: Loss | None, optimizer: Optimizer | None
    ) -> tuple[Any, Any, Loss, _Task]:
        if loss is None:
            raise ModelError("`optimizer` needs `loss`: pass both for a training step, or neither for inference.")
        if len(arguments) not in (1, 2):
            raise ShapeError(
                f"With `loss`, the arguments are x and y, got {len(arguments)}. Pass several inputs or targets as a "
                "tuple."
            )
        x, y = (*arguments, None)[:2]
        if optimizer is None:
            return x, y, loss, self._gradients_task(x, None, training=True)
        return x, y, loss, self._step_task(require_optimizer(optimizer)._stand_in())

    def _gradients_task(self, x: Any, wrt: Sequence[str] | None, training: bool) -> _Task:
        names = None if wrt is None else (wrt,) if isinstance(wrt, str) else tuple(wrt)
        signature = self.runner.structure.signature
        input_names = signature.names(len(signature.ordered(several(x))))
        finish = partial(TrainingGraph.for_gradients, model=self._model, input_names=input_names, wrt=names)
        return _Task(("gradients", names, training), finish, training)

    def _step_task(self, optimizer: Optimizer) -> _Task:
        return _Task(optimizer._settings(), lambda graph: graph.for_step(self._model, optimizer), True, optimizer)

    def _plan(
        self,
        x: Any,
        y: Any,
        loss: Loss,
        task: _Task,
        shard: Shard | None = None,
        normalization: Normalization | None = None,
    ) -> tuple[TrainingPlan, list[Array]]:
        """The plan, and the arrays for its `inputs`."""
        structure, watch = self._model._traces.current(self._model)
        caches = self._caches_for(structure)
        plans, inputs = caches.plans(task.owner), several(x)
        # As in inference, a call like the last one needs only the guards: here the model's and the loss's.
        given, call = (*inputs, *several(y)), None
        kinds = [(array.shape, array.dtype) for array in given if type(array) is np.ndarray]
        if len(kinds) == len(given):
            call = kinds, len(inputs), task.key, shard, normalization, watch.epoch(), caches.losses.epoch(loss)
            if (last := plans.last) is not None and last[0] == call:
                return last[1], [*given, *last[2]]

        pixels = None if normalization is None else (inputs[0].dtype, normalization)
        seen = x if pixels is None else inputs[0].transpose(0, 3, 1, 2)  # by the model
        traced, arrays, specs, spaces = self._trace(seen, y, loss, task.training, shard)
        arrays = arrays if pixels is None else [inputs[0], *arrays[1:]]

        def make() -> TrainingPlan:
            graph = TrainingGraph(traced, spaces, shard)
            if pixels is not None:
                graph.read_pixels(*pixels)
            plan = TrainingPlan(task.finish(graph), self.runner.placement)
            if shard is None or not shard.is_distributed:  # collectives always pass through the host
                self.runner.warn_of_fallback(plan.plan)
            return plan

        plan = plans.get((specs, spaces, traced.form, task.key, shard, pixels), traced.model, make)
        constants = list(traced.constants.values())
        plans.last = None if call is None else (call, plan, constants)
        return plan, arrays + constants

    def _trace(self, x: Any, y: Any, loss: Loss, training: bool, shard: Shard | None) -> _TracedBatch:
        structure = self.runner.structure
        arrays, specs = structure.signature.match(several(x), self.runner.space)
        if any(0 in spec.shape for spec in specs):
            raise ShapeError(f"{self._model.layer_type} has no loss on an empty batch, of shape {specs[0].shape}.")
        targets = [*map(self._target, several(y))]
        target_specs = tuple(Spec(target.shape, edge_type(target.dtype)) for target in targets)
        if shard is not None and shard.is_distributed:  # the model and the loss are traced on the whole batch
            specs, target_specs = shard.whole(specs), shard.whole(target_specs)
        given = Targets(target_specs, any(map(self.runner.space.holds, targets)), shard is not None)
        traced = self._caches_for(structure).losses.get(loss, specs, training, given)
        return _TracedBatch(traced, arrays + targets, specs, self.runner.spaces_of(arrays + targets))

    def _target(self, target: Any) -> Array:
        """One that the device holds, in a type that an Edge has, stays there."""
        stays = self.runner.space.holds(target) and target.dtype in (FLOAT, INT, BOOL)
        return target if stays else numbers(target, "A target")

    def _caches_for(self, structure: Structure) -> _Caches:
        owner = self.runner.plan_cache(structure)
        return self._caches.get(owner) or self._caches.setdefault(owner, _Caches(self._model))
