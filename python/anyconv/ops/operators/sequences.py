"""The sequence operators. With positions and lengths that follow from shapes, they leave only views behind."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import Edge, as_edge, operator, shape_error, subject
from ...graph import axis as from_front
from ...graph.limits import require_nodes
from ...graph.sequence import TensorSequence
from ..primitives.views import reshape
from .checks import integers, require_same_type
from .shapes import concat, split


def _items(sequence: Edge) -> tuple[Edge, ...]:
    if not isinstance(sequence, TensorSequence):
        raise shape_error(f"expects a sequence, got a tensor of shape {sequence.shape}.")
    return sequence.items


def _index(position: Edge, length: int, *, may_be_end: bool = False) -> int:
    found = integers(position, "position")
    if len(found) != 1 or not -length <= found[0] < length + may_be_end:
        raise shape_error(f"has no position {', '.join(map(str, found))} in a sequence of length {length}.")
    return found[0] + length * (found[0] < 0)


def stacked(pieces: Sequence[Edge], axis: int) -> Edge:
    """Along a new axis."""
    shapes = dict.fromkeys(piece.shape for piece in pieces)
    if len(shapes) != 1:
        raise shape_error(f"can stack only tensors of one shape, got {list(shapes)[:4]}.")
    (shape,) = shapes
    index = from_front(axis, len(shape) + 1)
    joined: Edge = concat(*(reshape(piece, (*shape[:index], 1, *shape[index:])) for piece in pieces), axis=index)
    return joined


@operator("SequenceEmpty")
def sequence_empty(*, dtype: object = None) -> Edge:
    return TensorSequence(())


@operator("SequenceConstruct")
def sequence_construct(*tensors: Edge) -> Edge:
    require_same_type(*tensors)
    return TensorSequence(tensors)


@operator("SequenceInsert")
def sequence_insert(sequence: Edge, tensor: Edge, position: Edge | None = None) -> Edge:
    items = _items(sequence)
    require_same_type(tensor, *items[:1])
    index = len(items) if position is None else _index(position, len(items), may_be_end=True)
    return TensorSequence((*items[:index], tensor, *items[index:]))


@operator("SequenceErase")
def sequence_erase(sequence: Edge, position: Edge | None = None) -> Edge:
    items = _items(sequence)
    index = _index(as_edge(-1) if position is None else position, len(items))
    return TensorSequence(items[:index] + items[index + 1 :])


@operator("SequenceAt")
def sequence_at(sequence: Edge, position: Edge) -> Edge:
    items = _items(sequence)
    return items[_index(position, len(items))]


@operator("SequenceLength")
def sequence_length(sequence: Edge) -> Edge:
    return as_edge(len(_items(sequence)))


@operator("SplitToSequence")
def split_to_sequence(x: Edge, sizes: Edge | None = None, *, axis: int = 0, keepdims: int = 1) -> Edge:
    """`sizes` lists the parts' lengths, or is the length of all but the last.

    The standard ignores `keepdims` if there are `sizes`. ONNX Runtime heeds it for a scalar 1, and PyTorch's export of
    `unbind` counts on that.
    """
    index = from_front(axis, x.ndim)
    lengths = [1] if sizes is None else integers(sizes, "sizes")
    is_even = sizes is None or not sizes.ndim
    drops_axis = is_even and lengths == [1] and not keepdims
    if is_even:
        if lengths[0] < 1:
            raise shape_error(f"cannot split into parts of length {lengths[0]}.")
        count, rest = divmod(x.shape[index], lengths[0])
        require_nodes(subject(), count)
        lengths = lengths * count + [rest] * (rest > 0)
    parts = split(x, lengths, axis=index) if lengths or x.shape[index] else ()
    if drops_axis:
        return TensorSequence(reshape(part, x.shape[:index] + x.shape[index + 1 :]) for part in parts)
    return TensorSequence(parts)


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Edge, *, axis: int, new_axis: int = 0) -> Edge:
    items = _items(sequence)
    joined: Edge = stacked(items, axis) if new_axis and items else concat(*items, axis=axis)
    return joined
