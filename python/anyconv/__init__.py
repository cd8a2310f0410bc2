"""anyconv trains and runs convolutional networks on any CPU and any OpenCL GPU.

Public are the names below, and those in the `__all__` of `layers`, `losses`, `models`, `ops` and `optim`. Every other
module is internal.
"""

from . import layers, losses, models, ops, optim
from .backends import BackendType
from .errors import DeviceError, Error, ModelError, ShapeError, UnsupportedError
from .graph import Edge, Parameter
from .hardware import (
    AvxDevice,
    CPUDevice,
    Device,
    DeviceType,
    GPUDevice,
    NNPackDevice,
    OpenCLDevice,
    TinyCNNDevice,
    devices,
)
from .layers.containers import Sequential
from .layers.layer import Layer
from .onnx import load
from .randomness import seed
from .saving import save
from .session import Session

__version__ = "0.1.0"

__all__ = [
    "AvxDevice",
    "BackendType",
    "CPUDevice",
    "Device",
    "DeviceError",
    "DeviceType",
    "Edge",
    "Error",
    "GPUDevice",
    "Layer",
    "ModelError",
    "NNPackDevice",
    "OpenCLDevice",
    "Parameter",
    "Sequential",
    "Session",
    "ShapeError",
    "TinyCNNDevice",
    "UnsupportedError",
    "devices",
    "layers",
    "load",
    "losses",
    "models",
    "ops",
    "optim",
    "save",
    "seed",
]
