"""Loop nests over strided tensors, and when they can be vectorized."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ... import View
from ...view import collapse


class Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each operand

    def in_vectors(self, width: int) -> Loop:
        return Loop(self.size // width, tuple(width * stride for stride in self.strides))


def nest(views: Sequence[View], axes: Sequence[int], least: int = 1) -> list[Loop]:
    """The fewest loops over `axes` of views of one shape, innermost first, padded to `least` with idle ones."""
    loops = [Loop(*loop) for loop in reversed(collapse(views[0].shape, [view.strides for view in views], axes))]
    return loops + [Loop(1, (0,) * len(views))] * (least - len(loops))


def moves_vectors(views: Sequence[View], inner: Loop, others: Sequence[Loop], width: int) -> bool:
    """Whether every operand is either constant along `inner`, or contiguous in aligned vectors."""
    return inner.size % width == 0 and all(
        stride == 0
        or (stride == 1 and all(n % width == 0 for n in (view.offset, *(loop.strides[i] for loop in others))))
        for i, (view, stride) in enumerate(zip(views, inner.strides, strict=True))
    )


def vector_width(*numbers: int, widest: int = 4) -> int:
    """The widest of 8, 4 and 1 that these offsets, strides and lengths all allow."""
    return next(width for width in (8, 4, 1) if width <= widest and all(number % width == 0 for number in numbers))


def image_width(*images: View, widest: int = 4) -> int:
    """The vector width along the channels of channels-last images."""
    return vector_width(
        *(n for image in images for n in (image.offset, image.shape[1], image.pixel_stride)), widest=widest
    )
