"""Instrumented runs: plans that compute measurements of a network's tensors, in place of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from ..compiler import Computation, Placement, make_plan, simplify
from ..errors import ModelError
from ..graph import Array, Edge, Graph, Origin, Spec, Tape, current_tape
from ..layers.base.ports import Port, Signature
from ..layers.base.tracing import seed_arrays
from ..onnx.importer.model import accept_input
from ..onnx.network import Call, Network
from ..runtime import Executor, Plan
from ..system.forking import collector_paused

Key = TypeVar("Key", bound=Hashable)
Sample = tuple[Array, ...]  # an array for each input, with the smallest batch that the model takes
Edges = dict[str, Edge]


def apply(call: Call, edges: Mapping[str, Edge]) -> Edges:
    return call.apply(call.operands(edges))


def replay(network: Network, inputs: Edges, step: Callable[[Call, Edges], Edges] = apply) -> Edges:
    """Records the network on the current tape, and returns all its tensors."""
    edges = {**network.stored, **inputs}
    for call in network.calls:
        with current_tape().within(Origin(call.name, call.op)):
            edges |= step(call, edges)
    return edges


def other_axes(edge: Edge, axis: int | None) -> tuple[int, ...]:
    return tuple(index for index in range(edge.ndim) if index != axis)


def along(values: Array, axis: int | None, rank: int) -> Array:
    """One value for each channel, shaped to broadcast. Without an axis there is one value."""
    return np.asarray(values, np.float32).reshape(
        () if axis is None else [-1 if each == axis else 1 for each in range(rank)]
    )


def require_finite(name: str, measurements: Array) -> None:
    if not np.isfinite(measurements).all():
        raise ModelError(f'On the calibration data, the float model has a NaN or an infinity in "{name}".')


class Probe(Generic[Key]):
    """`measure` records what is wanted, given an Edge for each of `ports`."""

    def __init__(
        self, ports: Sequence[Port], placement: Placement, measure: Callable[[Edges], Mapping[Key, Edge]]
    ) -> None:
        self._ports, self._placement, self._measure = tuple(ports), placement, measure
        self._executor, self._random = Executor(), np.random.default_rng(0)  # so that the result is reproducible
        self._last: tuple[tuple[Spec, ...], Plan, Tape, list[Key]] | None = None

    def __call__(self, sample: Sample) -> dict[Key, Array]:
        arrays, specs = Signature("the model", self._ports, takes_more=False).match(sample)
        if self._last is None or self._last[0] != specs:
            self._last = specs, *self._plan(specs)
        _, plan, tape, keys = self._last
        return dict(zip(keys, self._executor.run(plan, [*arrays, *seed_arrays(tape, self._random)])[0], strict=True))

    def run(self, samples: Iterable[Sample]) -> Iterator[dict[Key, Array]]:
        """In an order that needs few plans."""
        return map(self, sorted(samples, key=lambda sample: [x.shape for x in sample]))

    def _plan(self, specs: Iterable[Spec]) -> tuple[Plan, Tape, list[Key]]:
        with Tape().active() as tape, collector_paused():
            inputs = [Edge(*spec) for spec in specs]
            pairs = zip(self._ports, inputs, strict=True)
            found = self._measure({port.name: accept_input(port, edge) for port, edge in pairs})
            outputs, seeds = list(found.values()), [] if tape.seed is None else [tape.seed]
            computation = Computation(simplify(Graph(tape.nodes, outputs)).nodes, [*inputs, *seeds], outputs)
            return make_plan(computation, self._placement), tape, list(found)
