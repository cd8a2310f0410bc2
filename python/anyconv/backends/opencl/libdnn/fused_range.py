"""The fused range: a kernel takes the minimum and the maximum of all that it writes, for dynamic quantization."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ....graph import Edge, Node
from ....ops.primitives.program import is_range
from ... import Builder, Surroundings, View
from ..ops.map import add_maxima
from ..runtime.launchers import KernelLauncher, Launch, LibDNNKernelLauncher
from ..runtime.limits import Limits
from ..runtime.source import integers
from .epilogue import Printer


@dataclass(frozen=True)
class _Launcher(KernelLauncher):
    """Another's launch, with range.cl switched on."""

    plain: KernelLauncher
    terms: int
    slots: int

    def configure(self, group_size: int) -> Launch:
        launch = self.plain.configure(group_size)
        in_parts = {"IN_PARTS": True} if launch.grid[0] > self.slots * launch.group[0] else {}
        source = launch.source.defining({"RANGE": self.terms, **in_parts})
        scalars = integers(self.slots), *launch.scalars
        return replace(launch, source=source, scalars=scalars, most_groups=self.slots)


class FusedRange(NamedTuple):
    node: Node  # a MAP
    image: Edge  # or a batch of matrices

    @classmethod
    def after(cls, last: Node, surroundings: Surroundings) -> FusedRange | None:
        node = surroundings.first_reader(last)
        return cls(node, last.output) if node and is_range(node) else None

    def terms(self, printer: Printer) -> str:
        return printer.program(self.node, self.image, [f"terms[{index}]" for index in range(len(self.node.outputs))])


def add_with_range(
    builder: Builder,
    limits: Limits,
    fused: FusedRange | None,
    launcher: KernelLauncher,
    reads: Sequence[View],
    writes: Sequence[View],
    label: str | None = None,
) -> None:
    """Adds a kernel that has range.cl's macros. With a range, a launch of one work-group then joins its parts."""
    if fused is None:
        builder.add(launcher, reads, writes, label)
        return
    launch, count = launcher.configure(limits.group_size), len(fused.node.outputs)
    slots = launcher.tiles if isinstance(launcher, LibDNNKernelLauncher) else launch.grid[0] // launch.group[0]
    partials = builder.scratch((count, slots))
    builder.add(_Launcher(launcher, count, slots), reads, [*writes, partials], label)
    totals = [builder.write(edge, exact=True) for edge in fused.node.outputs]
    ones = totals[0].shape
    plane = partials._replace(shape=(slots, *ones), strides=(1, *(0 for _ in ones)))
    add_maxima(builder, limits, [plane._replace(offset=index * slots) for index in range(count)], totals)
