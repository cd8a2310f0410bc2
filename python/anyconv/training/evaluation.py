"""Evaluation: loss, accuracy, the confusion matrix and metrics over a data set."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShapeError
from ..graph import Array
from .batches import Batch, Batches
from .confusion import ConfusionCounter
from .data_parallel.ranks import ALONE, Ranks
from .loss import Loss
from .metric import Measurement, Metrics

DEFAULT_IGNORE_INDEX = -100


class Scored(NamedTuple):
    """The result of a forward pass on one batch."""

    scores: Array  # the model's first output
    loss: float = 0.0
    weight: float = 0.0  # of the whole batch, in a mean over batches


Scorer = Callable[[Batch, Loss | None], Scored]


def check_labels(labels: Array, classes: int, ignored: int, who: str) -> None:
    # `argmin` costs less to call than `min`.
    if labels.size and (labels.item(labels.argmin()) < 0 or labels.item(labels.argmax()) >= classes):
        wrong = labels[((labels < 0) | (labels >= classes)) & (labels.astype(np.int64) != ignored)]
        if wrong.size:
            raise ShapeError(
                f"{who} got the label {wrong.flat[0]:.0f}, but with {classes} classes labels run from 0 to "
                f"{classes - 1}."
            )


def are_class_labels(scores: Array, labels: Array) -> bool:
    is_classifier = scores.ndim > 1 and scores.shape[1] > 1
    return is_classifier and labels.dtype.kind in "iu" and labels.shape == (scores.shape[0], *scores.shape[2:])


@dataclass
class _Tally:
    """Sums over one rank's rows."""

    total: float = 0.0  # of each batch's loss times its weight
    weight: float = 0.0
    classes: int = 0  # 0 unless the targets are class labels
    right: int = 0
    counted: int = 0

    @property
    def loss(self) -> float:
        return self.total / self.weight if self.weight else math.nan

    @property
    def accuracy(self) -> float:
        return self.right / max(1, self.counted)

    def add(
        self, score: Scorer, batch: Batch, loss: Loss | None, measurement: Measurement
    ) -> tuple[Array, Array] | None:
        """Returns the true and the predicted class of each label that counts, if the targets are such.

        Scores with a NaN predict no class, and count as wrong.
        """
        y, shard = batch.y, batch.shard
        scores, value, weight = score(batch, loss)
        self.total += value * weight * shard.share
        self.weight += weight * shard.share
        if not shard.is_idle:
            measurement.add(scores, y)
        if not (y and are_class_labels(scores, y[0])):
            if loss is None and not measurement.metrics:
                raise ShapeError(
                    "There is nothing to evaluate: no loss is given, and the targets are not integer class labels for "
                    f"an output of shape {scores.shape}."
                )
            return None
        self.classes, labels = scores.shape[1], y[0].astype(np.int64)
        ignored = getattr(loss, "ignore_index", DEFAULT_IGNORE_INDEX)
        if loss is None:  # a loss has checked them already, and knows which to ignore
            check_labels(labels, self.classes, ignored, "evaluate")
        counts = (labels >= 0) & (labels < self.classes) & (labels != ignored) & bool(shard.share)
        self.counted += int(np.count_nonzero(counts))
        best = scores.argmax(1)  # the first NaN, if there is one
        counts &= ~np.isnan(np.take_along_axis(scores, best[:, None], 1)[:, 0])
        true, predicted = labels[counts], best[counts]
        self.right += int(np.count_nonzero(true == predicted))
        return true, predicted


def evaluate(score: Scorer, data: Batches, loss: Loss | None, metrics: Metrics) -> dict[str, Any]:
    tally, confusion, measurement = _Tally(), None, Measurement(metrics)
    for batch in data.epoch(ALONE):
        if (pairs := tally.add(score, batch, loss, measurement)) is not None:
            confusion = confusion or ConfusionCounter(tally.classes)
            confusion.add(*pairs)
    result: dict[str, Any] = {"loss": None if loss is None else tally.loss}
    result |= {"accuracy": tally.accuracy, "confusion": confusion.matrix()} if confusion else {}
    return result | measurement.values(ALONE)


def validate(score: Scorer, data: Batches, loss: Loss, metrics: Metrics, ranks: Ranks) -> dict[str, float]:
    """Each batch is sharded as in training, so the result does not depend on the number of ranks."""
    own, measurement = _Tally(), Measurement(metrics)
    for batch in data.epoch(ranks):
        own.add(score, batch, loss, measurement)
    tally = _Tally(*map(sum, zip(*ranks.gather("the validation", astuple(own)), strict=True)))
    measured = {"loss": tally.loss} | ({"accuracy": tally.accuracy} if own.classes else {}) | measurement.values(ranks)
    return {f"val_{name}": value for name, value in measured.items()}
