"""The `transform` of a data set: calling torchvision's, Albumentations' or the user's own, each as it expects."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from ..errors import ModelError, ShapeError
from ..graph import FLOAT, Array
from ..graph.arrays import numbers
from ..system.worker_process import is_worker
from .formats import pillow
from .loader import seed_worker
from .masks import IGNORED, LABEL

_IGNORED_BYTE = 255  # stands for IGNORED in the mask that a transform gets


def _is_from(transform: object, *packages: str) -> bool:
    return any(f"{kind.__module__}.".startswith(packages) for kind in type(transform).__mro__)


class Transform:
    """Takes and gives an image from 0 to 255 as (height, width, channels), and its mask or None."""

    def __init__(self, function: Any, has_masks: bool, who: str) -> None:
        if not callable(function) or isinstance(function, type):
            raise ModelError(f"{who} needs a function of an image as `transform`, got {function!r}.")
        self._function = function
        self._is_albumentations = _is_from(function, "albumentations.")
        self._is_torchvision = _is_from(function, "torchvision.transforms.v2.")
        if has_masks and not self._is_torchvision and _is_from(function, "torchvision."):
            raise ModelError(f"{who} needs a transform that takes masks too. Use those of torchvision.transforms.v2.")

    def __call__(self, image: Array, mask: Array | None, seed: int, name: str) -> tuple[Array, Array | None]:
        seed_worker(seed)
        levels = None if mask is None else np.where(mask == IGNORED, _IGNORED_BYTE, mask).astype(np.uint8)
        if self._is_albumentations:
            result, moved = self._albumentations(image, levels, seed)
        elif levels is None:
            result, moved = self._function(_as_pillow(image)), None
        else:
            result, moved = self._with_mask(image, levels, name)
        pixels = _pixels(result, name)
        return pixels, None if mask is None else _labels(moved, pixels.shape[:2], name)

    def _albumentations(self, image: Array, mask: Array | None, seed: int) -> tuple[Any, Any]:
        if is_worker() and hasattr(self._function, "set_random_seed"):  # from 1.4.19 on, it has generators of its own
            self._function.set_random_seed(seed)
        given = np.array(image, order="C") if image.dtype == np.uint8 else image / 255
        result = self._function(image=given, **({} if mask is None else {"mask": mask}))
        return result["image"], result.get("mask")

    def _with_mask(self, image: Array, mask: Array, name: str) -> tuple[Any, Any]:
        wrap = import_module("torchvision.tv_tensors").Mask if self._is_torchvision else pillow().Image.fromarray
        result = self._function(_as_pillow(image), wrap(mask))
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise ShapeError(f"The transform must return (image, mask), but gave {type(result).__name__} for {name}.")
        return result[0], result[1]


def _as_pillow(image: Array) -> Any:
    pixels = image if image.dtype == np.uint8 else image.round().astype(np.uint8)
    return pillow().Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _pixels(result: Any, name: str) -> Array:
    """A tensor has its channels first, and an array or a Pillow image last. In floats, 1 stands for 255."""
    result = result["image"] if isinstance(result, Mapping) and "image" in result else result
    array = numbers(result, f"What the transform gave for {name}")
    is_tensor = isinstance(result, getattr(sys.modules.get("torch"), "Tensor", ()))
    if array.ndim not in (2, 3) or not (array.dtype == np.uint8 or array.dtype.kind == "f"):
        raise ShapeError(
            f"The transform must return an image of bytes or floats, but gave {array.dtype} of shape {array.shape} for "
            f"{name}."
        )
    array = np.atleast_3d(array.transpose(1, 2, 0) if is_tensor and array.ndim == 3 else array)
    return array if array.dtype == np.uint8 else np.multiply(array, 255, dtype=FLOAT)


def _labels(result: Any, size: tuple[int, ...], name: str) -> Array:
    array = numbers(result, f"The mask that the transform gave for {name}")
    if array.dtype.kind == "f" or array.shape not in (size, (1, *size), (*size, 1)):
        raise ShapeError(
            f"The transform must return a mask of integers with its image's size, {size[0]}x{size[1]}; but gave "
            f"{array.dtype} of shape {array.shape} for {name}."
        )
    labels = array.reshape(size).astype(LABEL)
    labels[labels == _IGNORED_BYTE] = IGNORED
    return labels
