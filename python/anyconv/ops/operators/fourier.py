"""The short-time Fourier transform (STFT), as a convolution with the windowed Fourier basis."""

from __future__ import annotations

import math

import numpy as np

from ...graph import FLOAT, Edge, as_edge, call, operator, shape_error, subject
from ...graph.limits import require_constant
from ..primitives.views import reshape
from .checks import integers, require_float


def _number(edge: Edge, what: str) -> int:
    found = integers(edge, what)
    if len(found) != 1:
        raise shape_error(f"needs one integer as its {what}, got {found}.")
    return found[0]


@operator("STFT")
def stft(x: Edge, step: Edge, window: Edge | None = None, length: Edge | None = None, *, onesided: int = 1) -> Edge:
    """A last axis of 2 holds complex numbers, and one of 1 real ones. PyTorch leaves the latter out."""
    require_float(x, window)
    x = x[..., None] if x.ndim == 2 else x
    if x.ndim != 3 or x.shape[2] not in (1, 1 if onesided else 2):
        raise shape_error(f"expects a shape of (batch, samples, 1), or of 2 unless it is onesided; got {x.shape}.")
    usual = x.shape[1] if window is None else math.prod(window.shape)
    points, parts = usual if length is None else _number(length, "frame length"), x.shape[2]
    if not 0 < points <= x.shape[1] or (window is not None and window.shape != (points,)):
        raise shape_error(f"cannot cut shape {x.shape} into frames of {points}, with the window {window}.")
    require_constant(subject(), 4 * parts * points**2, FLOAT)
    units = np.eye(points)[:, None] * np.array([1, 1j][:parts])[:, None]
    spectra = np.fft.fft(units)[..., : points // 2 + 1 if onesided else None]
    filters = as_edge(np.stack([spectra.real, spectra.imag], -1).reshape(points, parts, -1).T)
    y = call(
        "Conv", x.transpose(1, 2), filters if window is None else filters * window, strides=[_number(step, "step")]
    )
    return reshape(y.transpose(1, 2), (x.shape[0], y.shape[2], spectra.shape[2], 2))
