"""Sizes that a `forward` reads during an export: integers that remember how to compute them again."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple


class Formula(NamedTuple):
    """("axis", tensor name, index), or the name of a function in `operator` and its operands."""

    op: str
    left: Any
    right: Any


# Is told of each comparison with a Size, with the operands' values, and gives its outcome.
Judge = Callable[[Formula, int, Any], bool]


def formula_of(value: Any) -> Any:
    return value.formula if isinstance(value, Size) else value


def plain(value: Any) -> Any:
    """An operand or attribute with ordinary integers in place of Sizes."""
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    return int(value) if isinstance(value, Size) else value


def _arithmetic(op: str, *, reflected: bool = False) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value = getattr(operator, op)(int(left), int(right))
        return Size(value, Formula(op, formula_of(left), formula_of(right)), self.judge)

    return method


def _comparison(op: str) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        return self.judge(Formula(op, self.formula, formula_of(other)), int(self), plain(other))

    return method


class Size(int):
    """Sums, differences, products, floor quotients and remainders of Sizes are Sizes. All else gives plain numbers."""

    formula: Formula
    judge: Judge

    def __new__(cls, value: int, formula: Formula, judge: Judge) -> Size:
        size = super().__new__(cls, value)
        size.formula, size.judge = formula, judge
        return size

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("floordiv", reflected=True)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("eq", "ne", "lt", "le", "gt", "ge"))
    __hash__ = int.__hash__

    def __neg__(self) -> int:
        negated: int = 0 - self
        return negated

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A layer that keeps a Size as an attribute can still be copied and pickled."""
        return int, (int(self),)
