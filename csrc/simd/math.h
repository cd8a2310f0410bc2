// Transcendental functions of vectors, accurate to a few units in the last place, with C's special values.
#pragma once

#include "simd/vec.h"

namespace anyconv::ANYCONV_ISA {

constexpr float ln2_high = 0.693359375f;  // has few bits, so that its product with an exponent is exact
constexpr float ln2_low = -2.12194440e-4f;

// Highest power first.
template <int Count>
ANYCONV_INLINE Vec polynomial(Vec x, const float (&coefficients)[Count]) {
  Vec sum = broadcast(coefficients[0]);
  ANYCONV_UNROLL
  for (int i = 1; i < Count; ++i) sum = multiply_add(sum, x, broadcast(coefficients[i]));
  return sum;
}

ANYCONV_INLINE Vec with_sign_of(Vec magnitude, Vec sign) {
  return from_bits(bits(abs(magnitude)) | (bits(sign) & INT32_MIN));
}

ANYCONV_INLINE Vec power_of_two(IntVec exponent) { return from_bits(((exponent + 127) & 0xff) << 23); }

// e^x = 2^exponent * (1 + excess)
struct Exponential {
  IntVec exponent;
  Vec excess;
};

ANYCONV_INLINE Exponential split_exponential(Vec x) {
  const Vec rounder = broadcast(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  const Vec shifted = multiply_add(x, broadcast(1.44269504f), rounder);
  const Vec whole = shifted - rounder;
  const Vec rest = multiply_add(whole, broadcast(-ln2_low), multiply_add(whole, broadcast(-ln2_high), x));
  constexpr float taylor[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1};
  return {bits(abs(shifted)) - bits(rounder), rest * polynomial(rest, taylor)};
}

ANYCONV_INLINE Vec exp(Vec x) {
  const Exponential parts = split_exponential(clamp(x, broadcast(-104), broadcast(89)));
  const IntVec half = parts.exponent >> 1;  // two factors reach the overflow and underflow that one cannot
  return (parts.excess + 1) * power_of_two(half) * power_of_two(parts.exponent - half);
}

// e^x - 1 for |x| below 87.
ANYCONV_INLINE Vec exp_minus_one(Vec x) {
  const Exponential parts = split_exponential(x);
  const Vec scale = power_of_two(parts.exponent);
  return multiply_add(parts.excess, scale, scale - 1);
}

ANYCONV_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

ANYCONV_INLINE Vec tanh(Vec x) {
  const Vec growth = exp_minus_one(2 * at_most(abs(x), broadcast(10)));
  return with_sign_of(growth / (growth + 2), x);
}

// erf(x) = 1 - e^(-x p(x)), where p is a minimax fit on [0, 4] with a relative error in erf of 4e-8.
ANYCONV_INLINE Vec erf(Vec x) {
  constexpr float fit[] = {4.070316438e-05f,  -3.809648514e-04f, 1.251642617e-03f, 2.058644487e-04f,
                           -1.932182498e-02f, 1.028144500e-01f,  6.366164908e-01f, 1.128379207e+00f};
  const Vec magnitude = at_most(abs(x), broadcast(4));
  return with_sign_of(exp_minus_one(-magnitude * polynomial(magnitude, fit)), x);
}

// x = 2^exponent * m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
ANYCONV_INLINE Vec log(Vec x) {
  const IntVec exponent = (bits(abs(x)) - bits(broadcast(0.70710678f))) >> 23;
  const Vec mantissa = from_bits(bits(abs(x)) - exponent * (1 << 23));
  const Vec whole = __builtin_convertvector(exponent, Vec), ratio = (mantissa - 1) / (mantissa + 1);
  constexpr float taylor[] = {2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2};
  const Vec small_part = multiply_add(whole, broadcast(ln2_low), ratio * polynomial(ratio * ratio, taylor));
  const Vec result = x < infinity ? multiply_add(whole, broadcast(ln2_high), small_part) : x;
  return x > 0 ? result : x == 0 ? broadcast(-infinity) : broadcast(__builtin_nanf(""));
}

// Rare in networks and full of special cases, so it is left to the C library.
ANYCONV_INLINE Vec pow(Vec base, Vec exponent) {
  for (int i = 0; i < lanes; ++i) base[i] = __builtin_powf(base[i], exponent[i]);
  return base;
}

}  // namespace anyconv::ANYCONV_ISA
