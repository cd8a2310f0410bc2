"""The image formats that are opened. A file's signature picks the decoder, whatever its name."""

from __future__ import annotations

import re
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..errors import ModelError, UnsupportedError
from ..system.files import diagnose, reading
from .tiff import open_tiff

MOST_PIXELS = 1 << 28  # room for a phone's 200 megapixels, and a bound on a decompression bomb

_NEEDS_EXTRA = 'Images need the `images` extra: pip install "anyconv[images]".'
_HEAD_BYTES = 64
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # a TIFF tag, and its bits


class _Format(NamedTuple):
    name: str
    signature: bytes  # a regular expression
    suffixes: str  # by which a folder's images are found; none for a rare format
    plugin: str  # of Pillow


_FORMATS = (
    _Format("JPEG", rb"\xff\xd8\xff", ".jfif .jpe .jpeg .jpg .mpo", "Jpeg"),
    _Format("PNG", rb"\x89PNG\r\n", ".png", "Png"),
    _Format("TIFF", rb"II[*+]\0|MM\0[*+]", ".tif .tiff", "Tiff"),
    _Format("WebP", rb"RIFF....WEBP", ".webp", "WebP"),
    _Format("AVIF", rb"....ftyp(....)*avi[fs]", ".avif", "Avif"),
    _Format("HEIC", rb"....ftyp(he[iv][cxms]|m[is]f1)", ".heic .heif .hif", "Heif"),
    _Format("BMP", rb"BM.{13}\0\0\0", ".bmp", "Bmp"),
    _Format("GIF", rb"GIF8[79]a", ".gif", "Gif"),
    _Format("PNM", rb"P[1-6]\s+[\d#]", ".pbm .pgm .pnm .ppm", "Ppm"),
    _Format("JPEG 2000", rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ", "", "Jpeg2K"),
    _Format("PSD", rb"8BPS", "", "Psd"),
    _Format("QOI", rb"qoif", "", "Qoi"),
    _Format("DDS", rb"DDS ", "", "Dds"),
    _Format("SGI", rb"\x01\xda[\0\1]\x01", "", "Sgi"),
    _Format("Sun raster", rb"\x59\xa6\x6a\x95", "", "Sun"),
    _Format("ICO", rb"\0\0\x01\0", "", "Ico"),
    _Format("PCX", rb"\n[\0\2\3\5]\x01", "", "Pcx"),
    _Format("TGA", rb".[\0\1][\1\2\3\t\n\v].{13}[\1\x08\x10\x18\x20]", "", "Tga"),  # a plausible header
)
SUFFIXES = frozenset(suffix for each in _FORMATS for suffix in each.suffixes.split())
# Most raw files begin as a TIFF, of which Pillow would read a thumbnail.
_RAW_SUFFIXES = frozenset(".arw .cr2 .cr3 .dng .nef .orf .pef .raf .rw2 .srw".split())  # noqa: SIM905
_OTHER_SUFFIXES = _RAW_SUFFIXES | {".dcm", ".exr", ".hdr", ".j2k", ".jp2", ".jxl", ".pcx", ".psd", ".qoi", ".tga"}


def pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise UnsupportedError(_NEEDS_EXTRA) from None
    return PIL


def opencv() -> Any:
    try:
        cv2 = import_module("cv2")
    except ImportError:
        raise UnsupportedError(_NEEDS_EXTRA) from None
    if not hasattr(cv2, "IMREAD_COLOR_RGB"):  # another of its distributions may hide the one that the extra installs
        raise UnsupportedError(f"Images need OpenCV 4.11 or later, and {cv2.__file__} is older. Upgrade it.")
    return cv2


def _format_of(head: bytes) -> _Format | None:
    return next((each for each in _FORMATS if re.match(each.signature, head, re.DOTALL)), None)


def is_image(path: Path) -> bool:
    """By its name or a usual format's signature. It may be in a format that cannot be read."""
    if path.suffix.lower() in SUFFIXES | _OTHER_SUFFIXES:
        return True
    if not path.is_file():
        return False
    with reading(path), path.open("rb") as file:
        found = _format_of(file.read(_HEAD_BYTES))
    return found is not None and bool(found.suffixes)


def _decoder(found: _Format) -> Any:
    is_heic = found.name == "HEIC"
    try:
        module = import_module("pillow_heif" if is_heic else f"PIL.{found.plugin}ImagePlugin")
    except ImportError:
        cure = "pillow-heif" if is_heic else "--upgrade pillow"
        raise ModelError(f"{found.name} needs a decoder: pip install {cure}") from None
    return getattr(module, f"{found.plugin}ImageFile")


def open_image(file: BinaryIO, suffix: str) -> Any:
    """The file's one image, not yet decoded.

    `PIL.Image.open` would try every plugin, of which one runs Ghostscript, and its limit on pixels is a global that
    refuses a phone's photos. Given a path and not a file, Pillow would map it, and then garble a turned TIFF.
    """
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    found = _format_of(head)
    if found is None or (found.name == "TIFF" and suffix.lower() in _RAW_SUFFIXES):
        names = ", ".join(each.name for each in _FORMATS if each.suffixes)
        raise ModelError(diagnose(head) or f"it is not in a format that is read. Convert it to one of {names}")
    file.seek(0)
    image = open_tiff(file) if found.name == "TIFF" else _decoder(found)(file)
    if found.name == "JPEG 2000" and image.mode != "I;16" and _jpeg_2000_bits(file) > 8:
        raise ModelError("it is JPEG 2000 with colours of over 8 bits, which would be cut to 8. Convert it to PNG")
    _select_only_frame(image)
    if image.width * image.height > MOST_PIXELS:
        raise ModelError(f"it is {image.height}x{image.width}, over the limit of {MOST_PIXELS:,} pixels. Shrink it")
    return image


def _jpeg_2000_bits(file: BinaryIO) -> int:
    """Of the first component, from the codestream's SIZ segment."""
    file.seek(0)
    segment = re.search(rb"\xff\x4f\xff\x51.{38}(.)", file.read(1 << 16), re.DOTALL)
    return (ord(segment[1]) & 0x7F) + 1 if segment else 8


def _select_only_frame(image: Any) -> None:
    """Previews, masks, depth maps and layers are no frames. JPEG's decoder sees only an MPO's primary image."""
    if image.format == "PSD" or not getattr(image, "is_animated", False):
        return
    primary, area = image.tell(), image.width * image.height

    def is_frame(index: int) -> bool:
        if image.format == "TIFF":
            image.seek(index)
            return not image.tag_v2.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK
        if image.format == "HEIF":
            image.seek(index)
            return bool(image.width * image.height >= area)
        return True

    first, *others = list(islice(filter(is_frame, range(image.n_frames)), 2)) or [primary]
    if others:
        raise ModelError(f"it has {image.n_frames:,} pages or frames, and a sample is one. Save each as its own file")
    image.seek(first)
