"""The calibration samples: checked, and at most a fixed number of them, so that memory and time are bounded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..graph import Array
from ..graph.arrays import numbers
from ..layers.base.ports import Signature
from ..training.batches import is_list_of_arrays, is_map_style, several
from .probe import Sample

MOST_SAMPLES = 128
_CHECKED_ROWS = 16  # at a time, since an array may be mapped from a file larger than the memory
_OUTLIER_SHARE, _OUTLIER_RATIO = 0.1, 32  # which leaves the other samples three bits of eight
_FORMS = "It is an array (a tuple of them for several inputs), an ac.data set, or an iterable of batches, x or (x, y)."


def chosen(count: int) -> list[int]:
    """The indices of the samples that are used, always the same."""
    return sorted(np.random.default_rng(0).choice(count, min(count, MOST_SAMPLES), replace=False).tolist())


def read_samples(calibration: Any, signature: Signature) -> list[Sample]:
    """Single samples, in a random order that is always the same. A stream is read once, by reservoir sampling."""
    random, count = np.random.default_rng(0), 0
    kept: list[Sample] = []
    for batch in _batches(calibration):
        arrays, is_stream = _checked(batch, signature, count), batch is not calibration
        for row in range(len(arrays[0])):
            count += 1
            place = len(kept) if len(kept) < MOST_SAMPLES else random.integers(count)
            if place < MOST_SAMPLES:  # a stream may reuse its buffer, and a view would keep all of a batch
                keep = np.array if is_stream else np.asarray
                kept[place : place + 1] = [tuple(keep(x[row : row + 1]) for x in arrays)]
    if not kept:
        raise ShapeError("There are no samples in the calibration data. About a hundred typical inputs are enough.")
    return [kept[index] for index in random.permutation(len(kept))]


def require_variety(samples: list[Sample]) -> None:
    """Ranges from a placeholder, such as zeros, would ruin the model, and the report on it would not tell."""
    if all((x == first.flat[0]).all() for sample in samples for x, first in zip(sample, samples[0], strict=True)):
        raise ShapeError("The calibration data has one value throughout, so it shows no ranges. Give typical inputs.")


def require_one_scale(samples: list[Sample]) -> None:
    """A few samples that were never normalized would set all ranges, and outweigh the others in the report."""
    for arrays in zip(*samples, strict=True):
        peaks = sorted((float(np.abs(x).max()) for x in arrays if x.dtype.kind == "f"), reverse=True)
        for count in range(1, min(math.ceil(len(peaks) * _OUTLIER_SHARE), len(peaks) // 2 - 1) + 1):
            if 0 < _OUTLIER_RATIO * peaks[count] < peaks[count - 1]:
                raise ShapeError(
                    f"The calibration data has values up to {peaks[0]:.3g} in {count} of {len(peaks)} samples, and up "
                    f"to {peaks[count]:.3g} in the others. int8 cannot serve both. Prepare all samples alike, or leave "
                    "those out."
                )


def in_batches(samples: list[Sample], signature: Signature) -> list[Sample]:
    """For a file that declares a fixed batch. The first samples fill up the last batch."""
    size = max((port.shape[0] for port in signature.ports if port.shape and isinstance(port.shape[0], int)), default=1)
    if size <= 1:
        return samples
    if len({tuple(x.shape for x in sample) for sample in samples}) > 1:
        raise ShapeError(f"{signature.owner} takes batches of {size}, so the calibration samples must have one shape.")
    batches = ([samples[(start + i) % len(samples)] for i in range(size)] for start in range(0, len(samples), size))
    return [tuple(map(np.concatenate, zip(*batch, strict=True))) for batch in batches]


def _batches(calibration: Any) -> Iterator[Any]:
    if not isinstance(calibration, tuple) and is_map_style(calibration):
        for index in chosen(len(calibration)):
            sample = calibration[index]
            x = sample[0] if isinstance(sample, tuple | list) else sample
            yield tuple(numbers(each, "The calibration data")[None] for each in several(x))
    elif isinstance(calibration, tuple | Mapping) or any(
        hasattr(calibration, it) for it in ("__array__", "__dlpack__")
    ):
        yield calibration
    elif isinstance(calibration, Iterable) and not isinstance(calibration, str | bytes):
        for batch in calibration:
            is_labelled = isinstance(batch, tuple | list) and len(batch) in (1, 2)
            x = batch[0] if is_labelled else batch
            yield tuple(x) if is_list_of_arrays(x) else x
    else:
        found = "None" if calibration is None else type(calibration).__name__
        raise ShapeError(f"Quantization needs calibration data, got {found}. {_FORMS}")


def _checked(batch: Any, signature: Signature, first: int) -> list[Array]:
    arrays = [numbers(x, "The calibration data") for x in signature.ordered(several(batch))]
    if not arrays or any(not x.ndim or len(x) != len(arrays[0]) for x in arrays):
        shapes = ", ".join(str(x.shape) for x in arrays) or "no array"
        raise ShapeError(f"The calibration data needs as many samples on each first axis, got {shapes}. {_FORMS}")
    if len(arrays) > len(signature.ports) and not signature.takes_more:
        raise ShapeError(
            f"{signature.owner} takes the inputs {list(signature.names())}, and the calibration data has {len(arrays)} "
            "arrays. It needs no labels."
        )
    for x in arrays:
        if len(x) and not x.size:
            raise ShapeError(f"The calibration samples are empty: their shape is {x.shape}.")
        for start in range(0, len(x), _CHECKED_ROWS):
            if not (is_finite := np.isfinite(x[start : start + _CHECKED_ROWS])).all():
                index = first + start + int(np.argwhere(~is_finite)[0, 0])
                raise ShapeError(f"Sample {index} of the calibration data has a NaN or an infinity.")
    return arrays
