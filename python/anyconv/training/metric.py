"""The base class of metrics, and measuring them over the batches and the ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import ModelError, ShapeError
from ..graph import Array
from ..graph.arrays import numbers
from .data_parallel.ranks import Ranks

_TAKEN_NAMES = ("loss", "accuracy", "confusion")


class Metric(ABC):
    """A measure that follows from sums over the batches, and so needs no memory for all outputs."""

    mode: str | None = None  # "max" if more is better, and "min" if less is

    @property
    def name(self) -> str:
        """Its key in the results, unless `metrics` is a dict."""
        return type(self).__name__.lower()

    @abstractmethod
    def sums(self, output: Array, target: Any) -> Any:
        """Numbers for one batch, of the same shape for each."""

    @abstractmethod
    def value(self, sums: Array) -> float:
        """From their totals."""


Metrics = Mapping[str, Metric | Callable[[Array, Any], Any]]


def named_metrics(metrics: Any, who: str) -> Metrics:
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed = list(metrics) if isinstance(metrics, Iterable) else [] if metrics is None else [metrics]
        pairs = [(each.name if isinstance(each, Metric) else getattr(each, "__name__", None), each) for each in listed]
    for index, (name, metric) in enumerate(pairs):
        if isinstance(metric, type) or not (isinstance(metric, Metric) or callable(metric)):
            raise ModelError(
                f"{who} needs functions of (output, target), or the like of ac.metrics.IoU(), as `metrics`; got "
                f"{metric!r}."
            )
        if not isinstance(name, str) or name in (*_TAKEN_NAMES, "<lambda>", *dict(pairs[:index])):
            raise ModelError(f"{who} cannot call a metric {name!r}. Pass `metrics` as a dict with another name for it.")
    return dict(pairs)


def _packed(targets: Sequence[Array]) -> Any:
    return targets[0] if len(targets) == 1 else tuple(targets) or None


class Measurement:
    """One pass over the data. A plain function gets all of it at once, since an F1 score or an AUC is no mean."""

    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics
        self._sums: dict[str, Any] = {name: 0 for name, metric in metrics.items() if isinstance(metric, Metric)}
        self._batches: list[list[Array]] = []

    def add(self, output: Array, targets: tuple[Array, ...]) -> None:
        for name, metric in self.metrics.items():
            if isinstance(metric, Metric):
                self._sums[name] += np.asarray(metric.sums(output, _packed(targets)), float)
        if len(self._sums) < len(self.metrics):
            self._batches.append([output, *map(np.array, targets)])  # a stream may reuse its buffer
            first, own = ([array.shape[1:] for array in self._batches[index]] for index in (0, -1))
            if own != first:
                raise ShapeError(
                    f"A metric that is a function gets all the data at once, but samples have the shapes {first} and "
                    f"{own}. Make it an ac.metrics.Metric, which takes a batch at a time."
                )

    def values(self, ranks: Ranks) -> dict[str, float]:
        sums, arrays = self._sums, [np.concatenate(each) for each in zip(*self._batches, strict=True)]
        if ranks.size > 1 and self.metrics:
            own = {name: np.asarray(each).tolist() for name, each in sums.items()}
            all_sums, all_arrays = zip(
                *ranks.gather("the metrics", (own, [(each.tolist(), each.dtype.str) for each in arrays])), strict=True
            )
            sums = {name: sum(np.array(each[name]) for each in all_sums) for name in sums}
            parts = zip(*filter(None, all_arrays), strict=True)  # a rank may have had no sample
            arrays = [np.concatenate([np.array(*each) for each in part]) for part in parts]
        values = {}
        for name, metric in self.metrics.items():
            value = metric.value(sums[name]) if isinstance(metric, Metric) else metric(arrays[0], _packed(arrays[1:]))
            if (number := numbers(value, f'The value of the metric "{name}"')).size != 1:
                raise ModelError(f'The metric "{name}" must give one number, got an array of shape {number.shape}.')
            values[name] = float(number.item())
        return values
