"""How pictures become a model's input, and how that is kept in its metadata."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..data.folder import PictureFiles
from ..data.pictures import COLOURS
from ..errors import ModelError, ShapeError
from ..ops.functional.arguments import choice, integer, per_axis
from .command import note
from .opening import USUAL_SIDE, ZOO, Model, is_channels_last

KEY = "anyconv_preprocessing"
FORMAT_VERSION = 1

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_RANGES = {  # the mean and std for each of ONNX's pixel ranges
    "nominalrange_0_255": ((0.0,), (1 / 255,)),
    "nominalrange_16_235": ((-16 / 219,), (1 / 219,)),
    "normalized_0_1": ((0.0,), (1.0,)),
    "normalized_1_1": ((0.5,), (0.5,)),
}
_LARGEST_SIDE = 16384


@dataclass(frozen=True)
class Preprocessing:
    """The options of an `ac.data` set. The fields' names are those of the stored format."""

    colours: str  # one of COLOURS
    resize: int | Sequence[int]
    crop: int | None
    mean: Sequence[float]
    std: Sequence[float]

    @property
    def channels(self) -> int:
        return 1 if self.colours == "grey" else 3

    @property
    def size(self) -> Sequence[int]:
        return [int(side) for side in np.broadcast_to(self.crop or self.resize, 2)]

    def at(self, height: int, width: int) -> Preprocessing:
        """A square colour input gets the middle of a picture, as in ImageNet's tests. Any other gets all of it."""
        if height == width and self.channels == 3:
            return replace(self, resize=height * 8 // 7, crop=height)
        return replace(self, resize=[height, width], crop=None)

    def pictures(self, paths: Sequence[Path], labels: Sequence[int], flip: bool = False, keep: int = 0) -> PictureFiles:
        options = {"resize": self.resize, "crop": self.crop, "mean": self.mean, "std": self.std, "flip": flip}
        return PictureFiles(paths, np.array(labels), options, self.colours, keep)

    def as_metadata(self) -> dict[str, str]:
        return {KEY: json.dumps({"version": FORMAT_VERSION, **asdict(self)})}


def _stored(model: Model) -> Preprocessing:
    try:
        facts = json.loads(model.layer.metadata[KEY])
        if not isinstance(facts, dict):
            raise ModelError("it is not a JSON object.")
        if (version := integer(facts.get("version"), "version", who="it")) > FORMAT_VERSION:
            raise ModelError(f"it has format version {version}, which needs a newer anyconv.")
        values: list[Any] = [facts.get(field.name) for field in fields(Preprocessing)]
        stored = Preprocessing(*values)
        choice(stored.colours, "colours", COLOURS, "it")
        per_axis(stored.resize, 2, "resize", who="it")
        stored.pictures([], [])  # checks the other options
    except (ValueError, RecursionError) as error:
        raise ModelError(f'Cannot use the metadata "{KEY}" of {model.name}: {error}') from None
    return stored


def _onnx_fact(model: Model, key: str) -> str:
    """From ONNX's own metadata on images, whose keys and values ignore case."""
    return next((text.lower() for name, text in model.layer.metadata.items() if name.lower() == f"image.{key}"), "")


def _usual(model: Model) -> Preprocessing:
    port = model.inputs[0]
    shape = port.shape or (None,) * 4
    channels, *sides = (shape[3], *shape[1:3]) if is_channels_last(port) else shape[1:]
    if isinstance(channels, int) and channels not in (1, 3):
        raise ShapeError(f"{model.name} takes {channels} channels, and a picture has 1 or 3. Give it a .npy file.")
    takes_bytes = port.dtype is not None and port.dtype.kind in "iu"
    guess = _RANGES["nominalrange_0_255"] if takes_bytes else _RANGES["normalized_0_1"] if channels == 1 else _IMAGENET
    colours = "grey" if channels == 1 else "bgr" if _onnx_fact(model, "bitmappixelformat") == "bgr8" else "rgb"
    usual = Preprocessing(colours, USUAL_SIDE, None, *_RANGES.get(_onnx_fact(model, "nominalpixelrange"), guess))
    return usual.at(*(side if isinstance(side, int) else USUAL_SIDE for side in sides))


def preprocessing_for(model: Model, options: Namespace) -> Preprocessing:
    """The flags decide, then the metadata, and then what is usual for the declared input."""
    if len(model.inputs) != 1 or len(model.inputs[0].shape or range(4)) != 4:
        raise ShapeError(f"Pictures need a model with one input of four axes. See: anyconv inspect {model.name}")
    is_stored = KEY in model.layer.metadata
    found = _stored(model) if is_stored else _usual(model)
    if options.size is not None:
        if len(options.size) > 2:
            raise ShapeError(f"--size is a side, or HEIGHTxWIDTH; got {len(options.size)} numbers.")
        found = found.at(options.size[0], options.size[-1])
    if np.max(found.resize) > _LARGEST_SIDE:
        raise ShapeError(f"Pictures can be resized to at most {_LARGEST_SIDE} pixels a side, not {found.resize}.")
    found = replace(found, mean=options.mean or found.mean, std=options.std or found.std)
    if options.bgr and found.channels == 3:
        found = replace(found, colours="bgr")
    if not {np.size(found.mean), np.size(found.std)} <= {1, found.channels}:
        raise ShapeError(f"--mean and --std need one number, or one for each of the model's {found.channels} channels.")
    is_known = is_stored or model.name in ZOO or _onnx_fact(model, "nominalpixelrange") in _RANGES
    if not (is_known or (options.mean and options.std)):
        mean, std = (",".join(f"{value:g}" for value in values) for values in (found.mean, found.std))
        note(f"{model.name} does not say how it wants its pictures. Assuming --mean {mean} --std {std}")
    return found
