"""The autotuner: benchmarks each node's candidate kernels in isolation, on random data, and stores the winners."""

from __future__ import annotations

import math
import time
from collections.abc import Container
from dataclasses import replace
from functools import partial

import numpy as np

from ..backends import PRECISIONS, Engine, Target
from ..errors import DeviceError, ModelError, warn
from ..graph import FLOAT, Array, Constant, Edge, Graph, Node, Origin, State
from ..ops.primitives import MAP, RESAMPLE
from ..ops.primitives.views import PERMUTE
from ..runtime.executor import Executor
from . import tuning_files
from .computation import Computation
from .lowering.selection import Choice, Placement
from .passes.epilogues import GEMMS
from .pipeline import choose, make_plan, placement_for

# By effort: the factor over the best estimate up to which a claim is timed, and the seconds spent on each.
_EFFORTS = {1: (2.0, 0.01), 2: (4.0, 0.03), 3: (math.inf, 0.1)}
_TOLERANCE = 1e-3  # in relative L2, between two claims: far above rounding, and below any fault in indexing
_COARSE_TOLERANCE = 2e-2  # the same for bf16
_MARGIN = 0.98  # a claim must beat the default by this factor, so that noise changes nothing
_TIMED = "timed"  # the layer of the steps that count


def tune(computation: Computation, placement: Placement, effort: int, seconds: float | None) -> None:
    """The costliest nodes go first, so that a budget of `seconds` is spent where it matters."""
    if effort not in _EFFORTS:
        raise ModelError(f"The tuning effort is 1, 2 or 3, got {effort!r}.")
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    placement = placement_for(computation, placement)
    graph, static, choices = choose(computation, replace(placement, tuned=lambda engine: {}))
    weights = graph.static_edges()  # with those that a training step updates, which are not static
    alike: dict[tuple[Engine, str], list[Choice]] = {}
    for choice in choices.values():
        if len(choice.rivals) > 1 and choice.node.op is not MAP:
            alike.setdefault((choice.engine, tuning_files.key_for(choice.node, static.__contains__)), []).append(choice)

    winners: dict[Engine, dict[str, str]] = {}
    try:
        for (engine, key), group in sorted(alike.items(), key=lambda item: -item[1][0].claim.seconds * len(item[1])):
            if time.monotonic() >= deadline:
                break
            winner = _Trial(group[0], static, weights, placement).best(effort, deadline)
            if winner is not None:
                winners.setdefault(engine, {})[key] = winner
    finally:  # Ctrl-C keeps what was found
        for engine, found in winners.items():
            tuning_files.store(engine, found)


class _Trial:
    """One node with all that it may absorb, as a computation of its own whose images are channels-last."""

    def __init__(
        self, default: Choice, static: Container[Edge], weights: Container[Edge], placement: Placement
    ) -> None:
        self._default, self._is_coarse = default, PRECISIONS[placement.settings.precision].is_coarse
        node = default.node
        originals = [node, *max((rival.claim.absorbed for rival in default.rivals), key=len)]
        kept = {edge for each in originals for edge in each.outputs}
        if node.op is RESAMPLE:
            kept.update(node.inputs[1:])  # its tables decide the work
        random = np.random.default_rng(0)
        nodes, inputs, self._arrays = [], [], []
        standins: dict[Edge, Edge] = {}
        for edge in dict.fromkeys(edge for each in originals for edge in each.inputs if edge not in kept):
            is_image = edge.ndim == 4 and edge not in weights
            shape = (edge.shape[0], *edge.shape[2:], edge.shape[1]) if is_image else edge.shape
            array = random.standard_normal(shape, FLOAT).astype(edge.dtype)
            if node.op in GEMMS and edge is node.inputs[1] and edge in weights:
                # Sums of a weight's real scale. An activation would flatten larger ones, but not their rounding.
                array *= (math.prod(shape[1:]) if edge.ndim == 4 else shape[-2]) ** -0.5
            stored = State if edge.dtype == FLOAT else Constant  # a State would widen bytes
            standins[edge] = stored(array) if edge in static else Edge(shape, edge.dtype)
            if edge not in static:
                inputs.append(standins[edge])
                self._arrays.append(array)
            if is_image:
                standins[edge] = Edge(edge.shape, edge.dtype)
                nodes.append(Node(PERMUTE, (inputs[-1],), (standins[edge],), {"order": (0, 3, 1, 2)}, Origin(), ()))
        nodes += [
            replace(each, inputs=tuple(standins.get(edge, edge) for edge in each.inputs), origin=Origin(_TIMED))
            for each in originals
        ]
        self._computation = Computation(nodes, inputs, originals[-1].outputs)
        own_static = Graph(nodes, self._computation.outputs).static_edges()
        self._key = tuning_files.key_for(nodes[-len(originals)], own_static.__contains__)
        target = Target(lambda settings: default.engine, frozenset(filter(None, (r.backend for r in default.rivals))))
        self._placement = replace(placement, targets=(target, *placement.targets), backend=None)

    def best(self, effort: int, deadline: float) -> str | None:
        """The fastest claim among those that agree with the reference backend's output."""
        reach, duration = _EFFORTS[effort]
        default, rivals = self._default, self._default.rivals
        reference = self._measure(rivals[-1], None)  # each list ends in its reference implementation
        agree = partial(_agree, _COARSE_TOLERANCE if self._is_coarse else _TOLERANCE)
        times: dict[str, float] = {}
        for rival in sorted(rivals, key=lambda rival: (rival.name != default.name, rival.claim.seconds)):
            is_plausible = rival.claim.effort <= effort and rival.claim.seconds <= reach * default.claim.seconds
            # A trial's images are float32, so it would not see the conversions that such a rival causes in the plan.
            is_plausible &= not (self._is_coarse and default.claim.types and not rival.claim.types)
            if rival.name != default.name and not (is_plausible and time.monotonic() < deadline):
                continue
            measured = self._measure(rival, duration)
            if measured is None:
                continue
            if reference is not None and not all(map(agree, measured[0], reference[0])):
                warn(f"{rival.name} gives wrong values for {default.node.origin}, and is not used.")
                continue
            times[rival.name] = measured[1] * (_MARGIN if rival.name == default.name else 1)
        return min(times, key=times.__getitem__, default=None)

    def _measure(self, rival: Choice, duration: float | None) -> tuple[list[Array], float] | None:
        """The outputs and, given a duration, the time. None if the device cannot run this claim."""
        executor = Executor()
        try:
            plan = make_plan(self._computation, replace(self._placement, tuned=lambda engine: {self._key: rival.name}))
            if any(name in row.refused for row in plan.rows for name in (rival.backend, rival.family)):
                return None  # it has a fault, and another claim took its place
            outputs = executor.run(replace(plan, overflow=None), self._arrays)[0]  # random data may overflow
            rows = executor.profile(plan, self._arrays, duration) if duration else ()
        except DeviceError:
            return None
        return outputs, sum(row.seconds for row in rows if row.layer == _TIMED and row.op not in ("upload", "download"))


def _agree(tolerance: float, found: Array, expected: Array) -> bool:
    finite = np.isfinite(expected)  # an epilogue may take the logarithm of random data
    error = np.linalg.norm(found[finite].astype(float) - expected[finite])
    return bool(error <= tolerance * np.linalg.norm(expected[finite].astype(float)))
