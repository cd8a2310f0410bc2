"""The training and validation split of `anyconv train`: the one that a folder has, or a random hold-out."""

from __future__ import annotations

import hashlib
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data import ImageFolder, SegmentationFolder
from ..data.folder import visible_entries
from ..data.segmentation import are_masks_of, mask_folders
from ..errors import ModelError, some
from ..graph import Array
from ..training.classes import matched
from .command import note

Folder = ImageFolder | SegmentationFolder

_TRAINING = re.compile(r"(.*[^a-z]|)train(?:ing)?([^a-z].*|)")  # with what its name shares with the other parts'
_VALIDATION = ("val", "valid", "validation", "dev", "eval", "test", "testing")  # in order of preference
_MOST_PARTS = 8  # folders, of which some may hold images and others their masks


class Part(NamedTuple):
    folder: Folder
    indices: Array

    @classmethod
    def whole(cls, folder: Folder) -> Part:
        return cls(folder, np.arange(len(folder)))

    @property
    def paths(self) -> list[Path]:
        return [self.folder._paths[index] for index in self.indices.tolist()]


class Split(NamedTuple):
    training: Part
    validation: Part
    source: Path | None  # of the validation data, unless that is held out


def _has_folders(path: Path) -> bool:
    return any(entry.is_dir() for entry in visible_entries(path))


def _is_unlabelled_test(path: Path) -> bool:
    """As a competition's is."""
    return "test" in path.name.lower() and not _has_folders(path)


def _parts(root: Path) -> tuple[Path, Path | None] | None:
    """The training and the validation folder, if the folders in `root` are such parts."""
    folders = {path.name.lower(): path for path in visible_entries(root) if path.is_dir()}
    for found in filter(None, map(_TRAINING.fullmatch, sorted(folders, key=len))):
        training, others = folders[found[0]], [found[1] + word + found[2] for word in _VALIDATION]
        validation = next(filter(None, map(folders.get, others)), None)
        has_classes = _has_folders(training)  # or else "train" may be a vehicle
        if folders.keys() <= {found[0], *others} or (validation is not None and has_classes):
            return training, None if has_classes and validation and _is_unlabelled_test(validation) else validation
    return None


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
            + " If the classes lie inside that folder, give it instead."
            * _has_folders(folder._root / folder.classes[0])
        )


def _require_real_classes(folder: ImageFolder) -> None:
    """And not the parts of a data set, or its images and masks."""
    paths = [folder._root / name for name in folder.classes]
    for path in paths:
        if _TRAINING.fullmatch(path.name.lower()) and sum(entry.is_dir() for entry in visible_entries(path)) > 1:
            raise ModelError(
                f'"{path}" has folders, and would count as one class among {some(folder.classes)}. To train on its '
                "folders, give it instead. If it is a class, take the images out of them."
            )
    for masks, images in itertools.permutations(paths, 2) if len(paths) <= _MOST_PARTS else ():
        if are_masks_of(masks, images):
            raise ModelError(
                f'"{masks}" has the masks of "{images}", and would count as a class. To train a segmenter, name these '
                'folders "masks" and "images".'
            )


def _require_no_validation_inside(folder: Folder) -> None:
    """As in "cat/val" or "val/cat". A class may still be called "valid" or "test"."""
    for inner in sorted({path.parent for path in folder._paths}):
        names = inner.relative_to(folder._root).parts
        for depth, name in enumerate(names):
            if name.lower() in _VALIDATION and (depth or {*names[1:2]} & {*folder.classes}):
                raise ModelError(
                    f'"{folder._root.joinpath(*names[: depth + 1])}" lies among the training images, and would be '
                    "trained on. Move it out and give it as --validation, or rename it."
                )


def _size(path: Path) -> int:
    """0 for a broken link, which is reported with the other unreadable images."""
    return path.stat().st_size if path.is_file() else 0


def _digests(paths: list[Path], sizes: set[int]) -> list[bytes | None]:
    """Of the files that have one of these sizes."""
    return [hashlib.sha256(path.read_bytes()).digest() if _size(path) in sizes else None for path in paths]


def _without_copies(training: Part, validation: Part) -> Part:
    """Less the files that are validation images too, which would flatter the score."""
    own, others = training.paths, validation.paths
    sizes = ({*map(_size, own)} & {*map(_size, others)}) - {0}
    taken = {*_digests(others, sizes)} - {None}
    is_copy = np.array([digest in taken for digest in _digests(own, sizes)])
    folder, kept = training.folder, training.indices[~is_copy]
    emptied = [] if len(kept) else [folder._root]
    if isinstance(folder, ImageFolder):
        emptied = [folder._root / folder.classes[label] for label in np.setdiff1d(folder.labels, folder.labels[kept])]
    if emptied:
        raise ModelError(f'"{emptied[0]}" has no images to learn from but those to measure on, or copies of them.')
    if is_copy.any():
        first = own[is_copy.argmax()]
        note(f'warning: Images that equal one to measure on are not trained on: {is_copy.sum():,}, such as "{first}".')
    return Part(folder, kept)


def split(root: Path, validation: Path | None, share: float, random: np.random.Generator) -> Split:
    folder, other, source = _given(root, validation)
    _require_two_classes(folder)
    _require_no_validation_inside(folder)
    if isinstance(folder, ImageFolder):
        _require_real_classes(folder)
    if other is None:
        chosen = _held_out(folder, share, random)
        training, measured = Part(folder, np.flatnonzero(~chosen)), Part(folder, np.flatnonzero(chosen))
    elif type(other) is type(folder):
        training, measured = Part.whole(folder), Part.whole(matched(other, folder))
    else:
        raise ModelError(f'Only one of "{folder._root}" and "{source}" has images and masks.')
    return Split(_without_copies(training, measured), measured, source)
