"""Operators outside the standard that ONNX Runtime runs, as decompositions into standard ones.

`fused.py` and `attention.py` have those that its optimizer writes, and `retired.py` those that ONNX has dropped. The
other four are for quantized models. `builder.py` has the table, and applies it.
"""

from . import attention, bit_widths, channels_last, dynamic_quantization, fused, qlinear, retired
from .builder import decomposed, is_contrib

__all__ = [
    "attention",
    "bit_widths",
    "channels_last",
    "decomposed",
    "dynamic_quantization",
    "fused",
    "is_contrib",
    "qlinear",
    "retired",
]
