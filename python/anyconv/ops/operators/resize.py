"""Resize. All that it decides follows from shapes and constants, and goes into one table for each axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from ...graph import FLOAT, INT, Array, Constant, Edge, as_edge, operator, shape_error, subject
from ...graph.limits import MAX_EXTENT, MAX_RESIZED, require_constant, require_nodes, require_shape, require_table
from ..primitives import views
from ..primitives.indexing import GATHER, resized
from ..primitives.resampling import resample, table
from ..primitives.scalar import CAST, FLOOR, MAXIMUM, MINIMUM, WHERE, number
from .casts import converted
from .checks import distinct_axes, integers, values


@dataclass(frozen=True)
class _Axis:
    """Coordinates take a single division of whole numbers, so that ties come out as in exact arithmetic."""

    size: int
    count: int  # of outputs
    scale: Fraction
    start: float
    end: float

    def unscaled(self, positions: Array) -> Array:
        return positions * float(self.scale.denominator) / float(self.scale.numerator)

    def half_pixel(self, positions: Array) -> Array:
        return self.unscaled(positions + 0.5) - 0.5

    def symmetric(self, positions: Array) -> Array:
        return self.unscaled(positions + 0.5 - self.count / 2) + self.size / 2 - 0.5

    def corners(self, positions: Array) -> Array:
        return positions * (self.size - 1.0) / max(self.count - 1.0, 1.0)

    def cropped(self, positions: Array) -> Array:
        along = self.corners(positions) if self.count > 1 else positions + (self.size - 1) / 2
        return self.start * (self.size - 1) + along * (self.end - self.start)


_COORDINATES: dict[str, Callable[[_Axis, Array], Array]] = {
    "half_pixel": _Axis.half_pixel,
    "half_pixel_symmetric": _Axis.symmetric,
    "pytorch_half_pixel": lambda axis, positions: axis.half_pixel(positions) * (axis.count > 1),
    "align_corners": _Axis.corners,
    "asymmetric": _Axis.unscaled,
    "tf_half_pixel_for_nn": lambda axis, positions: axis.unscaled(positions + 0.5),
    "tf_crop_and_resize": _Axis.cropped,
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_BLOCK = 2**20  # positions. A longer axis is resampled in blocks, since a table counts in float32
_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


def _as_fraction(scale: float) -> Fraction:
    """The plain fraction that a float32 stands for, such as 1/3 or 7/10; else its exact value."""
    plain = Fraction(scale).limit_denominator(2**12)
    return plain if np.float32(float(plain)) == np.float32(scale) else Fraction(scale)


def _targets(shape: Sequence[int], scales: Edge | None, sizes: Edge | None, policy: str) -> list[tuple[int, Fraction]]:
    """The size and the scale for each of the axes that have this shape."""
    given = [edge for edge in (scales, sizes) if edge is not None and edge.shape != (0,)]
    if len(given) != 1 or given[0].shape != (len(shape),):
        raise shape_error(f"needs either scales or sizes, one for each of {len(shape)} axes.")
    if given[0] is scales:
        factors = values(given[0], "scales").astype(FLOAT)
        if not ((factors > 0) & (factors <= MAX_EXTENT)).all():
            raise shape_error(f"needs scales above 0 and up to {MAX_EXTENT}, got {factors.tolist()}.")
        counts = np.floor(np.array(shape, FLOAT) * factors)
        pairs = zip(shape, counts.tolist(), factors.tolist(), strict=True)
        return [(size if factor == 1 else int(count), _as_fraction(factor)) for size, count, factor in pairs]
    asked = integers(given[0], "sizes")
    if any(count < 0 or (count and not size) for size, count in zip(shape, asked, strict=True)):
        raise shape_error(f"cannot resize axes of {tuple(shape)} to {tuple(asked)}.")
    ratios = [Fraction(count, size) if size else Fraction(1) for size, count in zip(shape, asked, strict=True)]
    if (extreme := _POLICIES[policy]) is None:
        return list(zip(asked, ratios, strict=True))
    return [(math.floor(extreme(ratios) * size + Fraction(1, 2)), extreme(ratios)) for size in shape]


def _taps(at: Array, radius: int, shrink: float, cubic_a: float) -> tuple[Array, Array]:
    """The positions around each coordinate, and their weights under a filter that is widened by 1 / `shrink`."""
    reach = math.ceil(radius / shrink)
    require_table(subject(), 2 * reach * len(at))
    positions = np.floor(at)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = np.abs(positions - at[:, None]) * shrink
    if radius == 1:
        return positions, np.maximum(1 - distance, 0)
    near = (distance - 1) * ((cubic_a + 2) * distance**2 - distance - 1)
    far = cubic_a * (distance - 1) * (distance - 2) ** 2
    return positions, np.where(distance <= 1, near, far * (distance < 2))


@operator("Resize")
def resize(
    x: Edge,
    roi: Edge | None = None,
    scales: Edge | None = None,
    sizes: Edge | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Edge:
    for name, value, known in (
        ("mode", mode, _RADII),
        ("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES),
        ("nearest_mode", nearest_mode, _ROUNDINGS),
        ("keep_aspect_ratio_policy", keep_aspect_ratio_policy, _POLICIES),
    ):
        if value not in known:
            raise shape_error(f'has an unknown {name}, "{value}".')
    chosen = distinct_axes(range(x.ndim) if axes is None else axes, x.ndim)
    found = _targets([x.shape[index] for index in chosen], scales, sizes, keep_aspect_ratio_policy)
    targets = dict(zip(chosen, found, strict=True))
    shape = tuple(targets[index][0] if index in targets else size for index, size in enumerate(x.shape))
    if any(count > MAX_RESIZED for size, count in zip(x.shape, shape, strict=True) if size != count):
        raise shape_error(f"cannot resize shape {x.shape} to {shape}: an axis may have at most {MAX_RESIZED} elements.")
    require_shape(subject(), shape)
    if 0 in shape:
        return Constant(np.zeros(shape, x.dtype))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = _region(roi, len(chosen)) if crops else [(0.0, 1.0)] * len(chosen)

    def sources(axis: _Axis, outputs: range) -> tuple[Array, Array]:
        """The positions that each of these outputs draws on, and their weights."""
        at = coordinates(axis, np.arange(outputs.start, outputs.stop, dtype=float))
        at = at.clip(0, axis.size - 1) if crops else at
        if mode == "nearest":
            positions, weights = _ROUNDINGS[nearest_mode](at)[:, None], np.ones(1)
        else:
            positions, weights = _taps(at, _RADII[mode], min(float(axis.scale), 1) if antialias else 1, cubic_coeff_a)
            weights = weights * ((positions >= 0) & (positions < axis.size)) if exclude_outside else weights
            totals = weights.sum(1, keepdims=True)
            weights = weights / np.where(totals, totals, 1)
        return positions.clip(0, axis.size - 1).astype(np.int64), weights

    is_moved = mode == "nearest" and x.dtype != FLOAT  # so that integers keep all their bits
    coordinates = _COORDINATES[coordinate_transformation_mode]
    y, tables, inside = x, {}, np.ones((), bool)
    for index, bound in zip(chosen, bounds, strict=True):
        axis = _Axis(x.shape[index], *targets[index], *bound)
        if axis.scale == 1 and bound == (0, 1):
            continue
        require_constant(subject(), 2 * axis.count, INT)  # about the size of its tables
        y = y if is_moved else converted(y, FLOAT)
        along = resized((1,) * x.ndim, index, axis.count)
        if crops:
            require_constant(subject(), inside.size * axis.count, inside.dtype)
            at = coordinates(axis, np.arange(axis.count, dtype=float))
            inside = inside & ((at >= 0) & (at <= axis.size - 1)).reshape(along)
        if is_moved:
            y = GATHER(y, as_edge(sources(axis, range(axis.count))[0].reshape(along)), axis=index)
        elif max(axis.size, axis.count) > _BLOCK:
            y = _in_blocks(y, index, axis, partial(sources, axis))
        else:
            tables[index] = table(np.arange(axis.count)[:, None], *sources(axis, range(axis.count)), axis.count)
    y = resample(y, tables)
    y = y if y.dtype == x.dtype else _rounded_like(y, x)
    return y if inside.all() else WHERE(as_edge(inside), y, as_edge(extrapolation_value, x.dtype))


def _in_blocks(x: Edge, index: int, axis: _Axis, sources: Callable[[range], tuple[Array, Array]]) -> Edge:
    """Each block of outputs draws on its own slice of the input."""
    length = max(1, min(_BLOCK, _BLOCK * axis.count // axis.size))
    require_nodes(subject(), axis.count // length)
    blocks = []
    for start in range(0, axis.count, length):
        inputs, weights = sources(range(axis.count)[start : start + length])
        read = range(inputs.min(), inputs.max() + 1)
        rows = table(np.arange(len(inputs))[:, None], inputs - read.start, weights, len(inputs))
        blocks.append(resample(views.take(x, views.along(x.shape, index, read)), {index: rows}))
    return views.concat(blocks, index)


def _region(roi: Edge | None, count: int) -> list[tuple[float, float]]:
    bounds = np.zeros(0) if roi is None else values(roi, "roi")
    if bounds.shape != (2 * count,) or not np.isfinite(bounds).all():
        raise shape_error(f"needs a start and an end for each of {count} axes as its roi, got {bounds}.")
    return list(zip(bounds[:count].tolist(), bounds[count:].tolist(), strict=True))


def _rounded_like(y: Edge, x: Edge) -> Edge:
    low, high = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else (0, 1)
    return CAST(MINIMUM(MAXIMUM(FLOOR(y + 0.5), number(low)), number(high)), to=x.dtype)
