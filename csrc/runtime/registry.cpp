// CMakeLists.txt defines the lists, with an ENTRY(namespace) for each call of add_instruction_set and of
// add_gemm_microkernel.
#include "runtime/registry.h"

#include "runtime/cpu.h"

namespace anyconv {

// clang-format off
#define ENTRY(name) namespace name { extern const Kernels kernels; }
ANYCONV_INSTRUCTION_SETS
#undef ENTRY
#define ENTRY(name) namespace name { extern const Float32Gemm gemm; }
ANYCONV_FLOAT32_GEMMS
#undef ENTRY
#define ENTRY(name) namespace name { extern const Bf16Gemm gemm; }
ANYCONV_BF16_GEMMS
#undef ENTRY
#define ENTRY(name) namespace name { extern const Int8Gemm gemm; }
ANYCONV_INT8_GEMMS
#undef ENTRY
// clang-format on

namespace {

template <class Record>
std::vector<const Record*> supported(std::initializer_list<const Record*> built, CpuFeatures available) {
  std::vector<const Record*> found;
  for (const Record* record : built) {
    if (has_all(available, record->features)) found.push_back(record);
  }
  return found;
}

}  // namespace

std::vector<const Kernels*> instruction_sets(CpuFeatures available) {
#define ENTRY(name) &name::kernels,
  return supported({ANYCONV_INSTRUCTION_SETS}, available);
#undef ENTRY
}

#define ENTRY(name) &name::gemm,
std::vector<const Float32Gemm*> float32_gemms(CpuFeatures available) {
  return supported<Float32Gemm>({ANYCONV_FLOAT32_GEMMS}, available);
}

std::vector<const Bf16Gemm*> bf16_gemms(CpuFeatures available) {
  return supported<Bf16Gemm>({ANYCONV_BF16_GEMMS}, available);
}

std::vector<const Int8Gemm*> int8_gemms(CpuFeatures available) {
  return supported<Int8Gemm>({ANYCONV_INT8_GEMMS}, available);
}
#undef ENTRY

}  // namespace anyconv
