#include "runtime/cpu.h"

#include <algorithm>
#include <array>
#include <optional>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "runtime/system.h"

namespace anyconv {

namespace {

constexpr std::uint32_t ymm_state = 0x06, zmm_state = 0xe6, tile_state = 0x60000;

struct FeatureInfo {
  CpuFeatures flag;
  const char* name;
  std::optional<X86Report> x86_bits;  // all must be set
};

// clang-format off
constexpr FeatureInfo known_features[] = {
    {cpu::avx,         "avx",         X86Report{1 << 28, 0,        0,                 0,      ymm_state}},
    {cpu::fma,         "fma",         X86Report{1 << 12, 0,        0,                 0,      ymm_state}},
    {cpu::avx2,        "avx2",        X86Report{0,       1 << 5,   0,                 0,      ymm_state}},
    {cpu::avx512f,     "avx512f",     X86Report{0,       1 << 16,  0,                 0,      zmm_state}},
    {cpu::avx512bw,    "avx512bw",    X86Report{0,       1 << 30,  0,                 0,      zmm_state}},
    {cpu::avx512vl,    "avx512vl",    X86Report{0,       1u << 31, 0,                 0,      zmm_state}},
    {cpu::avx512_bf16, "avx512_bf16", X86Report{0,       0,        0,                 1 << 5, zmm_state}},
    {cpu::amx_bf16,    "amx_bf16",    X86Report{0,       0,        1 << 22 | 1 << 24, 0,      tile_state}},
    {cpu::avx512_vnni, "avx512_vnni", X86Report{0,       0,        0,                 0,      zmm_state, 1 << 11}},
    {cpu::avx_vnni,    "avx_vnni",    X86Report{0,       0,        0,                 1 << 4, ymm_state}},
    {cpu::amx_int8,    "amx_int8",    X86Report{0,       0,        1 << 25 | 1 << 24, 0,      tile_state}},
    {cpu::neon,        "neon",        std::nullopt},
    {cpu::neon_dot,    "neon_dot",    std::nullopt},
    {cpu::neon_i8mm,   "neon_i8mm",   std::nullopt},
};
// clang-format on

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

#if defined(__x86_64__)
// In assembly, because __builtin_cpu_supports needs a runtime library that clang-cl does not link.
struct Registers {
  unsigned eax, ebx, ecx, edx;
};

Registers cpuid(unsigned leaf, unsigned subleaf = 0) {
  Registers out;
  asm("cpuid" : "=a"(out.eax), "=b"(out.ebx), "=c"(out.ecx), "=d"(out.edx) : "a"(leaf), "c"(subleaf));
  return out;
}

CpuFeatures detect_features() {
  constexpr unsigned osxsave = 1 << 27;  // without it, XGETBV faults
  const Registers leaf7 = cpuid(0).eax >= 7 ? cpuid(7) : Registers{};
  X86Report report{cpuid(1).ecx, leaf7.ebx, leaf7.edx, leaf7.eax >= 1 ? cpuid(7, 1).eax : 0, 0, leaf7.ecx};
  if (report.leaf1_ecx & osxsave) asm volatile("xgetbv" : "=a"(report.xcr0) : "c"(0) : "edx");
  if (os::enables_avx512_on_demand()) report.xcr0 |= zmm_state;
  if (has_all(report.xcr0, tile_state) && !os::request_tiles()) report.xcr0 &= ~tile_state;
  return decode_features(report);
}
#elif defined(__aarch64__)
CpuFeatures detect_features() { return cpu::neon | os::arm_extensions(); }  // NEON is part of the base architecture
#else
CpuFeatures detect_features() { return 0; }
#endif

}  // namespace

CpuFeatures decode_features(const X86Report& report) {
  CpuFeatures features = 0;
  for (const auto& [flag, name, bits] : known_features) {
    if (bits && has_all(report.leaf1_ecx, bits->leaf1_ecx) && has_all(report.leaf7_ebx, bits->leaf7_ebx) &&
        has_all(report.leaf7_edx, bits->leaf7_edx) && has_all(report.leaf7_1_eax, bits->leaf7_1_eax) &&
        has_all(report.xcr0, bits->xcr0) && has_all(report.leaf7_ecx, bits->leaf7_ecx))
      features |= flag;
  }
  return features;
}

CpuFeatures cpu_features() {
  static const CpuFeatures features = detect_features();
  return features;
}

std::set<std::string> feature_names(CpuFeatures features) {
  std::set<std::string> names;
  for (const FeatureInfo& feature : known_features) {
    if (features & feature.flag) names.insert(feature.name);
  }
  return names;
}

Index cache_bytes() {
  static const Index bytes = os::level2_bytes();
  return bytes > 0 ? bytes : 512 << 10;
}

// A virtual machine is told the size of a whole socket's cache, of which other guests use most.
Index shared_cache_bytes(int threads) {
  constexpr Index per_thread = 6 << 20;
  static const Index bytes = os::level3_bytes();
  return std::min(per_thread * std::max(threads, 2), bytes > 0 ? bytes : 2 * per_thread);
}

ProcessorModel processor_model() {
#if defined(__x86_64__)
  const Registers leaf0 = cpuid(0);
  const unsigned vendor[] = {leaf0.ebx, leaf0.edx, leaf0.ecx, 0}, signature = cpuid(1).eax;
  return {reinterpret_cast<const char*>(vendor), (signature >> 8 & 0xf) + (signature >> 20 & 0xff),
          (signature >> 4 & 0xf) | (signature >> 12 & 0xf0)};
#else
  return {};
#endif
}

std::string processor_name() {
#if defined(__x86_64__)
  const std::array<Registers, 4> brand{cpuid(0x80000002), cpuid(0x80000003), cpuid(0x80000004), Registers{}};
  const ProcessorModel kind = processor_model();  // hypervisors often give one brand string to several generations
  std::string name = reinterpret_cast<const char*>(brand.data());
  name.erase(name.find_last_not_of(' ') + 1);
  return name + " (family " + std::to_string(kind.family) + ", model " + std::to_string(kind.model) + ")";
#elif defined(__aarch64__)
  const std::string brand = os::processor_brand();
  return brand.empty() ? "AArch64" : brand;
#else
  return "unknown processor";
#endif
}

FlushDenormals::FlushDenormals() : saved_(float_control()) { set_float_control(saved_ | flush_bits); }
FlushDenormals::~FlushDenormals() { set_float_control(saved_); }

}  // namespace anyconv
