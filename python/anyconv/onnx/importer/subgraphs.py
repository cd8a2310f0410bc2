"""The subgraphs of If, Loop and Scan: flat, for the passes; and nested, to run or to be written.

A file's subgraphs are read into the one list of calls, where every pass sees them. There an If only selects: its inputs
are the condition, the results of the first branch and those of the second. A Loop or a Scan is two calls around its
body. An ENTER takes the node's inputs and gives the body's; the node itself takes the first of those, and the body's
results.

In a nested network each of the three holds its subgraphs as Bodies, and all that they capture follows its own inputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...graph import Edge, Origin, current_tape
from ...graph.limits import require_nesting
from ..network import Call, Names, Network
from .modes import apply_in_mode

BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}  # by their attributes' names
ENTER = "anyconv.Enter"

_Scope = tuple[tuple[int, str], ...]  # the nodes that a call is in, by their positions, each with the attribute


@dataclass(frozen=True, eq=False)
class Body:
    parameters: tuple[str, ...]  # a loop's own inputs
    captured: tuple[str, ...]  # its names for the tensors from outside
    calls: tuple[Call, ...]
    outputs: tuple[str, ...]

    def __call__(self, *inputs: Edge) -> list[Edge]:
        """Records the calls on the current tape."""
        edges, tape = dict(zip(self.parameters + self.captured, inputs, strict=True)), current_tape()
        for call in self.calls:
            # With no label, an export would record these calls besides the node that holds them.
            with tape.within(Origin(call.name, call.op, tape.origin.pin), tape.label if tape.recorder else None):
                edges.update(apply_in_mode(call, call.operands(edges)))
        return [edges[name] for name in self.outputs]


def bodies_of(call: Call) -> dict[str, Body]:
    return {key: call.attrs[key] for key in BODIES.get(call.op, ())}


def own_inputs(call: Call) -> tuple[str, ...]:
    """Of a nested call: those that its node has in a file."""
    captured = next((body.captured for body in bodies_of(call).values()), ())
    return call.inputs[: len(call.inputs) - len(captured)]


def _results(call: Call) -> dict[str, tuple[str, ...]]:
    keys, results = BODIES[call.op], call.inputs[1:]
    count = len(results) // len(keys)
    return {key: results[index * count : (index + 1) * count] for index, key in enumerate(keys)}


def _varying_in(calls: Sequence[Call]) -> list[frozenset[str]]:
    """For each call, the loops on whose parameters it depends, by the first of them."""
    loops: dict[str, frozenset[str]] = defaultdict(frozenset)
    found = []
    for call in calls:
        own = frozenset().union(*(loops[name] for name in call.inputs))
        found.append(own - {call.inputs[0]} if call.op in ("Loop", "Scan") else own)
        inner = own | {call.outputs[0]} if call.op == ENTER else found[-1]
        loops.update(dict.fromkeys(filter(None, call.outputs), inner))
    return found


def _scopes(network: Network) -> list[_Scope]:
    """A call is in a subgraph if nothing outside needs it, and it comes after the condition or the ENTER."""
    calls = network.calls
    positions = {name: index for index, call in enumerate(calls) for name in call.outputs}
    needed: dict[str, list[_Scope]] = defaultdict(list, {port.name: [()] for port in network.outputs})
    scopes: list[_Scope] = []
    for index, (call, loops) in reversed(list(enumerate(zip(calls, _varying_in(calls), strict=True)))):
        scope: _Scope = ()
        for level in zip(*(each for name in call.outputs if name for each in needed[name]), strict=False):
            start = calls[level[0][0]].inputs[0]
            if len(set(level)) > 1 or (not loops and index <= positions.get(start, -1)):
                break
            scope, loops = scope + level[:1], loops - {start}
        require_nesting("The model", len(scope) + (call.op in BODIES), "subgraphs")
        scopes.append(scope)
        for name in call.inputs[:1] if call.op in BODIES else call.inputs:
            needed[name].append(scope)
        for key, names in _results(call).items() if call.op in BODIES else ():
            for name in names:
                needed[name].append((*scope, (index, key)))
    return scopes[::-1]


def nested(network: Network) -> Network:
    if all(call.op not in BODIES for call in network.calls):
        return network
    members: dict[_Scope, list[Call]] = defaultdict(list)
    enters = {call.outputs[0]: call for call in network.calls if call.op == ENTER}
    for index, (call, scope) in enumerate(zip(network.calls, _scopes(network), strict=True)):
        if call.op in BODIES:
            enter = None if call.op == "If" else enters[call.inputs[0]]
            inputs, parameters = (enter.inputs, enter.outputs) if enter else (call.inputs[:1], ())
            results = _results(call)
            inside = {key: tuple(members.pop((*scope, (index, key)), ())) for key in results}
            inner = [each for calls in inside.values() for each in calls]
            own = {"", *parameters, *(name for each in inner for name in each.outputs)}
            read = dict.fromkeys([*(name for each in inner for name in each.inputs), *call.inputs[1:]])
            captured = tuple(name for name in read if name not in own)
            bodies = {key: Body(parameters, captured, inside[key], results[key]) for key in results}
            call = replace(call, inputs=inputs + captured, attrs={**call.attrs, **bodies})
        if call.op != ENTER:
            members[scope].append(call)
    return replace(network, calls=tuple(members[()]))


def flattened(network: Network) -> Network:
    """The inverse of `nested`."""
    return replace(network, calls=tuple(_flat(network.calls, {}, network.names())))


def _flat(calls: Sequence[Call], new: Mapping[str, str], names: Names) -> Iterator[Call]:
    for call in calls:
        inputs, outputs = (tuple(new.get(name, name) for name in each) for each in (call.inputs, call.outputs))
        if bodies := bodies_of(call):
            count, first, results = len(own_inputs(call)), inputs[0], []
            for body in bodies.values():
                defined = (*body.parameters, *(name for each in body.calls for name in each.outputs if name))
                own = {name: names.fresh(name) for name in defined}
                if parameters := tuple(own[name] for name in body.parameters):
                    first = parameters[0]
                    yield Call(ENTER, first, inputs[:count], parameters)
                own.update(zip(body.captured, inputs[count:], strict=True))
                yield from _flat(body.calls, own, names)
                results += [own[name] for name in body.outputs]
            attrs = {key: value for key, value in call.attrs.items() if key not in bodies}
            call, inputs = replace(call, attrs=attrs), (first, *results)
        yield replace(call, inputs=inputs, outputs=outputs)
