"""Segmentation masks: reading one, and working out from all of a set's masks which value stands for which class.

A pixel's value is its grey level, its palette index, or its colour as COLOUR + 0xRRGGBB.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError, some
from ..graph import Array
from .images import opened, upright

LABEL = np.dtype(np.int16)
IGNORED = -100  # the losses' default `ignore_index`
COLOUR = 1 << 24

_CURE = "Save masks as PNG, with no antialiasing."
_VOID = 255  # among class indices, as in Pascal VOC and Cityscapes
_MOST_CLASSES = 255
_MOST_UNUSED = 32  # indices that no mask has. With more, the values are grey levels that were chosen to be seen.
_FEWEST_SOFT_LEVELS, _DARK, _BRIGHT = 16, 32, 224
_THIN = 0.9  # the share of a value's pixels that lie on edges, from which on it fills no regions
_STRAY = 1e-3  # the most pixels that are strays, for each white one


def resized(mask: Array, size: tuple[int, ...]) -> Array:
    """Each pixel takes the label under its centre, so the mask stays aligned with its resampled image."""
    for axis, (side, length) in enumerate(zip(mask.shape, size, strict=True)):
        if side != length:
            mask = mask.take((2 * np.arange(length) + 1) * side // (2 * length), axis)
    return mask


def _colour_values(rgb: Array) -> Array:
    red, green, blue = np.moveaxis(rgb.astype(np.int32), -1, 0)
    return np.asarray(np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue))


def _decoded(path: Path) -> tuple[Array, Array | None]:
    """The values as stored, with no colour management; and for palette indices, the value of each as a colour."""
    with opened(path, "mask") as (image, _):
        image = upright(image)
        if image.mode == "P":
            palette = np.array([*image.getpalette(), *[0] * 768][:768])
            return np.asarray(image), _colour_values(palette.reshape(256, 3))
        if image.mode in ("1", "L"):
            return np.asarray(image.convert("L")), None
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image)
            if not np.array_equal(values, values.astype(np.uint16)):
                raise ModelError("its values are not whole numbers from 0 to 65535")
            return values.astype(np.uint16), None
        rgba = np.asarray(image.convert("RGBA"))
        colours, alpha = _colour_values(rgba[..., :3]), rgba[..., 3]
        is_stencil = alpha.min() < 255 and colours.min() == colours.max()
        return alpha if is_stencil else np.where(alpha > 0, colours, 0), None


def _counted(values: Array) -> Counter[int]:
    if values.dtype == np.uint8:  # which need no sorting
        totals = np.bincount(values.ravel())
        found, counts = totals.nonzero()[0], totals[totals > 0]
    else:
        found, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))


def _is_edge(values: Array) -> Array:
    """Whether one of a pixel's four neighbours has another value."""
    found = np.zeros(values.shape, bool)
    for marks, lines in (found, values), (found.T, values.T):
        differs = lines[1:] != lines[:-1]
        marks[1:] |= differs
        marks[:-1] |= differs
    return found


class Survey(NamedTuple):
    """What one mask holds."""

    path: Path
    size: tuple[int, ...]
    counts: Counter[int]  # of the pixels with each value
    edges: Counter[int]  # of those among them that lie on an edge
    colours: dict[int, int] | None  # of the palette indices among those

    @classmethod
    def of(cls, path: Path) -> Survey:
        values, palette = _decoded(path)
        counts = _counted(values)
        if len(counts) > 256:
            raise ModelError(f'The mask "{path}" has {len(counts):,} values, and so is no map of classes. {_CURE}')
        colours = None if palette is None else {index: int(palette[index]) for index in counts}
        return cls(path, values.shape, counts, _counted(values[_is_edge(values)]), colours)

    @property
    def has_regions(self) -> bool:
        """As a photo and noise have not."""
        return 2 * self.edges.total() < self.counts.total()

    def by_colour(self) -> Survey:
        counts, edges = Counter[int](), Counter[int]()
        for value in self.counts:
            shown = value if self.colours is None else self.colours[value]
            counts[shown] += self.counts[value]
            edges[shown] += self.edges[value]
        return self._replace(counts=counts, edges=edges, colours=None)


def name_of(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def values_named(names: Iterable[str]) -> list[int] | None:
    """The inverse of `name_of`, if all are such names."""
    found = [re.fullmatch(r"#([0-9a-f]{6})|([0-9]{1,5})", name) for name in names]
    values = [int(each[2]) if each[2] else COLOUR + int(each[1], 16) for each in found if each]
    return values if len(values) == len(found) else None


class Coding(NamedTuple):
    """How a set's masks stand for labels."""

    values: Sequence[int]  # for each class
    is_by_colour: bool = False  # whether palette masks are read as they look, and not by index
    threshold: int | None = None  # of two classes: the least value of the second

    @classmethod
    def of(cls, surveys: Sequence[Survey], has_names: bool) -> Coding:
        """Masks for whose classes the user `has_names` are taken at their word."""
        is_by_colour = not _has_palette_indices(surveys)
        surveys = [each.by_colour() for each in surveys] if is_by_colour else surveys
        totals, edges = Counter[int](), Counter[int]()
        for each in surveys:
            totals.update(each.counts)
            edges.update(each.edges)
        values, below_void = sorted(totals), sorted(totals.keys() - {_VOID})
        has_regions = any(each.has_regions for each in surveys)
        thin = {value for value in totals.keys() - {0, 255} if has_regions and edges[value] >= _THIN * totals[value]}
        if values == [0, 1, 255] and not any({1, 255} <= each.counts.keys() for each in surveys):
            return cls([0, 255], is_by_colour, 1)  # some were saved as 0 and 1, and others as 0 and 255
        if {*values} <= {0, 255} or _has_soft_edges(totals, edges, thin):
            return cls([0, 255], is_by_colour, 128)
        richest = max(surveys, key=lambda each: len(each.counts))
        if len(richest.counts) > 2 and _is_jpeg(richest.path):
            raise ModelError(f'The mask "{richest.path}" is a JPEG, which keeps only black and white apart. {_CURE}')
        if thin and not has_names and _may_be_noise(totals, thin):
            worst = max(surveys, key=lambda each: len(thin & each.counts.keys()))
            raise ModelError(
                f'The mask "{worst.path}" has the values {some([*map(name_of, sorted(thin & worst.counts.keys()))])} '
                f"only on edges or in stray pixels, so they may be no classes. {_CURE}"
            )
        if below_void[-1] < min(len(below_void) + _MOST_UNUSED, _VOID) or (values[-1] <= _VOID and not is_by_colour):
            return cls(range(max(below_void[-1], 1) + 1), is_by_colour)
        if len(values) > _MOST_CLASSES:
            raise ModelError(
                f'The masks have {len(values):,} values, {len(richest.counts)} of them in "{richest.path}", and there '
                f"may be {_MOST_CLASSES} classes. {_CURE}"
            )
        return cls(values, is_by_colour)

    def following(self, values: Sequence[int], surveys: Sequence[Survey], owner: str) -> Coding:
        """For masks that are to have the labels of another set, or of a model, whose classes have these values."""
        is_binary = self.threshold is not None or list(self.values) == [0, 1]
        if is_binary and list(values) in ([0, 1], [0, 255]):
            return self
        unknown: list[tuple[Path, list[int]]] = []
        for is_by_colour in (self.is_by_colour, not self.is_by_colour):
            seen = (each.by_colour() if is_by_colour else each for each in surveys)
            strays = ((each.path, sorted(each.counts.keys() - {*values, _VOID})) for each in seen)
            if (first := next((stray for stray in strays if stray[1]), None)) is None:
                return Coding(values, is_by_colour)
            unknown.append(first)
        path, strangers = unknown[0]
        raise ModelError(
            f'The mask "{path}" has the values {some([*map(name_of, strangers)])}, which {owner} lacks: it has '
            f"{some([*map(name_of, values)])}."
        )

    def read(self, path: Path) -> Array:
        """A label for each pixel."""
        values, palette = _decoded(path)
        if values.dtype != np.uint8:
            return self._labels(values)
        table = self._labels(palette if palette is not None and self.is_by_colour else np.arange(256))
        return table.take(values)

    def _labels(self, values: Any) -> Array:
        if self.threshold is not None:
            return np.asarray(values >= self.threshold, LABEL)
        known = np.array(self.values)
        order = known.argsort()
        places = order[np.searchsorted(known, values, sorter=order).clip(max=len(known) - 1)]
        return np.where(known[places] == values, places, IGNORED).astype(LABEL)


def _is_jpeg(path: Path) -> bool:
    with opened(path, "mask") as (image, _):
        return bool(image.format == "JPEG")


def _has_palette_indices(surveys: Sequence[Survey]) -> bool:
    """Whether an index means the same in all. A PNG optimizer gives each file a palette of its own, or none."""
    pairs = {pair for each in surveys for pair in (each.colours or {}).items()}
    indices, colours = {index for index, _ in pairs}, {colour for _, colour in pairs}
    others = {value for each in surveys if each.colours is None for value in each.counts}
    is_grey = max(colours, default=0) < COLOUR  # then it reads as a grey mask does
    return len(indices) == len(pairs) and not is_grey and max(others, default=0) < COLOUR


def _has_soft_edges(totals: Counter[int], edges: Counter[int], thin: set[int]) -> bool:
    """Whether the masks are black and white, but for antialiasing or JPEG's ringing."""
    bright = sum(count for value, count in totals.items() if value >= _BRIGHT)
    flat_grey = sum(count for value, count in (totals - edges).items() if _DARK <= value < _BRIGHT)
    has_greys = any(_BRIGHT <= value < 255 for value in totals)
    is_soft = totals.keys() <= {0, 255, *thin} or (len(totals) > _FEWEST_SOFT_LEVELS and 10 * flat_grey < bright)
    return max(totals) <= 255 and has_greys and is_soft


def _may_be_noise(totals: Counter[int], thin: set[int]) -> bool:
    """Whether the `thin` values look like blurred edges, or like flaws in black and white. Lines may be classes."""
    if len(thin) > max(_FEWEST_SOFT_LEVELS, len(totals) // 2):
        return True
    are_strays = sum(totals[value] for value in thin) < _STRAY * totals[255]
    return totals.keys() <= {0, 255, *thin} and (are_strays or sum(_DARK <= value < 255 for value in thin) > 1)
