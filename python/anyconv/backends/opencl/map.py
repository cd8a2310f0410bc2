"""MAP: element-wise work and reductions, as one generated kernel. A large reduction takes a second, small launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...graph import BOOL, Node, Shape
from ...ops.primitives import Instruction, Program, Result
from .. import Builder, Claim, Refusal, Surroundings, View
from .expression import C_TYPES, declare, print_program
from .implementation import OpenCLOp, estimate
from .launchers import CLCudaAPIKernelLauncher
from .limits import MAX_ELEMENTS, Limits, ceil_div, power_of_two_above, power_of_two_below
from .loops import Loop, moves_vectors, nest
from .source import Source, divisors, integers

_LONGEST_SUM = 1024  # terms that one work-item adds in sequence; it bounds the rounding error
_SHORTEST_SUM = 16  # fewer do not pay for a second launch


class _Nest(NamedTuple):
    kept: list[Loop]
    reduced: list[Loop]
    along_reduced: bool  # whether the loop that is innermost in memory is a reduced one
    vector: int

    @property
    def inner(self) -> Loop:
        return (self.reduced if self.along_reduced else self.kept)[0]

    @property
    def counts(self) -> tuple[int, int]:
        return math.prod(loop.size for loop in self.kept), math.prod(loop.size for loop in self.reduced)


def _memory_order(views: Sequence[View]) -> list[int]:
    """The axes, outermost first, as the operand with the most distinct elements has them. On a tie, the last one."""
    largest = max(reversed(views), key=lambda v: math.prod(n for n, s in zip(v.shape, v.strides, strict=True) if s))
    axes = [axis for axis, size in enumerate(largest.shape) if size > 1]
    return sorted(axes, key=lambda axis: -(largest.strides[axis] or math.inf))


def _nest(views: Sequence[View], axes: Sequence[int], order: Sequence[int], vectors: bool = True) -> _Nest:
    kept = nest(views, [axis for axis in order if axis not in axes])
    reduced = nest(views, [axis for axis in order if axis in axes]) if axes else []
    along_reduced = bool(order) and order[-1] in axes
    inner, outer = (reduced, kept) if along_reduced else (kept, reduced)
    if not (vectors and moves_vectors(views, inner[0], inner[1:] + outer)):
        return _Nest(kept, reduced, along_reduced, 1)
    inner[0] = inner[0].by_fours()
    return _Nest(kept, reduced, along_reduced, 4)


def _share(limits: Limits, loops: _Nest, may_split: bool) -> tuple[int, int]:
    """How a reduction is shared out: among the lanes of a work-group, and among chunks."""
    kept, reduced = loops.counts
    wanted = max(ceil_div(limits.busy_items, kept), ceil_div(reduced, _LONGEST_SUM))
    if loops.along_reduced:
        lanes = min(limits.group_size, power_of_two_below(reduced // 4))
    else:
        # Neighbours along the kept loop are what makes the reads coalesce. Partial results are few, and in cache.
        neighbours = min(power_of_two_above(kept), 16 if may_split else 2)
        lanes = min(max(limits.group_size // neighbours, 1), power_of_two_above(wanted), power_of_two_below(reduced))
    chunks = min(ceil_div(wanted, lanes), reduced // (lanes * _SHORTEST_SUM), 2**15) if may_split else 1
    return lanes, max(chunks, 1)


def _launcher(
    limits: Limits, program: Program, views: Sequence[View], loops: _Nest, lanes: int, chunks: int, chunk_stride: int
) -> CLCudaAPIKernelLauncher:
    first_output = len(views) - len(program.results)
    loads = [
        f"{'SPLAT' if loops.vector > 1 and not stride else 'LOAD'}({C_TYPES[view.dtype]}, AT({index}))"
        for index, (view, stride) in enumerate(zip(views[:first_output], loops.inner.strides, strict=False))
    ]
    expression = print_program(program.instructions, loads)
    statements, totals, maxima = [expression.statements], list[str](), 0
    for index, (instruction, reduction) in enumerate(program.results, first_output):
        if reduction:
            maxima |= (reduction == "max") << len(totals)
            statements.append(f"ACCUMULATE({len(totals)}, v{instruction});")
            totals.append(f"STORE_TOTAL({len(totals)}, {index});")
        else:
            value = f"TRUTH(v{instruction} != 0.0f)" if views[index].dtype == BOOL else f"v{instruction}"
            statements.append(f"STORE({C_TYPES[views[index].dtype]}, AT({index}), {value});")

    dtypes, every = [view.dtype for view in views], loops.kept + loops.reduced
    source = Source.of(
        "opencl/map.cl",
        VECTOR=loops.vector,
        LOOPS=len(every),
        KEPT_LOOPS=len(loops.kept),
        ALONG_REDUCED=loops.along_reduced,
        OPERANDS=len(views),
        CONSTANTS=expression.constant_count,
        REDUCTIONS=len(totals),
        MAXIMA=maxima,
        LARGEST_GROUP=limits.group_size,
        LOADS_IN_FLIGHT=4 if limits.gpu else 1,
        TENSORS=declare("INPUT", dtypes[:first_output]) + declare("OUTPUT", dtypes[first_output:], first_output),
        PROGRAM=" ".join(statements),
        STORE_TOTALS=" ".join(totals),
    )
    kept, reduced = loops.counts
    record = (
        integers(kept, reduced, lanes, ceil_div(reduced, chunks), chunk_stride)
        + divisors(*(loop.size for loop in every))
        + integers(*zip(*(loop.strides for loop in every), strict=True))
        + expression.constants
    )
    return CLCudaAPIKernelLauncher(source, "map", (record,), kept * lanes, chunks)


def _partials(builder: Builder, total: View, chunks: int, order: Sequence[int]) -> View:
    """Room for (chunks, *total.shape), with the axes of a chunk in the order in which they are visited."""
    axes = [axis for axis in range(len(total.shape)) if axis not in order] + list(order)
    room = builder.scratch((chunks, *(total.shape[axis] for axis in axes)))
    return room.permuted([0, *(1 + axes.index(axis) for axis in range(len(axes)))])


def add_map(
    builder: Builder, limits: Limits, program: Program, shape: Shape, reads: Sequence[View], writes: Sequence[View]
) -> None:
    views = [view.broadcast(shape) for view in (*reads, *writes)]
    order = _memory_order(views)
    loops = _nest(views, program.axes, order)
    lanes, chunks = _share(limits, loops, may_split=True) if program.axes else (1, 1)
    if chunks == 1:
        builder.add(_launcher(limits, program, views, loops, lanes, 1, 0), reads, writes)
        return

    totals = {index: view for index, view in enumerate(writes) if program.results[index].reduction}
    partials = {index: _partials(builder, total, chunks, order) for index, total in totals.items()}
    for index, partial in partials.items():
        first = partial._replace(shape=partial.shape[1:], strides=partial.strides[1:])
        views[len(reads) + index] = first.broadcast(shape)
    loops = _nest(views, program.axes, order, vectors=loops.vector > 1)
    launcher = _launcher(limits, program, views, loops, lanes, chunks, next(iter(totals.values())).size)
    builder.add(launcher, reads, [partials.get(index, view) for index, view in enumerate(writes)])
    results = [Result(position, program.results[index].reduction) for position, index in enumerate(totals)]
    _combine(builder, limits, results, list(partials.values()), list(totals.values()))


def add_sum(builder: Builder, limits: Limits, partials: View, total: View) -> None:
    """Sums `partials` over its first axis, in a fixed order."""
    _combine(builder, limits, [Result(0, "sum")], [partials], [total])


def _combine(
    builder: Builder, limits: Limits, results: Sequence[Result], partials: Sequence[View], totals: Sequence[View]
) -> None:
    program = Program(tuple(Instruction("input", (), index) for index in range(len(results))), tuple(results), (0,))
    views = [view.broadcast(partials[0].shape) for view in (*partials, *totals)]
    loops = _nest(views, program.axes, _memory_order(views[:1]))
    lanes, _ = _share(limits, loops, may_split=False)
    builder.add(_launcher(limits, program, views, loops, lanes, 1, 0), partials, totals, "reduce")


class MapOpenCLOp(OpenCLOp):
    def offers(self, node: Node, surroundings: Surroundings) -> Sequence[Claim] | Refusal:
        program, shape = node.attrs["program"], node.attrs["shape"]
        if math.prod(shape) > MAX_ELEMENTS:
            return Refusal(f"visits at most {MAX_ELEMENTS:,} elements, got shape {shape}")

        def emit(builder: Builder) -> None:
            reads = [builder.read(edge) for edge in node.inputs]
            add_map(builder, self.limits, program, shape, reads, [builder.write(edge) for edge in node.outputs])

        return [Claim("reduction" if program.axes else "elementwise", estimate(self.limits, node, 0.5), emit)]
