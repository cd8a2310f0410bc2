"""The base class of optimizers: their state, the learning rate, gradient clipping, and recording the update."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..errors import ModelError, some
from ..graph import FLOAT, Array, Edge, Origin, Parameter, State, current_tape
from ..graph.storage import Provisional
from ..ops.functional.arguments import real
from ..ops.primitives.views import reshape, take
from .finiteness import non_finite_error

LearningRate = float | Callable[[int], float]
WeightDecay = float | Mapping[str, float]


class Steps(NamedTuple):
    """How many an optimizer has made. A parameter that was frozen for a while has had fewer."""

    total: int
    earlier: Mapping[Parameter, int]  # for the parameters that are not in `trained`
    trained: Sequence[Parameter] = ()  # by the last step
    counts: Sequence[int] = ()  # theirs, as a list, so that a step copies no dict
    check: Provisional | None = None  # of the last step, while that may yet be rejected
    before: Steps | None = None  # which then count

    @property
    def by_parameter(self) -> dict[Parameter, int]:
        return {**self.earlier, **dict(zip(self.trained, self.counts, strict=True))}

    def next_counts(self, trained: Sequence[Parameter]) -> list[int]:
        """What a step on these parameters brings their counts to."""
        if trained is self.trained:
            return [count + 1 for count in self.counts]
        counts = self.by_parameter
        return [counts.get(parameter, 0) + 1 for parameter in trained]

    def after(self, trained: Sequence[Parameter], counts: Sequence[int], check: Provisional | None) -> Steps:
        earlier = self.earlier if trained is self.trained else self.by_parameter
        return Steps(self.total + 1, earlier, trained, counts, check, None if check is None else self)


class Optimizer:
    """An update rule, and its state for each Parameter that it has met, in any session.

    What changes from step to step, such as the learning rate, reaches the plan as an input with one row of
    coefficients for each parameter. So a schedule causes no replanning.
    """

    _slot_names: tuple[str, ...] = ()  # all that it may keep for a parameter. Checkpoints store these, PyTorch's names.
    _has_decoupled_decay = False
    _latest_lr = math.nan

    def __init__(
        self, lr: LearningRate, weight_decay: WeightDecay, lr_scale: Mapping[str, float] | None, clip_norm: float | None
    ) -> None:
        self.lr = lr if callable(lr) else self._number(lr, "lr")
        checked = self._by_glob if isinstance(weight_decay, Mapping) else self._number
        self.weight_decay = checked(weight_decay, "weight_decay")
        self.lr_scale = self._by_glob(lr_scale or {}, "lr_scale")
        self.clip_norm = None if clip_norm is None else self._number(clip_norm, "clip_norm")
        self._steps = Steps(0, {})  # assigned together with the weights, so that Ctrl-C cannot separate them
        self._slots: dict[Parameter, dict[str, State]] = {}

    def _confirm(self) -> None:
        """Waits for the check of the last step. If that failed, the step is taken back, and this raises."""
        steps = self._steps
        if steps.check is not None and steps.before is not None:
            name = steps.check.fault()
            self._steps = steps._replace(check=None, before=None) if name is None else steps.before
            if name is not None:
                raise non_finite_error(name, steps.total)

    def __getstate__(self) -> dict[str, Any]:
        self._confirm()
        return vars(self)

    def _stand_in(self) -> Optimizer:
        """One with the same settings and state. The slots that planning adds to it are its own."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _slots={parameter: dict(slots) for parameter, slots in self._slots.items()})
        return other

    def _coefficients(self, lr: float, step: int) -> Sequence[float]:
        """One parameter's coefficients, from its learning rate and its step count, which starts at 1.

        With decoupled weight decay, the first is that rate.
        """
        return [lr]

    def _change(self, parameter: Parameter, grad: Edge, coefficients: Sequence[Edge]) -> Edge:
        """What the step takes off the parameter. It keeps state through `_slot` and `_keep`."""
        raise NotImplementedError

    def _slot(self, parameter: Parameter, name: str) -> State:
        slots = self._slots.setdefault(parameter, {})
        return slots[name] if name in slots else slots.setdefault(name, State(self._initial(parameter)))

    def _initial(self, parameter: Parameter) -> Array:
        """What its slots hold before the first step."""
        return np.zeros(parameter.shape, FLOAT)

    @staticmethod
    def _keep(slot: State, value: Edge) -> Edge:
        current_tape().updates[slot] = value
        return value

    def _number(self, value: object, name: str, most: float = math.inf) -> float:
        return real(value, name, 0, most, type(self).__name__)

    def _by_glob(self, numbers: object, name: str) -> dict[str, float]:
        if not (isinstance(numbers, Mapping) and all(isinstance(glob, str) for glob in numbers)):
            raise ModelError(f"{type(self).__name__} needs {{glob: factor}} as `{name}`, got {numbers!r}.")
        return {glob: self._number(number, name) for glob, number in numbers.items()}

    def _betas(self, betas: tuple[float, float]) -> tuple[float, float]:
        if np.shape(betas) != (2,) or not all(self._number(beta, "betas") < 1 for beta in betas):
            raise ModelError(f"{type(self).__name__} needs two numbers from 0 to below 1 as `betas`, got {betas!r}.")
        return float(betas[0]), float(betas[1])

    def _settings(self) -> Hashable:
        """All that a plan has built in, so that changing an attribute takes effect."""
        public = [value for name, value in vars(self).items() if name[0] != "_" and name != "lr"]
        return tuple([tuple(value.items()) if isinstance(value, dict) else value for value in public])

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name[0] != "_"}
        listed = ", ".join(f"{name}={'<schedule>' if callable(value) else value}" for name, value in shown.items())
        return f"{type(self).__name__}({listed})"

    def _scales(self, parameters: Mapping[str, Parameter]) -> dict[Parameter, float]:
        """The factor on each parameter's learning rate; the last glob that matches wins."""
        return _matched(parameters, self.lr_scale, 1.0, "lr_scale")

    def _record(self, grads: Mapping[Parameter, Edge], parameters: Mapping[str, Parameter]) -> Edge:
        """Puts the updates on the tape, and returns the input that takes `_rows`."""
        tape, label = current_tape(), type(self).__name__.lower()
        names = {parameter: name for name, parameter in parameters.items()}
        globs = self.weight_decay if isinstance(self.weight_decay, Mapping) else {"*": self.weight_decay}
        decays = _matched(parameters, globs, 0.0, "weight_decay")
        width = len(self._coefficients(1.0, 1))
        table = Edge((len(grads), width))
        if self.clip_norm is not None:
            with tape.within(Origin(), "clip_norm"):
                first, *others = [(grad * grad).sum() for grad in grads.values()]
                factor = ops.minimum(self.clip_norm / (ops.sqrt(sum(others, first)) + 1e-6), 1.0)
                grads = {parameter: grad * factor for parameter, grad in grads.items()}
        for row, (parameter, grad) in enumerate(grads.items()):
            with tape.within(Origin(names[parameter], type(self).__name__), label):
                cells = [reshape(take(table, (range(row, row + 1), range(i, i + 1))), ()) for i in range(width)]
                start: Edge = parameter
                if (decay := decays[parameter]) and self._has_decoupled_decay:
                    start = parameter - parameter * decay * cells[0]
                elif decay:
                    grad = grad + parameter * decay
                tape.updates[parameter] = start - self._change(parameter, grad, cells)
        return table

    def _rows(self, scales: Sequence[float], counts: Sequence[int]) -> Array:
        """The next step's coefficients, with a row for each parameter. Most rows are alike, and are computed once."""
        lr = self._latest_lr = self._number(self.lr(self._steps.total) if callable(self.lr) else self.lr, "lr")
        keys = list(zip(scales, counts, strict=True))
        rows = {(scale, count): self._coefficients(scale * lr, count) for scale, count in set(keys)}
        return np.fromiter(chain.from_iterable(map(rows.__getitem__, keys)), FLOAT).reshape(len(keys), -1)


def _matched(
    parameters: Mapping[str, Parameter], globs: Mapping[str, float], default: float, option: str
) -> dict[Parameter, float]:
    numbers = dict.fromkeys(parameters.values(), default)
    for glob, number in globs.items():
        matched = [parameter for name, parameter in parameters.items() if fnmatchcase(name, glob)]
        if not matched:
            raise ModelError(f'No parameter matches "{glob}" of {option}. The model has {some(parameters)}.')
        numbers.update(dict.fromkeys(matched, number))
    return numbers


def require_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise ModelError(f"The optimizer must be one from ac.optim, such as ac.optim.Adam(); got {optimizer!r}.")
    return optimizer
