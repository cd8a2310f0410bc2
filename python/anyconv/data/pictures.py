"""Picture files, through Pillow."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ModelError, ShapeError, UnsupportedError
from ..files import diagnose
from ..graph import Array

SUFFIXES = frozenset(".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())  # noqa: SIM905
COLOURS = ("rgb", "bgr", "grey")
_MOST_PIXELS = 1 << 28


def _pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise UnsupportedError('Pictures need the `images` extra: pip install "anyconv[images]".') from None
    return PIL


def _opened(file: BufferedReader, suffix: str) -> Any:
    """Given a path and not a file, Pillow would map it into memory, and then garble a turned TIFF."""
    pillow, head = _pillow(), file.peek()
    if suffix.lower() in (".heic", ".heif"):
        try:
            import_module("pillow_heif").register_heif_opener()
        except ImportError:
            raise ModelError("HEIC needs a decoder: pip install pillow-heif") from None
    try:
        return pillow.Image.open(file)
    except pillow.UnidentifiedImageError:
        raise ModelError(diagnose(head) or "it is not in a format that Pillow knows") from None


def _grey_bytes(picture: Any) -> Array:
    """From 16 bits or floats, which Pillow's own conversion would clip."""
    values = np.asarray(picture)
    if picture.mode == "F" and 0 <= values.min() <= values.max() <= 1:
        return np.asarray((values * 255).round(), np.uint8)
    if picture.mode == "F" or (picture.mode, picture.format) == ("I", "TIFF"):
        raise ModelError(f"its values go from {values.min():g} to {values.max():g}, on no known scale; save it as PNG")
    return np.asarray(values >> 8, np.uint8)


def read(path: Path, colours: str = "rgb", side: int | None = None) -> Array:
    """The picture as a viewer shows it: upright, in 8 bits, with white behind what is transparent.

    If it is to be resized to `side`, a large JPEG is decoded at a smaller scale that has at least twice that.
    """
    pillow = _pillow()
    try:
        with path.open("rb") as file, _opened(file, path.suffix) as picture:
            if side is not None and picture.format in ("JPEG", "MPO"):
                picture.draft(None, (2 * side, 2 * side))
            picture.load()
            with suppress(Exception):  # it turns the pixels first, and only then trips over a camera's odd tags
                pillow.ImageOps.exif_transpose(picture, in_place=True)
            if picture.mode.startswith(("I", "F")):
                picture = pillow.Image.fromarray(_grey_bytes(picture))
            if picture.has_transparency_data:
                white = pillow.Image.new("RGBA", picture.size, "white")
                picture = pillow.Image.alpha_composite(white, picture.convert("RGBA"))
            pixels = np.atleast_3d(np.asarray(picture.convert("L" if colours == "grey" else "RGB")))
    except Exception as error:  # Pillow's decoders raise types that share no narrower base
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ModelError(f'Cannot read the picture "{path}": {reason.rstrip(".")}.') from None
    return pixels[..., ::-1] if colours == "bgr" else pixels


def resized(image: Array, size: tuple[int, ...]) -> Array:
    """Bilinear and antialiased. One number is the length of the shorter side."""
    pillow, (height, width, channels) = _pillow(), image.shape
    if len(size) == 1:
        size = tuple(size[0] * side // min(height, width) for side in (height, width))
    if size[0] * size[1] > _MOST_PIXELS:  # as a sliver would be, whose shorter side is stretched
        raise ShapeError(f"A picture of {height}x{width} cannot be resized to {size[0]}x{size[1]}: that is too large.")
    picture = pillow.Image.fromarray(image[..., 0] if channels == 1 else image)
    return np.asarray(picture.resize(size[::-1], pillow.Image.Resampling.BILINEAR)).reshape(*size, channels)
