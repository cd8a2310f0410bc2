"""ONNX's sequence type: a list of tensors, whose shapes may differ."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from .edge import Edge
from .tape import shape_error


class TensorSequence(Edge):
    """A sequence whose length is known. It is no part of a graph: operators take it apart as they are recorded."""

    __slots__ = ("items",)

    def __init__(self, items: Iterable[Edge]) -> None:
        self.items = tuple(items)

    def _refuse(self) -> NoReturn:
        raise shape_error("expects a tensor, got a sequence.")

    shape = dtype = property(_refuse)

    def __repr__(self) -> str:
        return f"TensorSequence({list(self.items)})"
