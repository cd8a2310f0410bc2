"""Pictures that are read when they are needed, and a folder of them for each class."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..crew import background
from ..errors import ModelError
from ..files import PathLike, entries
from ..graph import Array
from ..system import usable_cores
from . import pictures
from .dataset import Dataset


def _shown(folder: Path) -> list[Path]:
    """Not what a system leaves behind, such as `.DS_Store`, `._cat.jpg` and `__MACOSX`."""
    return [path for path in entries(folder) if not path.name.startswith(".") and path.name != "__MACOSX"]


def _files_below(folder: Path, above: Sequence[Path]) -> Iterator[Path]:
    """Links are followed, but for those that lead back up."""
    real = folder.resolve()
    if not any(each.is_relative_to(real) for each in above):
        for path in _shown(folder):
            yield from _files_below(path, [*above, real]) if path.is_dir() else [path]


def find_pictures(folder: Path) -> list[Path]:
    """At any depth, in sorted order."""
    return sorted(path for path in _files_below(folder, []) if path.suffix.lower() in pictures.SUFFIXES)


class PictureFiles(Dataset):
    """Resized pictures stay in memory, up to `keep_bytes`."""

    def __init__(
        self,
        paths: Sequence[Path],
        labels: Array,
        options: Mapping[str, Any],
        colours: str = "rgb",
        keep_bytes: int = 0,
    ) -> None:
        super().__init__(labels, **options)
        self._paths, self._colours = paths, colours
        self._kept: dict[int, Array] = {}
        self._room = keep_bytes

    def _image(self, index: int) -> Array:
        return pictures.read(self._paths[index], self._colours, max(self._resize) if self._resize else None)

    def _images(self, indices: Sequence[int]) -> list[Array]:
        """Decoding a photo takes longer than a step spends on it, so all cores share that."""
        missing = [index for index in indices if index not in self._kept]
        readers = background("pictures", usable_cores())
        read = dict(zip(missing, readers.map(self._resized, missing), strict=True))
        for index, image in read.items():
            if image.nbytes <= self._room:
                self._kept[index], self._room = image, self._room - image.nbytes
        return [read[index] if index in read else self._kept[index] for index in indices]

    def _name(self, index: int) -> str:
        return f'"{self._paths[index]}"'


class ImageFolder(PictureFiles):
    """`root/<class>/**/<picture>`, read when needed, so it need not fit in memory. It takes a data set's usual options.

    A label is an index into `classes`, the folders' names in sorted order.
    """

    def __init__(self, root: PathLike, **options: Any) -> None:
        folder = Path(root).expanduser()
        self.classes = sorted(path.name for path in _shown(folder) if path.is_dir())
        if not self.classes:
            raise ModelError(f'"{root}" has no folders. Put the pictures of each class into a folder with its name.')
        found = [find_pictures(folder / name) for name in self.classes]
        if not all(found):
            raise ModelError(f'The class folder "{folder / self.classes[found.index([])]}" has no pictures.')
        labels = np.repeat(np.arange(len(found)), list(map(len, found)))
        super().__init__([path for paths in found for path in paths], labels, options)
