"""The table of decompositions, and the Builder with which each records its standard calls."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ....errors import ModelError
from ....graph import Array, Constant, DType, Edge, as_edge
from ...network import Call, Names, Network
from ..support import refused

Ints = Sequence[int]
Floats = Sequence[float]
# It takes a Builder, the inputs' names, with "" for one that is left out, and the attributes by keyword. It gives the
# outputs' names, with "" for one that it cannot compute.
Decomposition = TypeVar("Decomposition", bound=Callable[..., "str | tuple[str, ...]"])

_DECOMPOSITIONS: dict[str, tuple[Callable[..., Any], float]] = {}
_KINDS = {"int": int, "float": float, "str": str, "Ints": int, "Floats": float, "Sequence[str]": str}  # by annotation


class UnsupportedFormError(Exception):
    """A decomposition does not cover the node. The message goes after the operator's name and "with"."""


class Builder:
    def __init__(self, call: Call, names: Names, stored: dict[str, Edge]) -> None:
        self.call, self._names, self._stored = call, names, stored
        self.calls: list[Call] = []

    def __call__(self, op: str, *inputs: object, **attrs: Any) -> str:
        return self.several(1, op, *inputs, **attrs)[0]

    def several(self, count: int, op: str, *inputs: object, **attrs: Any) -> tuple[str, ...]:
        """A call in the form of opset 20. An input is a name or a constant. An empty attribute is left out."""
        reads = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        while not reads[-1]:
            reads.pop()
        outputs = tuple(self._names.fresh(f"{self.call.name}/{op}") for _ in range(count))
        given = {name: value for name, value in attrs.items() if value not in (None, (), [])}
        self.calls.append(Call(op, outputs[0], tuple(reads), outputs, given))
        return outputs

    def constant(self, value: object, dtype: DType | None = None) -> str:
        name = self._names.fresh(f"{self.call.name}/constant")
        self._stored[name] = as_edge(value, dtype)
        return name

    def values(self, name: str) -> Array | None:
        """None unless the file stores them."""
        edge = self._stored.get(name)
        return edge.array if isinstance(edge, Constant) else None

    def plus(self, x: str, optional: str) -> str:
        return self("Add", x, optional) if optional else x

    def require(self, fits: object, what: str) -> None:
        if not fits:
            raise ModelError(f"{self.call} needs {what}.")


def decomposes(*ops: str, before: float = float("inf")) -> Callable[[Decomposition], Decomposition]:
    """From the opset `before` on, the name is that of a standard operator."""

    def register(function: Decomposition) -> Decomposition:
        _DECOMPOSITIONS.update(dict.fromkeys(ops, (function, before)))
        return function

    return register


def is_contrib(op: str, opset: int) -> bool:
    return op in _DECOMPOSITIONS and opset < _DECOMPOSITIONS[op][1]


def decomposed(network: Network, opset: int) -> Network:
    names, stored, used = network.names(), dict(network.stored), network.used()
    calls: list[Call] = []
    for call in network.calls:
        try:
            calls += _calls_for(Builder(call, names, stored), used) if is_contrib(call.op, opset) else [call]
        except UnsupportedFormError as error:
            calls.append(refused(call, f"{call.op} with {error}"))
    return replace(network, calls=tuple(calls), stored=stored)


def _calls_for(builder: Builder, used: set[str]) -> Iterator[Call]:
    call = builder.call
    function = _DECOMPOSITIONS[call.op][0]
    _check(call, inspect.signature(function))
    found = function(builder, *call.inputs, **call.attrs)
    results = (*((found,) if isinstance(found, str) else found), *[""] * len(call.outputs))
    new = {}
    for index, (result, output) in enumerate(zip(results, call.outputs, strict=False)):
        if output in used and not result:
            raise UnsupportedFormError(f"{index + 1} outputs")
        if output in used:
            new[builder("Identity", result) if result in call.inputs else result] = output
    yield from Network(tuple(builder.calls), {}, (), ()).renamed(new).calls


def _check(call: Call, signature: inspect.Signature) -> None:
    """A decomposition's signature is the operator's schema."""
    _, *parameters = signature.parameters.values()
    formals = [each for each in parameters if each.kind is not each.VAR_POSITIONAL]
    inputs = [each for each in formals if each.kind is each.POSITIONAL_OR_KEYWORD]
    attributes = {each.name: each for each in formals if each.kind is each.KEYWORD_ONLY}
    if len(call.inputs) > len(inputs) and formals == parameters:
        raise UnsupportedFormError(f"{len(call.inputs)} inputs")
    given = {*call.attrs, *(formal.name for formal, name in zip(inputs, call.inputs, strict=False) if name)}
    if missing := [each.name for each in formals if each.default is each.empty and each.name not in given]:
        raise ModelError(f'{call} is invalid: it has no "{missing[0]}".')
    for name, value in call.attrs.items():
        if name not in attributes:
            raise UnsupportedFormError(f"{name}={value}")
        annotation = attributes[name].annotation.removesuffix(" | None")
        is_list = annotation != _KINDS[annotation].__name__
        items = value if isinstance(value, list) else [value]
        if isinstance(value, list) != is_list or any(type(item) is not _KINDS[annotation] for item in items):
            raise ModelError(f'{call} is invalid: its attribute "{name}" has the wrong type.')
