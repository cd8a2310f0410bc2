"""SegmentationFolder: a folder of images and one of their masks, paired by name."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ModelError, ShapeError, some
from ..graph import Array
from ..system.files import PathLike
from ..system.portability import usable_cores
from ..system.thread_pool import background
from . import images, masks
from .dataset import Dataset, Sample
from .folder import checked_classes, find_images, nfc, visible_entries
from .formats import SUFFIXES
from .masks import Coding, Survey

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "segmentationclass", "labels", "annotations")
_MASK_WORD = re.compile(r"mask|seg|label|annot|truth|trimap|(?<![a-z])gt(?![a-z])")
_MASK_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|label|gt)$")


def _subfolder(root: Path, names: Sequence[str]) -> Path | None:
    present = {path.name.lower(): path for path in visible_entries(root) if path.is_dir()}
    return next((present[name] for name in names if name in present), None)


def mask_folders(root: Path) -> tuple[Path, Path] | None:
    """Those of the images and of the masks, if it has both."""
    images, masks = _subfolder(root, _IMAGE_FOLDERS), _subfolder(root, _MASK_FOLDERS)
    return (images, masks) if images and masks else None


def _stem(path: Path, folder: Path) -> str:
    """Its path in the folder, less the extension. That of "a.jpg.png" is "a"."""
    path = path.relative_to(folder)
    while path.suffix.lower() in SUFFIXES:
        path = path.with_suffix("")
    return nfc(path.as_posix())


def _paired(image_folder: Path, mask_folder: Path) -> tuple[list[Path], list[Path]]:
    """A name that is spelled alike comes first, then one in another case, and then one with an ending like "_mask".

    Those that come later must be other images' masks.
    """
    paths, by_name = find_images(image_folder), dict[tuple[int, str], list[Path]]()
    if not paths:
        raise ModelError(f'The folder "{image_folder}" has no images.')
    for mask in find_images(mask_folder):
        stem = _stem(mask, mask_folder)
        for key in enumerate((stem, stem.casefold(), _MASK_ENDING.sub("", stem.casefold()))):
            by_name.setdefault(key, []).append(mask)
    owners: dict[Path, Path] = {}
    fitting: dict[Path, dict[Path, None]] = {}
    lacking = []
    for path in paths:
        stem = _stem(path, image_folder)
        keys = enumerate((stem, stem.casefold(), stem.casefold()))
        fitting[path] = dict.fromkeys(mask for key in keys for mask in by_name.get(key, ()))
        if (found := next(iter(fitting[path]), None)) is None:
            lacking.append(str(path))
        elif (owner := owners.setdefault(found, path)) != path:
            raise ModelError(f'The mask "{found}" fits both "{owner}" and "{path}". Rename or remove one.')
    for path, candidates in fitting.items():
        if len(own := [str(mask) for mask in candidates if owners.get(mask, path) == path]) > 1:
            raise ModelError(f'"{path}" has several masks: {some(own)}. Keep one.')
    if lacking:
        raise ModelError(f'There is no mask in "{mask_folder}" for {some(lacking)}. It needs the name of its image.')
    return paths, list(owners)


def are_masks_of(mask_folder: Path, image_folder: Path) -> bool:
    """Whether it has a mask's name, and a file for each image, of which the first is a map of classes."""
    if _MASK_WORD.search(mask_folder.name.lower()):
        with suppress(ModelError, ShapeError):
            paths, mask_paths = _paired(image_folder, mask_folder)
            return _survey((paths[0], mask_paths[0])).has_regions
    return False


def _survey(pair: tuple[Path, Path]) -> Survey:
    size, survey = images.upright_size(pair[0]), Survey.of(pair[1])
    if survey.size != size:
        raise ShapeError(
            f'The mask "{pair[1]}" is {survey.size[0]}x{survey.size[1]}, but its image "{pair[0]}" is '
            f"{size[0]}x{size[1]}{', as a viewer turns it' * (survey.size == size[::-1])}."
        )
    return survey


class SegmentationFolder(Dataset):
    """`root/images/**/<name>` with `root/masks/**/<name>`, all checked at once. It takes a data set's usual options.

    The target is a label for each pixel: an index into `classes`, which are the masks' values unless names are given.
    `images` and `masks` name the two folders, where they have unusual names.
    """

    _colours, _has_masks = "rgb", True

    def __init__(
        self,
        root: PathLike,
        *,
        images: PathLike | None = None,
        masks: PathLike | None = None,
        classes: Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._root, self._has_given_classes = Path(root).expanduser(), classes is not None
        self._paths, mask_paths = _paired(self._folder(images, _IMAGE_FOLDERS), self._folder(masks, _MASK_FOLDERS))
        pairs = list(zip(self._paths, mask_paths, strict=True))
        self._surveys = background("images", usable_cores()).map(_survey, pairs)
        self._coding = Coding.of(self._surveys, self._has_given_classes)
        self._name_classes(None if classes is None else checked_classes(classes, "SegmentationFolder"))

    def _folder(self, given: PathLike | None, names: Sequence[str]) -> Path:
        folder = _subfolder(self._root, names) if given is None else self._root / Path(given).expanduser()
        if folder is None:
            raise ModelError(f'"{self._root}" has no folder "{names[0]}". Pass its name as `{names[0]}`.')
        return folder

    def _name_classes(self, names: list[str] | None) -> None:
        if names is not None and len(names) != len(self._coding.values):
            self._coding = self._coding.following(range(len(names)), self._surveys, "`classes`")
        self.classes = names or list(map(masks.name_of, self._coding.values))

    def __len__(self) -> int:
        return len(self._paths)

    def _read(self, index: int, side: int | None) -> Sample:
        image = images.read(self._paths[index], self._colours, side)
        return Sample(image, masks.resized(self._coding.read(self._surveys[index].path), image.shape[:2]))

    def _targets(self, indices: Sequence[int], masks: Sequence[Any]) -> Array:
        return np.stack(masks)

    def _name(self, index: int) -> str:
        return f'"{self._paths[index]}"'

    def _part(self, indices: Sequence[int], colours: str, **options: Any) -> SegmentationFolder:
        """Some of the samples, with other options."""
        twin = copy.copy(self)
        Dataset.__init__(twin, **options)
        twin._paths, twin._surveys = [self._paths[i] for i in indices], [self._surveys[i] for i in indices]
        twin._colours = colours
        return twin

    def _following(self, values: Sequence[int], names: Sequence[str], owner: str) -> SegmentationFolder:
        """The same samples, with the labels that `owner` gives these values. A small set may lack some."""
        twin = copy.copy(self)
        twin._coding, twin.classes = self._coding.following(values, self._surveys, owner), list(names)
        return twin
