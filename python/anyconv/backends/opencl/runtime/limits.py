"""Device limits and capabilities: all that kernels and the cost model may assume about a device."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import pyopencl as cl

from ....graph import Node, Primitive
from ...precisions import FP32, PRECISIONS, TF32
from ...storage_types import FLOAT32, StorageType
from .architectures import Architecture, architecture_of
from .driver import compute_capability, is_gpu, takes_inline_ptx
from .tensor_cores import TensorCore, tensor_cores_for

LARGEST_GROUP = 256  # work-items; no kernel gains from more
MAX_ELEMENTS = 2**31 - 2**20  # of one tensor: kernels index with `int`, and a grid's surplus must fit too
ARGUMENT_BYTES = 1024  # of a kernel, that every device takes
LAUNCH_SECONDS = 4e-6


def power_of_two_below(number: int) -> int:
    """The largest that is at most `number`, and at least 1."""
    return 1 << (max(number, 1).bit_length() - 1)


def power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


@dataclass(frozen=True)
class Limits:
    gpu: bool
    compute_units: int  # the cores, which each run whole work-groups
    group_size: int  # work-items, a power of two
    local_bytes: int
    largest_block: int
    capacity: int
    tensor_cores: tuple[TensorCore, ...] = ()
    precision: str = "fp32"  # the lowest that a session allows
    shares_memory: bool = False  # with the host
    has_watchdog: bool = False  # whether the system may reset the device during a long launch
    overlaps_queues: bool = False  # whether two may write parts of one buffer at once, which OpenCL leaves undefined
    architecture: Architecture = field(default_factory=Architecture)

    @classmethod
    def of(cls, device: cl.Device) -> Limits:
        group_size = min(device.max_work_group_size, device.max_work_item_sizes[0], LARGEST_GROUP)
        architecture = architecture_of(device)
        return cls(
            is_gpu(device),
            ceil_div(device.max_compute_units, architecture.reported_units),
            power_of_two_below(group_size),
            device.local_mem_size,
            device.max_mem_alloc_size,
            device.global_mem_size,
            tensor_cores_for(compute_capability(device)),
            shares_memory=bool(device.host_unified_memory),
            has_watchdog=is_gpu(device) and not takes_inline_ptx(device),  # those preempt a kernel at any instruction
            overlaps_queues=takes_inline_ptx(device),
            architecture=architecture,
        )

    @property
    def registers(self) -> int:
        """That a work-item can have without spilling."""
        return self.architecture.registers

    def reserving(self, registers: int) -> Limits:
        """With so many fewer for a work-item."""
        return replace(self, architecture=self.architecture._replace(registers=self.registers - registers))

    def for_operands_of(self, gemm: Node) -> Limits:
        """Even in float32, tensor cores may multiply what they do not have to round."""
        is_free = gemm.attrs.get("fits_tf32") and self.precision == FP32.name
        return replace(self, precision=TF32.name) if is_free else self

    @property
    def has_few_registers(self) -> bool:
        """Whether kernels that have no estimate of their own take their leaner form."""
        return self.registers <= 128

    @property
    def activations(self) -> StorageType:
        """What feature maps may be stored as."""
        return PRECISIONS[self.precision].activations

    def operand_type(self, gemm: Primitive, *channels: int) -> StorageType:
        """What a GEMM's operands are stored as. 16-bit ones are read in vectors, which must divide the `channels`."""
        is_rounded = gemm in PRECISIONS[self.precision].gemms and all(count % 4 == 0 for count in channels)
        return self.activations if is_rounded else FLOAT32

    def tensor_cores_of(self, type: StorageType) -> list[TensorCore]:
        """Those that multiply operands of this type, and that the precision allows."""
        allowed = PRECISIONS[self.precision].operands
        return [core for core in self.tensor_cores if core.storage is type and core.name in allowed]

    @property
    def most_floats(self) -> int:
        """In one tensor."""
        return min(self.largest_block // 4, MAX_ELEMENTS)

    @property
    def busy_items(self) -> int:
        """Work-items that keep the device busy."""
        return self.compute_units * 1024

    # OpenCL reports no rates. These typical ones need only rank the claims on one device.

    @property
    def flops(self) -> float:
        return self.compute_units * (600e9 if self.gpu else 30e9)

    @property
    def bandwidth(self) -> float:
        return self.compute_units * (20e9 if self.gpu else 5e9)
