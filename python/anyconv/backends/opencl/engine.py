"""The engine of one OpenCL device: its implementation lists, and the linking of their steps."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import pyopencl as cl

from ..._native import Kernel
from ...errors import DeviceError
from ...graph import Node, Primitive
from ...ops import primitives
from ...ops.primitives.attention import ATTENTIONS
from ...ops.primitives.indexing import SHUFFLE
from ...ops.primitives.normalization import MOMENTS, NORMALIZE
from ...ops.primitives.scalar import CAST
from .. import Address, BackendType, Buffer, Engine, Implementation, Segment, Step, View
from ..storage_types import is_reduced
from .libdnn.convolution import Conv2dLibDNNOp, takes_prologue
from .libdnn.matmul import MatmulLibDNNOp
from .libdnn.packing import merged_packs
from .libdnn.squeeze_excite import SqueezeExciteLibDNNOp
from .ops.attention import AttentionLibDNNOp, AttentionOpenCLOp
from .ops.convolution import Conv2dOpenCLOp
from .ops.copy import strided_copy
from .ops.indexing import IndexingOpenCLOp
from .ops.layer_norm import LayerNormOpenCLOp
from .ops.map import ByteCastOpenCLOp, MapOpenCLOp, conversion
from .ops.map_batching import MapBatcher
from .ops.map_merging import merged_maps
from .ops.matmul import MatmulOpenCLOp
from .ops.moments import MomentsOpenCLOp
from .ops.pooling import PoolingLibDNNOp, PoolingOpenCLOp
from .ops.random import UniformOpenCLOp
from .ops.resampling import ResampleOpenCLOp
from .ops.thin_convolution import ThinConvolutionOpenCLOp
from .peak import measure_peak
from .runtime.context import DeviceContext, describe
from .runtime.driver import native_driver
from .runtime.launchers import KernelLauncher, Launch
from .runtime.limits import Limits, power_of_two_below
from .runtime.overlap import ends
from .runtime.precompilation import precompile
from .runtime.segment import Direction, OpenCLSegment
from .runtime.space import OpenCLSpace
from .runtime.transfers import DirectTransfers, StagedTransfers, Transfers
from .runtime.verifier import OpenCLVerifier

_CONVOLUTION = (Conv2dLibDNNOp, ThinConvolutionOpenCLOp, Conv2dOpenCLOp)
_POOLING = (PoolingLibDNNOp, PoolingOpenCLOp)
_IMPLEMENTATIONS: dict[Primitive, Sequence[Callable[[Limits], Implementation]]] = {
    primitives.CONV: _CONVOLUTION,
    primitives.CONV_INPUT_GRAD: _CONVOLUTION,
    primitives.CONV_WEIGHT_GRAD: _CONVOLUTION,
    primitives.MAX_POOL: _POOLING,
    primitives.MAX_POOL_GRAD: _POOLING,
    primitives.AVG_POOL: _POOLING,
    primitives.AVG_POOL_GRAD: _POOLING,
    primitives.MATMUL: (MatmulLibDNNOp, MatmulOpenCLOp),
    **dict.fromkeys(ATTENTIONS, (AttentionLibDNNOp, AttentionOpenCLOp)),
    MOMENTS: (MomentsOpenCLOp,),
    NORMALIZE: (LayerNormOpenCLOp,),
    primitives.MAP: (SqueezeExciteLibDNNOp, MapOpenCLOp),
    CAST: (ByteCastOpenCLOp,),
    primitives.RESAMPLE: (ResampleOpenCLOp,),
    primitives.GATHER: (IndexingOpenCLOp,),
    SHUFFLE: (IndexingOpenCLOp,),
    primitives.SCATTER: (IndexingOpenCLOp,),
    primitives.UNIFORM: (UniformOpenCLOp,),
}


class OpenCLEngine(Engine):
    space: OpenCLSpace
    copy_backend = BackendType.OPENCL
    batcher = MapBatcher()
    recomputes = True

    def __init__(self, context: DeviceContext, device: cl.Device, name: str, limits: Limits | None = None) -> None:
        """`limits` replaces the device's own with lower ones."""
        self.context, self.device, self.name = context, device, name
        self._adopt(limits or Limits.of(device))
        self.space = OpenCLSpace(context, device, self.limits, name)
        self._transfers: Transfers = (
            DirectTransfers(self.space)
            if self.limits.shares_memory
            else StagedTransfers(self.space, context.queues[device].transfer)
        )
        self.verifier = OpenCLVerifier(self)
        self._by_precision = {self.limits.precision: self}

    def _adopt(self, limits: Limits) -> None:
        self.limits, self.stores_side_results = limits, is_reduced(limits.activations)
        self.identity = f"{describe(self.device)} | {self.device.max_compute_units} compute units | {limits.precision}"
        self.implementations = {op: [entry(limits) for entry in ops] for op, ops in _IMPLEMENTATIONS.items()}

    def allowing(self, precision: str) -> OpenCLEngine:
        """The engine for a session's precision. All of a device's share its memory and its programs."""
        if precision not in self._by_precision:
            engine = copy.copy(self)
            engine._adopt(replace(self.limits, precision=precision))
            self._by_precision.setdefault(precision, engine)
        return self._by_precision[precision]

    def takes_prologue(self, convolution: Node) -> bool:
        return takes_prologue(self.limits, convolution)

    def copy(self, source: View, destination: View) -> Hashable:
        if source.buffer.space is not self.space:
            return Direction.UPLOAD
        if destination.buffer.space is not self.space:
            return Direction.DOWNLOAD
        if source.type != destination.type:
            return conversion(self.limits, source, destination)
        return strided_copy(source, destination)

    def merge(self, first: Step, second: Step) -> Step | None:
        return merged_maps(first, second) or merged_packs(first, second)

    def overlaps(self, steps: Sequence[Step]) -> Mapping[int, int]:
        return ends(self.limits, steps)

    def link(self, steps: Sequence[Step], addresses: Mapping[Buffer, Address]) -> Segment:
        launchers = {index: step.kernel for index, step in enumerate(steps) if isinstance(step.kernel, KernelLauncher)}
        kernels = self._kernels(launchers)
        with self.space.exclusive():
            return OpenCLSegment(self.space, self._transfers, steps, kernels, addresses, self.limits)

    def measure_peak(self) -> float:
        return measure_peak(self, self.limits, 1 if self.limits.gpu else self.device.native_vector_width_float)

    def build(self, steps: Iterable[Step]) -> None:
        """Raises the DeviceError that `link` would, if a kernel of these steps cannot be made."""
        launchers = [step.kernel for step in steps if isinstance(step.kernel, KernelLauncher)]
        self.space.hold([kernel for kernel, _ in self._kernels(dict(enumerate(launchers))).values()])

    def _kernels(self, launchers: Mapping[int, KernelLauncher]) -> dict[int, tuple[Kernel, Launch]]:
        """Builds each launcher's kernel, and again in a smaller configuration where it cannot run as it is."""
        kernels: dict[int, tuple[Kernel, Launch]] = {}
        pending = {index: launcher.configure(self.limits.group_size) for index, launcher in launchers.items()}
        try:
            while pending:
                sources = [launch.source for launch in pending.values()]
                precompile(self.context, self.device, sources)
                programs = self.context.build(self.device, sources)
                built, pending = pending, {}
                for index, launch in built.items():
                    with self.space.exclusive():
                        program = programs[launch.source].int_ptr
                        kernel = Kernel(native_driver(), program, launch.name, launch.grid, launch.group)
                        limit = self._group_limit(kernel)
                        if launch.group[0] <= limit:
                            kernels[index] = kernel, launch
                            continue
                        kernel.release()
                    pending[index] = launchers[index].configure(power_of_two_below(limit))
                    if pending[index].group[0] > limit:
                        raise DeviceError(f"{self.name} allows {launch.source} only {limit} work-items.")
        except BaseException:
            self.space.hold([kernel for kernel, _ in kernels.values()])  # so that they are released under the lock
            raise
        with self.space.exclusive():
            self.context.evict()
        return kernels

    def _group_limit(self, kernel: Kernel) -> int:
        return kernel.group_limit(self.device.int_ptr)
