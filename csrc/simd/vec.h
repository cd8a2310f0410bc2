// The SIMD vector type of the instruction set that this translation unit is compiled for.
//
// Vec is a GNU vector, so arithmetic, comparisons and ?: come from the compiler, and a port supplies only what they
// cannot say. Everything here lives in the namespace ANYCONV_ISA, one for each set of compiler flags. Units that
// include this file must call no inline function or template from outside that namespace: the linker could keep their
// copy for everyone.
#pragma once

#include <cstdint>

#include "microkernels/gemm.h"

#if defined(ANYCONV_VECTOR_AVX512)
#include "simd/vec_avx512.h"
#elif defined(ANYCONV_VECTOR_AVX2)
#include "simd/vec_avx2.h"
#elif defined(ANYCONV_VECTOR_NEON)
#include "simd/vec_neon.h"
#else
#include "simd/vec_generic.h"
#endif

// Loops over an array of vectors must vanish for the array to live in registers. Builds that only check results keep
// them, and compile several times faster.
#if defined(ANYCONV_VECTOR_WIDE) || defined(__SANITIZE_ADDRESS__)
#define ANYCONV_UNROLL
#define ANYCONV_INLINE inline
#define ANYCONV_INLINE_LAMBDA
#else
#define ANYCONV_UNROLL _Pragma("GCC unroll 32")
#define ANYCONV_INLINE inline __attribute__((always_inline))
#define ANYCONV_INLINE_LAMBDA __attribute__((always_inline))
#endif

namespace anyconv::ANYCONV_ISA {

constexpr float infinity = __builtin_inff();

ANYCONV_INLINE Vec load(const float* from) {
  Vec value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

ANYCONV_INLINE void store(float* to, Vec value) { __builtin_memcpy(to, &value, sizeof value); }

ANYCONV_INLINE IntVec bits(Vec value) { return reinterpret_cast<IntVec>(value); }
ANYCONV_INLINE Vec from_bits(IntVec value) { return reinterpret_cast<Vec>(value); }
ANYCONV_INLINE float as_float(float value) { return value; }

}  // namespace anyconv::ANYCONV_ISA

#ifdef ANYCONV_BF16
#include "simd/bf16.h"
#endif

namespace anyconv::ANYCONV_ISA {

// How the images of this unit's kernels are stored.
#ifdef ANYCONV_BF16
using Element = Bf16;
#else
using Element = float;
#endif

// The first `count` lanes if Partial, else all of them.
template <bool Partial, class T>
ANYCONV_INLINE Vec load(const T* from, int count) {
  return Partial ? load_first(from, count) : load(from);
}

template <bool Partial, class T>
ANYCONV_INLINE void store(T* to, Vec value, int count) {
  Partial ? store_first(to, value, count) : store(to, value);
}

// Consecutive vectors. Rounding two of them together takes fewer instructions.
template <int Count, class T>
ANYCONV_INLINE void store_all(T* to, const Vec (&values)[Count]) {
  ANYCONV_UNROLL
  for (int j = 0; j + 1 < Count; j += 2) {
    if constexpr (sizeof(T) < sizeof(float)) {
      store_both(to + j * lanes, values[j], values[j + 1]);
    } else {
      store(to + j * lanes, values[j]), store(to + (j + 1) * lanes, values[j + 1]);
    }
  }
  if (Count % 2) store(to + (Count - 1) * lanes, values[Count - 1]);
}

// Hides where an index or a pointer comes from. The compiler would otherwise give each address that derives from it a
// register of its own, and spill them.
template <class T>
ANYCONV_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

// Asks for a cache line `distance` elements away, which need not exist.
template <class T>
ANYCONV_INLINE void prefetch(const T* near, Index distance) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(near) + distance * sizeof(T)), 0,
                     2);
}

// A Xeon's stores take their lines from other caches almost one by one. Asked for like this, even just before, a dozen
// come at a time.
ANYCONV_INLINE void prefetch_for_store([[maybe_unused]] const void* position) {
#ifdef __PRFCHW__
  __builtin_prefetch(position, 1);
#endif
}

// To be called for each cache line of a pass through an array. From memory, a Xeon's core fetches half as much again
// from eight pages at a time as from one. So while the pass crosses eight pages, this asks for the lines of the next
// eight, from each in turn.
ANYCONV_INLINE void prefetch_ahead(const void* position, Residence residence) {
  constexpr std::uintptr_t line = 64, page = 4096, pages = 8, span = pages * page;
  const auto address = reinterpret_cast<std::uintptr_t>(position), number = address % span / line;
  const auto target = residence == Residence::memory
                          ? address / span * span + span + number % pages * page + number / pages * line
                          : address + page;
  __builtin_prefetch(reinterpret_cast<const void*>(target), 0, 2);
}

// Sweeping over the channels of several pixels defeats the processor's prefetcher. So each vector of a tile asks for
// its share of the `pixels` that follow `last`, in the order in which they lie if they are dense.
template <class T>
ANYCONV_INLINE void prefetch_after(const T* last, Index pixels, Index channels, Index channel, Residence residence) {
  constexpr Index line = 64 / sizeof(T);
  for (Index i = 0; i < pixels * lanes; i += line) prefetch_ahead(last + channels + channel * pixels + i, residence);
}

ANYCONV_INLINE Vec abs(Vec value) { return from_bits(bits(value) & 0x7fffffff); }

ANYCONV_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  ANYCONV_UNROLL
  for (int i = 0; i < lanes; ++i) numbers[i] = i;
  return numbers;
}

// A NaN in `value` stays; the bounds must be numbers.
ANYCONV_INLINE Vec clamp(Vec value, Vec low, Vec high) { return at_most(at_least(value, low), high); }

// NaN if either operand is: a true comparison is all ones, which is a NaN.
ANYCONV_INLINE Vec max(Vec a, Vec b) { return from_bits(bits(at_least(a, b)) | (b != b)); }
ANYCONV_INLINE Vec min(Vec a, Vec b) { return from_bits(bits(at_most(a, b)) | (b != b)); }

ANYCONV_INLINE float sum_lanes(Vec value) {
  float parts[lanes];
  store(parts, value);
  ANYCONV_UNROLL
  for (int half = lanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  }
  return parts[0];
}

// Lane i of the result combines the lanes of rows[i]. Each round halves the lanes that a row takes up.
template <int Rows, class Combine>
ANYCONV_INLINE Vec reduce_rows(Vec (&rows)[Rows], Combine combine) {
  ANYCONV_UNROLL
  for (int round = 2; round <= lanes; round *= 2) {
    const int half = Rows / round, pairs = half > 0 ? half : 1;
    ANYCONV_UNROLL
    for (int i = 0; i < pairs; ++i) {
      Vec low, high;
      interleave(rows[i], rows[i + half], low, high);
      rows[i] = combine(low, high);
    }
  }
  if (Rows == lanes || Rows == 1) return rows[0];
  return permute(rows[0], lane_numbers() % Rows * (lanes / Rows));  // the last rounds repeated lanes
}

ANYCONV_INLINE void transpose(Vec (&rows)[lanes]) {
  ANYCONV_UNROLL
  for (int round = 1; round < lanes; round *= 2) {
    Vec mixed[lanes];
    ANYCONV_UNROLL
    for (int i = 0; i < lanes / 2; ++i) interleave(rows[i], rows[i + lanes / 2], mixed[2 * i], mixed[2 * i + 1]);
    ANYCONV_UNROLL
    for (int i = 0; i < lanes; ++i) rows[i] = mixed[i];
  }
}

template <bool Value>
struct Flag {
  static constexpr bool value = Value;
};

// Calls body(first, partial, count) for each vector of [0, size); decltype(partial)::value marks a short last one.
template <class Body>
ANYCONV_INLINE void for_each_vector(Index size, Body body) {
  Index first = 0;
  for (; first + lanes <= size; first += lanes) body(first, Flag<false>{}, lanes);
  if (first < size) body(first, Flag<true>{}, static_cast<int>(size - first));
}

// A last vector that overlaps its neighbour is cheaper than a partial one.
template <class Body>
ANYCONV_INLINE void cover_with_vectors(Index size, Body body) {
  for (Index i = 0; i < size - lanes; i += lanes) body(i);
  body(size - lanes);
}

}  // namespace anyconv::ANYCONV_ISA
