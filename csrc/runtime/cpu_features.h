// CPU feature flags. Each table or record of micro-kernels states the ones that it needs, and cpu.h detects them.
#pragma once

#include <cstdint>

namespace anyconv {

using CpuFeatures = std::uint32_t;

namespace cpu {
constexpr CpuFeatures avx = 1 << 0;
constexpr CpuFeatures fma = 1 << 1;
constexpr CpuFeatures avx2 = 1 << 2;
constexpr CpuFeatures avx512f = 1 << 3;
constexpr CpuFeatures neon = 1 << 4;
constexpr CpuFeatures avx512bw = 1 << 5;
constexpr CpuFeatures avx512vl = 1 << 6;
constexpr CpuFeatures avx512_bf16 = 1 << 7;
constexpr CpuFeatures amx_bf16 = 1 << 8;  // with AMX-TILE, and the system's permission
constexpr CpuFeatures avx512_vnni = 1 << 9;
constexpr CpuFeatures avx_vnni = 1 << 10;
constexpr CpuFeatures amx_int8 = 1 << 11;  // likewise
constexpr CpuFeatures neon_dot = 1 << 12;
constexpr CpuFeatures neon_i8mm = 1 << 13;
}  // namespace cpu

}  // namespace anyconv
