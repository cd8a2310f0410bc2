#include "runtime/machine.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#endif
#if __has_include(<unistd.h>)
#include <unistd.h>
#endif

namespace anyconv {

// clang-format off
namespace generic { extern const Kernels kernels; }
namespace generic16 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
// clang-format on

namespace {

#if defined(__x86_64__)
constexpr std::uint64_t flush_bits = 0x8040;  // flush to zero, and denormals are zero
std::uint64_t float_control() { return _mm_getcsr(); }
void set_float_control(std::uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
constexpr std::uint64_t flush_bits = 1 << 24;
std::uint64_t float_control() {
  std::uint64_t bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_control(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
constexpr std::uint64_t flush_bits = 0;
std::uint64_t float_control() { return 0; }
void set_float_control(std::uint64_t) {}
#endif

}  // namespace

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> found;
#ifdef ANYCONV_HAS_GENERIC16
  found.push_back(&generic16::kernels);
#endif
  found.push_back(&generic::kernels);
#ifdef ANYCONV_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2::kernels);
#endif
#ifdef ANYCONV_HAS_AVX512
  if (__builtin_cpu_supports("avx512f")) found.push_back(&avx512::kernels);
#endif
#ifdef ANYCONV_HAS_NEON
  found.push_back(&neon::kernels);
#endif
  return found;
}

Index cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const Index bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return 512 << 10;
}

std::string processor_name() {
#if defined(__x86_64__)
  unsigned words[13] = {};
  for (unsigned leaf = 0; leaf < 3; ++leaf) {
    unsigned* part = words + 4 * leaf;
    __get_cpuid(0x80000002 + leaf, part, part + 1, part + 2, part + 3);
  }
  unsigned signature = 0, unused = 0;  // hypervisors often give one brand string to several generations
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  std::string name = reinterpret_cast<const char*>(words);
  name.erase(name.find_last_not_of(' ') + 1);
  const unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
  const unsigned model = (signature >> 4 & 0xf) | (signature >> 12 & 0xf0);
  return name + " (family " + std::to_string(family) + ", model " + std::to_string(model) + ")";
#elif defined(__aarch64__)
  return "AArch64";
#else
  return "unknown processor";
#endif
}

FlushDenormals::FlushDenormals() : saved_(float_control()) { set_float_control(saved_ | flush_bits); }
FlushDenormals::~FlushDenormals() { set_float_control(saved_); }

}  // namespace anyconv
