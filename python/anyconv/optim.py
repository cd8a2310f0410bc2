"""Optimizers, with PyTorch's arguments and arithmetic, less the list of parameters.

`lr` is a number, or a function of the step, which counts from 0. `lr_scale={glob: factor}` scales it by parameter name:
the last match wins, and 0 skips. `weight_decay` is a number, or likewise {glob: number}, with none for the other
parameters. `clip_norm` bounds the joint L2 norm of the gradients.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from . import ops
from .errors import ModelError
from .graph import FLOAT, Array, Edge, Parameter
from .training.optimizer import LearningRate, Optimizer, WeightDecay
from .training.schedules import CosineAnnealingLR, OneCycleLR, StepLR

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Adamax", "CosineAnnealingLR", "OneCycleLR", "RMSprop", "StepLR"]


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    _slot_names = ("momentum_buffer",)

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: WeightDecay = 0,
        nesterov: bool = False,
        *,
        lr_scale: Mapping[str, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, lr_scale, clip_norm)
        self.momentum = self._number(momentum, "momentum")
        self.dampening = self._number(dampening, "dampening", 1)
        self.nesterov = nesterov
        if nesterov and (not momentum or dampening):
            raise ModelError("SGD needs a momentum and no dampening for nesterov=True.")

    def _coefficients(self, lr: float, step: int) -> Sequence[float]:
        return [lr, 1 if step == 1 else 1 - self.dampening] if self.dampening else [lr]

    def _change(self, parameter: Parameter, grad: Edge, coefficients: Sequence[Edge]) -> Edge:
        lr, *gain = coefficients
        if self.momentum:
            slot = self._slot(parameter, "momentum_buffer")
            velocity = self._keep(slot, slot * self.momentum + (grad * gain[0] if gain else grad))
            grad = grad + velocity * self.momentum if self.nesterov else velocity
        return grad * lr


class Adam(Optimizer):
    """Adam. Its weight decay is added to the gradient."""

    _slot_names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: WeightDecay = 0,
        amsgrad: bool = False,
        *,
        lr_scale: Mapping[str, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, lr_scale, clip_norm)
        self.betas = self._betas(betas)
        self.eps = self._number(eps, "eps")
        self.amsgrad = amsgrad

    def _coefficients(self, lr: float, step: int) -> Sequence[float]:
        first, second = self.betas
        return [lr, lr / (1 - first**step), 1 / math.sqrt(1 - second**step)]

    def _change(self, parameter: Parameter, grad: Edge, coefficients: Sequence[Edge]) -> Edge:
        _, step_size, correction = coefficients
        first, second = self.betas
        old_mean, old_square = self._slot(parameter, "exp_avg"), self._slot(parameter, "exp_avg_sq")
        mean = self._keep(old_mean, old_mean + (grad - old_mean) * (1 - first))
        square = self._keep(old_square, old_square * second + grad * (1 - second) * grad)
        if self.amsgrad:
            largest = self._slot(parameter, "max_exp_avg_sq")
            square = self._keep(largest, ops.maximum(largest, square))
        return step_size * mean / (ops.sqrt(square) * correction + self.eps)


class AdamW(Adam):
    """Adam with decoupled weight decay, which shrinks the parameters directly."""

    _has_decoupled_decay = True

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: WeightDecay = 1e-2,
        amsgrad: bool = False,
        *,
        lr_scale: Mapping[str, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, amsgrad, lr_scale=lr_scale, clip_norm=clip_norm)


class Adamax(Optimizer):
    """Adam, with a decaying maximum of the gradient's size in place of its root mean square."""

    _slot_names = ("exp_avg", "exp_inf")

    def __init__(
        self,
        lr: LearningRate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: WeightDecay = 0,
        *,
        lr_scale: Mapping[str, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, lr_scale, clip_norm)
        self.betas, self.eps = self._betas(betas), self._number(eps, "eps")

    def _coefficients(self, lr: float, step: int) -> Sequence[float]:
        return [lr / (1 - self.betas[0] ** step)]

    def _change(self, parameter: Parameter, grad: Edge, coefficients: Sequence[Edge]) -> Edge:
        first, second = self.betas
        old_mean, old_bound = self._slot(parameter, "exp_avg"), self._slot(parameter, "exp_inf")
        mean = self._keep(old_mean, old_mean + (grad - old_mean) * (1 - first))
        bound = self._keep(old_bound, ops.maximum(old_bound * second, abs(grad) + self.eps))
        return coefficients[0] * mean / bound


class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients so far."""

    _slot_names = ("sum",)

    def __init__(
        self,
        lr: LearningRate = 1e-2,
        lr_decay: float = 0,
        weight_decay: WeightDecay = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        lr_scale: Mapping[str, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, lr_scale, clip_norm)
        self.lr_decay, self.eps = self._number(lr_decay, "lr_decay"), self._number(eps, "eps")
        self.initial_accumulator_value = self._number(initial_accumulator_value, "initial_accumulator_value")

    def _initial(self, parameter: Parameter) -> Array:
        return np.full(parameter.shape, self.initial_accumulator_value, FLOAT)

    def _coefficients(self, lr: float, step: int) -> Sequence[float]:
        return [lr / (1 + (step - 1) * self.lr_decay)]

    def _change(self, parameter: Parameter, grad: Edge, coefficients: Sequence[Edge]) -> Edge:
        old_total = self._slot(parameter, "sum")
        total = self._keep(old_total, old_total + grad * grad)
        return coefficients[0] * grad / (ops.sqrt(total) + self.eps)


class RMSprop(Optimizer):
    """Divides by the root of a decaying mean of the squared gradients."""

    _slot_names = ("square_avg", "grad_avg", "momentum_buffer")

    def __init__(
        self,
        lr: LearningRate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: WeightDecay = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        lr_scale: Mapping[str, float] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, lr_scale, clip_norm)
        self.alpha, self.eps = self._number(alpha, "alpha", 1), self._number(eps, "eps")
        self.momentum, self.centered = self._number(momentum, "momentum"), centered

    def _change(self, parameter: Parameter, grad: Edge, coefficients: Sequence[Edge]) -> Edge:
        old_square = self._slot(parameter, "square_avg")
        square = self._keep(old_square, old_square * self.alpha + grad * (1 - self.alpha) * grad)
        if self.centered:
            old_mean = self._slot(parameter, "grad_avg")
            mean = self._keep(old_mean, old_mean + (grad - old_mean) * (1 - self.alpha))
            square = square - mean * mean
        change = grad / (ops.sqrt(square) + self.eps)
        if self.momentum:
            velocity = self._slot(parameter, "momentum_buffer")
            change = self._keep(velocity, velocity * self.momentum + change)
        return change * coefficients[0]
