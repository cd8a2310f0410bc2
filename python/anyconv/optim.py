"""Optimizers, with PyTorch's arguments and arithmetic, less the list of parameters.

`lr` is a number, or a function of the step, which counts from 0. `lr_scale={glob: factor}` scales it by parameter name:
the last match wins, and 0 skips. `clip_norm` bounds the joint L2 norm of the gradients.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from . import ops
from .errors import ModelError
from .graph import Array, Edge, Parameter
from .training.optimizer import LearningRate, Optimizer

__all__ = ["SGD", "Adam", "AdamW"]


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        lr_scale: Mapping[str, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, lr_scale, clip_norm)
        self.momentum = self._number(momentum, "momentum")
        self.dampening = self._number(dampening, "dampening", 1)
        self.weight_decay = self._number(weight_decay, "weight_decay")
        self.nesterov = nesterov
        if nesterov and (not momentum or dampening):
            raise ModelError("SGD needs a momentum and no dampening for nesterov=True.")

    def _coefficients(self, lr: Array, step: Array) -> Sequence[Array]:
        return [lr, np.where(step == 1, 1, 1 - self.dampening)] if self.dampening else [lr]

    def _updated(self, parameter: Parameter, grad: Edge, coefficients: Sequence[Edge]) -> Edge:
        lr, *gain = coefficients
        grad = grad + parameter * self.weight_decay if self.weight_decay else grad
        if self.momentum:
            slot = self._slot(parameter, "momentum")
            velocity = self._keep(slot, slot * self.momentum + (grad * gain[0] if gain else grad))
            grad = grad + velocity * self.momentum if self.nesterov else velocity
        return parameter - grad * lr


class Adam(Optimizer):
    """Adam. Its weight decay is added to the gradient."""

    _decays_apart = False

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        lr_scale: Mapping[str, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, lr_scale, clip_norm)
        if np.shape(betas) != (2,) or not all(0 <= beta < 1 for beta in betas):
            raise ModelError(f"{type(self).__name__} needs two numbers from 0 to below 1 as `betas`, got {betas!r}.")
        self.betas = (float(betas[0]), float(betas[1]))
        self.eps = self._number(eps, "eps")
        self.weight_decay = self._number(weight_decay, "weight_decay")
        self.amsgrad = amsgrad

    def _coefficients(self, lr: Array, step: Array) -> Sequence[Array]:
        first, second = self.betas
        return [lr / (1 - first**step), 1 / np.sqrt(1 - second**step), 1 - lr * self.weight_decay]

    def _updated(self, parameter: Parameter, grad: Edge, coefficients: Sequence[Edge]) -> Edge:
        step_size, correction, decay = coefficients
        if self.weight_decay and not self._decays_apart:
            grad = grad + parameter * self.weight_decay
        first, second = self.betas
        old_mean, old_square = self._slot(parameter, "exp_avg"), self._slot(parameter, "exp_avg_sq")
        mean = self._keep(old_mean, old_mean + (grad - old_mean) * (1 - first))
        square = self._keep(old_square, old_square * second + grad * (1 - second) * grad)
        if self.amsgrad:
            largest = self._slot(parameter, "max_exp_avg_sq")
            square = self._keep(largest, ops.maximum(largest, square))
        start = parameter * decay if self._decays_apart else parameter
        return start - step_size * mean / (ops.sqrt(square) * correction + self.eps)


class AdamW(Adam):
    """Adam, with a weight decay that shrinks the parameters directly."""

    _decays_apart = True

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        lr_scale: Mapping[str, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, lr_scale=lr_scale, clip_norm=clip_norm)
