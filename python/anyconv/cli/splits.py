"""The training and validation split of `anyconv train`: the one that a folder has, or a random hold-out."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data import ImageFolder, SegmentationFolder
from ..data.folder import visible_entries
from ..data.segmentation import mask_folders
from ..errors import ModelError, some
from ..graph import Array
from ..training.classes import matched

Folder = ImageFolder | SegmentationFolder

_TRAINING = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "dev", "test", "testing")  # in order of preference


class Part(NamedTuple):
    folder: Folder
    indices: Array

    @classmethod
    def whole(cls, folder: Folder) -> Part:
        return cls(folder, np.arange(len(folder)))


class Split(NamedTuple):
    training: Part
    validation: Part
    source: Path | None  # of the validation data, unless that is held out


def _parts(root: Path) -> tuple[Path, Path | None] | None:
    """The training and the validation folder, if the folders in `root` are such parts."""
    folders = {path.name.lower(): path for path in visible_entries(root) if path.is_dir()}
    training, validation = (next(filter(None, map(folders.get, names)), None) for names in (_TRAINING, _VALIDATION))
    if training is None:
        return None
    has_classes = any(path.is_dir() for path in visible_entries(training))  # or else "train" may be a vehicle
    is_split = folders.keys() <= {*_TRAINING, *_VALIDATION} or (validation is not None and has_classes)
    return (training, validation) if is_split else None


def _opened(root: Path) -> Folder:
    return SegmentationFolder(root) if mask_folders(root) else ImageFolder(root)


def _given(root: Path, validation: Path | None) -> tuple[Folder, Folder | None, Path | None]:
    """The parts may hold the images and the masks, or those may each hold the parts."""
    folders = mask_folders(root)
    images, masks = (None, None) if folders is None else map(_parts, folders)
    if images and masks:
        training: Folder = SegmentationFolder(
            root, images=images[0].relative_to(root), masks=masks[0].relative_to(root)
        )
        if validation is None and images[1] and masks[1]:
            other = SegmentationFolder(root, images=images[1].relative_to(root), masks=masks[1].relative_to(root))
            return training, other, images[1]
    else:
        first, second = (None if folders else _parts(root)) or (root, None)
        training, validation = _opened(first), validation or second
    return training, None if validation is None else _opened(validation), validation


def _held_out(folder: Folder, share: float, random: np.random.Generator) -> Array:
    """Which images to measure on: the same share of each class, one at least, and never all."""
    groups = {folder._root: np.arange(len(folder))}
    if isinstance(folder, ImageFolder):
        groups = {folder._root / name: np.flatnonzero(folder.labels == i) for i, name in enumerate(folder.classes)}
    chosen = np.zeros(len(folder), bool)
    for path, own in groups.items():
        if len(own) < 2:
            raise ModelError(f'"{path}" has one image, and needs two: to learn from, and to hold out.')
        chosen[random.permutation(own)[: min(max(1, round(share * len(own))), len(own) - 1)]] = True
    return chosen


def _require_two_classes(folder: Folder) -> None:
    if isinstance(folder, SegmentationFolder):
        if len({value for survey in folder._surveys for value in survey.by_colour().counts}) < 2:
            raise ModelError(f'All masks in "{folder._root}" are blank, and a segmenter needs two or more classes.')
    elif len(folder.classes) < 2:
        raise ModelError(
            f'"{folder._root}" has only the class {some(folder.classes)}, and a classifier needs two or more.'
        )


def split(root: Path, validation: Path | None, share: float, random: np.random.Generator) -> Split:
    training, other, source = _given(root, validation)
    _require_two_classes(training)
    if other is None:
        chosen = _held_out(training, share, random)
        return Split(Part(training, np.flatnonzero(~chosen)), Part(training, np.flatnonzero(chosen)), None)
    if type(other) is not type(training):
        raise ModelError(f'Only one of "{training._root}" and "{source}" has images and masks.')
    return Split(Part.whole(training), Part.whole(matched(other, training)), source)
