"""CPU dispatch: the choice of an instruction set (ISA), and of its GEMM micro-kernels."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from ...errors import DeviceError
from . import native

# The values of ANYCONV_MAX_ISA. Each allows those before it in its row.
_LEVELS = [
    ("generic", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"),
    ("generic", "neon", "neon_dot", "neon_i8mm"),
]


class Microkernels(NamedTuple):
    float32: native.Float32Gemm
    bf16: native.Bf16Gemm | None = None


@functools.cache
def microkernels() -> dict[str, Microkernels]:
    """By the name of an instruction set, or of a bf16 extension of one."""
    found = {}
    for gemm in native.float32_gemms():
        base = gemm.instruction_set.name
        found[base] = Microkernels(gemm)
        found |= {
            bf16.name: Microkernels(gemm, bf16) for bf16 in native.bf16_gemms() if bf16.instruction_set.name == base
        }
    return found


def instruction_sets() -> list[str]:
    """Those that were built and that this processor supports, the fastest last."""
    return list(microkernels())


def choose_instruction_set(requested: str | None) -> str:
    available = instruction_sets()
    if requested is not None:
        if requested not in available:
            raise DeviceError(f'This machine cannot run "{requested}" kernels. It has {", ".join(available)}.')
        return requested
    given = os.environ.get("ANYCONV_MAX_ISA", "")
    limit = given.lower() or available[-1]
    if limit in available:
        return limit
    for levels in _LEVELS:
        if limit in levels:
            return [name for name in levels[: levels.index(limit)] if name in available][-1]
    names = dict.fromkeys(name for levels in _LEVELS for name in levels)
    raise DeviceError(f'ANYCONV_MAX_ISA must be one of {", ".join(names)}, got "{given}".')


def choose_int8_gemm(requested: str | None) -> native.Int8Gemm | None:
    """The fastest int8 micro-kernel of the chosen instruction set, within the same limit. Plain NEON has none."""
    base = microkernels()[choose_instruction_set(requested)].float32.instruction_set.name
    limit = requested or os.environ.get("ANYCONV_MAX_ISA", "").lower()
    beyond = {f"{name}_int8" for levels in _LEVELS if limit in levels for name in levels[levels.index(limit) + 1 :]}
    allowed = [gemm for gemm in native.int8_gemms() if gemm.instruction_set.name == base and gemm.name not in beyond]
    return allowed[-1] if allowed else None
