"""Metrics for `fit` and `evaluate`. Any function of NumPy's (output, target) that gives a number is one too."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import ShapeError
from .graph import INT, Array
from .ops.functional.arguments import integer
from .training.evaluation import DEFAULT_IGNORE_INDEX, are_class_labels
from .training.metric import Metric

__all__ = ["IoU", "Metric", "TopKAccuracy"]


def _counted(output: Array, target: Any, ignore_index: int, who: str) -> Array:
    """Where the target has a label of one of the output's classes."""
    if not (isinstance(target, np.ndarray) and are_class_labels(output, target)):
        raise ShapeError(
            f"{who} needs scores (batch, classes, ...) and integer labels (batch, ...), got shapes {output.shape} and "
            f"{getattr(target, 'shape', None)}."
        )
    return np.asarray((target >= 0) & (target < output.shape[1]) & (target.astype(INT) != ignore_index))


@dataclass(frozen=True)
class TopKAccuracy(Metric):
    """The share of labels that are among the `k` best scores. A tie goes to the first class."""

    k: int = 5
    mode = "max"

    def __post_init__(self) -> None:
        integer(self.k, "k", who="TopKAccuracy")

    @property
    def name(self) -> str:
        return f"top{self.k}_accuracy"

    def sums(self, output: Array, target: Any) -> Any:
        counts = _counted(output, target, DEFAULT_IGNORE_INDEX, "TopKAccuracy")
        scores, labels = np.moveaxis(output, 1, -1)[counts], target[counts, None].astype(INT)
        own = np.take_along_axis(scores, labels, 1)
        ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < labels))
        return np.count_nonzero((ahead.sum(1) < self.k) & ~np.isnan(scores).any(1)), len(scores)

    def value(self, sums: Array) -> float:
        return float(sums[0] / sums[1]) if sums[1] else math.nan


@dataclass(frozen=True, kw_only=True)
class IoU(Metric):
    """Intersection over union on the whole data, as the mean over the classes that occur or are predicted.

    With one channel, or targets of the output's shape, each channel is a class of its own, which is predicted above a
    logit of 0; or above 0.5, if all outputs lie from 0 to 1.
    """

    ignore_index: int = DEFAULT_IGNORE_INDEX
    mode = "max"

    def __post_init__(self) -> None:
        integer(self.ignore_index, "ignore_index", np.iinfo(INT).min, "IoU")

    def sums(self, output: Array, target: Any) -> Any:
        """For each class: intersection and union as logits, both as probabilities, and outputs that are none."""
        shape = getattr(target, "shape", None)
        if output.ndim > 1 and (shape == output.shape or (output.shape[1] == 1 and shape == output[:, 0].shape)):
            return self._by_channel(output, target.reshape(output.shape).astype(np.float32))
        counts, classes = _counted(output, target, self.ignore_index, "IoU"), output.shape[1]
        true, predicted = target[counts].astype(INT), output.argmax(1)[counts]
        both, *each = (np.bincount(x, minlength=classes) for x in (true[true == predicted], true, predicted))
        sums = np.array([both, sum(each) - both] * 2 + [0 * both])
        sums[:, self.ignore_index == np.arange(classes)] = 0
        return sums

    def _by_channel(self, output: Array, target: Array) -> Array:
        counts, axes = target != self.ignore_index, (0, *range(2, output.ndim))
        true, rows = counts & (target > 0.5), []
        for predicted in (counts & (output > 0), counts & (output > 0.5)):
            rows += [true & predicted, true | predicted]
        return np.array([row.sum(axes) for row in (*rows, (output < 0) | (output > 1))])

    def value(self, sums: Array) -> float:
        both, either = sums[:2] if sums[4].any() else sums[2:4]
        return float(np.mean(both[either > 0] / either[either > 0])) if either.any() else math.nan
