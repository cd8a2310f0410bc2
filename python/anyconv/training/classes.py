"""Matching a folder's classes to a model's outputs by name. Any other data passes through as it is."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, NamedTuple

from ..data.folder import ImageFolder
from ..data.masks import values_named
from ..data.segmentation import SegmentationFolder
from ..errors import ModelError, ShapeError, some
from ..graph import FLOAT, Spec
from ..runner import Runner
from .provenance import recorded_classes


class ClassMatcher(NamedTuple):
    runner: Runner
    batch_size: int

    def training(self, data: Any) -> Any:
        """Some of the model's classes keep their labels. A folder with any other is a new task, in its own order."""
        if isinstance(data, SegmentationFolder):
            with suppress(ModelError):
                return self.evaluation(data)
        if not isinstance(data, ImageFolder) or data._has_given_classes:
            return data
        names = self._known_classes(data)
        return data if names is None or data._classes_not_in(names) else data._relabelled(names)

    def validation(self, data: Any, training: Any) -> Any:
        are_alike = any(
            isinstance(data, kind) and isinstance(training, kind) for kind in (ImageFolder, SegmentationFolder)
        )
        return matched(data, training) if are_alike else self.evaluation(data)

    def evaluation(self, data: Any) -> Any:
        """With no names to go by, the folder's order is trusted only if it has a class for each score."""
        owner = self.runner.model.layer_type
        if isinstance(data, SegmentationFolder) and not data._has_given_classes:
            recorded = recorded_classes(self.runner.model) or []
            return data._following(values, recorded, owner) if (values := values_named(recorded)) else data
        if not isinstance(data, ImageFolder):
            return data
        if (names := self._known_classes(data)) is not None:
            return _matched(data, names, owner)
        count = 0 if data._has_given_classes else self._score_count(data)
        if count and len(data.classes) < max(count, 2):  # one score tells two classes apart
            raise ShapeError(
                f'{owner} gives {count:,} scores and does not name their classes, and "{data._root}" has only '
                f"{some(data.classes)}. Pass the names in the model's order: ImageFolder(root, classes=[...])."
            )
        return data

    def _known_classes(self, folder: ImageFolder) -> list[str] | None:
        """The model's record, unless it has since been given a head with fewer outputs."""
        names = recorded_classes(self.runner.model)
        if names is None or names == folder.classes:
            return names
        return None if 1 < self._score_count(folder) < len(names) else names

    def _score_count(self, folder: ImageFolder) -> int:
        """For each image of the folder's first batch; 0 if the model gives no vector."""
        batch = Spec((min(self.batch_size, len(folder)), *folder[0][0].shape), FLOAT)
        shape = self.runner.trace((batch,)).outputs[0].shape
        return math.prod(shape[1:]) if len(shape) in (1, 2) else 0


def matched(data: Any, training: Any) -> Any:
    """A folder with the labels of the training folder, which is of the same kind."""
    if isinstance(data, SegmentationFolder):
        return data._following(training._coding.values, training.classes, "the training data")
    return _matched(data, training.classes, "the training data")


def _matched(folder: ImageFolder, names: list[str], owner: str) -> ImageFolder:
    if unknown := folder._classes_not_in(names):
        raise ShapeError(
            f'"{folder._root}" has the classes {some(unknown)}, which {owner} lacks: it has {some(names)}. Classes are '
            "matched by name, so rename or remove those folders."
        )
    return folder._relabelled(names)
