// AArch64 NEON: thirty-two registers of four floats.
#pragma once

#include <arm_neon.h>

namespace anyconv::ANYCONV_ISA {

using Vec = float __attribute__((vector_size(16)));
constexpr int lanes = 4;
constexpr int tile_vectors = 4;

inline Vec broadcast(float value) { return vdupq_n_f32(value); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec at_least(Vec value, Vec bound) { return vmaxq_f32(value, bound); }
inline Vec at_most(Vec value, Vec bound) { return vminq_f32(value, bound); }
inline Vec sqrt(Vec value) { return vsqrtq_f32(value); }
inline Vec floor(Vec value) { return vrndmq_f32(value); }

inline Vec load_first(const float* from, int count) {
  return Vec{from[0], count > 1 ? from[1] : 0.0f, count > 2 ? from[2] : 0.0f, 0.0f};
}

inline void store_first(float* to, Vec value, int count) {
  to[0] = value[0];
  if (count > 1) to[1] = value[1];
  if (count > 2) to[2] = value[2];
}

inline void interleave(Vec a, Vec b, Vec& low, Vec& high) {
  low = vzip1q_f32(a, b);
  high = vzip2q_f32(a, b);
}

inline void keep_in_register(Vec&) {}

}  // namespace anyconv::ANYCONV_ISA
