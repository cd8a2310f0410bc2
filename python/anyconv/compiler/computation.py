"""A Computation: what the compiler is asked to plan."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..graph import HOST, Edge, Node, Space, State
from ..ops.assertions import Check
from ..runtime.saved import SavedLayout
from ..runtime.tail import planned_outputs


@dataclass(frozen=True)
class Computation:
    """Nodes of primitives, already simplified, and what goes in and out."""

    nodes: Sequence[Node]
    inputs: Sequence[Edge]
    outputs: Sequence[Edge]
    updates: Mapping[State, Edge] = field(default_factory=dict)  # the new Values that a run computes
    spaces: Sequence[Space] = ()  # where the first inputs lie; the others are on the host
    output_space: Space = HOST
    checks: Sequence[tuple[Edge, Check]] = ()
    has_gradients: bool = False
    trained: frozenset[State] = frozenset()  # States that somebody else changes between runs
    saves: Sequence[Edge] = ()  # for a backward pass
    restores: SavedLayout | None = None  # what the forward pass has saved

    @property
    def changing(self) -> Collection[State]:
        """The States whose packing and folding are not worth caching."""
        return self.trained.union(self.updates) if self.trained else self.updates

    @property
    def input_spaces(self) -> list[Space]:
        return [*self.spaces, *[HOST] * (len(self.inputs) - len(self.spaces))]

    @property
    def loss(self) -> Edge | None:
        first = next(iter(self.outputs), None)
        return first if self.has_gradients and first is not None and not first.shape else None

    @property
    def only_saved(self) -> set[Edge]:
        return set(self.saves).difference(planned_outputs(self.nodes, self.outputs), self.updates.values())

    @property
    def results(self) -> list[Edge]:
        return [*planned_outputs(self.nodes, self.outputs), *self.updates.values(), *self.saves]
