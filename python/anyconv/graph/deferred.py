"""Outputs with data-dependent shapes, such as a detector's boxes."""

from __future__ import annotations

from typing import NoReturn

from ..errors import UnsupportedError
from .edge import Edge
from .node import Origin
from .primitive import Primitive
from .tape import subject


class Deferred(Edge):
    """An output of a tail. It has no shape and no type until a run, so it can only be returned."""

    __slots__ = ("cause", "name")

    def __init__(self, name: str, cause: Origin) -> None:
        self.name, self.cause = name, cause

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            f'{subject()} uses "{self.name}", whose size depends on the data from {self.cause} on. It can only be '
            "returned; `cut` the model before that node to compute with it or train it."
        )

    shape = dtype = property(_refuse)

    def __repr__(self) -> str:
        return f"Deferred({self.name!r})"


# Its outputs are Deferred, and no node reads them. The attribute `function` takes the Runtime and an array for each
# input, and gives one for each output, by calling operators on Constants. That happens at the end of every run.
TAIL = Primitive("tail", lambda *inputs, function: [])
