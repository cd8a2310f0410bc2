"""Layers that only rearrange."""

from __future__ import annotations

from .. import ops
from ..graph import Edge
from .layer import Layer


class Identity(Layer):
    """Returns its input. It takes, and ignores, any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def forward(self, input: Edge) -> Edge:
        return input


class Flatten(Layer):
    """Merges the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Edge) -> Edge:
        return ops.flatten(input, self.start_dim, self.end_dim)
