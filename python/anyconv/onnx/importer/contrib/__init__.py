"""Operators outside the standard that ONNX Runtime runs, as decompositions into standard ones.

`fused.py` has those that its optimizer writes, `dynamic_quantization.py` and `channels_last.py` those that it writes
for quantized models, and `retired.py` those that ONNX has dropped. `builder.py` has the table, and applies it.
"""

from . import channels_last, dynamic_quantization, fused, retired
from .builder import decomposed, is_contrib

__all__ = ["channels_last", "decomposed", "dynamic_quantization", "fused", "is_contrib", "retired"]
