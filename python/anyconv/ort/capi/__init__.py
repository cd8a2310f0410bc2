"""The modules from which programs import ONNX Runtime's exceptions and classes.

Imports are absolute here, since `sys.modules["onnxruntime"] = anyconv.ort` has them loaded under that name too.
"""

from anyconv.ort.capi import onnxruntime_inference_collection, onnxruntime_pybind11_state

_pybind_state = onnxruntime_pybind11_state

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
