"""Inference: a model on its devices, its plan cache, and `run`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .backends import PRECISIONS, BackendType, Settings
from .backends.host import HOST_TARGET
from .compiler import Computation, Placement, make_plan, tuning_files
from .errors import warn
from .graph import HOST, Array, DType, Space, Spec, Tape
from .hardware import Device
from .layers.base.layer import Layer
from .layers.base.tracing import Structure, Trace
from .ops.functional.arguments import choice, integer
from .runtime import Executor, Plan
from .system.forking import collector_paused
from .system.lru_cache import LRUCache

Planned = TypeVar("Planned")

_PLANS_KEPT = 32


def checked_settings(threads: object, precision: object, who: str) -> Settings:
    count = None if threads is None else integer(threads, "threads", who=who)
    return Settings(count, choice(precision, "precision", tuple(PRECISIONS), who))


def listed_devices(devices: Any) -> list[Any]:
    return list(devices) if isinstance(devices, (list, tuple)) else [devices]


class PlanCache:
    """The most recently used plans. A plan outlives its trace if the next trace computes the same."""

    def __init__(self) -> None:
        self._entries: LRUCache[Hashable, tuple[Trace, Any]] = LRUCache(_PLANS_KEPT)

    def get(self, key: Hashable, trace: Trace, make: Callable[[], Planned]) -> Planned:
        def make_entry() -> tuple[Trace, Planned]:
            # A tape of its own, since the caller may be a `forward` that is itself being traced.
            # Planning makes many objects and no garbage, so the collector would only walk them again and again.
            with Tape().active(), collector_paused():
                return trace, make()

        planned: Planned
        earlier, planned = self._entries.get(key, make_entry)
        if earlier is not trace:
            entry = (trace, planned) if earlier.fingerprint == trace.fingerprint else make_entry()
            planned = self._entries.put(key, entry)[1]
        return planned


class _Inference(NamedTuple):
    call: object  # all that the plan depends on; None if the inputs were not plain NumPy arrays
    plan: Plan
    trace: Trace
    casts: Sequence[tuple[int, DType]]  # the outputs that a file declares with another type than they are computed in


class Runner:
    """Work that all of `devices` decline goes to the host."""

    def __init__(
        self,
        model: Layer,
        devices: Sequence[Device] = (),
        settings: Settings | None = None,
        backend: BackendType | str | None = None,
    ) -> None:
        targets = tuple(dict.fromkeys([*(device._target for device in devices), HOST_TARGET]))
        self.model, self.devices, self.executor = model, tuple(devices), Executor()
        self.placement = Placement(targets, settings or Settings(), None if backend is None else BackendType(backend))
        self.engine = self.placement.engine(targets[0])  # of the preferred device
        self.space = self.engine.space  # whose own arrays need no copy
        self._plans: tuple[object, PlanCache] = None, PlanCache()
        self._last: _Inference | None = None
        self._has_warned = False

    @property
    def structure(self) -> Structure:
        return self.model._traces.structure(self.model)

    def trace(self, specs: tuple[Spec, ...]) -> Trace:
        return self.model._traces.get(self.model, specs, training=False)

    def computation(self, arguments: Sequence[Any]) -> Computation:
        """The forward pass for these arguments, not yet compiled."""
        return self.trace(self.structure.signature.match(arguments)[1]).computation()

    def plan_cache(self, structure: Structure) -> PlanCache:
        """It is replaced when the model's layers change, or when kernels are tuned."""
        plans, valid_for = self._plans, (structure, tuning_files.revision)
        if plans[0] != valid_for:
            plans = self._plans = valid_for, PlanCache()
        return plans[1]

    def run(self, arguments: Sequence[Any], on_device: bool = False) -> list[Array]:
        inference, arrays = self._prepare(arguments, on_device)
        outputs = self.executor.run(inference.plan, arrays)[0]
        for index, dtype in inference.casts:
            outputs[index] = outputs[index].astype(dtype, copy=False)
        return outputs

    def plan(self, arguments: Sequence[Any], on_device: bool = False) -> tuple[Plan, Sequence[Array]]:
        """The plan for these arguments, and its inputs."""
        inference, arrays = self._prepare(arguments, on_device)
        return inference.plan, arrays

    def _prepare(self, arguments: Sequence[Any], on_device: bool) -> tuple[_Inference, Sequence[Array]]:
        structure, watch = self.model._traces.current(self.model)
        # A call like the last one needs only the guards. The other checks would be a third of a tiny model's run.
        kinds = [(array.shape, array.dtype) for array in arguments if type(array) is np.ndarray]
        call = (kinds, on_device, watch.epoch(), tuning_files.revision) if len(kinds) == len(arguments) else None
        last = self._last
        if last is not None and last.call == call:
            return last, arguments if last.trace.tape.seed is None else last.trace.arrays(arguments)

        arrays, specs = structure.signature.match(arguments, self.space)
        spaces, output_space = self.spaces_of(arrays), self.space if on_device else HOST
        trace = self.trace(specs)

        def make() -> Plan:
            plan = make_plan(replace(trace.computation(), spaces=spaces, output_space=output_space), self.placement)
            self.warn_of_fallback(plan)
            return plan

        plan = self.plan_cache(structure).get((specs, spaces, output_space), trace, make)
        ports = () if on_device else structure.output_ports or ()
        casts = [
            (index, port.dtype) for index, port in enumerate(ports) if port.dtype is not None and not port.is_sequence
        ]
        inference = _Inference(call, plan, trace, casts)
        self._last = None if call is None else inference  # if tracing has ended the epoch, it never matches
        return inference, trace.arrays(arrays)

    def spaces_of(self, arrays: Sequence[Array]) -> tuple[Space, ...]:
        return tuple(HOST if isinstance(array, np.ndarray) else self.space for array in arrays)

    def warn_of_fallback(self, plan: Plan) -> None:
        """Warns, once, if a session that prefers another device has work that only the host would take."""
        first = self.placement.targets[0]
        if self._has_warned or self.space is HOST:
            return
        for row in plan.rows:
            if row.device == HOST.name and (
                row.backend is None or any(BackendType(name) in first.backends for name in row.refused)
            ):
                self._has_warned = True
                warn(f'"{row.layer}" ({row.op}) runs on the CPU, with copies both ways. Session.explain says why.')
                return
