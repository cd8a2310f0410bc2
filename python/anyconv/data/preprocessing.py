"""Preprocessing: how images become a model's input, and how that is stored in its metadata."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph import Array
from ..ops.functional.arguments import choice, integer, per_axis
from .dataset import Dataset, InMemory
from .folder import ImageFiles
from .images import COLOURS

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Preprocessing:
    """The options of an `ac.data` set, as evaluation applies them. The fields' names are those of the stored format."""

    colours: str  # one of COLOURS
    resize: int | Sequence[int] | None
    crop: int | Sequence[int] | None
    mean: Sequence[float]
    std: Sequence[float]
    pad: int = 0

    @classmethod
    def of(cls, dataset: Dataset) -> Preprocessing:
        """Other images must be brought to the size that those in memory have already."""
        resize, colours = dataset._resize, dataset._colours
        if isinstance(dataset, InMemory):
            resize = resize or dataset._pixels.shape[1:3]
        crop = dataset._crop and (dataset._crop[0] if len(set(dataset._crop)) == 1 else dataset._crop)
        stored_resize = resize and (resize[0] if len(resize) == 1 else resize)
        return cls(
            colours, stored_resize or None, crop, _decimals(dataset._mean), _decimals(dataset._std), dataset._pad
        )

    @classmethod
    def from_json(cls, text: str) -> Preprocessing:
        """Raises ValueError or RecursionError. Fields that a later release has added are passed over."""
        facts = json.loads(text)
        if not isinstance(facts, dict):
            raise ModelError("it is not a JSON object.")
        if (version := integer(facts.get("version"), "version", who="it")) > FORMAT_VERSION:
            raise ModelError(f"it has format version {version}, which needs a newer anyconv.")
        values: dict[str, Any] = {name: facts.get(name) for name in ("colours", "resize", "crop", "mean", "std")}
        stored = cls(**values, pad=facts.get("pad", 0) if version > 1 else 0)
        choice(stored.colours, "colours", COLOURS, "it")
        if version == 1:
            per_axis(stored.resize, 2, "resize", who="it")
        stored.dataset([], [])  # checks the other options
        return stored

    def as_json(self) -> str:
        """In the lowest version that can hold it. Version 1 has no `pad`, and needs a `resize`."""
        facts = {"version": FORMAT_VERSION, **asdict(self)}
        if not self.pad and self.resize is not None:
            facts["version"] = 1
            del facts["pad"]
        return json.dumps(facts)

    @property
    def channels(self) -> int:
        return 1 if self.colours == "grey" else 3

    @property
    def size(self) -> tuple[int, ...] | None:
        """Height and width of the result, unless they depend on the image."""
        if self.crop is not None:
            return per_axis(self.crop, 2, "crop")
        if self.resize is None or np.size(self.resize) == 1:
            return None
        return tuple(side + 2 * self.pad for side in per_axis(self.resize, 2, "resize"))

    def whole(self, height: int, width: int) -> Preprocessing:
        return replace(self, resize=[height, width], crop=None, pad=0)

    def middle(self, side: int) -> Preprocessing:
        """As in ImageNet's evaluation."""
        return replace(self, resize=side * 8 // 7, crop=side, pad=0)

    @property
    def options(self) -> dict[str, Any]:
        """For a data set."""
        return {name: getattr(self, name) for name in ("resize", "pad", "crop", "mean", "std")}

    def dataset(self, paths: Sequence[Path], labels: Sequence[int], **options: Any) -> ImageFiles:
        return ImageFiles(paths, np.array(labels), self.options | options, self.colours)


def _decimals(values: Array) -> list[float]:
    """The shortest that give the same float32: 0.485, and not 0.48500001430511475."""
    return [float(str(value)) for value in values.flat]
