"""Kernel selection: a device, a backend and an algorithm for each node, by the cost model or the autotuner."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field

from ...backends import BackendType, Claim, Engine, Refusal, Settings, Target, python
from ...errors import UnsupportedError
from ...graph import Edge, Graph, Node, Pin
from ...ops.primitives import CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD, MAP
from ...ops.primitives.quantization import INT8_CONV
from ...ops.primitives.scan import LOOP_END, LOOP_START
from ...ops.primitives.views import ASSEMBLE, VIEWS
from .. import tuning_files
from .surroundings import GraphSurroundings

CONVOLUTIONS = (CONV, CONV_INPUT_GRAD, CONV_WEIGHT_GRAD)
_LEAST_GAIN = 0.05  # of a plan's time, for which it takes the claims that round more

Faults = Mapping[tuple[Node, Engine, str], str]  # why a `Choice.family` must not compute a node on an engine


class NoKernelError(UnsupportedError):
    """A pinned layer has no node of a kind that its backend runs."""


@dataclass(frozen=True)
class Placement:
    """Where a session wants its work done."""

    targets: tuple[Target, ...]  # in order of preference; the last is the host, which declines nothing
    settings: Settings = field(default_factory=Settings)
    backend: BackendType | None = None  # gets every convolution that it accepts; OPENCL also rules out LIBDNN
    tuned: Callable[[Engine], Mapping[str, str]] = tuning_files.stored  # each winner is a `Choice.name`
    _engines: dict[Target, Engine] = field(default_factory=dict, init=False, repr=False, compare=False)

    def engine(self, target: Target) -> Engine:
        if target not in self._engines:  # counting the host's usable cores takes a millisecond
            self._engines[target] = target.engine(self.settings)
        return self._engines[target]

    @property
    def runs_integers(self) -> bool:
        """Whether the first device has integer kernels. A session that names a backend gets that one's, in float."""
        target = self.targets[0]
        entries = self.engine(target).implementations.get(INT8_CONV, ()) if self.backend is None else ()
        return any(entry.backend in target.backends for entry in entries)

    def runs_whole(self, node: Node) -> bool:
        """Whether the first device has a kernel for a node that could otherwise be expanded."""
        target = self.targets[0]
        entries = self.engine(target).implementations.get(node.op, ()) if node.origin.pin is None else ()
        return any(
            entry.backend in target.backends
            and not isinstance(entry.claims(node, GraphSurroundings(Graph([], []), (), set())), Refusal)
            for entry in entries
        )


@dataclass(eq=False, slots=True)
class Choice:
    node: Node
    engine: Engine
    backend: BackendType | None  # None for a Python step
    claim: Claim
    refused: dict[str, str]  # by backend
    rivals: tuple[Choice, ...] = ()  # the others that were allowed on the same engine

    @property
    def name(self) -> str:
        return f"{self.backend}/{self.claim.algorithm}"

    @property
    def family(self) -> str:
        """The name without the tile and the split, such as "libdnn/winograd"."""
        return re.sub(r" (split )?\d\S*", "", self.name)


@dataclass
class _Selector:
    surroundings: GraphSurroundings
    placement: Placement
    faults: Faults
    sparse: Container[Node]
    avoids_rounding: bool
    engines: dict[Target, tuple[Engine, Mapping[str, str]]] = field(default_factory=dict)  # with their tuned winners

    def choose(self, node: Node) -> tuple[Choice, bool]:
        """The choice, and whether the node's pin decided it."""
        refused: dict[str, str] = {}
        pin, placement = node.origin.pin, self.placement
        if pin is not None:
            choice = self._first(node, self._pinned_targets(pin), pin.backend, refused)
            if choice is not None:
                return choice, True
            if refused:
                raise UnsupportedError(f"{node.origin} cannot run where it is pinned. {_reasons(refused)}")
        choice = None
        if placement.backend is not None and node.op in CONVOLUTIONS:
            choice = self._first(node, placement.targets, placement.backend, refused)
        choice = choice or self._first(node, placement.targets, None, refused)
        if choice is not None:
            return choice, False
        claim = python.claim(node)
        if claim is None:
            raise UnsupportedError(f"{node.origin} needs {node.op.name}, which no device runs. {_reasons(refused)}")
        is_on_host = pin is not None and pin.backend is None and BackendType.TINYCNN in pin.target.backends
        return Choice(node, python.ENGINE, None, claim, refused), is_on_host

    def _pinned_targets(self, pin: Pin) -> Collection[Target]:
        targets = [pin.target] if pin.target else self.placement.targets
        if pin.backend is not None and not any(pin.backend in target.backends for target in targets):
            raise UnsupportedError(f"{pin.owner} is pinned to {pin.backend}, which none of its devices has.")
        return targets

    def _first(
        self, node: Node, targets: Collection[Target], backend: str | None, refused: dict[str, str]
    ) -> Choice | None:
        """The best claim on the first target that has one."""
        for target in targets:
            if target not in self.engines:
                engine = self.placement.engine(target)
                self.engines[target] = engine, self.placement.tuned(engine)
            engine, winners = self.engines[target]
            allowed = target.backends if backend is None else target.backends & {backend}
            if backend is None and self.placement.backend is BackendType.OPENCL:
                allowed -= {BackendType.LIBDNN}
            choices = tuple(self._claims(node, engine, allowed, refused))
            if any(choice.claim.needs_dense_weights for choice in choices) and node in self.sparse:
                slow = [choice for choice in choices if choice.claim.needs_dense_weights]
                refused |= {choice.family: "is slow on sparse weights" for choice in slow}
                choices = tuple(choice for choice in choices if choice not in slow)
            if self.faults:
                choices = self._without_faults(choices, refused)
            if not choices:
                continue
            is_tuned = winners and node.op is not MAP
            winner = winners.get(tuning_files.key_for(node, self.surroundings.is_static)) if is_tuned else None
            best = min(
                choices,
                key=lambda it: (it.name != winner, self.avoids_rounding and it.claim.rounds_more, it.claim.seconds),
            )
            return Choice(node, engine, best.backend, best.claim, refused, choices)
        return None

    def _without_faults(self, choices: tuple[Choice, ...], refused: dict[str, str]) -> tuple[Choice, ...]:
        reasons = {choice: self.faults.get((choice.node, choice.engine, choice.family)) for choice in choices}
        sound = tuple(choice for choice in choices if not reasons[choice])
        backends = {choice.backend for choice in sound}
        for choice, reason in reasons.items():
            if reason:
                refused[choice.family if choice.backend in backends else str(choice.backend)] = reason
        return sound

    def _claims(self, node: Node, engine: Engine, allowed: Container[str], refused: dict[str, str]) -> Iterator[Choice]:
        for implementation in engine.implementations.get(node.op, ()):
            if implementation.backend in allowed:
                claims = implementation.claims(node, self.surroundings)
                if isinstance(claims, Refusal):
                    refused[str(implementation.backend)] = claims.reason
                else:
                    yield from (Choice(node, engine, implementation.backend, claim, refused) for claim in claims)


def _reasons(refused: Mapping[str, str]) -> str:
    return " ".join(f"{backend.upper()} declines: {reason}." for backend, reason in refused.items())


def _rounds_for_little(choices: Collection[Choice]) -> bool:
    """A network can amplify one layer's error a hundredfold, so what that buys is judged for the whole plan."""
    gains = [
        min(exact) - choice.claim.seconds
        for choice in choices
        if choice.claim.rounds_more
        and (exact := [rival.claim.seconds for rival in choice.rivals if not rival.claim.rounds_more])
    ]
    return bool(gains) and sum(gains) < _LEAST_GAIN * sum(choice.claim.seconds for choice in choices)


def select(
    graph: Graph,
    static: Container[Edge],
    placement: Placement,
    faults: Faults | None = None,
    sparse: Container[Node] = (),
) -> dict[Node, Choice]:
    """A choice for each node that computes, keyed by the node in whose place it runs: its epilogue, if it has one.

    A pin binds each of its layer's nodes for which the backend has kernels, and must bind at least one.
    """
    for avoids_rounding in False, True:
        surroundings = GraphSurroundings(graph, static, set())
        choices = _select(graph, _Selector(surroundings, placement, faults or {}, sparse, avoids_rounding))
        if not _rounds_for_little(choices.values()):
            break
    return choices


def _select(graph: Graph, selector: _Selector) -> dict[Node, Choice]:
    choices: dict[Node, Choice] = {}
    unbound: dict[Pin, Node | None] = {}
    for node in graph.nodes:
        if node in selector.surroundings.taken or node.op in VIEWS or node.op in (ASSEMBLE, LOOP_START, LOOP_END):
            continue
        choice, is_bound = selector.choose(node)
        choices[choice.claim.epilogue or node] = choice
        if choice.claim.prologue is not None:
            del choices[choice.claim.prologue]
        selector.surroundings.taken.update(choice.claim.absorbed)
        if node.origin.pin is not None:
            unbound[node.origin.pin] = None if is_bound else unbound.get(node.origin.pin, node)
    for pin, example in unbound.items():
        if example is not None:
            backends = pin.backend or ", ".join(sorted(pin.target.backends))
            raise NoKernelError(
                f"{pin.owner} cannot run where it is pinned. {backends.upper()} has no kernel for {example.parts[0]}."
            )
    return choices
