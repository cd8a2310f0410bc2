"""What devices the machine has, and the names by which a session asks for them."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import DeviceError
from .base import Device
from .host import CPUDevice


def devices() -> list[Device]:
    """The devices of this machine, the host first."""
    return [CPUDevice()]


def resolve(wanted: Device | str | Sequence[Device | str]) -> list[Device]:
    """A session's `devices` argument as a list, in order of preference."""
    listed = list(wanted) if isinstance(wanted, (list, tuple)) else [wanted]
    if not listed:
        raise DeviceError('A session needs at least one device, such as "cpu".')
    return list(dict.fromkeys(each if isinstance(each, Device) else _named(each) for each in listed))


def _named(name: object) -> Device:
    if name in ("cpu", "cpu:0", "auto"):
        return CPUDevice()
    raise DeviceError(f"There is no device {name!r}. This machine has {devices()}.")
