// CPU detection: feature flags, cache size and name. Also the floating-point mode of a run.
#pragma once

#include <set>
#include <string>

#include "microkernels/kernels.h"

namespace anyconv {

constexpr bool has_all(std::uint32_t bits, std::uint32_t wanted) { return (bits & wanted) == wanted; }

// Those that the processor has and the operating system supports. They are detected once.
CpuFeatures cpu_features();
std::set<std::string> feature_names(CpuFeatures features);

// What an x86 processor reports. XCR0 has a bit for each kind of register that the system saves on a context switch.
struct X86Report {
  std::uint32_t leaf1_ecx, leaf7_ebx, leaf7_edx, leaf7_1_eax, xcr0, leaf7_ecx = 0;
};

CpuFeatures decode_features(const X86Report& report);

// On x86, what CPUID calls them. Elsewhere the vendor is empty.
struct ProcessorModel {
  std::string vendor;
  unsigned family, model;
};

ProcessorModel processor_model();

// The size of one core's L2 cache, or a usual size if the system does not say.
Index cache_bytes();
// What so many threads can expect to keep in the last level of cache.
Index shared_cache_bytes(int threads);

// The brand string where the processor has one, else its architecture.
std::string processor_name();

// Treats denormals as zero on this thread while it lives; they can make arithmetic ten times slower.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
  std::uint64_t saved_;
};

}  // namespace anyconv
