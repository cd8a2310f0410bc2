"""The rates of CPU cores, by microarchitecture.

They are looked up and never timed, since a plan's algorithms, and so its bits, must be the same in every process.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from . import native


@dataclass(frozen=True)
class Core:
    """The defaults were measured on Zen 3. Cycles are those of a nominal 3 GHz."""

    macs_per_cycle: Mapping[str, int] = field(default_factory=dict)  # of the micro-kernels whose own figure is off here
    memory_bytes_per_second: float = 11e9  # that one core can stream
    cache_bytes_per_second: float = 36e9  # the same from the last level of cache
    cores_that_saturate_memory: int = 6
    paired_speed_ups: Mapping[str, float] = field(default_factory=dict)  # by micro-kernel, where adders are spare
    has_mesh: bool = False  # between the cores and the last level of cache, which changes how kernels prefetch

    def rate(self, gemm: native.GemmMicrokernel) -> int:
        return self.macs_per_cycle.get(gemm.name, gemm.macs_per_cycle)

    def paired_speed_up(self, gemm: native.GemmMicrokernel) -> float:
        """Of Winograd's inner product. Where additions take the FMA units' turns, three products take four."""
        return self.paired_speed_ups.get(gemm.name, 3 / 4)


# Measured on Ice Lake. AVX-512 lowers the clock, and one core fetches little of what the socket could deliver.
# VDPBF16PS gains nothing on Intel, which issues one in the time of two FMAs.
# AMX's is the mean of a core's time alone and beside a busy hyperthread. The first alone would cost a shared host more.
_XEON = Core({"avx512_f32": 22, "avx512_bf16": 22, "amx": 150}, 8e9, 14e9, cores_that_saturate_memory=12, has_mesh=True)
_XEON_MODELS = {0x55, 0x6A, 0x6C, 0x8F, 0xCF, 0xAD, 0xAE}  # from Skylake to Granite Rapids
_OTHER_INTEL = Core({"avx512_bf16": 32})
_ZEN_1 = Core({"avx2_f32": 8})  # 128-bit units
_ZEN_4 = Core({"avx512_f32": 16, "avx512_bf16": 32})  # 256-bit units
_ZEN_5 = Core({"avx512_bf16": 52}, paired_speed_ups={"avx512_f32": 1.35, "avx2_f32": 1.1})


def core_of(vendor: str, family: int, model: int) -> Core:
    if vendor == "GenuineIntel":
        return _XEON if family == 6 and model in _XEON_MODELS else _OTHER_INTEL
    if vendor == "AuthenticAMD" and family == 0x17 and model < 0x30:
        return _ZEN_1
    return {0x19: _ZEN_4, 0x1A: _ZEN_5}.get(family, Core()) if vendor == "AuthenticAMD" else Core()
