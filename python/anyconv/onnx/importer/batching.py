"""Dynamic batch size for a file that declares a batch of 1.

The network is traced for one sample and for the whole batch, side by side. The batch is safe if each tensor of the
second trace is the first's with the samples along one axis, and no primitive mixes them. A call that has the batch
of 1 written into its operands is patched first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...errors import ShapeError
from ...graph import FLOAT, Constant, Edge, NeedsValuesError, Node, Origin, Primitive, Shape, Tape, shape_error
from ...graph import call as call_operator
from ...graph.limits import MAX_NODES
from ...graph.sequence import TensorSequence
from ...ops.primitives import AVG_POOL, CONV, CONV_INPUT_GRAD, GATHER, MATMUL, MAX_POOL, RESAMPLE, SCATTER, views
from ...ops.primitives.integers import EXACT_CONV, EXACT_MATMUL
from ...ops.primitives.scalar import Function
from ...ops.primitives.scan import SCAN
from ..network import Call, Network

Operands = list[Edge | None]
_Patch = Callable[[Call, Operands, int], tuple[Call, Operands]]  # for a batch of the given size


class Batching:
    """A network's calls and their operands, for inputs whose batch may not be the declared one."""

    def __init__(self, network: Network, inputs: Mapping[str, Edge], prefix: str, freed: Container[str] = ()) -> None:
        """The inputs in `freed` had a larger batch in the file. Nothing is patched for those."""
        # What is not exactly an int is the size of a dynamic axis in an export, which stands for any size.
        batches = {
            port.name: size
            for port in network.inputs
            if port.shape and (port.shape[0] == 1 or port.name in freed)
            if type(size := inputs[port.name].shape[0]) is not int or size != 1 or port.name in freed
        }
        self._batch = next(iter(batches.values()), 1)
        if len({int(size) for size in batches.values()}) > 1:
            raise shape_error(f"needs one batch size for all its inputs, got {batches}.")
        self._patches: dict[str, _Patch] = {}
        if batches:
            proof = _Proof(max(int(self._batch), 2), is_for_one=not any(name in freed for name in batches))
            self._patches = proof.run(network, inputs, set(batches), prefix)

    def prepare(self, call: Call, edges: Mapping[str, Edge]) -> tuple[Call, Operands]:
        patch = self._patches.get(call.outputs[0])
        return patch(call, call.operands(edges), self._batch) if patch else (call, call.operands(edges))


def _widen(position: int, axis: int, rank: int, call: Call, operands: Operands, batch: int) -> tuple[Call, Operands]:
    """Multiplies one of the sizes that are the operand at `position`, the last."""
    factors = [batch if index == axis else 1 for index in range(rank)]
    return call, [*operands[:position], call_operator("Mul", operands[position], factors)]


def _gather_in_each_sample(call: Call, operands: Operands, batch: int) -> tuple[Call, Operands]:
    samples, indices = call_operator("Reshape", operands[0], [batch, -1]), call_operator("Squeeze", operands[1], [0])
    return replace(call, attrs={"axis": 1}), [samples, indices]


def _repeat(positions: Container[int], axis: int, call: Call, operands: Operands, batch: int) -> tuple[Call, Operands]:
    def repeated(edge: Any) -> Edge:
        return call_operator("Expand", edge, [batch if index == axis else 1 for index in range(edge.ndim)])

    return call, [repeated(edge) if index in positions else edge for index, edge in enumerate(operands)]


class _Place(NamedTuple):
    """Position i along `axis` belongs to sample `i // run % batch`."""

    axis: int
    run: int = 1


class _Proof:
    def __init__(self, batch: int, *, is_for_one: bool) -> None:
        self.batch, self._patchers = batch, _PATCHERS if is_for_one else {}
        self._limit = (
            "this model, which declares a batch of 1, takes only one sample at a time"
            if is_for_one
            else "this model takes only the batch size that it declares"
        )
        self.places: dict[Edge, _Place] = {}  # of the edges that depend on the samples

    def run(self, network: Network, inputs: Mapping[str, Edge], batched: set[str], prefix: str) -> dict[str, _Patch]:
        """How to patch the calls that need it, by their first outputs."""
        one, many = dict(network.stored), dict(network.stored)
        for name, edge in inputs.items():
            if isinstance(edge, TensorSequence):
                raise self._refusal("takes a sequence")
            shape = tuple(map(int, edge.shape))
            one[name] = many[name] = Constant(edge.array) if isinstance(edge, Constant) else Edge(shape, edge.dtype)
            if name in batched:
                one[name], many[name] = (Edge((size, *shape[1:]), edge.dtype) for size in (1, self.batch))
                self.places[many[name]] = _Place(0)
        patches, outputs = {}, {port.name for port in network.outputs}
        with Tape(applied=-MAX_NODES).active() as tape:  # room for both traces
            for call in network.calls:
                with tape.within(Origin(prefix + call.name, call.op)):
                    single_operands, operands = call.operands(one), call.operands(many)
                    self._fill_shared(call, single_operands, operands)
                    singles = self._alone(call, single_operands)
                    tape.nodes.clear()
                    deciding = operands if call.op == "Concat" else operands[:1]
                    if call.op in self._patchers and any(operand in self.places for operand in deciding):
                        patch = self._patchers[call.op](self, single_operands, operands, singles[call.outputs[0]].shape)
                        if patch is not None:
                            patches[call.outputs[0]] = patch
                            call, operands = patch(call, operands, self.batch)
                            self._follow(tape)
                    results = self._apply(call, single_operands, operands, tape)
                    for name, edge in results.items():
                        if len(_tensors(singles[name])) != len(_tensors(edge)):
                            raise self._refusal("gives a sequence whose length follows the batch")
                        for single, tensor in zip(_tensors(singles[name]), _tensors(edge), strict=True):
                            self._compare(single.shape, tensor, own_axis=name in outputs and bool(patches))
                one.update(singles)
                many.update(results)
        return patches

    def _fill_shared(self, call: Call, singles: Operands, operands: Operands) -> None:
        """Gives distinct values to the parameters that are repeated for each sample, such as a class token.

        The values then show whether every sample meets the same ones.
        """
        pairs = [
            (one, many) for one, many in zip(singles, operands, strict=True) if one is not None and many is not None
        ]
        if any(many in self.places or isinstance(many, TensorSequence) for _, many in pairs):
            return
        if call.op in ("Expand", "Tile") or any(one.shape != many.shape for one, many in pairs):
            for position, edge in enumerate(operands):
                if edge is not None and not isinstance(edge, Constant):
                    singles[position] = operands[position] = _distinct(edge)

    def _refusal(self, reason: str) -> ShapeError:
        return shape_error(f"{reason}, so {self._limit}.")

    def _alone(self, call: Call, operands: Operands) -> dict[str, Edge]:
        try:
            return call.apply(operands)
        except NeedsValuesError:
            raise self._refusal("gives sizes that depend on the data") from None

    def _patch_reshape(self, singles: Sequence[Any], operands: Sequence[Any], shape: Shape) -> _Patch | None:
        (x, target), single_target = operands, singles[1]
        if not isinstance(target, Constant):
            return None
        if target.ndim != 1 or not np.array_equal(target.array, single_target.array):
            return None  # the target follows the batch already
        place = self.places[x]
        before = math.prod(x.shape[: place.axis + 1]) // (self.batch * place.run)
        axis = next((axis for axis in range(len(shape)) if math.prod(shape[:axis]) == before), None)
        if axis is None:
            raise self._refusal("leaves no axis for the batch")
        if 0 < axis == len(shape) - 1 and shape[axis] > 1:  # (tokens, batch, features) as the rows of a matrix
            axis -= 1
        return partial(_widen, 1, axis, len(shape)) if target.array[axis] > 0 else None

    def _patch_resize(self, singles: Sequence[Any], operands: Sequence[Any], shape: Shape) -> _Patch | None:
        x, sizes = operands[0], operands[3] if len(operands) > 3 else None
        is_fixed = (
            isinstance(sizes, Constant) and sizes.shape == (x.ndim,) and np.array_equal(sizes.array, singles[3].array)
        )
        return partial(_widen, 3, self.places[x].axis, x.ndim) if is_fixed else None

    def _patch_gather(self, singles: Sequence[Any], operands: Sequence[Any], shape: Shape) -> _Patch | None:
        """PyTorch writes a strided view as fixed indices into the flattened tensor."""
        x, indices = operands
        is_flat = x.ndim == 1 and self.places[x].run == singles[0].shape[0] > 1
        return _gather_in_each_sample if is_flat and indices is singles[1] and shape[:1] == (1,) else None

    def _patch_concat(self, singles: list[Any], operands: list[Any], shape: Shape) -> _Patch | None:
        """A class token, whose Expand the exporter has folded away, is repeated for each sample."""
        axis = next(self.places[edge].axis for edge in operands if edge in self.places)
        shared = [index for index, edge in enumerate(operands) if edge not in self.places and edge.shape[axis] == 1]
        for index in shared:
            singles[index] = operands[index] = _distinct(operands[index])
        return partial(_repeat, shared, axis) if shared and shape[axis] == 1 else None

    def _apply(self, call: Call, singles: Operands, operands: Operands, tape: Tape) -> dict[str, Edge]:
        if not any(tensor in self.places for operand in operands for tensor in _tensors(operand)):
            return call.apply(operands)
        if any(map(_counts_samples, singles, operands)):
            raise self._refusal("computes with the batch size")
        try:
            results = call.apply(operands)
        except ShapeError as error:
            raise ShapeError(f"{error} So {self._limit}.") from None
        self._follow(tape)
        if call.op in ("RandomNormalLike", "RandomUniformLike") and operands[0] is not None:  # each sample has its own
            self.places[results[call.outputs[0]]] = self.places[operands[0]]
        return results

    def _follow(self, tape: Tape) -> None:
        """Finds the samples in the outputs of the tape's nodes, and takes those off the tape."""
        for node in tape.nodes:
            if any(edge in self.places for edge in node.inputs):
                usual = _Proof._along_other_axes if "axes" in node.attrs else None
                rule = _Proof._elementwise if isinstance(node.op, Function) else _RULES.get(node.op, usual)
                place = rule(self, node) if rule else None
                if place is None:
                    raise self._refusal("would mix the samples of a batch")
                self.places.update(dict.fromkeys(node.outputs, place))
        tape.nodes.clear()

    def _compare(self, single: Shape, edge: Edge, *, own_axis: bool) -> None:
        place = self.places.get(edge)
        if place is None and (0 in single or 0 not in edge.shape):  # an empty edge is a Constant, in no place
            return
        wanted = tuple(size * self.batch if place and axis == place.axis else size for axis, size in enumerate(single))
        if place is None or edge.shape != wanted:
            raise self._refusal(f"gives shape {single} for one sample but {edge.shape} for {self.batch}")
        if own_axis and single[place.axis] != 1:
            raise self._refusal("leaves no axis for the batch")

    # The rules: where a node's outputs have the samples, or None if it mixes them.

    def _elementwise(self, node: Node) -> _Place | None:
        output, found = node.output, set()
        for edge in node.inputs:
            if place := self.places.get(edge):
                found.add(place._replace(axis=place.axis + output.ndim - edge.ndim))
        place = found.pop()
        others = [edge for edge in node.inputs if edge not in self.places]
        return place if not found and all(_is_even(edge, place.axis - output.ndim) for edge in others) else None

    def _along_other_axes(self, node: Node) -> _Place | None:
        place = self._elementwise(node)
        return None if place is None or place.axis in node.attrs["axes"] else place

    def _per_image(self, node: Node) -> _Place | None:
        place = self.places.get(node.inputs[0])
        return place if place and place.axis == 0 and self.places.keys().isdisjoint(node.inputs[1:]) else None

    def _indexing(self, node: Node) -> _Place | None:
        place = self._elementwise(node)
        return None if place is None or place.axis == node.attrs["axis"] else place

    def _scan(self, node: Node) -> _Place | None:
        """The body must keep the samples where the sequences have them, in all that it computes."""
        body = node.attrs["body"]
        count = len(body.slices) + len(body.states)
        place = self._elementwise(replace(node, inputs=node.inputs[:count])) if node.inputs[0] in self.places else None
        if place is None or place.axis == 0 or not self.places.keys().isdisjoint(node.inputs[count:]):
            return None
        inner = place._replace(axis=place.axis - 1)
        self.places.update(dict.fromkeys((*body.slices, *body.states), inner))
        self._follow(Tape(nodes=list(body.nodes)))
        return place if all(self.places.get(edge) == inner for edge in (*body.next_states, *body.values)) else None

    def _matmul(self, node: Node) -> _Place | None:
        left, right = (self.places.get(edge) for edge in node.inputs)
        if (left and left.axis == 2) or (right and right.axis == 1):  # along the sum
            return None
        return None if left and right and left != right else left or right

    def _reshape(self, node: Node) -> _Place | None:
        (x,), shape = node.inputs, node.output.shape
        stride = self.places[x].run * math.prod(x.shape[self.places[x].axis + 1 :])
        for axis, size in enumerate(shape):
            run, rest = divmod(stride, math.prod(shape[axis + 1 :]))
            if not rest and size % (run * self.batch) == 0:
                return _Place(axis, run)
        return None

    def _permute(self, node: Node) -> _Place:
        place = self.places[node.inputs[0]]
        return place._replace(axis=node.attrs["order"].index(place.axis))

    def _slice(self, node: Node) -> _Place | None:
        place = self.places[node.inputs[0]]
        return place if node.attrs["region"][place.axis] == range(node.inputs[0].shape[place.axis]) else None

    def _assemble(self, node: Node) -> _Place | None:
        place = self._elementwise(node)
        whole = place and all(
            region[place.axis] == range(node.output.shape[place.axis]) for region in node.attrs["regions"]
        )
        return place if whole else None


def _distinct(edge: Edge) -> Edge:
    return Constant(np.arange(1, math.prod(edge.shape) + 1).astype(edge.dtype).reshape(edge.shape))


def _tensors(operand: Edge | None) -> Sequence[Edge]:
    return () if operand is None else operand.items if isinstance(operand, TensorSequence) else (operand,)


def _is_even(edge: Edge, axis_from_end: int) -> bool:
    """Whether every sample meets the same values of a tensor that does not depend on the samples."""
    if edge.ndim < -axis_from_end or edge.shape[axis_from_end] == 1:
        return True
    return isinstance(edge, Constant) and bool((edge.array == edge.array.take([0], axis_from_end)).all())


def _counts_samples(single: Edge | None, many: Edge | None) -> bool:
    """Whether an operand is a float constant whose values, and not just their number, change with the batch."""
    if single is many or not isinstance(single, Constant) or not isinstance(many, Constant) or many.dtype != FLOAT:
        return False
    fits = single.ndim == many.ndim and all(a in (1, b) for a, b in zip(single.shape, many.shape, strict=True))
    return not fits or not np.array_equal(np.broadcast_to(single.array, many.shape), many.array, equal_nan=True)


_PATCHERS: dict[str, Callable[[_Proof, Operands, Operands, Shape], _Patch | None]] = {
    "Concat": _Proof._patch_concat,
    "Gather": _Proof._patch_gather,
    "Reshape": _Proof._patch_reshape,
    "Resize": _Proof._patch_resize,
}
_RULES: dict[Primitive, Callable[[_Proof, Node], _Place | None]] = {
    **dict.fromkeys((CONV, EXACT_CONV, CONV_INPUT_GRAD, MAX_POOL, AVG_POOL, RESAMPLE), _Proof._per_image),
    **dict.fromkeys((MATMUL, EXACT_MATMUL), _Proof._matmul),
    **dict.fromkeys((GATHER, SCATTER), _Proof._indexing),
    SCAN: _Proof._scan,
    views.RESHAPE: _Proof._reshape,
    views.PERMUTE: _Proof._permute,
    views.BROADCAST: _Proof._elementwise,
    views.SLICE: _Proof._slice,
    views.ASSEMBLE: _Proof._assemble,
}
