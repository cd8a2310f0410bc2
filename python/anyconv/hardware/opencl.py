"""OpenCLDevice: a GPU or a CPU, through its OpenCL driver."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..compiler.pipeline import reference
from ..compiler.verification.verifier import require_plain_kernels
from ..graph.arrays import clean, input_type, numbers
from ..ops.functional.arguments import integer
from .base import Device, DeviceType, GPUDevice
from .host import CPUDevice
from .opencl_engines import DevicePath, Listed, find, listed

if TYPE_CHECKING:
    import pyopencl
    import pyopencl.array


def opencl_devices() -> list[OpenCLDevice]:
    """GPUs first."""
    return [_made(each) for each in listed()]


def _made(listing: Listed) -> OpenCLDevice:
    device: OpenCLDevice = object.__new__(_OpenCLGPU if listing.kind == "GPU" else _OpenCLCPU)
    Device.__init__(device, DeviceType[listing.kind], listing.id)
    device._listing, device._target = listing, listing.path.target
    return device


class OpenCLDevice(Device):
    """OpenCL device number `id` among those of `device_type`; with None, among all of them, GPUs first.

    It is also a GPUDevice or a CPUDevice, as its hardware is.
    """

    _listing: Listed

    def __new__(cls, device_type: DeviceType | str | None = None, id: int = 0) -> OpenCLDevice:
        return _made(find(None if device_type is None else DeviceType(device_type).name, id))

    def __init__(self, device_type: DeviceType | str | None = None, id: int = 0) -> None:
        """`__new__` has done everything, since the class depends on the hardware."""

    @property
    def _path(self) -> DevicePath:
        return self._listing.path

    @property
    def queue(self) -> pyopencl.CommandQueue:
        """The queue that runs this device's kernels. A session reads pyopencl arrays on it without copying them."""
        return self._path().space.queue

    def to_device(self, array: Any) -> pyopencl.array.Array:
        """A copy of `array` on this device, as float32, int64 or bool. It is safe beside other threads' sessions.

        uint8 counts as pixels and becomes float32, so convert labels to int64 first.
        """
        host = numbers(array, "The argument of to_device")
        return self._path().space.array(clean(host, input_type(host.dtype)))

    def partition(self, n: int) -> list[OpenCLDevice]:
        """`n` sub-devices with equal shares of the compute units, in one context."""
        count = integer(n, "n", 1, "partition")
        self._path.part(count, 0)()  # a driver that cannot says so now
        return [_made(self._listing._replace(path=self._path.part(count, index))) for index in range(count)]

    def _check_works(self) -> None:
        """Raises a DeviceError unless the driver can make a context, and its plain kernels give right answers."""
        require_plain_kernels(self._path(), reference)

    def __reduce__(self) -> tuple[Any, ...]:
        return _made, (self._listing,)

    def __repr__(self) -> str:
        return f'OpenCLDevice("{self._path}", {self._listing.name}, {self.device_type.name})'


class _OpenCLGPU(OpenCLDevice, GPUDevice):
    pass


class _OpenCLCPU(OpenCLDevice, CPUDevice):
    pass
