"""Decoding a plain colour JPEG with OpenCV, only as far down as it is needed.

OpenCV has the same libjpeg-turbo as Pillow. But it writes straight into an array, where Pillow pads each pixel to four
bytes and copies them twice.
"""

from __future__ import annotations

import struct

import numpy as np

from ..graph import Array
from .formats import opencv

_BASELINE_FRAME, _RESTART_INTERVAL, _SCAN, _END = 0xFFC0, 0xFFDD, 0xFFDA, b"\xff\xd9"  # markers
_MARGIN = 2  # rows, since upsampling the chroma reads the next one


def _shortened(contents: bytes, rows: int) -> bytes:
    """The same JPEG with a lower height in its header, if it is one scan from top to bottom.

    Huffman decoding takes most of the time and cannot skip ahead, but it can stop early. The end marker is left off, or
    libjpeg would complain of the unread bytes before it.
    """
    offset, frame, marker = 2, 0, 0
    while marker != _SCAN:
        marker, length, first_byte = struct.unpack(">HHB", contents[offset : offset + 5].ljust(5, b"\0"))
        if not 0xFF00 < marker < 0xFFFF or marker == _RESTART_INTERVAL:
            return contents
        frame, offset = offset + 5 if marker == _BASELINE_FRAME else frame, offset + 2 + length
    end, has_all_channels = contents.find(_END, offset), first_byte == 3
    if not (frame and has_all_channels and end > 0 and rows + 16 < int.from_bytes(contents[frame : frame + 2], "big")):
        return contents
    return b"".join([contents[:frame], rows.to_bytes(2, "big"), memoryview(contents)[frame + 2 : end]])


def decode(contents: bytes, reduction: int, rows: int) -> Array | None:
    """At least the first `rows` of the RGB image that is `reduction` times smaller; or None if it is damaged."""
    cv2, shortened = opencv(), _shortened(contents, (rows + _MARGIN) * reduction)
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{reduction}") if reduction > 1 else 0  # the bit for the size alone
    pixels: Array | None = cv2.imdecode(np.frombuffer(shortened, np.uint8), flags)
    return pixels
