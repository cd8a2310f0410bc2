"""Writing a segmenter's outputs as mask images, each of its input image's size."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import numpy as np

from ..data import images, masks
from ..data.formats import pillow
from ..errors import ModelError, ShapeError
from ..graph import FLOAT, Array
from ..system.files import atomic_write

_GOLDEN_TURN = 0.618034  # between hues, so that any number of them lie far apart
_AUTHOR = "Software", "anyconv"  # a PNG text chunk


def _is_own(path: Path) -> bool:
    with images.opened(path, "mask") as (image, _):
        return _AUTHOR in image.info.items()


def mask_paths(inputs: Sequence[Path], paths: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """For each image: its path within its input folder, as a PNG in `folder`."""
    roots, sources = [path for path in inputs if path.is_dir()], {path.resolve() for path in paths}
    owners: dict[Path, Path] = {}
    for path in paths:
        root = next((root for root in roots if path.is_relative_to(root)), path.parent)
        target = folder / path.relative_to(root).with_suffix(".png")
        if target.resolve() in sources:
            raise ModelError(f'The mask of "{path}" would replace the image "{target}". Give another folder.')
        if target.exists() and not _is_own(target):  # as a true mask is, which may have taken long to draw
            raise ModelError(f'"{target}" is not from an earlier run, and would be replaced. Give another folder.')
        if (owner := owners.setdefault(target, path)) != path:
            raise ModelError(f'The masks of "{owner}" and "{path}" would both be "{target}". Run them apart.')
    return {path: target for target, path in owners.items()}


def class_scores(outputs: dict[str, Array], is_channels_last: bool) -> Array:
    """The first output as (batch, channels, height, width). Integers are labels already."""
    scores = next(iter(outputs.values()))
    scores = scores[:, None] if scores.ndim == 3 and (scores.dtype.kind != "f" or len(outputs) == 1) else scores
    if scores.ndim == 4 and is_channels_last and scores.shape[3] < scores.shape[1]:
        scores = scores.transpose(0, 3, 1, 2)
    if scores.ndim != 4 or min(scores.shape[2:]) < 2 or scores.shape[1] > 256:
        found = ", ".join(f"{name} {array.shape}" for name, array in outputs.items())
        raise ShapeError(f"The model is no segmenter: it gives {found}. Write that to a file with -o outputs.npz.")
    return scores


def labels_of(scores: Array, size: tuple[int, int]) -> Array:
    """From one image's scores. Those are enlarged, and not the labels, whose edges would show steps."""
    if scores.dtype.kind != "f":
        return masks.resized(scores[0], size).astype(np.uint8)
    if len(scores) == 1:
        is_probability = scores.min() >= 0 and scores.max() <= 1
        scores = np.concatenate([np.full_like(scores, 0.5 * is_probability), scores])
    labels, best = np.zeros(size, np.uint8), np.full(size, -np.inf, FLOAT)
    for label in np.unique(scores.argmax(0)).tolist():
        score = images.resized(scores[label, ..., None].astype(FLOAT), size)[..., 0]
        labels[score > best], best = label, np.maximum(best, score)
    return labels


def write_mask(path: Path, labels: Array, values: Sequence[int] | None) -> None:
    """In the form of the training masks, whose `values` the classes had; by default as palette indices."""
    is_indexed = values is None or list(values) == list(range(len(values)))
    if values is None or is_indexed:
        hues = (colorsys.hsv_to_rgb(label * _GOLDEN_TURN, 0.8, 255 * bool(label)) for label in range(256))
        image = pillow().Image.fromarray(labels)
        image.putpalette(bytes(round(level) for colour in hues for level in colour))
    elif max(values) >= masks.COLOUR:
        colours = [(value if value >= masks.COLOUR else value * 0x010101).to_bytes(4, "big")[1:] for value in values]
        image = pillow().Image.fromarray(np.array([list(colour) for colour in colours], np.uint8)[labels])
    else:
        image = pillow().Image.fromarray(np.array(values, np.min_scalar_type(max(values)))[labels])
    text = import_module("PIL.PngImagePlugin").PngInfo()
    text.add_text(*_AUTHOR)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary:
        image.save(temporary, "PNG", pnginfo=text)
