"""An entry in an implementation list: it claims a node, or declines with a reason."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..errors import ModelError
from ..graph import Edge, Node, Shape
from .storage_types import FLOAT32, StorageType
from .view import View


class BackendType(str, enum.Enum):
    """A family of kernels. Each member equals its lower-case name."""

    TINYCNN = "tinycnn"
    AVX = "avx"
    NNPACK = "nnpack"
    LIBDNN = "libdnn"
    OPENCL = "opencl"
    AMX = "amx"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def _missing_(cls, value: object) -> BackendType:
        raise ModelError(f"There is no backend {value!r}; the backends are {', '.join(cls)}.")


class Layout(enum.Enum):
    ANY = enum.auto()  # any strides, none negative; an output's follow the inputs that the claim has read
    IMAGE = enum.auto()  # channels-last with a pixel stride: View.is_image
    ROWS = enum.auto()  # as ANY, with the last axis contiguous; an output's other axes follow the first input's
    DENSE = enum.auto()  # C order, no gaps


class Builder(Protocol):
    """What a claim emits its steps through. All views that it returns are in the claiming engine's space."""

    def read(self, edge: Edge, layout: Layout = Layout.ANY) -> View:
        """An input. If it lies otherwise, in a type that the claim does not take or on another device,
        the builder adds the copy."""

    def write(self, edge: Edge, layout: Layout = Layout.ANY, *, exact: bool = False) -> View:
        """Room for an output. Call it after the reads. `exact` rules out a reduced type.

        It overlaps no input, except as `Engine.overwritable` allows.
        """

    def scratch(self, shape: Shape, type: StorageType = FLOAT32) -> View:
        """Dense, uninitialised room, aligned as the space is."""

    def add(self, kernel: Hashable, reads: Sequence[View], writes: Sequence[View], label: str | None = None) -> None:
        """Appends a step. `kernel` is a record that only the engine interprets; equal ones compute the same thing.

        A step that reads nothing but weights, such as packing them, runs once for each version of them, and what it
        writes is kept. So list under `writes` all that a step changes, workspace included, and nothing else.
        Give each step but the claim's main one a `label`, which `explain` shows as its op.
        """


class Surroundings(Protocol):
    """What a claim may know of the graph around its node."""

    def epilogue(self, node: Node) -> Node | None:
        """The MAP that `node` may absorb, if there is one.

        It alone reads the node's output, has that shape, and stores one float32 result. Its other inputs are float32.
        """

    def prologue(self, node: Node) -> Node | None:
        """The MAP that `node` may compute as it reads its first input, if there is one.

        Nothing else reads its one float32 result. Its inputs are float32, and one of them has the result's shape.
        """

    def shared_prologue(self, node: Node, last: Node) -> Node | None:
        """The same with other readers, for a step that stores it too. They all come after `last`."""

    def reader(self, node: Node) -> Node | None:
        """The node that alone reads `node`'s output, if one step may compute them both."""

    def first_reader(self, node: Node) -> Node | None:
        """The first node that reads `node`'s output, if a step that also writes that output may run in its place."""

    def is_output(self, edge: Edge) -> bool:
        """Whether the caller gets the edge, and so in C order."""

    def is_static(self, edge: Edge) -> bool:
        """Whether the edge depends only on weights that this plan leaves as they are, so that packing it is free."""


@dataclass(eq=False, slots=True)
class Claim:
    """One way to compute a node. A plan takes the cheapest; tests and the autotuner go through them all."""

    algorithm: str  # unique among a backend's claims on one node, and the same from run to run
    seconds: float  # the cost model's estimate, comparable among the claims on one device
    emit: Callable[[Builder], None]
    epilogue: Node | None = None  # if given, `emit` writes this node's output in place of the claimed node's
    effort: int = 1  # the least of the autotuner's three levels of effort at which this is timed
    between: tuple[Node, ...] = ()  # for a longer chain, which `epilogue` ends: the nodes on the way, in order
    prologue: Node | None = None  # if given, `emit` reads this node's inputs in place of its output
    types: Container[StorageType] = ()  # that `emit` can read and write, besides each edge's exact one
    needs_dense_weights: bool = False  # to be as fast as its estimate
    rounds_more: bool = False  # than its rivals, by an order of magnitude

    @property
    def absorbed(self) -> tuple[Node, ...]:
        return (*self.between, self.epilogue) if self.epilogue else ()


@dataclass(frozen=True)
class Refusal:
    reason: str  # completes "NNPACK declines: ...", as in "needs stride 1, got (2, 2)"


class Implementation(ABC):
    backend: BackendType

    @abstractmethod
    def claims(self, node: Node, surroundings: Surroundings) -> Sequence[Claim] | Refusal:
        """Every way in which this entry can compute `node`. It must be quick: real work belongs in `emit`."""
