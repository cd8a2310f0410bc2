// The registry of micro-kernels: all that were built, filtered by the CPU features that they need.
#pragma once

#include <vector>

#include "microkernels/int8.h"

namespace anyconv {

// The fastest comes last.
std::vector<const Kernels*> instruction_sets(CpuFeatures available);
std::vector<const Float32Gemm*> float32_gemms(CpuFeatures available);
std::vector<const Bf16Gemm*> bf16_gemms(CpuFeatures available);
std::vector<const Int8Gemm*> int8_gemms(CpuFeatures available);

}  // namespace anyconv
