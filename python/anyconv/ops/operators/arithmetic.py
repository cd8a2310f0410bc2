"""Broadcasting arithmetic and comparisons."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from ...graph import BOOL, FLOAT, Edge, as_edge, operator, shape_error
from ..primitives import scalar
from ..primitives.transcendental import EXPM1, LOG1P
from .casts import converted
from .checks import require_float, require_numbers, require_same_type


def _register(name: str, function: scalar.Function, check: Callable[..., None]) -> None:
    def lower(*inputs: Edge) -> Edge:
        check(*inputs)
        return function(*inputs)

    lower.__name__ = function.name
    operator(name)(lower)


for _name, _function in {
    "Add": scalar.ADD,
    "Sub": scalar.SUB,
    "Mul": scalar.MUL,
    "Div": scalar.DIV,
    "Neg": scalar.NEG,
}.items():
    _register(_name, _function, require_numbers)

for _name, _function in {
    "Abs": scalar.ABS,
    "Less": scalar.LESS,
    "LessOrEqual": scalar.LESS_EQUAL,
    "Equal": scalar.EQUAL,
}.items():
    _register(_name, _function, require_same_type)

for _name, _function in {
    "Floor": scalar.FLOOR,
    "Round": scalar.ROUND,
    "Sin": scalar.SIN,
    "Cos": scalar.COS,
    "Atan": scalar.ATAN,
    "Expm1": EXPM1,
    "Log1p": LOG1P,
    "Sqrt": scalar.SQRT,
    "Exp": scalar.EXP,
    "Log": scalar.LOG,
    "Erf": scalar.ERF,
    "Tanh": scalar.TANH,
    "Sigmoid": scalar.SIGMOID,
}.items():
    _register(_name, _function, require_float)


@operator("Greater")
def greater(a: Edge, b: Edge) -> Edge:
    require_same_type(a, b)
    return scalar.LESS(b, a)


@operator("GreaterOrEqual")
def greater_equal(a: Edge, b: Edge) -> Edge:
    require_same_type(a, b)
    return scalar.LESS_EQUAL(b, a)


@operator("Max")
def maximum(*inputs: Edge) -> Edge:
    require_same_type(*inputs)
    return reduce(scalar.MAXIMUM, inputs)


@operator("Min")
def minimum(*inputs: Edge) -> Edge:
    require_same_type(*inputs)
    return reduce(scalar.MINIMUM, inputs)


@operator("Sum")
def add_all(*inputs: Edge) -> Edge:
    require_numbers(*inputs)
    return reduce(scalar.ADD, inputs)


@operator("Mean")
def mean_of_all(*inputs: Edge) -> Edge:
    require_float(*inputs)
    return reduce(scalar.ADD, inputs) / len(inputs)


@operator("Sign")
def sign(x: Edge) -> Edge:
    require_numbers(x)
    zero, one = as_edge(0, x.dtype), as_edge(1, x.dtype)
    rest = scalar.WHERE(scalar.EQUAL(x, zero), zero, x)  # a NaN stays
    return scalar.WHERE(scalar.LESS(zero, x), one, scalar.WHERE(scalar.LESS(x, zero), scalar.NEG(one), rest))


@operator("Reciprocal")
def reciprocal(x: Edge) -> Edge:
    require_float(x)
    return 1 / x


@operator("Ceil")
def ceil(x: Edge) -> Edge:
    require_float(x)
    return -scalar.FLOOR(-x)


@operator("Pow")
def pow_(base: Edge, exponent: Edge) -> Edge:
    require_numbers(base)
    known = scalar.single_value(exponent) if scalar.broadcast_shape(base.shape, exponent.shape) == base.shape else None
    if known in (1, 2, 3):
        return reduce(scalar.MUL, [base] * int(known or 1))
    if FLOAT in (base.dtype, exponent.dtype):
        return converted(scalar.POW(converted(base, FLOAT), converted(exponent, FLOAT)), base.dtype)
    power = scalar.POW(base, converted(scalar.ABS(exponent), base.dtype))
    return scalar.WHERE(exponent < 0, scalar.DIV(as_edge(1, base.dtype), power), power)


@operator("Mod")
def mod(a: Edge, b: Edge, *, fmod: int = 0) -> Edge:
    require_numbers(a, b)
    return scalar.REMAINDER(a, b, fmod=bool(fmod))


@operator("Where")
def where(condition: Edge, a: Edge, b: Edge) -> Edge:
    if condition.dtype != BOOL:
        raise shape_error(f"expects a boolean condition, got {condition.dtype}.")
    require_same_type(a, b)
    return scalar.WHERE(condition, a, b)
