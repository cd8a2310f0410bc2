"""Every place where a model can run on this machine. The end-to-end tests go through them all."""

from dataclasses import dataclass
from functools import partial

import pytest

import anyconv as ac
from anyconv.backends import BackendType, Target
from anyconv.backends.cpu import host_engine, instruction_sets
from anyconv.backends.cpu.isa import microkernels

BF16_SETS = [isa for isa in instruction_sets() if host_engine(isa=isa, precision="bf16").costs.uses_bf16]
SPLIT_SETS = [isa for isa in instruction_sets() if host_engine(isa=isa).costs.splits]
# Those that differ in float32. One that splits has all the claims of the instruction set that it extends.
_EXTENDED = {microkernels()[isa].float32.instruction_set.name: isa for isa in SPLIT_SETS}
FLOAT32_SETS = [_EXTENDED.get(isa, isa) for isa, kernels in microkernels().items() if kernels.bf16 is None]


def _engine(isa, settings):
    return host_engine(threads=settings.threads, isa=isa, precision=settings.precision)


def opencl_device():
    if not any(isinstance(device, ac.OpenCLDevice) for device in ac.devices()):
        pytest.skip("no OpenCL driver is installed")
    return ac.OpenCLDevice()


class HostWith(ac.CPUDevice):
    """The host, held to one instruction set as ANYCONV_MAX_ISA would hold it."""

    def __init__(self, isa):
        super().__init__()
        self._target = Target(partial(_engine, isa), self._target.backends)


class DeviceOf(ac.Device):
    def __init__(self, engine):
        super().__init__("cpu")
        backends = {entry.backend for entries in engine.implementations.values() for entry in entries}
        self._target = Target(lambda settings: engine, frozenset(map(BackendType, backends)))


@dataclass(frozen=True)
class Place:
    name: str
    device: object  # makes the session's `devices`
    backend: str
    share: float = 1.0  # of a test's random cases, where each is slow to compile

    @property
    def is_opencl(self):
        return self.device is opencl_device

    def cases(self, count):
        return range(max(1, round(count * self.share)))

    def session(self, model, **options):
        return ac.Session(model, self.device(), backend=self.backend, **options)


PLACES = [
    Place("tinycnn", ac.TinyCNNDevice, "tinycnn"),
    *(
        Place(f"{backend}-{isa}", partial(HostWith, isa), backend)
        for backend in ("avx", "nnpack")
        for isa in FLOAT32_SETS
    ),
    Place("opencl", opencl_device, "opencl", share=0.2),
    Place("libdnn", opencl_device, "libdnn", share=0.2),
]

# One place for each backend, with the best instruction set, for tests that are slow and ask nothing of the kernels.
BACKENDS = [PLACES[0], Place("avx", ac.CPUDevice, "avx"), Place("nnpack", ac.CPUDevice, "nnpack"), *PLACES[-2:]]
