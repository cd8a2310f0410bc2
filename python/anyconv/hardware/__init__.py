"""The Device classes, and how a name such as "gpu:1" becomes one."""

from .base import Device, DeviceType, GPUDevice
from .discovery import devices, resolve
from .host import AvxDevice, CPUDevice, NNPackDevice, TinyCNNDevice

__all__ = [
    "AvxDevice",
    "CPUDevice",
    "Device",
    "DeviceType",
    "GPUDevice",
    "NNPackDevice",
    "TinyCNNDevice",
    "devices",
    "resolve",
]
