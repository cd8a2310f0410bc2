"""The Device classes, and how a name such as "gpu:1" becomes one."""

from .base import Device, DeviceType, GPUDevice
from .discovery import devices, resolve
from .host import AvxDevice, CPUDevice, NNPackDevice, TinyCNNDevice
from .opencl import OpenCLDevice

__all__ = [
    "AvxDevice",
    "CPUDevice",
    "Device",
    "DeviceType",
    "GPUDevice",
    "NNPackDevice",
    "OpenCLDevice",
    "TinyCNNDevice",
    "devices",
    "resolve",
]
