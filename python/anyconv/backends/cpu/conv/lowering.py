"""Convolution lowering for the SIMD algorithms, each of which implements only a forward pass and a weight gradient.

The input gradient of a convolution with stride s falls into sub-pixel phases, by a pixel's position modulo s.
Each phase is a forward convolution with stride 1, of the output's gradient with the taps that reach that phase,
reversed. So no zero is inserted or multiplied.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ....graph import Node, Shape
from ....ops.primitives import CONV, CONV_INPUT_GRAD
from ....ops.primitives.views import Region, along, region_shape, whole
from ....ops.window import Window, stacked
from ...implementation import Builder, Claim, Layout
from ...storage_types import FLOAT32, StorageType
from ...view import View
from .. import native
from ..cost_model import CostModel
from ..elementwise import prepare_copy
from ..epilogue import EpilogueForm, split_epilogue
from ..kernel import Kernel, Linker
from ..storage import converted

Prologue = tuple[native.Program, list[native.View]] | None

MIN_RESULTS = 32


class ConvShape(NamedTuple):
    """The sizes of a convolution's forward pass."""

    batch: int
    in_channels: int
    out_channels: int
    window: Window
    groups: int

    @classmethod
    def of(cls, node: Node) -> ConvShape:
        first, second = node.inputs[:2]
        x, y = {CONV: (first, node.output), CONV_INPUT_GRAD: (node.output, first)}.get(node.op, (first, second))
        return cls(x.shape[0], x.shape[1], y.shape[1], node.attrs["window"], node.attrs["groups"])

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(self.window.output)

    @property
    def is_gemm(self) -> bool:
        return self.window.is_pointwise and self.groups == 1

    @property
    def elements(self) -> int:
        """Of both images."""
        return self.batch * math.prod(self.window.input) * self.in_channels + self.pixels * self.out_channels

    @property
    def weights(self) -> int:
        return self.out_channels * self.in_channels // self.groups * self.window.taps


class WeightSlice(NamedTuple):
    """The weights that one forward convolution takes from a node's."""

    groups: int
    rows: range
    columns: range
    transposed: bool = False

    def of(self, weight: View) -> View:
        """As (group, output channel, input channel, row, column), which the view may be already."""
        filters, grouped = weight.shape[0] // self.groups, weight
        if len(weight.shape) == 4:
            strides = (filters * weight.strides[0], *weight.strides)
            grouped = weight._replace(shape=(self.groups, filters, *weight.shape[1:]), strides=strides)
        taken = grouped.sliced([*map(range, grouped.shape[:3]), self.rows, self.columns])
        return taken.permuted((0, 2, 1, 3, 4)) if self.transposed else taken


def without_axis(view: View, axis: int) -> View:
    """Drops an axis of size 1."""
    return view.permuted([other for other in range(len(view.shape)) if other != axis])


@dataclass(frozen=True)
class Algorithm(ABC):
    """A forward convolution with its own packed form of the weights. It is part of a kernel's record."""

    takes_groups: ClassVar[bool] = True  # if not, each group is a step of its own
    takes_bf16: ClassVar[bool] = False  # images
    mixes_types: ClassVar[bool] = True  # if not, the images have one type
    adds_in_place: ClassVar[bool] = False  # whether it reads a residual only before it first writes the output
    packed_type: ClassVar[StorageType] = FLOAT32

    @property
    def input_layout(self) -> Layout:
        return Layout.IMAGE

    @abstractmethod
    def packed_size(self, target: native.Target, shape: Sequence[int]) -> int:
        """Elements that weights of a WeightSlice's `shape` take."""

    @abstractmethod
    def pack(self, linker: Linker, weights: View, packed: View) -> native.Step: ...

    @abstractmethod
    def convolve(
        self, linker: Linker, conv: native.ConvDescriptor, packed: View | None, epilogue: native.Epilogue
    ) -> native.Step: ...

    def packing(self) -> Algorithm:
        """This less whatever does not affect the packed weights, so that plans for other sizes can share them."""
        return self

    def add_packing(self, builder: Builder, target: native.Target, weight_slice: WeightSlice, weight: View) -> View:
        packed = builder.scratch((self.packed_size(target, weight_slice.of(weight).shape),), self.packed_type)
        kernel = Kernel(_prepare_packing, (self.packing(), weight_slice))
        builder.add(kernel, [converted(builder, weight)], [packed], "pack")
        return packed


@dataclass(frozen=True)
class GemmAlgorithm(Algorithm):
    """One whose 1x1 convolutions can compute their input as they read it."""

    prologue_pixels: ClassVar[int] = 96  # the least for each thread, since tasks then split only the pixels

    @abstractmethod
    def convolve(
        self,
        linker: Linker,
        conv: native.ConvDescriptor,
        packed: View | None,
        epilogue: native.Epilogue,
        prologue: Prologue = None,
    ) -> native.Step: ...


def _prepare_packing(
    linker: Linker, algorithm: Algorithm, weight_slice: WeightSlice, weight: View, packed: View
) -> native.Step:
    return algorithm.pack(linker, weight_slice.of(weight), packed)


def _prepare_convolution(
    linker: Linker, algorithm: Algorithm, window: Window, groups: int, form: EpilogueForm, x: View, *views: View
) -> native.Step:
    """The views after x are the packed weights, unless the window has no taps; the epilogue's; and the output."""
    *operands, y = views
    packed = operands.pop(0) if window.taps else None
    conv = linker.conv_descriptor(x, y, window, groups)
    return algorithm.convolve(linker, conv, packed, form.link(linker, operands, window.output))


def convolution_kernel(algorithm: Algorithm, window: Window, groups: int, form: EpilogueForm) -> Kernel:
    residual = 1 + bool(window.taps) + form.has_bias
    overwritable = range(residual, residual + (form.has_residual and algorithm.adds_in_place))
    return Kernel(_prepare_convolution, (algorithm, window, groups, form), overwritable)


class Phase(NamedTuple):
    """A forward convolution that computes some positions of a node's output, from some taps of its kernel."""

    window: Window
    positions: Region
    taps: Region

    def part_of(self, image: View, sizes: Shape) -> View:
        if self.positions == whole(sizes):
            return image
        return image.unstacked(sizes).sliced((*whole(image.shape[:2]), *self.positions))

    def weights(self, builder: Builder, node: Node, weight: View) -> tuple[WeightSlice, View]:
        """A slice, and what to take it from: a copy of its taps, if the rows of a volume's lie unevenly."""
        kernel, groups, transposed = node.attrs["window"].kernel, node.attrs["groups"], node.op is not CONV
        if len(kernel) == 2:
            return WeightSlice(groups, self.taps[0], self.taps[1], transposed), weight
        taken = weight.unstacked(kernel).sliced((*whole(weight.shape[:2]), *self.taps))
        shape = (*weight.shape[:2], *stacked(self.window.kernel))
        if (rows := taken.reshaped(shape)) is None:
            rows = builder.scratch(shape, weight.type)
            builder.add(Kernel(prepare_copy), [taken], [rows.unstacked(self.window.kernel)], "pack")
        return WeightSlice(groups, range(shape[2]), range(shape[3]), transposed), rows


def phases(node: Node) -> Iterator[Phase]:
    window: Window = node.attrs["window"]
    if node.op is CONV:
        yield Phase(window, whole(window.output), whole(window.kernel))
        return
    for axes in _combinations(window, 0):
        positions, taps, dilation, pads = zip(*axes, strict=True)
        part = Window(window.output, region_shape(positions), region_shape(taps), dilation=dilation, pad_begin=pads)
        yield Phase(part, positions, taps)


def _combinations(window: Window, first: int) -> Iterator[tuple[_AxisPhase, ...]]:
    """Of the axes from `first` on. If some of their pixels get no tap, a phase without taps first covers them all.

    A volume's are found plane by plane, so that the phases in one plane can be interleaved.
    """
    axes = range(first, len(window.kernel))
    own = axes[:1] if len(axes) > 2 else axes
    found = list(itertools.product(*(_axis_phases(window, axis) for axis in own)))
    if len(found) < math.prod(min(window.stride[axis], window.input[axis]) for axis in own):
        yield tuple(_AxisPhase(range(window.input[axis]), range(0), 1, 0) for axis in axes)
    for outer in found:
        yield from (outer + inner for inner in (_combinations(window, first + 1) if own != axes else [()]))


class _AxisPhase(NamedTuple):
    positions: range
    taps: range
    dilation: int
    pad: int


def _axis_phases(window: Window, axis: int) -> Iterator[_AxisPhase]:
    """Tap k carries output (position + pad - k * dilation) / stride to an input position, where that is whole."""
    size, stride, dilation, pad = window.input[axis], window.stride[axis], window.dilation[axis], window.pad_begin[axis]
    common = math.gcd(stride, dilation)
    period = stride // common  # taps this far apart reach the same positions
    for last in range(window.kernel[axis])[-period:]:
        skipped, first = divmod(last * dilation - pad, stride)
        if first < size:
            yield _AxisPhase(range(first, size, stride), range(last, -1, -period), dilation // common, skipped)


def _group_slices(view: View, axis: int, count: int) -> list[View]:
    """`count` equal parts along an axis."""
    if count == 1:
        return [view]
    size = view.shape[axis] // count
    return [view.sliced(along(view.shape, axis, range(i * size, (i + 1) * size))) for i in range(count)]


def _is_worth_interleaving(costs: CostModel, shape: ConvShape) -> bool:
    """Each band of rows reads all the weights, so they must stay in cache; and each thread needs rows of its own."""
    return (
        4 * shape.weights <= costs.cache_bytes // 4 and shape.batch * stacked(shape.window.output)[0] >= costs.threads
    )


def _prepare_interleaved(
    linker: Linker, algorithm: Algorithm, parts: Sequence[Phase], groups: int, form: EpilogueForm, x: View, *views: View
) -> native.Step:
    """The views after x are the packed weights of the phases that have taps; the epilogue's; and the output."""
    *operands, y = views
    packed = [[operands.pop(0)] if part.window.taps else [] for part in parts]
    bias, residual = ([operands.pop(0)] if present else [] for present in (form.has_bias, form.has_residual))
    steps = []
    for (window, (*_, rows, columns), _), weights in zip(parts, packed, strict=True):
        region = (*whole(y.shape[:-2]), rows, columns)
        own = [*weights, *bias, *(image.sliced(region) for image in (*residual, y))]
        step = _prepare_convolution(linker, algorithm, window, groups, form._replace(program=None), x, *own)
        steps.append((step, rows.start, min(rows.step, y.shape[-2])))
    rest = form._replace(has_bias=False, has_residual=False).link(linker, operands)
    return native.interleave(linker.target, steps, linker.view(y), rest)


def conv_claim(
    name: str, seconds: float, costs: CostModel, algorithm: Algorithm, node: Node, follower: Node | None
) -> Claim:
    """A claim on a CONV or a CONV_INPUT_GRAD, and on the MAP `follower`."""

    def emit(builder: Builder) -> None:
        source, weight_edge, *bias = node.inputs
        epilogue = split_epilogue(node, follower, 1, *bias)
        x, weight = builder.read(source, algorithm.input_layout), builder.read(weight_edge)
        vectors, images, y, alike = epilogue.place(builder, Layout.IMAGE, *([] if algorithm.mixes_types else [x]))
        x, window, groups = alike[0] if alike else x, node.attrs["window"], node.attrs["groups"]
        sizes, splits = window.output if node.op is CONV else window.input, 1 if algorithm.takes_groups else groups

        def packed(part: Phase) -> list[list[View]]:
            """For each split of the groups, if the phase has taps."""
            if not part.window.taps:
                return [[]] * splits
            weight_slice, taps = part.weights(builder, node, weight)
            own, filters = weight_slice._replace(groups=groups // splits), _group_slices(taps, 0, splits)
            return [[algorithm.add_packing(builder, costs.target, own, each)] for each in filters]

        def add_interleaved(parts: Sequence[Phase]) -> None:
            region = (*whole(y.shape[:2]), *parts[0].positions[:-2], *whole(sizes[-2:]))
            *operands, output = (image.unstacked(sizes).sliced(region) for image in (*images, y))
            weights = [view for part in parts for view in packed(part)[0]]
            kernel = Kernel(_prepare_interleaved, (algorithm, parts, groups, epilogue.form))
            builder.add(kernel, [x, *weights, *vectors, *operands], [output])

        def add_alone(part: Phase) -> None:
            kernel = convolution_kernel(algorithm, part.window, groups // splits, epilogue.form)
            biases = (_group_slices(vector, 0, splits) for vector in vectors)
            tensors = (_group_slices(part.part_of(image, sizes), 1, splits) for image in (*images, y))
            operands = zip(packed(part), _group_slices(x, 1, splits), *biases, *tensors, strict=True)
            for weights, inputs, *others, output in operands:
                builder.add(kernel, [inputs, *weights, *others], [output])

        for _, in_planes in itertools.groupby(phases(node), lambda part: part.positions[:-2]):
            parts = tuple(in_planes)
            if len(parts) > 1 and splits == 1 and _is_worth_interleaving(costs, ConvShape.of(node)):
                add_interleaved(parts)
            else:
                for part in parts:
                    add_alone(part)

    return Claim(name, seconds, emit, follower, types=costs.types if algorithm.takes_bf16 else ())


def prepare_weight_grad(
    linker: Linker,
    step: Callable[..., native.Step],
    window: Window,
    groups: int,
    options: tuple[int, ...],
    x: View,
    y: View,
    weight: View,
) -> native.Step:
    return step(linker.target, linker.conv_descriptor(x, y, window, groups), linker.view(weight), *options)


def has_few_results(node: Node) -> bool:
    """A fast algorithm's error is relative to its terms. So few results may all cancel, and miss a norm-wise bound."""
    return math.prod(node.output.shape) < MIN_RESULTS


def has_one_row_step(costs: CostModel, node: Node, weight_bytes: int) -> bool:
    """Whether a direct algorithm's claim suits `with_statistics`. Each band of rows reads all the weights."""
    is_whole = node.op is CONV or (node.op is CONV_INPUT_GRAD and not node.attrs["window"].is_strided)
    return is_whole and weight_bytes * ConvShape.of(node).weights <= costs.cache_bytes // 4


def weight_grad_claim(
    name: str,
    seconds: float,
    costs: CostModel,
    algorithm: Algorithm,
    node: Node,
    step: Callable[..., native.Step],
    *options: int,
) -> Claim:
    """The step takes the layouts, groups and types that the forward `algorithm` does."""

    def emit(builder: Builder) -> None:
        reads = [builder.read(node.inputs[0], algorithm.input_layout), builder.read(node.inputs[1], Layout.IMAGE)]
        if not algorithm.mixes_types and reads[0].type is not reads[1].type:
            reads = [converted(builder, image) for image in reads]
        weight, groups = builder.write(node.output, Layout.DENSE, exact=True), node.attrs["groups"]
        splits = 1 if algorithm.takes_groups else groups
        kernel = Kernel(prepare_weight_grad, (step, node.attrs["window"], groups // splits, options))
        images = (_group_slices(image, 1, splits) for image in reads)
        for x, y, filters in zip(*images, _group_slices(weight, 0, splits), strict=True):
            builder.add(kernel, [x, y], [filters])

    return Claim(name, seconds, emit, types=costs.types if algorithm.takes_bf16 else ())
