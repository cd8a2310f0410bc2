// Maxima of absolute values. They are compared by their bits, as integers, which puts a NaN above infinity.
#pragma once

#include "simd/vec.h"

namespace anyconv::ANYCONV_ISA {

ANYCONV_INLINE IntVec larger(IntVec a, IntVec b) { return a > b ? a : b; }
ANYCONV_INLINE IntVec smaller(IntVec a, IntVec b) { return a < b ? a : b; }
ANYCONV_INLINE Vec nan_as_infinity(IntVec value) { return from_bits(smaller(value, bits(broadcast(infinity)))); }

// Lane i of the result is the largest lane of rows[i].
template <int Rows>
ANYCONV_INLINE IntVec largest_lanes(IntVec (&rows)[Rows]) {
  Vec values[Rows];
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) values[i] = from_bits(rows[i]);
  return bits(reduce_rows(values, [](Vec a, Vec b) { return from_bits(larger(bits(a), bits(b))); }));
}

// A transform shows a watcher each vector of a tile that it reads, and then says which channels those were.
struct Unwatched {
  ANYCONV_INLINE void see(Vec) {}
  ANYCONV_INLINE void end_vector(Index, int) {}
};

// Finds the largest |value * gain|.
struct PeakWatcher {
  const float* gains;
  IntVec seen{}, peak[1] = {};

  ANYCONV_INLINE void see(Vec value) { seen = larger(seen, bits(abs(value))); }
  ANYCONV_INLINE void end_vector(Index channel, int count) {
    const Vec gain = count < lanes ? load_first(gains + channel, count) : load(gains + channel);
    peak[0] = larger(peak[0], bits(abs(from_bits(seen) * gain)));
    seen = IntVec{};
  }
  ANYCONV_INLINE float result() { return nan_as_infinity(largest_lanes(peak))[0]; }
};

}  // namespace anyconv::ANYCONV_ISA
