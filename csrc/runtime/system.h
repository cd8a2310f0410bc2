// The operating system: all that the native code asks of it. No other file includes a system header.
#pragma once

#include <string>

#include "microkernels/kernels.h"

namespace anyconv::os {

// One core's share of the L2 cache, and the whole of its L3. Either is 0 if the system does not say.
Index level2_bytes();
Index level3_bytes();

// The physical cores of the fastest kind. On Linux it is all hardware threads: system/portability.py counts there.
Index cores();

Index memory_bytes();

// Empty where the system has no name for the processor.
std::string processor_brand();

// Whether the system enables the AVX-512 registers only when a thread first uses them, so that XCR0 does not show them.
bool enables_avx512_on_demand();

// On AArch64, where only the system may read the processor's feature registers.
CpuFeatures arm_extensions();

// Asks the system to let this process use AMX's tiles, and returns whether it may.
bool request_tiles();

// Asks for huge pages under a block that is aligned to them. Their size is 0 where a process cannot have any.
Index huge_page_bytes();
void prefer_huge_pages(void* block, Index bytes);

// Has `handler` called in each child of `fork`, where there is such a thing.
void after_fork(void (*handler)());

}  // namespace anyconv::os
