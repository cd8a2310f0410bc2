"""The plans of one session, and running them on one batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ..backends import BackendType
from ..compiler import BoundedCache, Executor, Placement, Plan, make_plan, tunings
from ..errors import ModelError, ShapeError, warn
from ..forking import collector_paused
from ..graph import HOST, Array, Space, Spec, Tape
from ..graph.arrays import edge_type, numbers
from ..layers.layer import Layer
from ..layers.tracing import Structure, Trace, commit
from .averaging import Part
from .objective import Draft, Loss, Objective
from .optimizer import Optimizer

Planned = TypeVar("Planned")

_PLANS_KEPT = 32


def several(data: object) -> Sequence[Any]:
    """`x` or `y` as a sequence of arrays: a tuple is several, and anything else is one."""
    return () if data is None else data if isinstance(data, tuple) else (data,)


class Runner:
    def __init__(self, model: Layer, placement: Placement) -> None:
        self.model, self.placement = model, placement
        self.executor = Executor()
        self._space = placement.engine(placement.targets[0]).space  # whose own arrays need no copy
        self._plans: tuple[Structure | None, int, BoundedCache[Hashable, Any]] = (None, 0, BoundedCache(0))
        self._last_inference: tuple[object, Plan, Trace] | None = None
        self._has_warned = False

    @property
    def structure(self) -> Structure:
        return self.model._traces.structure(self.model)

    def trace(self, specs: tuple[Spec, ...], *, training: bool) -> Trace:
        return self.model._traces.get(self.model, specs, training=training)

    def inference(self, arguments: Sequence[Any], on_device: bool = False) -> tuple[Plan, list[Array]]:
        """The plan for these arguments, and its inputs."""
        structure = self.structure
        # A call like the last one needs no checks. They would be a third of a tiny model's run.
        kinds = [(array.shape, array.dtype) for array in arguments if type(array) is np.ndarray]
        call = (kinds, on_device, structure, tunings.revision) if len(kinds) == len(arguments) else None
        last = self._last_inference
        if last is not None and last[0] == call:
            return last[1], last[2].arrays(arguments)

        arrays, specs = structure.signature.match(arguments, self._space)
        spaces, output_space = self._spaces(arrays), self._space if on_device else HOST

        def make() -> tuple[Plan, Trace]:
            trace = self.trace(specs, training=False)
            computation = replace(trace.computation(), spaces=spaces, output_space=output_space)
            return self._checked(make_plan(computation, self.placement)), trace

        plan, trace = self._cached(structure, (specs, spaces, output_space), make)
        self._last_inference = call and (call, plan, trace)
        return plan, trace.arrays(arrays)

    def _spaces(self, arrays: Sequence[Array]) -> tuple[Space, ...]:
        return tuple(HOST if isinstance(array, np.ndarray) else self._space for array in arrays)

    def evaluate(self, x: Any, y: Any, loss: Loss, part: Part) -> tuple[float, float, Array]:
        """The loss, what the whole batch counts for in a mean over batches, and the model's first output."""
        objective, arrays = self._objective(x, y, loss, False, "evaluation", Draft.for_evaluation, part)
        value, (output, *divisor), _ = objective.run(self.executor, arrays)
        return value, float(divisor[0]) if divisor else part.samples, output

    def gradients(
        self, x: Any, y: Any, loss: Loss, wrt: Sequence[str] | None, training: bool
    ) -> tuple[float, dict[str, Array]]:
        names = None if wrt is None else (wrt,) if isinstance(wrt, str) else tuple(wrt)
        signature = self.structure.signature
        input_names = signature.names(len(signature.ordered(several(x))))
        objective, arrays = self._objective(
            x,
            y,
            loss,
            training,
            ("gradients", names),
            lambda draft: draft.for_gradients(self.model, input_names, names),
        )
        value, grads, _ = objective.run(self.executor, arrays)
        return value, dict(zip(objective.names, grads, strict=True))

    def step(
        self,
        x: Any,
        y: Any,
        loss: Loss,
        optimizer: Optimizer,
        part: Part | None = None,
        random: np.random.Generator | None = None,
    ) -> float:
        """One update. Until its last line the model is untouched, so an error or Ctrl-C leaves it whole.

        `fit` passes a `part`, and then a step whose loss is not finite is not applied.
        """
        objective, arrays = self.step_objective(x, y, loss, optimizer, part)
        with self.model._traces.stepping.here():
            rows = optimizer._rows(objective.trained, objective.lr_scales)
            value, _, values = objective.run(self.executor, arrays, rows, random=random)
            if part is None or math.isfinite(value):
                commit(
                    values, objective.tape.counters, (optimizer, "_steps", optimizer._steps.after(objective.trained))
                )
        return value

    def step_objective(
        self, x: Any, y: Any, loss: Loss, optimizer: Optimizer, part: Part | None = None
    ) -> tuple[Objective, list[Array]]:
        use = (require_optimizer(optimizer), optimizer._settings())
        return self._objective(x, y, loss, True, use, lambda draft: draft.for_step(self.model, optimizer), part)

    def _objective(
        self,
        x: Any,
        y: Any,
        loss: Loss,
        training: bool,
        use: Hashable,
        finish: Callable[[Draft], Objective],
        part: Part | None = None,
    ) -> tuple[Objective, list[Array]]:
        structure = self.structure
        arrays, specs = structure.signature.match(several(x), self._space)
        spaces = self._spaces(arrays)
        if any(0 in spec.shape for spec in specs):
            raise ShapeError(f"{self.model.layer_type} has no loss on an empty batch, of shape {specs[0].shape}.")
        targets = [numbers(target, "A target") for target in several(y)]
        target_specs = tuple(Spec(target.shape, edge_type(target.dtype)) for target in targets)

        def make() -> tuple[Objective, Loss]:
            trace = self.trace(specs, training=training)
            objective = finish(Draft(trace, target_specs, loss, self.placement, spaces, part))
            self._checked(objective.plan)
            return objective, loss  # kept alive, since its id may be the key

        key = (specs, spaces, target_specs, _identity(loss), training, use, part)
        return self._cached(structure, key, make)[0], arrays + targets

    def _cached(self, structure: Structure, key: Hashable, make: Callable[[], Planned]) -> Planned:
        plans = self._plans
        if plans[0] is not structure or plans[1] != tunings.revision:
            plans = self._plans = (structure, tunings.revision, BoundedCache(_PLANS_KEPT))

        def make_apart() -> Planned:
            # A tape of its own, since the caller may be a `forward` that is itself being traced.
            # Planning makes many objects and no garbage, so the collector would only walk them again and again.
            with Tape().active(), collector_paused():
                return make()

        planned: Planned = plans[2].get(key, make_apart)
        return planned

    def _checked(self, plan: Plan) -> Plan:
        """Warns, once, if a session that prefers another device has work that only the host would take."""
        first = self.placement.targets[0]
        if self._has_warned or self._space is HOST:
            return plan
        for row in plan.rows:
            if row.device == HOST.name and (
                row.backend is None or any(BackendType(n) in first.backends for n in row.refused)
            ):
                self._has_warned = True
                warn(f'"{row.layer}" ({row.op}) runs on the CPU, with copies both ways. Session.explain says why.')
                break
        return plan


def _identity(loss: Loss) -> Hashable:
    """Equal for losses that trace alike."""
    if isinstance(loss, Layer):
        return loss._traces.structure(loss)
    try:
        hash(loss)
    except TypeError:
        return id(loss)
    return loss


def require_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise ModelError(f"The optimizer must be one from ac.optim, such as ac.optim.Adam(); got {optimizer!r}.")
    return optimizer
