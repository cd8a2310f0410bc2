"""A model's signature: its inputs and outputs, and how a caller's arrays are matched to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import ShapeError
from ...graph import BOOL, FLOAT, HOST, INT, Array, DType, Space, Spec
from ...graph.arrays import edge_type, input_type, numbers
from ...ops.functional.arguments import integer


@dataclass(frozen=True)
class Port:
    """An input or an output. Only a loaded model declares shapes and types."""

    name: str
    shape: tuple[int | str | None, ...] | None = None  # a name or None is a dynamic axis
    dtype: DType | None = None  # as declared, which may be one that no Edge has, such as float16
    optional: bool = False
    is_sequence: bool = False  # a list of tensors of that type


def _edge_types(port: Port) -> tuple[DType, ...]:
    return (FLOAT, INT, BOOL) if port.dtype is None else (edge_type(port.dtype),)


@dataclass(frozen=True)
class Signature:
    owner: str
    ports: tuple[Port, ...]
    takes_more: bool

    def names(self, count: int | None = None) -> tuple[str, ...]:
        """The names of `count` inputs; by default, of those that are required."""
        if count is None:
            count = sum(not port.optional for port in self.ports) or int(bool(self.ports) or self.takes_more)
        named = [port.name for port in self.ports[:count]]
        return (*named, *(f"input_{i}" if count > 1 else "input" for i in range(len(named), count)))

    def ordered(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Arguments by position, from those or from one dict by name."""
        if len(arguments) != 1 or not isinstance(arguments[0], Mapping):
            return arguments
        names = self.names(len(arguments[0]))
        if set(names) != set(arguments[0]):
            raise ShapeError(f"{self.owner} takes the inputs {list(self.names())}, got {list(arguments[0])}.")
        return [arguments[0][name] for name in names]

    def match(self, arguments: Sequence[Any], space: Space = HOST) -> tuple[list[Array], tuple[Spec, ...]]:
        """Arrays given by position or as one dict, and the shape and type that each will have as an Edge.

        The arrays are not converted yet, so that one too large to plan for is refused before it is copied. Those
        that `space` holds, with the right type, stay the device's own arrays. A sequence becomes a vector of its
        length, and then its tensors.
        """
        arguments = self.ordered(arguments)
        count, ports = len(arguments), self.ports
        if count != len(ports) and (
            not all(port.optional for port in ports[count:]) or (count > len(ports) and not self.takes_more)
        ):
            raise ShapeError(f"{self.owner} takes the inputs {list(self.names())}, got {count} arrays.")
        arrays, specs = [], []
        for index, argument in enumerate(arguments):
            port = ports[index] if index < len(ports) else Port(str(index))
            what = f'Input "{port.name}" of {self.owner}'
            if port.is_sequence and not isinstance(argument, (list, tuple)):
                raise ShapeError(f"{what} is a sequence, which takes a list of arrays; got {type(argument).__name__}.")
            for tensor in (np.zeros(len(argument)), *argument) if port.is_sequence else (argument,):
                stays = space.holds(tensor) and tensor.dtype in _edge_types(port)
                array = tensor if stays else numbers(tensor, what)
                arrays.append(array)
                dtype = input_type(array.dtype) if port.dtype is None else edge_type(port.dtype)
                specs.append(Spec(array.shape, dtype))
        return arrays, tuple(specs)

    def specs_for(self, input_shapes: Sequence[Iterable[int]]) -> tuple[Spec, ...]:
        """What arrays of these shapes would be traced as. With none, a loaded model's own, where those are fixed."""
        shapes = input_shapes or [self._declared_shape(port) for port in self.ports if not port.optional]
        checked = [
            [integer(size, "input_shapes", 0, self.owner) for size in np.ravel(np.array(shape, object))]
            for shape in shapes
        ]
        return self.match([np.broadcast_to(np.float32(0), shape) for shape in checked])[1]

    def _declared_shape(self, port: Port) -> list[int]:
        """With a dynamic batch taken as 1."""
        if port.shape is None or not all(isinstance(size, int) for size in port.shape[1:]):
            raise ShapeError(f'Input "{port.name}" of {self.owner} has no fixed size. Give its shape.')
        return [size if isinstance(size, int) else 1 for size in port.shape]
