"""Two claims as one step, which takes bands of rows through both while they are in cache."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ...graph import FLOAT, HOST, DType, Edge, Node, Shape
from ...ops.window import Window
from ..engine import Address, Step
from ..implementation import Builder, Claim, Layout
from ..view import CHANNELS_LAST, View
from . import native
from .kernel import Kernel, Linker
from .machine import CACHED_FLOATS, Machine


def is_worth_chaining(machine: Machine, middle: Edge, window: Window) -> bool:
    """Whether the image would go out to main memory, and few of its rows would be computed by two threads."""
    batch, channels, height, width = middle.shape
    cached = max(CACHED_FLOATS, machine.threads * machine.cache_bytes // 4)
    overlap = (window.kernel[0] - 1) * window.dilation[0] + 1 - window.stride[0]
    return batch * channels * height * width > cached and batch * height >= 8 * overlap * machine.threads


def _prepare(linker: Linker, first: Kernel, second: Kernel, shape: Shape, split: int, *views: View) -> native.Step:
    middle = View.new(HOST, shape, FLOAT, CHANNELS_LAST)
    addresses = {view.buffer: linker.addresses[view.buffer] for view in views}
    inner = Linker(linker.target, addresses | {middle.buffer: Address(False, native.BAND_SLOT, 0)})
    producer = first.prepare(inner, *first.arguments, *views[:split], middle)
    consumer = second.prepare(inner, *second.arguments, middle, *views[split:])
    return native.chain(linker.target, producer, consumer)


class _Interceptor:
    """A Builder that keeps the claims' main steps, and the image between them, from the real one."""

    def __init__(self, builder: Builder, middle: Edge) -> None:
        self._builder, self._middle = builder, middle
        self._view = View.new(HOST, middle.shape, FLOAT, CHANNELS_LAST)
        self.steps: list[Step] = []

    def read(self, edge: Edge, layout: Layout = Layout.ANY) -> View:
        return self._view if edge is self._middle else self._builder.read(edge, layout)

    def write(self, edge: Edge, layout: Layout = Layout.ANY) -> View:
        return self._view if edge is self._middle else self._builder.write(edge, layout)

    def scratch(self, shape: Shape, dtype: DType = FLOAT) -> View:
        return self._builder.scratch(shape, dtype)

    def add(self, kernel: Hashable, reads: Sequence[View], writes: Sequence[View], label: str | None = None) -> None:
        if label is None:
            self.steps.append(Step(kernel, tuple(reads), tuple(writes)))
        else:
            self._builder.add(kernel, reads, writes, label)


def chained(first: Claim, consumer: Node, second: Claim, name: str) -> Claim:
    """`second` is a claim on `consumer`, whose first input alone is what `first` writes."""
    middle = consumer.inputs[0]

    def emit(builder: Builder) -> None:
        interceptor = _Interceptor(builder, middle)
        first.emit(interceptor)
        second.emit(interceptor)
        head, tail = interceptor.steps
        kernel = Kernel(_prepare, (head.kernel, tail.kernel, middle.shape, len(head.reads)))
        builder.add(kernel, [*head.reads, *tail.reads[1:]], tail.writes)

    *between, last = (node for node in (first.epilogue, consumer, second.epilogue) if node is not None)
    # The rivals leave the consumer to be paid for later, so the estimate is the first step's, less its traffic.
    return Claim(f"{first.algorithm} + {name}", 0.9 * first.seconds, emit, last, between=tuple(between))
