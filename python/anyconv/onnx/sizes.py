"""Sizes that a `forward` reads during an export: integers that remember how to compute them again."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any, NamedTuple

import numpy as np

from ..graph import subject
from ..graph.limits import require_terms


class Formula(NamedTuple):
    """("axis", tensor name, index), or the name of a function in `operator` and its operands."""

    op: str
    left: Any
    right: Any


# Is told of each comparison with a Size, with the operands' values, and gives its outcome. It is also told of each
# formula CONVERTED, whose left operand has become a plain number.
CONVERTED = "converted"
Judge = Callable[[Formula, int, Any], bool]


def formula_of(value: Any) -> Any:
    return value.formula if isinstance(value, Size) else value


def plain(value: Any) -> Any:
    """An operand or attribute with ordinary integers in place of Sizes."""
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    return int(value) if isinstance(value, Size) else value


def _note_conversion(size: Size) -> None:
    """A `forward` can branch on a plain number unseen. anyconv's own code only checks sizes in this way."""
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in walk_stack(sys._getframe(2)))
    if next((package for package in packages if package != "numpy"), None) != "anyconv":
        size.judge(Formula(CONVERTED, size.formula, None), int(size), 0)


def _conversion(name: str) -> Callable[..., Any]:
    def method(self: Size, *others: Any) -> Any:
        result = getattr(int, name)(self, *others)
        if result is not NotImplemented or isinstance(others[0], float):
            _note_conversion(self)
        return result

    return method


def _arithmetic(op: str, *, reflected: bool = False) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int):
            if isinstance(other, (float, np.floating)):
                _note_conversion(self)
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        value = getattr(operator, op)(int(left), int(right))
        terms, depth = (other.terms, other.depth) if isinstance(other, Size) else (1, 0)
        terms, depth = terms + self.terms, max(depth, self.depth) + 1
        require_terms(subject(), terms, depth)
        return Size(value, Formula(op, formula_of(left), formula_of(right)), self.judge, terms, depth)

    return method


def _comparison(op: str) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        return self.judge(Formula(op, self.formula, formula_of(other)), int(self), plain(other))

    return method


class Size(int):
    """Sums, differences, products, floor quotients and remainders of Sizes are Sizes. All else is a conversion."""

    formula: Formula
    judge: Judge
    terms: int  # axes and numbers in the formula
    depth: int

    def __new__(cls, value: int, formula: Formula, judge: Judge, terms: int = 1, depth: int = 0) -> Size:
        size = super().__new__(cls, value)
        size.formula, size.judge, size.terms, size.depth = formula, judge, terms, depth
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


_OTHER_OPERATORS = ("truediv", "divmod", "pow", "lshift", "rshift", "and", "or", "xor")
for _name in ("int", "float", "abs", "round", *_OTHER_OPERATORS, *(f"r{name}" for name in _OTHER_OPERATORS)):
    setattr(Size, f"__{_name}__", _conversion(f"__{_name}__"))
