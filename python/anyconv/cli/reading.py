"""The inputs that a command names: listing them, loading images in batches, and skipping those that cannot be read."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..data.dataset import Dataset
from ..data.folder import find_images
from ..errors import ModelError
from ..graph import Array
from ..layers.base.ports import Port
from . import arrays
from .command import note
from .opening import is_channels_last

Handler = Callable[[ModelError], object]

_MOST_OF_14_BITS = 64  # of 255, in a 16-bit file
_IMAGE_OPTIONS = ("size", "scale", "mean", "std", "bgr", "labels")


def are_arrays(options: Namespace) -> bool:
    """Whether the inputs are NumPy files, and not images."""
    for path in options.inputs:
        if not path.exists():
            raise ModelError(f'There is no file or folder "{path}".')
    kinds = {path.suffix.lower() in arrays.SUFFIXES and not path.is_dir() for path in options.inputs}
    if len(kinds) > 1:
        raise ModelError("The inputs are either all images and folders, or all .npy and .npz files.")
    for name in _IMAGE_OPTIONS if kinds == {True} else ():
        if vars(options)[name]:
            raise ModelError(f"--{name} is for images. Arrays go into the model as they are.")
    return kinds == {True}


def listed_images(inputs: Sequence[Path]) -> list[Path]:
    paths = []
    for path in inputs:
        found = find_images(path) if path.is_dir() else [path]
        if not found:
            raise ModelError(f'The folder "{path}" has no images.')
        paths += found
    return paths


def _rounded(image: Array, path: Path) -> Array:
    """For an integer input. A deep image may lose the levels that the type lacks, but not those it has room for."""
    rounded = image.round()
    if np.abs(rounded).max() <= _MOST_OF_14_BITS:
        before, after = (max(len(np.unique(channel)) for channel in each) for each in (image, rounded))
        if before > 3 * after:
            raise ModelError(
                f'"{path}" fills little of its range, so the model\'s integer input would keep {after} of its '
                f"{before:,} levels. Stretch it: for 12 bits in a 16-bit file, give --mean 0 --std 4095/16711425."
            )
    return rounded


def as_input(x: Array, paths: Sequence[Path], port: Port) -> Array:
    """A batch of preprocessed images, with the rounding and the order of axes that a model's input needs."""
    if port.dtype is not None and port.dtype.kind in "iu":
        x = np.stack(list(map(_rounded, x, paths)))
    return x.transpose(0, 2, 3, 1) if is_channels_last(port) else x


def note_error(error: ModelError) -> None:
    note(f"error: {error}")


def _readable(images: Dataset, indices: range, on_error: Handler) -> Iterator[tuple[range, Array]]:
    """One batch; or, since a bad image must not cost the others their results, one for each good one."""
    try:
        x = images._batch(indices)[0]
    except ModelError as error:
        if len(indices) == 1:
            on_error(error)
        for start in range(len(indices)) if len(indices) > 1 else ():
            yield from _readable(images, indices[start : start + 1], on_error)
    else:
        yield indices, x


def readable_batches(
    images: Dataset, indices: range, size: int, on_error: Handler = note_error
) -> Iterator[tuple[range, Array]]:
    with tqdm(total=len(indices), unit="image", leave=False, disable=None) as bar:
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            yield from _readable(images, batch, on_error)
            bar.update(len(batch))
