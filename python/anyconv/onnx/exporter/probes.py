"""Verifies an export's dynamic axes by tracing at several sizes.

The model is traced at several sizes, and all traces must record the same network. That finds a size which `forward`
turned into a constant. A branch on a size might lie beyond any size that is tried, so each comparison that `forward`
makes is also traced coming out the other way.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from ...errors import ShapeError
from ...graph import FLOAT, Constant, Edge, Origin, Shape, Spec
from ...graph.arrays import edge_type
from ...layers.base.layer import Layer
from ...layers.base.ports import Port
from ..network import Call, Network
from .recorder import Recorder
from .sizes import CONVERTED, Formula

Sizes = Mapping[str, int]  # by the name of a dynamic axis

# Where to start, for any axis but the batch. Between them they suit the usual strides, and lower and upper limits.
_STARTS = (64, 224, 256, 240, 1024, 28, 8, 2)
# What a model raises for a size that it does not take, whether through anyconv or by a check of its own.
REFUSALS = (ValueError, AssertionError, ArithmeticError, LookupError, RuntimeError)


@dataclass(frozen=True)
class _Probe:
    sizes: Sizes
    recorder: Recorder
    network: Network


def record(model: Layer, ports: Sequence[Port]) -> Network:
    """The model's network, for inputs of the ports' shapes."""
    prober = _Prober(model, ports)
    first, *others = probes = prober.spread() if prober.names else [prober.probe({})]
    # An ordinary trace refuses Python's own random numbers and the like, of which a file would keep one draw.
    types = (FLOAT if port.dtype is None else edge_type(port.dtype) for port in ports)
    model._traces.get(model, tuple(map(Spec, prober.shapes(first.sizes), types)), training=False)
    if not others:
        return first.network
    for other in others:
        if origin := _first_difference(first, other):
            raise prober.refusal(origin, f"changes between {_describe(first.sizes)} and {_describe(other.sizes)}")
    prober.check_branches(probes)
    outputs = (_declared_output(probes, index) for index in range(len(first.network.outputs)))
    return replace(first.network, outputs=tuple(outputs))


class _Prober:
    def __init__(self, model: Layer, ports: Sequence[Port]) -> None:
        self.model, self.ports = model, ports
        axes = [(axis, size) for port in ports for axis, size in enumerate(port.shape or ()) if isinstance(size, str)]
        self.names = list(dict.fromkeys(name for _, name in axes))
        self.batches = set(self.names) - {name for axis, name in axes if axis}

    def shapes(self, sizes: Sizes) -> list[Shape]:
        return [
            tuple(size if isinstance(size, int) else sizes[str(size)] for size in port.shape or ())
            for port in self.ports
        ]

    def probe(self, sizes: Sizes) -> _Probe:
        recorder = Recorder(self.model, self.ports)
        return _Probe(sizes, recorder, recorder.run(self.shapes(sizes)))

    def spread(self) -> list[_Probe]:
        """Traces at multiples of one size, which must all work, and at those awkward sizes that the model takes."""
        failures: list[tuple[int, Sizes, Exception]] = []
        try:
            return self._spread(failures)
        finally:
            failures.clear()  # their tracebacks lead back to the list, and would keep the model until a collection

    def _spread(self, failures: list[tuple[int, Sizes, Exception]]) -> list[_Probe]:
        for size in _STARTS:
            start = {name: 2 if name in self.batches else size for name in self.names}
            doubled: list[Sizes] = [{**start, name: 2 * start[name]} for name in self.names]
            probes: list[_Probe] = []
            try:
                for sizes in (start, *doubled, {name: 3 * start[name] for name in start}):
                    probes.append(self.probe(sizes))
                break
            except REFUSALS as error:
                if isinstance(error, NotImplementedError):
                    raise
                failures.append((len(probes), sizes, error))
        else:
            _, sizes, cause = max(failures, key=lambda failure: failure[0])  # the attempt that came furthest
            if not isinstance(cause, ShapeError):
                raise cause
            raise ShapeError(f"The axes {self.names} are not all dynamic. With {_describe(sizes)}: {cause}") from None

        awkward: list[Sizes] = [{**start, name: value} for name in self.names for value in (1, start[name] + 1)]
        awkward += [
            {name: start[name] * times + extra for name in start} for times, extra in ((1, 14), (2, -1), (33, 0))
        ]
        awkward += [{name: max(start[name] // parts, 1) for name in start} for parts in (2, 8)]
        for sizes in awkward:
            if all(sizes != probe.sizes for probe in probes):
                with suppress(*REFUSALS):
                    probes.append(self.probe(sizes))
        return probes

    def check_branches(self, probes: Sequence[_Probe]) -> None:
        first = probes[0]
        for formula, comparison in first.recorder.comparisons.items():
            met = [probe.recorder.comparisons[formula] for probe in probes if formula in probe.recorder.comparisons]
            is_fixed = len({each.sources for each in met}) == 1 and len(met) == len(probes)
            are_twins = isinstance(formula.right, Formula) and all(each.left == each.right for each in met)
            if not is_fixed and formula.op == CONVERTED:
                raise self.refusal(comparison.origin, "turns a size into a plain number")
            if not is_fixed and not are_twins and self._matters(formula, first):
                raise self.refusal(comparison.origin, "branches on a size")

    def _matters(self, comparison: Formula, usual: _Probe) -> bool:
        """It does not if the other outcome records the same, or raises at once, as a check of the input does."""
        recorder = Recorder(self.model, self.ports, comparison)
        try:
            network = recorder.run(self.shapes(usual.sizes))
        except REFUSALS:
            return recorder.computed_since_contrary
        return _first_difference(usual, _Probe(usual.sizes, recorder, network)) is not None

    def refusal(self, origin: Origin, what: str) -> ShapeError:
        return ShapeError(
            f"{origin} {what}, so one ONNX file cannot hold for every size of {self.names}. A size from `x.shape` "
            "stays dynamic through + - * // %, as an operand, a shape, an index or a padding. Otherwise give a fixed "
            "size in `input_shapes`."
        )


def _describe(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _first_difference(a: _Probe, b: _Probe) -> Origin | None:
    for ours, theirs in zip_longest(a.network.calls, b.network.calls):
        if ours is None or theirs is None or not _same_call(ours, theirs, a.network, b.network):
            return a.recorder.origins[ours.name] if ours else b.recorder.origins[theirs.name]
    ours, theirs = ([port.name for port in probe.network.outputs] for probe in (a, b))
    same = ours == theirs and all(_same_tensor(a.network.stored.get(name), b.network.stored.get(name)) for name in ours)
    return None if same else Origin()


def _same_call(a: Call, b: Call, ours: Network, theirs: Network) -> bool:
    return (
        (a.op, a.inputs, a.outputs, a.attrs.keys()) == (b.op, b.inputs, b.outputs, b.attrs.keys())
        and all(value is b.attrs[name] or np.array_equal(value, b.attrs[name]) for name, value in a.attrs.items())
        and all(_same_tensor(ours.stored.get(name), theirs.stored.get(name)) for name in a.inputs)
    )


def _same_tensor(a: Edge | None, b: Edge | None) -> bool:
    return a is b or (
        isinstance(a, Constant) and isinstance(b, Constant) and np.array_equal(a.array, b.array, equal_nan=True)
    )


def _declared_output(probes: Sequence[_Probe], index: int) -> Port:
    """Each axis of an output is fixed, or follows an input's axis and has its name, or is unknown."""
    port = probes[0].network.outputs[index]
    if port.shape is None:
        return port
    names = {tuple(probe.sizes[name] for probe in probes): name for name in probes[0].sizes}
    shapes = [probe.network.outputs[index].shape or () for probe in probes]
    axes = zip(*(shape for shape in shapes if len(shape) == len(shapes[0])), strict=True)
    return replace(port, shape=tuple(sizes[0] if len(set(sizes)) == 1 else names.get(sizes) for sizes in axes))
