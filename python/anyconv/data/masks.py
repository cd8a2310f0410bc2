"""Segmentation masks: reading one, and working out from all of a set's masks which value stands for which class.

A pixel's value is its grey level, its palette index, or its colour as COLOUR + 0xRRGGBB.
"""

from __future__ import annotations

import re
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

_VOID = 255  # among class indices, as in Pascal VOC and Cityscapes
_MOST_CLASSES = 255
_MOST_UNUSED = 32  # indices that no mask has. With more, the values are grey levels that were chosen to be seen.
_FEWEST_SOFT_LEVELS, _DARK, _BRIGHT = 16, 32, 224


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


class Survey(NamedTuple):
    """What one mask holds."""

    path: Path
    size: tuple[int, ...]
    counts: dict[int, int]  # of the pixels with each value
    colours: dict[int, int] | None  # of the palette indices among those

    @classmethod
    def of(cls, path: Path) -> Survey:
        values, palette = _decoded(path)
        if values.dtype == np.uint8:  # which need no sorting
            totals = np.bincount(values.ravel())
            found, counts = totals.nonzero()[0], totals[totals > 0]
        else:
            found, counts = np.unique(values, return_counts=True)
        if len(found) > 256:
            raise ModelError(
                f'The mask "{path}" has {len(found):,} values, and so is no map of classes. Save masks as PNG, with no '
                "antialiasing."
            )
        colours = None if palette is None else {index: int(palette[index]) for index in found.tolist()}
        return cls(path, values.shape, dict(zip(found.tolist(), counts.tolist(), strict=True)), colours)

    def by_colour(self) -> Survey:
        counts: dict[int, int] = {}
        for value, count in self.counts.items():
            shown = value if self.colours is None else self.colours[value]
            counts[shown] = counts.get(shown, 0) + count
        return self._replace(counts=counts, colours=None)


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
    def of(cls, surveys: Sequence[Survey]) -> Coding:
        is_by_colour = not _has_palette_indices(surveys)
        surveys = [each.by_colour() for each in surveys] if is_by_colour else surveys
        totals: dict[int, int] = {}
        for value, count in (item for each in surveys for item in each.counts.items()):
            totals[value] = totals.get(value, 0) + count
        values, below_void = sorted(totals), sorted(totals.keys() - {_VOID})
        if values == [0, 1, 255] and not any({1, 255} <= each.counts.keys() for each in surveys):
            return cls([0, 255], is_by_colour, 1)  # some were saved as 0 and 1, and others as 0 and 255
        if {*values} <= {0, 255} or _has_soft_edges(totals):
            return cls([0, 255], is_by_colour, 128)
        if below_void[-1] < min(len(below_void) + _MOST_UNUSED, _VOID) or (values[-1] <= _VOID and not is_by_colour):
            return cls(range(max(below_void[-1], 1) + 1), is_by_colour)
        if len(values) > _MOST_CLASSES:
            richest = max(surveys, key=lambda each: len(each.counts))
            raise ModelError(
                f'The masks have {len(values):,} values, {len(richest.counts)} of them in "{richest.path}", and there '
                f"may be {_MOST_CLASSES} classes. Save masks as PNG, with no antialiasing."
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


def _has_palette_indices(surveys: Sequence[Survey]) -> bool:
    """Whether an index means the same in all. A PNG optimizer gives each file a palette of its own, or none."""
    pairs = {pair for each in surveys for pair in (each.colours or {}).items()}
    indices, colours = {index for index, _ in pairs}, {colour for _, colour in pairs}
    others = {value for each in surveys if each.colours is None for value in each.counts}
    is_grey = max(colours, default=0) < COLOUR  # then it reads as a grey mask does
    return len(indices) == len(pairs) and not is_grey and max(others, default=0) < COLOUR


def _has_soft_edges(totals: dict[int, int]) -> bool:
    """Whether the masks are black and white, but for antialiasing or JPEG's ringing."""
    bright = sum(count for value, count in totals.items() if value >= _BRIGHT)
    between = sum(count for value, count in totals.items() if _DARK <= value < _BRIGHT)
    has_greys = any(_BRIGHT <= value < 255 for value in totals)
    return max(totals) <= 255 and len(totals) > _FEWEST_SOFT_LEVELS and has_greys and between < bright
