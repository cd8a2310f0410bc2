"""Resource limits on a model. Real ones are far smaller; a damaged one is refused before it fills the memory.

Each check takes `who`, the subject of its message. The devices limit a plan's own memory: see runtime/arenas.py.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np

from ..errors import ModelError
from .arrays import Array, DType

MAX_NODES = 200_000  # of a file with its functions inlined; and of a trace, as primitives; and a model's layers
MAX_NESTING = 64  # of layers in layers, and of functions in functions
MAX_BRANCHING = 30  # of subgraphs in subgraphs; protobuf reads little more
MAX_INLINED_BYTES = 2**26  # that inlining adds to a file
MAX_TERMS = 2**14  # of the arithmetic that gives one dynamic size in an export, written out in full
MAX_TERM_DEPTH = 256  # of that arithmetic, which is walked by recursion
MAX_RANK = 32  # as in NumPy's broadcasting
MAX_ELEMENTS = 2**48  # of any tensor, so that no offset overflows
MAX_EXTENT = 2**24  # of a kernel, stride, dilation or pad, of the span of a dilated kernel, and of a resize's scale
MAX_RESIZED = 2**27  # elements of an axis after a resize
MAX_TABLE = 2**25  # positions that an operator lists along one axis
MAX_CONSTANT_BYTES = 2**31  # of one that is computed; as many as an ONNX file can hold
MAX_FOLDED_BYTES = 2**32  # of all that one trace computes and keeps
UNCOUNTED_BYTES = 2**14  # a constant this small is limited by MAX_NODES


def _require(who: object, fact: str, found: float, limit: int, what: str) -> None:
    if not found <= limit:
        raise ModelError(f"{who} {fact.format(f'{found:,}')}; the limit for {what} is {limit:,}.")


def require_nodes(who: object, count: float, kind: str = "nodes") -> None:
    _require(who, f"needs {{}} {kind} or more", count, MAX_NODES, kind)


def require_nesting(who: object, depth: int, kind: str) -> None:
    _require(
        who, f"has {kind} {{}} deep", depth, MAX_BRANCHING if kind == "subgraphs" else MAX_NESTING, f"nested {kind}"
    )


def require_inlined(who: object, nbytes: int) -> None:
    _require(who, "grows by {} bytes or more as functions are inlined", nbytes, MAX_INLINED_BYTES, "inlined bytes")


def require_terms(who: object, count: int, depth: int) -> None:
    _require(who, "computes a dynamic size from {} terms", count, MAX_TERMS, "a size's terms")
    _require(who, "computes a dynamic size in {} steps", depth, MAX_TERM_DEPTH, "a size's steps")


def require_rank(who: object, rank: int) -> None:
    _require(who, "has a tensor of {} axes", rank, MAX_RANK, "a tensor's axes")


def require_shape(who: object, shape: Sequence[int]) -> None:
    """An empty axis counts as 1, as it does in strides."""
    if len(shape) > MAX_RANK or not 0 < math.prod(shape) <= MAX_ELEMENTS:
        require_rank(who, len(shape))
        count = math.prod(filter(None, shape))
        fact = f"has a tensor of shape {tuple(shape)}, which needs {4 * count:,} bytes for {{}} elements"
        _require(who, fact, count, MAX_ELEMENTS, "a tensor")


def require_table(who: object, count: float) -> None:
    _require(who, "needs a table of {} positions", count, MAX_TABLE, "a table")


def require_constant(who: object, count: float, dtype: DType, *sources: Array) -> None:
    """One with no more elements than a source may be of any size."""
    if not count * dtype.itemsize <= MAX_CONSTANT_BYTES and not any(count <= source.size for source in sources):
        fact = f"makes a constant of {count:,} elements, or {{}} bytes"
        _require(who, fact, count * dtype.itemsize, MAX_CONSTANT_BYTES, "a constant's bytes")


class Folded:
    """The memory of a trace's constants, for as long as each lives."""

    def __init__(self) -> None:
        self._owners: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._nbytes = 0  # with those that have died since the last count

    def add(self, who: object, array: Array) -> None:
        while isinstance(array.base, np.ndarray):
            array = array.base
        if array.flags.owndata and id(array) not in self._owners:
            self._owners[id(array)] = array
            self._nbytes += array.nbytes
        if self._nbytes > MAX_FOLDED_BYTES:
            self._nbytes = sum(owner.nbytes for owner in self._owners.values())
            _require(who, "brings the constants to {} bytes", self._nbytes, MAX_FOLDED_BYTES, "all constants' bytes")
