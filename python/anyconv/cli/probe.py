"""The linear probe: L2-regularized logistic regression on cached features, solved by L-BFGS."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..graph import FLOAT, Array

_PENALTIES = (1000, 300, 100, 30, 10, 3, 1, 0.3)  # beside the sum of the losses, on features of about unit variance
_MOST_ITERATIONS, _MEMORY, _LEAST_GAIN = 200, 10, 1e-6


class Examples(NamedTuple):
    features: Array
    labels: Array
    copies: int = 1  # of each image


class Probe(NamedTuple):
    weight: Array  # (classes, features)
    bias: Array
    penalty: float


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def brier(logits: Array, labels: Array) -> float:
    """The squared error of the probabilities. On a few images it is steadier than the accuracy, and unlike the loss it
    is not ruled by one confident mistake.
    """
    errors = np.exp(_log_softmax(logits))
    errors[np.arange(len(labels)), labels] -= 1
    return float((errors**2).sum(1).mean())


def _minimize(objective: Callable[[Array], tuple[float, Array]], point: Array) -> Array:
    """L-BFGS with a backtracking line search, for a convex function that gives its gradient too."""
    value, gradient = objective(point)
    history: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)  # steps, changes of gradient, their products
    for _ in range(_MOST_ITERATIONS):
        direction, factors = -gradient, []
        for step, change, product in reversed(history):
            factors.append(np.vdot(step, direction) / product)
            direction = direction - factors[-1] * change
        if history:
            direction = direction * (history[-1][2] / np.vdot(history[-1][1], history[-1][1]))
        for (step, change, product), factor in zip(history, reversed(factors), strict=True):
            direction = direction + (factor - np.vdot(change, direction) / product) * step
        for halvings in range(30):
            new_value, new_gradient = objective(point + (step := direction / 2**halvings))
            if new_value <= value + 1e-4 * np.vdot(gradient, step):
                break
        product = float(np.vdot(step, new_gradient - gradient))
        if not (new_value < value * (1 - _LEAST_GAIN) and product > 0):
            break
        history.append((step, new_gradient - gradient, product))
        point, value, gradient = point + step, new_value, new_gradient
    return point


class _Problem:
    """Features are centred, and all scaled alike. Standardizing each costs a point: a nearly dead one is noise."""

    def __init__(self, examples: Examples, classes: int) -> None:
        features, self._labels, self._copies = examples
        self._mean, self._scale = features.mean(0), 1 / np.sqrt(features.var(0).mean() + 1e-12)
        self._inputs = np.column_stack([(features - self._mean) * self._scale, np.ones(len(features))]).astype(FLOAT)
        self._solution: Array = np.zeros((self._inputs.shape[1], classes), FLOAT)  # the next one starts from it

    def solve(self, penalty: float) -> Probe:
        rows, count = np.arange(len(self._labels)), len(self._labels)
        decay = np.append(np.full(len(self._mean), penalty * self._copies / count), 0).astype(FLOAT)[:, None]

        def objective(weights: Array) -> tuple[float, Array]:
            logs = _log_softmax(self._inputs @ weights)
            errors = np.exp(logs)
            errors[rows, self._labels] -= 1
            value = (decay * weights**2).sum(dtype=float) / 2 - logs[rows, self._labels].mean(dtype=float)
            return value, self._inputs.T @ errors / count + decay * weights

        self._solution = _minimize(objective, self._solution)
        weight = self._solution[:-1].T * self._scale
        return Probe(weight, self._solution[-1] - weight @ self._mean, penalty)


def best_probe(training: Examples, validation: Examples, classes: int) -> Probe:
    """With the penalty that does best on the validation data."""
    probes = map(_Problem(training, classes).solve, _PENALTIES)
    return min(probes, key=lambda probe: brier(validation.features @ probe.weight.T + probe.bias, validation.labels))


def probe_with(penalty: float, examples: Examples, classes: int) -> Probe:
    return _Problem(examples, classes).solve(penalty)
