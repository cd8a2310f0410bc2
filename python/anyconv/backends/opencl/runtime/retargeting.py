"""PTX retargeting: the way to Hopper's sm_90a instructions, which NVIDIA's OpenCL compiler does not offer.

A kernel writes them as marked comments in its inline assembly. The driver's binary is PTX text, so the host can turn
them on and build again from that.
"""

from __future__ import annotations

import re

_MARK = "//sm_90a "


def needs_retargeting(text: str) -> bool:
    return _MARK in text


def retargeted(binary: bytes) -> bytes:
    """Of a program with one kernel. Its launch bound, which OpenCL C cannot express, moves into the kernel's header."""
    ptx = binary.decode(errors="replace")
    for bound in set(re.findall(rf"exit; {_MARK}(\.minnctapersm \d+)", ptx)):
        ptx = re.sub(r"\.reqntid.*", rf"\g<0>\n{bound}", ptx.replace(f"exit; {_MARK}{bound}", ""))
    return re.sub(r"\.target sm_90\b", ".target sm_90a", ptx.replace(_MARK, "")).encode()
