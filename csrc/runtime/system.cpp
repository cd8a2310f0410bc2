#include "runtime/system.h"

#include <algorithm>
#include <cstdio>
#include <thread>
#include <vector>

#if defined(_WIN32)
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace anyconv::os {

#if defined(_WIN32)

namespace {

// The cores or the caches that this process may use, within its group of up to 64 hardware threads.
std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> usable(LOGICAL_PROCESSOR_RELATIONSHIP kind) {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> all(bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION)), found;
  if (!GetLogicalProcessorInformation(all.data(), &bytes)) return found;
  DWORD_PTR allowed = 0, present = 0;  // both stay 0 for a process that spans several groups
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
  for (const auto& part : all) {
    if (part.Relationship == kind && (!allowed || part.ProcessorMask & allowed)) found.push_back(part);
  }
  return found;
}

Index cache_bytes(int level) {
  for (const auto& part : usable(RelationCache)) {
    if (part.Cache.Level == level) return part.Cache.Size;
  }
  return 0;
}

}  // namespace

Index level2_bytes() { return cache_bytes(2); }
Index level3_bytes() { return cache_bytes(3); }

Index cores() { return std::max<Index>(usable(RelationProcessorCore).size(), 1); }

Index memory_bytes() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return status.ullTotalPhys;
}

#elif defined(__APPLE__)

namespace {

// 0 if there is no such value. Some have 32 bits, and land in the low half.
Index number(const char* name) {
  Index value = 0;
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

}  // namespace

// Level 0 is the performance cores, whose clusters each share an L2. macOS 11 has no levels.
Index level2_bytes() {
  const Index sharers = number("hw.perflevel0.cpusperl2");
  const Index threads_per_core = std::max<Index>(number("hw.perflevel0.logicalcpu") / cores(), 1);
  return sharers ? number("hw.perflevel0.l2cachesize") * threads_per_core / sharers : number("hw.l2cachesize");
}

Index level3_bytes() { return number("hw.l3cachesize"); }

Index cores() {
  const Index fast = number("hw.perflevel0.physicalcpu");
  return fast ? fast : std::max<Index>(number("hw.physicalcpu"), 1);
}

Index memory_bytes() { return number("hw.memsize"); }

#else

namespace {

// glibc knows it on x86. On Arm, and with musl, only the kernel does.
Index cache_bytes(int level) {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const Index bytes = sysconf(level == 2 ? _SC_LEVEL2_CACHE_SIZE : _SC_LEVEL3_CACHE_SIZE); bytes > 0) return bytes;
#endif
  const std::string path = "/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(level) + "/size";
  int kilobytes = 0;
  if (std::FILE* file = std::fopen(path.c_str(), "r")) {
    if (std::fscanf(file, "%dK", &kilobytes) != 1) kilobytes = 0;
    std::fclose(file);
  }
  return Index{kilobytes} << 10;
}

}  // namespace

Index level2_bytes() { return cache_bytes(2); }
Index level3_bytes() { return cache_bytes(3); }

Index cores() { return std::max(std::thread::hardware_concurrency(), 1u); }

Index memory_bytes() { return Index{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE); }

#endif

#if defined(__APPLE__)
std::string processor_brand() {
  char brand[128] = {};
  std::size_t size = sizeof brand - 1;
  sysctlbyname("machdep.cpu.brand_string", brand, &size, nullptr, 0);
  return brand;
}
bool enables_avx512_on_demand() { return number("hw.optional.avx512f") != 0; }
#else
std::string processor_brand() { return {}; }
bool enables_avx512_on_demand() { return false; }
#endif

#if defined(__linux__) && defined(__x86_64__)
// It refuses, for one, if a thread has a signal stack that is too small for the tiles.
bool request_tiles() {
  constexpr int request_permission = 0x1023, tile_data = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}
#elif defined(_WIN32)
bool request_tiles() { return true; }  // Windows grants them at their first use
#else
bool request_tiles() { return false; }
#endif

#if defined(__linux__) && defined(__aarch64__)
CpuFeatures arm_extensions() {
  constexpr unsigned long dot = 1 << 20, i8mm = 1 << 13;  // HWCAP_ASIMDDP, HWCAP2_I8MM
  return (getauxval(AT_HWCAP) & dot ? cpu::neon_dot : 0) | (getauxval(AT_HWCAP2) & i8mm ? cpu::neon_i8mm : 0);
}
#elif defined(__APPLE__)
CpuFeatures arm_extensions() {
  return (number("hw.optional.arm.FEAT_DotProd") ? cpu::neon_dot : 0) |
         (number("hw.optional.arm.FEAT_I8MM") ? cpu::neon_i8mm : 0);
}
#else
CpuFeatures arm_extensions() { return 0; }
#endif

#if defined(MADV_HUGEPAGE)
Index huge_page_bytes() { return 2 << 20; }
void prefer_huge_pages(void* block, Index bytes) { madvise(block, bytes, MADV_HUGEPAGE); }
#else
Index huge_page_bytes() { return 0; }
void prefer_huge_pages(void*, Index) {}
#endif

#if defined(_WIN32)
void after_fork(void (*)()) {}
#else
void after_fork(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }
#endif

}  // namespace anyconv::os
