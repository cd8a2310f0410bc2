// Portable integer vectors. A word is two int16; or, where AMX is emulated, four bytes as with VNNI.
#pragma once

namespace anyconv::ANYCONV_ISA {

ANYCONV_INLINE ByteVec load_bytes(const Byte* from, int count) {
  ByteVec value{};
  __builtin_memcpy(&value, from, count);
  return value;
}

ANYCONV_INLINE void store_bytes(Byte* to, ByteVec value, int count) { __builtin_memcpy(to, &value, count); }

ANYCONV_INLINE IntVec widen(const Byte* from, int count) {
  IntVec value{};
  for (int i = 0; i < count; ++i) value[i] = from[i];
  return value;
}

// To the nearest, and a tie to the even one, by adding a number whose last bit is worth 1. What is too small, or NaN,
// gives a number that saturates.
ANYCONV_INLINE IntVec round_to_int(Vec value) {
  const Vec least = broadcast(-1024), magic = broadcast(0x1.8p23f);
  return bits((value > least ? value : least) + magic) - bits(magic);
}

// Adds the zero point, and saturates. Nothing is larger than 255 then.
inline ByteVec narrow(IntVec a, IntVec b, IntVec c, IntVec d, int zero) {
  using Ints = int __attribute__((vector_size(4 * sizeof(Vec))));
  const auto positive = [](IntVec value) { return value & ~(value >> 31); };
  const IntVec parts[] = {positive(a + zero), positive(b + zero), positive(c + zero), positive(d + zero)};
  Ints all;
  __builtin_memcpy(&all, parts, sizeof all);
  return __builtin_convertvector(all, ByteVec);
}

class Table {
 public:
  explicit Table(const Byte* entries) : entries_(entries) {}

  ByteVec operator()(ByteVec indices) const {
    for (int i = 0; i < byte_lanes; ++i) indices[i] = entries_[indices[i]];
    return indices;
  }

 private:
  const Byte* entries_;
};

constexpr int operand_shift = 0, dot_macs_per_cycle = 8;

#ifdef ANYCONV_EMULATED

constexpr int word_size = 4;

__attribute__((noinline)) inline IntVec dot(IntVec sum, IntVec operands, IntVec weights) {
  for (int shift = 0; shift < 32; shift += 8)
    sum = wrapping_add(sum, (operands >> shift & 255) * (((weights >> shift & 255) ^ 128) - 128));
  return sum;
}

#else

constexpr int word_size = 2;

ANYCONV_INLINE IntVec dot(IntVec sum, IntVec operands, IntVec weights) {
#ifdef __SSE2__
  using ShortVec = short __attribute__((vector_size(sizeof(Vec))));
  return wrapping_add(
      sum, __builtin_ia32_pmaddwd128(reinterpret_cast<ShortVec>(operands), reinterpret_cast<ShortVec>(weights)));
#else
  const auto low = [](IntVec word) { return ((word & 0xffff) ^ 0x8000) - 0x8000; };
  return wrapping_add(sum, low(operands) * low(weights) + (operands >> 16) * (weights >> 16));
#endif
}

#endif

template <int Rows>
ANYCONV_INLINE IntVec interleave(const Byte* const (&rows)[Rows], int count) {
  WrappingVec words{};
  for (int i = 0; i < Rows; ++i) words |= reinterpret_cast<WrappingVec>(widen(rows[i], count)) << 32 / word_size * i;
  return reinterpret_cast<IntVec>(words);
}

}  // namespace anyconv::ANYCONV_ISA
