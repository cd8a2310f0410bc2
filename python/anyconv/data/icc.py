"""Colour management: from an image's embedded ICC profile to sRGB.

Little CMS does it for 8-bit images. Pillow offers it no deeper colour, so deeper images take the profile's tone curves
and matrix in NumPy, or else interpolate between 8-bit results.
"""

from __future__ import annotations

import functools
import io
import struct
from typing import Any

import numpy as np

from ..graph import FLOAT, Array
from .formats import pillow

_MODES = {1: "L", 3: "RGB", 4: "CMYK"}  # by the number of channels
SRGB_TO_XYZ = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])  # D50
_GRID_STEP = 5  # in 8-bit levels: wide enough that rounding leaves no flat stretch between two grid points


@functools.lru_cache(16)
def _transform(profile: bytes | None, mode: str) -> Any:
    """None for sRGB itself; and, as in viewers, for a profile that is damaged or is of another colour space."""
    if not profile:
        return None
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode not in ("L", "RGB"):
        return transform
    grid = 15 * np.indices((18,) * len(mode), np.uint8).reshape(len(mode), -1, 1).transpose(1, 2, 0)
    return transform if np.abs(_applied(transform, grid) - grid).max() > 1 else None


def _applied(transform: Any, pixels: Array) -> Array:
    height, width, channels = pixels.shape
    image = pillow().Image.frombytes(_MODES[channels], (width, height), pixels.astype(np.uint8).tobytes())
    return np.asarray(transform.apply(image), FLOAT)


def is_srgb(profile: bytes | None) -> bool:
    return _transform(profile, "RGB") is None


def to_srgb(image: Any, profile: bytes | None) -> Any:
    """An opaque 8-bit image, in the mode L or RGB."""
    if image.mode not in ("L", "RGB", "CMYK", "LAB"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if (transform := _transform(profile, image.mode)) is not None:
        return transform.apply(image)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def floats_to_srgb(values: Array, profile: bytes | None) -> Array:
    """From grey, RGB or CMYK to grey or RGB, all from 0 to 1."""
    channels = values.shape[2]
    transform = _transform(profile, _MODES[channels])
    if profile is None or transform is None:
        return (1 - values[..., :3]) * (1 - values[..., 3:]) if channels == 4 else values
    tags = _tags(profile)
    if b"A2B0" in tags or profile[20:24] != b"XYZ ":  # it is made of lookup tables
        return _interpolated(transform, values)
    if channels == 1:
        return _srgb_encoded(_linearized(tags[b"kTRC"], values))
    linear = np.stack([_linearized(tags[b"%cTRC" % name], values[..., i]) for i, name in enumerate(b"rgb")], -1)
    to_xyz = np.stack([_fixed_point(tags[b"%cXYZ" % name], 8, 3) for name in b"rgb"], 1)
    return _srgb_encoded(linear @ np.linalg.solve(SRGB_TO_XYZ, to_xyz).T.astype(FLOAT))


def _tags(profile: bytes) -> dict[bytes, memoryview]:
    (count,) = struct.unpack_from(">I", profile, 128)
    table = struct.iter_unpack(">4sII", profile[132 : 132 + 12 * count])
    return {name: memoryview(profile)[start : start + size] for name, start, size in table}


def _fixed_point(tag: memoryview, offset: int, count: int) -> Array:
    return np.asarray(np.frombuffer(tag, ">i4", count, offset) / 65536)


def _linearized(curve: memoryview, x: Array) -> Array:
    """By a tone curve: ICC.1's curveType or parametricCurveType."""
    if bytes(curve[:4]) == b"curv":
        table = np.frombuffer(curve, ">u2", struct.unpack_from(">I", curve, 8)[0], 12)
        if len(table) > 1:
            return np.asarray(np.interp(x, np.linspace(0, 1, len(table)), table / 65535), FLOAT)
        return x ** (int(table[0]) / 256) if len(table) else x
    (kind,) = struct.unpack_from(">H", curve, 8)
    given = _fixed_point(curve, 12, (1, 3, 4, 5, 7)[kind]).tolist()
    gamma, a, b, c, d, e, f = given + [1, 1, 0, 0, 0, 0, 0][len(given) :]
    power: Array = np.maximum(a * x + b, 0) ** gamma
    return np.asarray(power + c if kind < 3 else np.where(x >= d, power + e, c * x + f))


def _srgb_encoded(linear: Array) -> Array:
    linear = linear.clip(0, 1)
    return np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)


def _interpolated(transform: Any, values: Array) -> Array:
    """Tetrahedral interpolation: a step along one more axis for each corner, in falling order of the fractions."""
    cells, fractions = np.divmod(values * (255 / _GRID_STEP), 1)
    result = np.zeros((*values.shape[:2], 3), FLOAT)
    above: Array = np.ones_like(values[..., :1])
    for below in (*np.split(-np.sort(-fractions), values.shape[2], 2), 0):
        result += (above - below) * _applied(transform, _GRID_STEP * (cells + (fractions >= above)))
        above = np.asarray(below, FLOAT)
    return result / 255
