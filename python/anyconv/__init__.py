"""anyconv trains and runs convolutional networks on any CPU and any OpenCL GPU.

Public are the names below, and those in the `__all__` of the modules among them. So are `onnx_backend` and `ort`,
which `import *` leaves out because they load the onnx package. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from . import _native as _native  # a broken installation shows at once
from .errors import DeviceError, Error, ModelError, ShapeError, UnsupportedError

_SUBMODULES = ("data", "init", "layers", "losses", "metrics", "models", "onnx_backend", "ops", "optim", "ort", "plot")
_HOMES = {
    "backends": ("BackendType",),
    "graph": ("Edge", "Parameter"),
    "hardware": (
        *("AvxDevice", "CPUDevice", "Device", "DeviceType", "GPUDevice"),
        *("NNPackDevice", "OpenCLDevice", "TinyCNNDevice", "devices"),
    ),
    "layers.containers": ("Sequential",),
    "layers.base.gradient_check": ("check_gradients",),
    "layers.base.layer": ("Layer",),
    "loading": ("load",),
    "quantization": ("quantize",),
    "randomness": ("seed",),
    "saving": ("save",),
    "session": ("Session",),
}

if TYPE_CHECKING:
    from . import data, init, layers, losses, metrics, models, ops, optim, plot
    from . import onnx_backend as onnx_backend
    from . import ort as ort
    from .backends import BackendType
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
    from .layers.base.gradient_check import check_gradients
    from .layers.base.layer import Layer
    from .layers.containers import Sequential
    from .loading import load
    from .quantization import quantize
    from .randomness import seed
    from .saving import save
    from .session import Session
else:

    def __getattr__(name: str) -> object:
        """Each part is imported on first use, so a program pays only for those that it needs."""
        if name in _SUBMODULES:
            return import_module(f".{name}", __name__)
        for module, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f".{module}", __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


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
    "check_gradients",
    "data",
    "devices",
    "init",
    "layers",
    "load",
    "losses",
    "metrics",
    "models",
    "ops",
    "optim",
    "plot",
    "quantize",
    "save",
    "seed",
]
