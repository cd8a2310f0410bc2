"""ONNX models of any number of nodes, in the shapes that would show a pass which is worse than linear."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import anyconv as ac
import onnx
from onnx import helper, numpy_helper

SHAPE = (2, 4, 3, 3)  # of the one input


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.stored: list[onnx.TensorProto] = []

    def __call__(self, op: str, *inputs: Any, **attrs: Any) -> str:
        """An input that is no name is stored."""
        names = [each if isinstance(each, str) else self._store(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attrs))
        return str(self.nodes[-1].output[0])

    def _store(self, value: Any) -> str:
        self.stored.append(numpy_helper.from_array(np.asarray(value), f"s{len(self.stored)}"))
        return self.stored[-1].name

    def conv(self, x: str, channels: int = 4) -> str:
        return self("Conv", x, np.full((4, channels, 1, 1), 1 / channels, np.float32))

    def chain(self, x: str, count: int, step: Callable[[str], str]) -> list[str]:
        """Each step's result, until there are `count` nodes."""
        found = [x]
        while len(self.nodes) < count:
            found.append(step(found[-1]))
        return found


def _convolutions(add: _Builder, x: str, count: int) -> list[str]:
    return add.chain(x, count, lambda y: add("Relu", add.conv(y)))[-1:]


def _residuals(add: _Builder, x: str, count: int) -> list[str]:
    def block(y: str) -> str:
        return add("Tanh", add("Add", y, add("BatchNormalization", add.conv(y), *np.ones((4, 4), np.float32))))

    return add.chain(x, count, block)[-1:]


def _elementwise(add: _Builder, x: str, count: int) -> list[str]:
    line = add.chain(add("Neg", x), count, lambda y: add("Mul", add("Add", y, np.float32(1)), np.float32(0.5)))
    return [add("Mul", line[-1], x)]


def _wide(op: str, **attrs: int) -> Callable[[_Builder, str, int], list[str]]:
    return lambda add, x, count: [add(op, *[add.conv(x) for _ in range(count)], **attrs)]


def _growing(add: _Builder, x: str, count: int) -> list[str]:
    """Each layer appends to all before it, as in a DenseNet, but reads only the last channels."""
    return add.chain(x, count, lambda y: add("Concat", y, add.conv(add("Slice", y, [-4], [2**31], [1])), axis=1))[-1:]


def _rows(add: _Builder, x: str, count: int) -> list[str]:
    """Images that cannot be written in place, all computed before the first is joined."""
    y, *images = [add.conv(x) for _ in range(count // 2)]
    for image in images:
        y = add("Concat", y, image, axis=3)
    return [y]


def _outputs(add: _Builder, x: str, count: int) -> list[str]:
    return add.chain(x, count, add.conv)


def _views(add: _Builder, x: str, count: int) -> list[str]:
    def step(y: str) -> str:
        return add("Reshape", add("Reshape", add("Transpose", y, perm=[0, 1, 3, 2]), [2, 4, 3, 1, 3]), SHAPE)

    return [add("Relu", each) for each in add.chain(x, count * 3 // 4, step)]


def _slices(add: _Builder, x: str, count: int) -> list[str]:
    """An unrolled recurrence."""
    steps, state = add("Tile", x, [1, count // 3, 1, 1]), x
    for start in range(0, count // 3 * 4, 4):
        state = add("Tanh", add("Add", state, add("Slice", steps, [start], [start + 4], [1])))
    return [state]


def _derived(add: _Builder, x: str, count: int) -> list[str]:
    """Each weight is computed from the one before."""
    weight = add.nodes[0].input[1]
    while len(add.nodes) < count:
        x = add("Conv", x, weight := add("Softmax", weight, axis=1))
    return [x]


def _lookups(add: _Builder, x: str, count: int) -> list[str]:
    """Indices that are checked before each run."""
    return add.chain(x, count, lambda y: add("GatherElements", y, add("Cast", "x", to=7), axis=1))[-1:]


KINDS: dict[str, Callable[[_Builder, str, int], list[str]]] = {
    "convolutions": _convolutions,
    "residual blocks": _residuals,
    "element-wise": _elementwise,
    "one wide Concat": _wide("Concat", axis=1),
    "one wide Sum": _wide("Sum"),
    "growing Concats": _growing,
    "Concats along rows": _rows,
    "all are outputs": _outputs,
    "views": _views,
    "slices of one tensor": _slices,
    "derived weights": _derived,
    "lookups": _lookups,
}


def long_graph(kind: str, count: int) -> onnx.ModelProto:
    """With about `count` nodes. It starts with a convolution, so that there is something to train."""
    add = _Builder()
    outputs = [onnx.ValueInfoProto(name=name) for name in KINDS[kind](add, add.conv("x"), count)]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, SHAPE)]
    for output in outputs:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    graph = helper.make_graph(add.nodes, kind, inputs, outputs, add.stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def _loss(outputs: Any, _: None) -> Any:
    return sum(each.mean() for each in (outputs if isinstance(outputs, tuple) else [outputs]))


def stages(kind: str, count: int, folder: Path) -> dict[str, Callable[[], object]]:
    """To be called in order. The tensors are tiny, so a first run is nearly all planning."""
    contents, x, loaded = long_graph(kind, count).SerializeToString(), np.ones(SHAPE, np.float32), []
    return {
        "load": lambda: loaded.append(ac.load(contents)),
        "first run": lambda: ac.Session(loaded[0]).run(x),
        "first step": lambda: ac.Session(loaded[0]).train_step(x, None, loss=_loss, optimizer=ac.optim.SGD(0.0)),
        "trace and save": lambda: ac.save(loaded[0], folder / "saved.onnx", input_shapes=[SHAPE]),
    }
