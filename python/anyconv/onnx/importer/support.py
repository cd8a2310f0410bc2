"""Operator support. A node that anyconv cannot run matters only once it has to, and one error then has every reason."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NoReturn

import numpy as np

from ...errors import UnsupportedError, some
from ...graph import OPERATORS, Edge, operator, subject
from ..exporter.decompositions import DECOMPOSITIONS
from ..network import Call, Network
from . import control_flow  # noqa: F401 (adds its operators to the table)
from .subgraphs import ENTER, bodies_of

_REFUSED = "Unsupported"
NOT_STANDARD = frozenset({*DECOMPOSITIONS, "FakeQuantize", _REFUSED})  # operators that no file has
_MOST_OUTPUTS = {"BatchNormalization": 3}  # where ONNX has more


@operator(_REFUSED)
def refuse(*inputs: Edge, feature: str) -> NoReturn:
    raise UnsupportedError(f"{subject().replace(_REFUSED, 'The node', 1)} needs {feature}, which is not supported.")


def refused(call: Call, feature: str) -> Call:
    """A stand-in for the call, which `cut` can remove."""
    return Call(_REFUSED, call.name, tuple(filter(None, call.inputs)), call.outputs, {"feature": feature})


def with_refusals(network: Network) -> Network:
    """The flat network with stand-ins for what is not supported, and without optional outputs that nothing reads."""
    used, calls = network.used(), []
    doubles = {port.name for port in network.inputs if port.dtype == np.float64}
    for call in network.calls:
        if call.op == ENTER or (call.op == _REFUSED and call.attrs):
            calls.append(call)
        elif feature := _missing_feature(call, used, doubles):
            calls.append(refused(call, feature))
        else:
            calls.append(_with_used_outputs(call, used))
    return replace(network, calls=tuple(calls))


def _refusals(calls: Iterable[Call], *, in_branches: bool) -> Iterator[Call]:
    for call in calls:
        if call.op == _REFUSED:
            yield call
        for body in bodies_of(call).values() if in_branches or call.op != "If" else ():
            yield from _refusals(body.calls, in_branches=in_branches)


def require_supported(network: Network, *, in_branches: bool = False) -> None:
    """Of a nested network. Unless `in_branches`, a branch of an If is refused only when it is taken."""
    if any(_refusals(network.calls, in_branches=in_branches)):
        missing: dict[str, list[str]] = defaultdict(list)
        for call in _refusals(network.calls, in_branches=True):
            missing[call.attrs["feature"]].append(call.name)
        lines = "".join(f"\n  {feature}: {some(nodes)}" for feature, nodes in sorted(missing.items()))
        names = _last_supported(network)
        cure = f"; `cut` gives the part before them, which ends in {some(names)}" if names else ""
        raise UnsupportedError(
            f"The model needs operators that are not supported{cure}. They are, with their nodes:{lines}"
        )


def _last_supported(network: Network) -> list[str]:
    """The tensors that can be computed, and that a call reads which cannot."""
    computed, lost, found = set[str](), set[str](), list[str]()
    for call in network.calls:
        is_lost = any(_refusals([call], in_branches=False)) or not lost.isdisjoint(call.inputs)
        found += [name for name in call.inputs if is_lost and name in computed]
        (lost if is_lost else computed).update(filter(None, call.outputs))
    return list(dict.fromkeys(found))


def require_some_support(network: Network) -> None:
    """If every node comes after one that is not supported, no `cut` can help."""
    lost: set[str] = set()
    for call in network.calls:
        if call.op != _REFUSED and lost.isdisjoint(call.inputs):
            return
        lost.update(filter(None, call.outputs))
    require_supported(network)


@cache
def _arguments(op: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(OPERATORS[op].function).parameters


def _output_count(call: Call, used: set[str]) -> int:
    return max((index + 1 for index, name in enumerate(call.outputs) if name in used), default=1)


def _with_used_outputs(call: Call, used: set[str]) -> Call:
    """An operator with optional outputs is told by its argument `outputs` how many to compute."""
    if call.op not in _MOST_OUTPUTS and "outputs" not in _arguments(call.op):
        return call
    count = 3 if call.attrs.get("training_mode") else _output_count(call, used)  # ONNX demands all three
    attrs = {**call.attrs, "outputs": count} if count > 1 else call.attrs
    return replace(call, outputs=(*call.outputs, "", "")[:count], attrs=attrs)


def _missing_feature(call: Call, used: set[str], doubles: set[str]) -> str | None:
    if call.op.startswith("com.microsoft.nchwc."):  # the file does not say how wide that processor's blocks were
        return "com.microsoft.nchwc, which suits one processor; optimize with ORT_ENABLE_EXTENDED"
    if call.op not in OPERATORS or call.op in NOT_STANDARD:
        return call.op or "A node with no operator"
    arguments = _arguments(call.op)
    if not any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
        for name, value in call.attrs.items():
            if name not in arguments:
                return f"{call.op} with {name}={value}"
    if call.op == "Attention" and (len(call.inputs) > 4 or len(call.outputs) > 1):  # whose function could not be read
        return "Attention with a cache"
    if (count := _output_count(call, used)) > _MOST_OUTPUTS.get(call.op, count):
        return f"{call.op} with {count} outputs"
    if call.op == "Log1p" and call.inputs[0] in doubles:
        return "Log1p of a float64 input"  # in float32, values near -1 would become -1, and the result infinite
    return None
