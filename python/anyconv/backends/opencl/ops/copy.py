"""The strided copy within a device."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....graph import Edge
from ... import Builder, Layout, View
from ..runtime.launchers import CLCudaAPIKernelLauncher
from ..runtime.source import Source, divisors, integers
from .loops import moves_vectors, nest

BITS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}  # by size: what moves an element of any type unchanged


def strided_copy(source: View, destination: View) -> CLCudaAPIKernelLauncher:
    views = source, destination
    loops = nest(views, destination.order, least=3)  # so that nearly all copies share a program
    scalar = element = BITS[source.type.itemsize]
    if loops[0].strides == (1, 1) and moves_vectors(views, loops[0], loops[1:], 4):
        loops[0], element = loops[0].in_vectors(4), f"{scalar}4"
    sizes = [loop.size for loop in loops]
    strides = zip(*(loop.strides for loop in loops), strict=True)
    record = integers(math.prod(sizes)) + divisors(*sizes) + integers(*strides)
    program = Source.of("opencl/copy.cl", LOOPS=len(loops), SCALAR=scalar, ELEMENT=element)
    return CLCudaAPIKernelLauncher(program, "copy", (record,), math.prod(sizes))


def read_packed(builder: Builder, edge: Edge, order: Sequence[int], layout: Layout = Layout.ANY) -> View:
    """A dense view of the edge with its axes in `order`. Other readers share the copy that `layout` may take."""
    view = builder.read(edge, layout)
    if view.is_dense(order):
        return view
    room = builder.scratch(tuple(view.shape[axis] for axis in order), view.type)
    packed = room.permuted([order.index(axis) for axis in range(len(order))])
    builder.add(strided_copy(view, packed), [view], [packed], "pack")
    return packed
