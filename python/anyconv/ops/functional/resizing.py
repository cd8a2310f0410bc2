"""Interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from ...errors import ModelError
from ...graph import Edge, as_edge, call, shape_error, subject, unsupported
from ...graph.limits import MAX_EXTENT
from ..operators.checks import require_images
from .arguments import Ints, choice, per_axis, real

# For each of PyTorch's modes: the spatial axes that it is for, if not any number, and Resize's attributes.
MODES: dict[str, tuple[int | None, dict[str, Any]]] = {
    "nearest": (None, {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
    "nearest-exact": (None, {"mode": "nearest", "nearest_mode": "round_prefer_ceil"}),
    "linear": (1, {"mode": "linear"}),
    "bilinear": (2, {"mode": "linear"}),
    "bicubic": (2, {"mode": "cubic"}),
    "trilinear": (3, {"mode": "linear"}),
    "area": (None, {}),
}


def interpolate(
    input: Edge,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Edge:
    """Resizes the axes after the channels to `size`, or by `scale_factor`."""
    suited, attrs = MODES[choice(mode, "mode", list(MODES))]
    spatial = suited or min(max(as_edge(input).ndim - 2, 1), 3)
    require_images(input, spatial)
    if (size is None) == (scale_factor is None):
        raise ModelError(f"{subject()} needs either `size` or `scale_factor`.")
    if (align_corners is not None and suited is None) or (antialias and suited != 2):
        raise ModelError(f'{subject()} cannot set {"antialias" if antialias else "align_corners"} in mode "{mode}".')
    if antialias and align_corners:
        raise unsupported("sets both antialias and align_corners, which is not supported.")
    if align_corners:
        attrs = {**attrs, "coordinate_transformation_mode": "align_corners"}
    if antialias:
        attrs = {**attrs, "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}

    if size is None:
        given = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * spatial
        factors = [real(factor, "scale_factor", 1 / MAX_EXTENT, MAX_EXTENT) for factor in given]
        if len(factors) != spatial or any(int(n) * f < 1 for n, f in zip(input.shape[2:], factors, strict=False)):
            raise shape_error(f"cannot scale shape {input.shape} by {scale_factor}.")
        if not recompute_scale_factor and mode != "area":
            return call("Resize", input, None, [1.0, 1.0, *factors], **attrs)
        ratios = [Fraction(factor).limit_denominator() for factor in factors]
        size = [n * ratio.numerator // ratio.denominator for n, ratio in zip(input.shape[2:], ratios, strict=True)]
    sizes = per_axis(size, spatial, "size")
    if mode == "area":
        return call("AdaptiveAveragePool", input, output_size=sizes)
    return call("Resize", input, None, None, [*input.shape[:2], *sizes], **attrs)
