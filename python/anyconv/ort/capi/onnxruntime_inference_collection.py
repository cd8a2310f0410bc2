"""Where ONNX Runtime defines its classes, and so where programs and type annotations sometimes look for them."""

from anyconv.ort.binding import IOBinding
from anyconv.ort.session import InferenceSession
from anyconv.ort.values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
