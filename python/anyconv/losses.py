"""Loss functions, with PyTorch's arithmetic. Any function of (output, target) that gives a scalar Edge is one too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from . import ops
from .errors import ModelError, ShapeError
from .graph import FLOAT, INT, Array, Edge, as_edge, current_tape, shape_error, subject
from .graph.arrays import numbers
from .graph.inplace import latest
from .ops.assertions import check_values, is_given, is_outside, require_none, require_range
from .ops.functional.arguments import choice, integer, real
from .ops.functional.ctc import log_likelihoods
from .ops.primitives.normalization import SOFTMAX
from .ops.primitives.scalar import EQUAL, SIGMOID, function, masked
from .training.evaluation import DEFAULT_IGNORE_INDEX, check_labels
from .training.logits import is_linear_output, logits_of
from .training.loss import weighted_mean

__all__ = [
    "CTC",
    "L1",
    "MSE",
    "BinaryCrossEntropy",
    "BinaryFocal",
    "CrossEntropy",
    "Dice",
    "EpsilonInsensitiveL1",
    "Focal",
    "Huber",
]

_PROBABILITIES = -1e-3, 1 + 1e-3  # resizing a mask may round past either end
_LEAST_ERROR = 1e-12  # a focal loss's power of 0 may have no gradient


def _checked_gradient(grad: Edge, y: Edge, output: Edge, target: Edge, *, complaint: str) -> list[Edge | None]:
    require_none(masked(is_outside(target, *_PROBABILITIES), abs(grad)) > 0, complaint)
    return [grad, None]


# (output, target) -> output
_TRAINS_WITHIN = function("check", derivative=_checked_gradient, expand=lambda output, target, complaint: output)


@dataclass(frozen=True, eq=False)
class _Loss:
    """Losses compare by value, so a new one with the same settings needs no new plan."""

    _: KW_ONLY
    reduction: str = "mean"

    def __post_init__(self) -> None:
        choice(self.reduction, "reduction", ("mean", "sum", "none"), type(self).__name__)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)  # a subclass's own attributes too

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __call__(self, output: Edge, target: Edge) -> Edge:
        for role, edge in (("output", output), ("target", target)):
            if not isinstance(edge, Edge):
                found = f"{len(edge)} of them" if isinstance(edge, tuple) else "none"
                raise shape_error(f"takes one {role}, got {found}. For several, pass a function of (outputs, targets).")
        return self._reduced(*self._terms(latest(output), latest(target)))

    def _reduced(self, terms: Edge, weights: Edge | None = None) -> Edge:
        if self.reduction != "mean":
            return terms.sum() if self.reduction == "sum" else terms
        return terms.mean() if weights is None else weighted_mean(terms.sum(), weights.sum())

    def _require_probabilities(self, output: Edge, target: Edge) -> Edge:
        """Returns `output`. Terms that are left unreduced may be masked out later, so only those that train count."""
        cure = "Divide a mask of 0 and 255 by 255."
        if self.reduction == "none":
            return _TRAINS_WITHIN(output, target, complaint=f"{subject()} needs targets from 0 to 1. {cure}")
        require_range(target, *_PROBABILITIES, "targets", cure)
        return output

    def _terms(self, output: Edge, target: Edge) -> tuple[Edge, Edge | None]:
        """The loss for each element, and what each counts for in the mean if that is not 1."""
        if output.shape != target.shape:
            raise shape_error(f"needs an output and a target of one shape, got {output.shape} and {target.shape}.")
        return self._elementwise(output, ops.cast(target, FLOAT)), None

    def _elementwise(self, output: Edge, target: Edge) -> Edge:
        raise NotImplementedError


class MSE(_Loss):
    """The squared error."""

    def _elementwise(self, output: Edge, target: Edge) -> Edge:
        return (output - target) ** 2


class L1(_Loss):
    """The absolute error."""

    def _elementwise(self, output: Edge, target: Edge) -> Edge:
        return abs(output - target)


@dataclass(frozen=True, eq=False, kw_only=True)
class EpsilonInsensitiveL1(_Loss):
    """The absolute error less `epsilon`, and 0 for errors below that."""

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        real(self.epsilon, "epsilon", 0, who=type(self).__name__)

    def _elementwise(self, output: Edge, target: Edge) -> Edge:
        return ops.relu(abs(output - target) - self.epsilon)


@dataclass(frozen=True, eq=False, kw_only=True)
class Huber(_Loss):
    """Half the squared error up to `delta`, and from there on linear."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real(self.delta, "delta", 0, who=type(self).__name__)

    def _elementwise(self, output: Edge, target: Edge) -> Edge:
        error = abs(output - target)
        return ops.where(error < self.delta, 0.5 * error * error, self.delta * (error - 0.5 * self.delta))


def _one_hot(output: Edge, target: Edge, ignore_index: int) -> Edge:
    """Bools of the output's shape, with none set for an ignored label."""
    classes, expected = output.shape[1], (output.shape[0], *output.shape[2:])
    if target.shape != expected or target.dtype != INT:
        raise shape_error(
            f"expects integer labels of shape {expected} or float probabilities of shape {output.shape}, "
            f"got {target.dtype} of shape {target.shape}."
            + " Convert them with astype(np.int64)."
            * (target.shape == expected)
        )
    labels = ops.cast(target[:, None], FLOAT)
    checked = target if is_given(target) else _extremes(labels, ignore_index)
    check_values(checked, partial(check_labels, classes=classes, ignored=ignore_index, who=subject()))
    candidates = np.arange(classes, dtype=FLOAT)
    candidates[candidates == ignore_index] = np.nan  # equals no label
    return EQUAL(labels, as_edge(candidates.reshape(-1, *(1,) * (output.ndim - 2))))


def _extremes(labels: Edge, ignore_index: int) -> Edge:
    """The least and the largest label that counts, which is all that has to leave the device for their check."""
    counted = ops.where(EQUAL(labels, as_edge(ignore_index, FLOAT)), 0.0, labels)
    return ops.stack([counted.amin(), counted.amax()])


def _binary_target(output: Edge, target: Edge, ignore_index: int) -> tuple[Edge, Edge | None]:
    """Floats of the output's shape. For one channel it may be a mask of labels, and then also 1 where those count."""
    if output.ndim > 2 and target.dtype == INT and output.shape == (*target.shape[:1], 1, *target.shape[1:]):
        labels = ops.cast(target[:, None], FLOAT)
        counts = ops.where(EQUAL(labels, as_edge(ignore_index, FLOAT)), 0.0, 1.0)
        return labels * counts, counts
    if output.shape != target.shape:
        raise shape_error(f"needs an output and a target of one shape, got {output.shape} and {target.shape}.")
    return ops.cast(target, FLOAT), None


def _binary_cross_entropy(logits: Edge, target: Edge) -> Edge:
    # log(1 + exp(x)) - x t, with no overflow. At 0, max passes half of the gradient and abs none, which is right.
    return ops.maximum(logits, 0) - logits * target + ops.softplus(-abs(logits))


class _BinaryLoss(_Loss):
    def _terms(self, output: Edge, target: Edge) -> tuple[Edge, Edge | None]:
        target, counts = _binary_target(output, target, DEFAULT_IGNORE_INDEX)
        terms = self._elementwise(self._require_probabilities(logits_of(output, SIGMOID), target), target)
        return terms if counts is None else terms * counts, counts


def _nested_tuples(values: Any) -> Any:
    return tuple(map(_nested_tuples, values)) if isinstance(values, list) else values


@dataclass(frozen=True, eq=False, kw_only=True)
class BinaryCrossEntropy(_BinaryLoss):
    """Cross-entropy of logits against targets from 0 to 1. A Sigmoid at the model's end is skipped."""

    pos_weight: Any = None  # of the positive terms: a number, or an array that broadcasts to the output

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pos_weight is not None:
            weight = numbers(self.pos_weight, "The pos_weight of BinaryCrossEntropy")
            if not (np.isfinite(weight) & (weight >= 0)).all():
                raise ModelError(
                    f"BinaryCrossEntropy needs a finite pos_weight of at least 0, got {self.pos_weight!r}."
                )
            object.__setattr__(self, "pos_weight", _nested_tuples(weight.tolist()))

    def _elementwise(self, output: Edge, target: Edge) -> Edge:
        if self.pos_weight is None:
            return _binary_cross_entropy(output, target)
        weight = np.array(self.pos_weight, FLOAT)
        sizes = zip_longest(weight.shape[::-1], output.shape[::-1], fillvalue=0)
        if any(size not in (0, 1, wanted) or not wanted for size, wanted in sizes):
            raise shape_error(f"has a pos_weight of shape {weight.shape}, which does not broadcast to {output.shape}.")
        positive, negative = (ops.maximum(x, 0) + ops.softplus(-abs(output)) for x in (-output, output))
        return positive * target * weight + negative * (1 - target)


@dataclass(frozen=True, eq=False, kw_only=True)
class BinaryFocal(_BinaryLoss):
    """The focal loss of logits against targets from 0 to 1, as torchvision's sigmoid_focal_loss."""

    alpha: float | None = 0.25  # the weight of the positive terms. The others get the rest of 1.
    gamma: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real(self.gamma, "gamma", 0, who=type(self).__name__)
        if self.alpha is not None:
            real(self.alpha, "alpha", 0, 1, type(self).__name__)

    def _elementwise(self, output: Edge, target: Edge) -> Edge:
        error = ops.sigmoid(-output) * target + ops.sigmoid(output) * (1 - target)
        terms = _binary_cross_entropy(output, target) * ops.maximum(error, _LEAST_ERROR) ** self.gamma
        return terms if self.alpha is None else terms * (self.alpha * target + (1 - self.alpha) * (1 - target))


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossEntropy(_Loss):
    """Cross-entropy of logits (batch, classes, ...) against labels (batch, ...), or against probabilities.

    A Softmax at the model's end is skipped.
    """

    weight: Sequence[float] | None = None  # one for each class
    ignore_index: int = DEFAULT_IGNORE_INDEX
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        integer(self.ignore_index, "ignore_index", np.iinfo(INT).min, type(self).__name__)
        real(self.label_smoothing, "label_smoothing", 0, 1, type(self).__name__)
        if self.weight is not None:
            object.__setattr__(
                self, "weight", tuple(numbers(self.weight, "The weight of CrossEntropy").ravel().tolist())
            )

    def _terms(self, output: Edge, target: Edge) -> tuple[Edge, Edge | None]:
        if output.ndim < 2:
            raise shape_error(f"expects logits of shape (batch, classes, ...), got {output.shape}.")
        classes, smoothing = output.shape[1], self.label_smoothing
        if self.weight is not None and len(self.weight) != classes:
            raise shape_error(f"has {len(self.weight)} class weights for logits of shape {output.shape}.")
        output = logits_of(output, SOFTMAX, 1)
        per_class = (classes,) + (1,) * (output.ndim - 2)
        weight = None if self.weight is None else as_edge(np.reshape(self.weight, per_class), FLOAT)
        is_soft = target.shape == output.shape and target.dtype == FLOAT
        costs = self._costs(ops.log_softmax(self._require_probabilities(output, target) if is_soft else output, 1))
        costs = costs if weight is None else costs * weight
        if is_soft:
            return (costs * (target * (1 - smoothing) + smoothing / classes)).sum(1), None

        is_label = _one_hot(output, target, self.ignore_index)
        terms = masked(is_label, costs)
        if smoothing:
            is_ignored = EQUAL(ops.cast(target[:, None], FLOAT), as_edge(self.ignore_index, FLOAT))
            uniform = ops.where(is_ignored, 0.0, costs * (smoothing / classes))
            terms = terms * (1 - smoothing) + uniform
        return terms.sum(1), masked(is_label, as_edge(1.0) if weight is None else weight)

    def _costs(self, log_probabilities: Edge) -> Edge:
        """Of each class, were it the true one."""
        return -log_probabilities


@dataclass(frozen=True, eq=False, kw_only=True)
class Focal(CrossEntropy):
    """Cross-entropy times (1 - p) ** gamma, so that what is already right counts little (Lin et al., 2017)."""

    gamma: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        real(self.gamma, "gamma", 0, who=type(self).__name__)

    def _costs(self, log_probabilities: Edge) -> Edge:
        return -log_probabilities * ops.maximum(1 - ops.exp(log_probabilities), _LEAST_ERROR) ** self.gamma


@dataclass(frozen=True, eq=False, kw_only=True)
class Dice(_Loss):
    """One less the soft Dice score of logits (batch, classes, ...), for each sample and class, as MONAI's DiceLoss.

    Integer labels (batch, ...) take a softmax. One channel, or a target of the output's shape, takes a sigmoid.
    """

    smooth: float = 1e-5  # added above and below
    batch: bool = False  # whether the samples count as one
    include_background: bool = True  # the first of several classes
    ignore_index: int = DEFAULT_IGNORE_INDEX

    def __post_init__(self) -> None:
        super().__post_init__()
        real(self.smooth, "smooth", 0, who=type(self).__name__)
        integer(self.ignore_index, "ignore_index", np.iinfo(INT).min, type(self).__name__)

    def _terms(self, output: Edge, target: Edge) -> tuple[Edge, Edge | None]:
        if output.ndim < 3:
            raise shape_error(f"expects logits of shape (batch, classes, ...) with pixels, got {output.shape}.")
        if output.shape[1] == 1 or target.shape == output.shape:
            target, counts = _binary_target(output, target, self.ignore_index)
            predicted = ops.sigmoid(self._require_probabilities(logits_of(output, SIGMOID), target))
        else:
            is_label = _one_hot(output, target, self.ignore_index)
            predicted, target = ops.softmax(logits_of(output, SOFTMAX, 1), 1), ops.cast(is_label, FLOAT)
            counts = target.sum(1)[:, None]
        predicted = predicted if counts is None else predicted * counts
        axes = [*[0] * self.batch, *range(2, output.ndim)]
        terms = 1 - (2 * (predicted * target).sum(axes) + self.smooth) / ((predicted + target).sum(axes) + self.smooth)
        return terms if self.include_background or output.shape[1] == 1 else terms[..., 1:], None


@dataclass(frozen=True, eq=False, kw_only=True)
class CTC(_Loss):
    """Connectionist temporal classification, of log-probabilities (steps, batch, classes).

    The target is labels (batch, longest), padded with the blank or with negative numbers; or a tuple of labels and
    `target_lengths`; or one of labels, `input_lengths` and `target_lengths`.
    """

    blank: int = 0
    zero_infinity: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        integer(self.blank, "blank", 0, type(self).__name__)

    def __call__(self, output: Edge, target: Edge | tuple[Edge, ...]) -> Edge:
        labels, *lengths = target if isinstance(target, tuple) else (target,)
        self._check(output, labels, lengths)
        output = _log_probabilities(latest(output))
        (steps, batch, classes), longest = output.shape, labels.shape[1]
        if lengths:
            require_range(lengths[-1], 0, longest, "target lengths")
        else:
            check_values(labels, partial(_check_padding, blank=self.blank, who=subject()))
        if len(lengths) == 2:
            require_range(lengths[0], 0, steps, "input lengths")
        check_values(labels, partial(_check_symbols, classes=classes, who=subject()))
        labels, *lengths = (ops.cast(edge, FLOAT) for edge in (labels, *lengths))
        counts = (
            lengths[-1] if lengths else ops.where(EQUAL(labels, as_edge(self.blank, FLOAT)), 0.0, labels >= 0).sum(1)
        )
        input_lengths = lengths[0] if len(lengths) == 2 else as_edge(np.full(batch, steps), FLOAT)
        with current_tape().within(current_tape().origin, "ctc"):
            terms = -log_likelihoods(output, labels, input_lengths, counts, self.blank)
        terms = ops.where(terms >= np.inf, 0.0, terms) if self.zero_infinity else terms
        return self._reduced(terms / ops.maximum(counts, 1) if self.reduction == "mean" else terms)

    def _check(self, output: Edge, labels: Edge, lengths: Sequence[Edge]) -> None:
        if not isinstance(output, Edge) or output.ndim != 3 or output.shape[2] <= self.blank:
            raise shape_error(f"expects log-probabilities (steps, batch, classes above {self.blank}), got {output!r}.")
        batch = output.shape[1]
        if labels is None or labels.ndim != 2 or labels.shape[0] != batch or labels.dtype != INT:
            raise shape_error(
                f"expects integer labels of shape ({batch}, longest) for log-probabilities of shape {output.shape}, "
                f"which is (steps, batch, classes); got {labels!r}."
            )
        if len(lengths) > 2 or any((each.shape, each.dtype) != ((batch,), INT) for each in lengths):
            raise shape_error(f"takes one or two integer lengths for each of {batch} samples, got {lengths}.")


def _log_probabilities(output: Edge) -> Edge:
    if is_linear_output(output):
        raise shape_error("takes log-probabilities, but gets logits. Pass them through log_softmax.")
    logits = logits_of(output, SOFTMAX, 2)
    return output if logits is output else ops.log_softmax(logits, 2)


def _check_symbols(labels: Array, classes: int, who: str) -> None:
    check_labels(labels.clip(0), classes, -1, who)  # negative numbers are padding


def _check_padding(labels: Array, blank: int, who: str) -> None:
    is_label = (labels >= 0) & (labels != blank)
    if (is_label[:, 1:] > is_label[:, :-1]).any():
        raise ShapeError(f"{who} got a label after the blank, {blank}, or a negative number. These only pad a target.")
