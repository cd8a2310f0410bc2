"""Loading the model that the command line names, and dummy inputs for it."""

from __future__ import annotations

import inspect
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import models
from ..errors import ModelError, ShapeError
from ..graph import FLOAT, Array, Shape
from ..layers.base.layer import Layer
from ..layers.base.ports import Port
from ..onnx import OnnxModel, load
from ..saving import save

ZOO = {name: getattr(models, name) for name in models.__all__}
USUAL_SIDE = 224
PRETRAINED = [name for name, make in ZOO.items() if "pretrained" in inspect.signature(make).parameters]

_INPUT_SHAPES = {"lenet5": ("batch", 1, 28, 28)}


class Model(NamedTuple):
    name: str
    layer: Layer
    inputs: tuple[Port, ...]

    def as_onnx(self) -> OnnxModel:
        if isinstance(self.layer, OnnxModel):
            return self.layer
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            save(self.layer, path, input_shapes=[[size or 1 for size in port.shape or ()] for port in self.inputs])
            return load(path)

    @contextmanager
    def at_shapes(self, given: Sequence[Shape] | None) -> Iterator[Sequence[Shape]]:
        """Yields those given, or else the usual ones. If the model fails at those, the error says what was assumed."""
        shapes = self._shapes(given)
        try:
            yield shapes
        except ShapeError as error:
            pairs = zip(self.inputs, shapes, strict=True)
            assumed = [f'{"x".join(map(str, shape))} for "{port.name}"' for port, shape in pairs if port.shape != shape]
            if given or not assumed:
                raise
            raise ShapeError(f"{error} This assumed {', '.join(assumed)}. Give other sizes with --shape.") from None

    def _shapes(self, given: Sequence[Shape] | None) -> Sequence[Shape]:
        if given is not None and len(given) != len(self.inputs):
            names = [port.name for port in self.inputs]
            hint = " One with no axes takes --shape scalar." * any(port.shape == () for port in self.inputs)
            raise ShapeError(
                f"{self.name} has the inputs {names}, so it needs {len(names)} of --shape, not {len(given)}.{hint}"
            )
        return given or [self._usual_shape(port) for port in self.inputs]

    def _usual_shape(self, port: Port) -> Shape:
        declared = port.shape
        if declared is None or (len(declared) != 4 and not all(isinstance(size, int) for size in declared[1:])):
            raise ShapeError(f'The input "{port.name}" of {self.name} has no fixed size. Give it with --shape.')
        usual = (1, USUAL_SIDE, USUAL_SIDE, 3) if is_channels_last(port) else (1, 3, USUAL_SIDE, USUAL_SIDE)
        return tuple(size if isinstance(size, int) else usual[axis] for axis, size in enumerate(declared))

    def blanks(self, shapes: Sequence[Shape]) -> list[Array]:
        """Zeros that take no memory, for planning."""
        pairs = zip(self.inputs, shapes, strict=True)
        return [np.broadcast_to(np.zeros((), port.dtype), shape) for port, shape in pairs]

    def examples(self, shapes: Sequence[Shape]) -> list[Array]:
        """Noise; but zeros for integers, which may be indices."""
        random = np.random.default_rng(0)
        return [random.random(x.shape, FLOAT) if x.dtype.kind == "f" else x.copy() for x in self.blanks(shapes)]


def is_channels_last(port: Port) -> bool:
    return port.shape is not None and len(port.shape) == 4 and port.shape[3] in (1, 3) and port.shape[1] not in (1, 3)


def open_model(name: str, *, trained: bool) -> Model:
    """With `trained`, a name from the zoo must come with weights."""
    if name not in ZOO:
        if not Path(name).exists():
            known = ", ".join(PRETRAINED if trained else ZOO)
            raise ModelError(f'There is no file "{name}", and the built-in models are {known}.')
        layer = load(name)
        return Model(name, layer, layer._input_ports())
    if trained and name not in PRETRAINED:
        raise ModelError(f"{name} has no pretrained weights. Give an ONNX file, or one of {', '.join(PRETRAINED)}.")
    port = Port("x", _INPUT_SHAPES.get(name, ("batch", 3, "height", "width")), FLOAT)
    return Model(name, ZOO[name](pretrained=True) if trained else ZOO[name](), (port,))
