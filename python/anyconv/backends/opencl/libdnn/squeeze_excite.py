"""Squeeze-and-excite's pooling and two layers in one launch, for the few images at which launches decide the time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....graph import FLOAT, Node
from ....ops.primitives import CONV, Instruction, Program, Result
from ... import BackendType, Builder, Claim, Layout, Surroundings
from ..implementation import OpenCLOp
from ..ops.expression import storage
from ..ops.loops import image_width
from ..ops.thin_convolution import is_thin
from ..runtime.launchers import KernelLauncher, Launch
from ..runtime.limits import LAUNCH_SECONDS, ceil_div
from ..runtime.source import Source, divisors, integers
from .epilogue import Epilogue, Printer
from .packing import packed

_POOLING = Program((Instruction("input"),), (Result(0, "sum"),), (2, 3))
_MOST_CHANNELS, _MOST_HIDDEN = 3072, 512  # in local memory. The first also holds a vector for each work-item.
_SLICE = 64  # outputs of a work-group
_MOST_GROUP_BYTES, _MOST_BYTES = 1 << 20, 8 << 20  # that one work-group, and all of them, read in a launch's time


class _Layer(NamedTuple):
    node: Node  # the pooling, or a convolution
    epilogue: Epilogue

    @classmethod
    def of(cls, node: Node, surroundings: Surroundings) -> _Layer:
        return cls(node, Epilogue.after(node, surroundings, *node.inputs[2:]))

    def following(self, surroundings: Surroundings) -> _Layer | None:
        """The fully connected layer that alone reads its result."""
        node = surroundings.reader(self.epilogue.node or self.node)
        if node is None or node.op is not CONV or not is_thin(node) or self.epilogue.output in node.inputs[1:]:
            return None
        return _Layer.of(node, surroundings)


@dataclass(frozen=True)
class _Launcher(KernelLauncher):
    source: Source
    scalars: tuple[bytes, ...]
    groups: int

    def configure(self, group_size: int) -> Launch:
        return Launch(self.source, "squeeze_excite", (self.groups * group_size, 1), (group_size, 1), self.scalars)


class SqueezeExciteLibDNNOp(OpenCLOp):
    backend = BackendType.LIBDNN

    def offers(self, node: Node, surroundings: Surroundings) -> Sequence[Claim]:
        limits = self.limits
        if not limits.gpu or node.attrs["program"] != _POOLING:
            return []
        image, pooling = node.inputs[0], _Layer.of(node, surroundings)
        squeeze = pooling.following(surroundings)
        excite = squeeze and squeeze.following(surroundings)
        if squeeze is None or excite is None or (image.dtype, image.shape) != (FLOAT, node.attrs["shape"]):
            return []
        (batch, channels, *_), (outputs, hidden, *_) = image.shape, excite.node.inputs[1].shape
        group_bytes = math.prod(image.shape[1:]) * limits.activations.itemsize + 4 * channels * hidden
        is_brief = group_bytes <= min(_MOST_GROUP_BYTES, _MOST_BYTES // (batch * ceil_div(outputs, _SLICE)))
        has_room = 4 * (_MOST_CHANNELS + _MOST_HIDDEN + limits.group_size) <= limits.local_bytes
        if not (is_brief and has_room) or channels % 4 or channels > _MOST_CHANNELS or hidden > _MOST_HIDDEN:
            return []
        layers = pooling, squeeze, excite
        _, *between, last = (each for layer in layers for each in (layer.node, layer.epilogue.node) if each)
        emit = functools.partial(self._emit, layers=layers)
        return [
            Claim("squeeze-and-excite", LAUNCH_SECONDS, emit, last, between=tuple(between), types={limits.activations})
        ]

    def _emit(self, builder: Builder, layers: tuple[_Layer, _Layer, _Layer]) -> None:
        pooling, squeeze, excite = layers
        x = builder.read(pooling.node.inputs[0], Layout.IMAGE)
        first, second = (builder.read(layer.node.inputs[1], Layout.DENSE) for layer in (squeeze, excite))
        x, first = (view if image_width(view) == 4 else packed(builder, view, view.type) for view in (x, first))
        printer = Printer(builder, x.type)
        pooled, hidden, gate = (printer.epilogue(layer.epilogue) for layer in layers)
        code = printer.code(POOLED=pooled, HIDDEN=hidden, EPILOGUE=gate)
        y = builder.write(excite.epilogue.output, Layout.DENSE, exact=True)
        source = Source.of(
            "libdnn/epilogue.cl",
            "libdnn/squeeze_excite.cl",
            IMAGE_WIDTH=image_width(x, widest=16 // x.type.itemsize),
            FIRST_TYPE=first.type.opencl,
            SECOND_TYPE=second.type.opencl,
            MOST_CHANNELS=_MOST_CHANNELS,
            MOST_HIDDEN=_MOST_HIDDEN,
            LARGEST_GROUP=self.limits.group_size,
            **storage(x.type, y.type),
            **code.defines,
        )
        (batch, channels, height, width), (outputs, depth, *_) = x.shape, second.shape
        slices = ceil_div(outputs, _SLICE)
        record = integers(height * width, x.pixel_stride, channels, depth, outputs, _SLICE) + divisors(slices)
        builder.add(_Launcher(source, (record, code.record), batch * slices), [x, first, second, *code.reads], [y])
