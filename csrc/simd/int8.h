// Integer vectors: bytes, their conversions, and the dot product that the int8 kernels are written with.
//
// A port supplies:
//   widen, round_to_int, narrow     bytes to int32, float to int32, and four vectors of int32 back to bytes
//   load_bytes, store_bytes         the first few of a ByteVec
//   Table                           a lookup in 256 bytes
//   word_size, operand_shift        how many operands a 32-bit lane has, and what they are less than their activations
//   dot                             the dot product of words
//   interleave                      word i from byte i of each row; where rows are missing, any operand
#pragma once

#include "microkernels/int8.h"
#include "simd/vec.h"

namespace anyconv::ANYCONV_BASE {
extern const Kernels kernels;
}

namespace anyconv::ANYCONV_BYTES {
extern const ByteKernels byte_kernels;
}

namespace anyconv::ANYCONV_DOTS {
extern const DotKernels dot_kernels;
}

namespace anyconv::ANYCONV_ISA {

using ByteVec = Byte __attribute__((vector_size(sizeof(Vec))));
using WrappingVec = unsigned __attribute__((vector_size(sizeof(Vec))));  // a sum may overflow on its way
constexpr int byte_lanes = sizeof(ByteVec);

template <class Vector>
ANYCONV_INLINE Vector load_as(const void* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

ANYCONV_INLINE IntVec load(const std::int32_t* from) { return load_as<IntVec>(from); }
ANYCONV_INLINE void store(std::int32_t* to, IntVec value) { __builtin_memcpy(to, &value, sizeof value); }

ANYCONV_INLINE IntVec wrapping_add(IntVec a, IntVec b) {
  return reinterpret_cast<IntVec>(reinterpret_cast<WrappingVec>(a) + reinterpret_cast<WrappingVec>(b));
}

// For instruction sets without masks on bytes: a few moves of fixed sizes, which beat a call of memcpy.
ANYCONV_INLINE void copy_short(void* to, const void* from, int count) {
  int done = 0;
  ANYCONV_UNROLL
  for (int size = byte_lanes; size > 0; size /= 2) {
    if (!(count & size)) continue;
    __builtin_memcpy(static_cast<Byte*>(to) + done, static_cast<const Byte*>(from) + done, size);
    done += size;
  }
}

}  // namespace anyconv::ANYCONV_ISA

#if defined(ANYCONV_VECTOR_AVX512)
#include "simd/int8_avx512.h"
#elif defined(ANYCONV_VECTOR_AVX2)
#include "simd/int8_avx2.h"
#elif defined(ANYCONV_VECTOR_NEON)
#include "simd/int8_neon.h"
#else
#include "simd/int8_generic.h"
#endif

namespace anyconv::ANYCONV_ISA {

constexpr int operand_bytes = 4 / word_size;

ANYCONV_INLINE Vec to_floats(IntVec value) { return __builtin_convertvector(value, Vec); }

// Calls body(first, count) for each ByteVec of [0, size).
template <class Body>
ANYCONV_INLINE void for_each_byte_vector(Index size, Body body) {
  Index first = 0;
  for (; first + byte_lanes <= size; first += byte_lanes) body(first, byte_lanes);
  if (first < size) body(first, static_cast<int>(size - first));
}

}  // namespace anyconv::ANYCONV_ISA
