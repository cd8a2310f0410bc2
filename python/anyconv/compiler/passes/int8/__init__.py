"""The int8 pass: turns what lies between a DEQUANTIZE and a QUANTIZE into integer primitives."""

from .lowering import lower_to_integers

__all__ = ["lower_to_integers"]
