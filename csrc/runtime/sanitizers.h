// Which sanitizer this is built with. Without one, all that depends on these compiles to nothing.
#pragma once

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace anyconv {

#ifdef __SANITIZE_ADDRESS__
constexpr bool checks_addresses = true;
inline void forbid_access(void* start, std::size_t bytes) { __asan_poison_memory_region(start, bytes); }
#else
constexpr bool checks_addresses = false;
inline void forbid_access(void*, std::size_t) {}
#endif

#ifdef __SANITIZE_THREAD__
constexpr bool checks_races = true;
#else
constexpr bool checks_races = false;
#endif

}  // namespace anyconv
