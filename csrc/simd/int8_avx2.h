// Integer vectors with AVX2. With AVX-VNNI a word is four bytes. Without it, it is two int16 for VPMADDWD, since
// VPMADDUBSW would saturate.
#pragma once

namespace anyconv::ANYCONV_ISA {

template <class Vector>
ANYCONV_INLINE __m256i raw(Vector value) {
  return reinterpret_cast<__m256i>(value);
}

ANYCONV_INLINE ByteVec load_bytes(const Byte* from, int count) {
  ByteVec value{};
  copy_short(&value, from, count);
  return value;
}

ANYCONV_INLINE void store_bytes(Byte* to, ByteVec value, int count) { copy_short(to, &value, count); }

ANYCONV_INLINE __m128i load_quarter(const Byte* from, int count) {
  if (count == lanes) return _mm_loadu_si64(from);
  long long bytes = 0;
  for (int i = 0; i < count; ++i) bytes |= static_cast<long long>(from[i]) << 8 * i;
  return _mm_cvtsi64_si128(bytes);
}

ANYCONV_INLINE IntVec widen(const Byte* from, int count) {
  return reinterpret_cast<IntVec>(_mm256_cvtepu8_epi32(load_quarter(from, count)));
}

// To the nearest, and a tie to the even one. What is too small, or NaN, gives the least int32.
ANYCONV_INLINE IntVec round_to_int(Vec value) { return reinterpret_cast<IntVec>(_mm256_cvtps_epi32(value)); }

// Adds the zero point, and saturates.
ANYCONV_INLINE ByteVec narrow(IntVec a, IntVec b, IntVec c, IntVec d, int zero) {
  const __m256i zeros = _mm256_set1_epi16(static_cast<short>(zero));
  const __m256i mixed = _mm256_packus_epi16(_mm256_adds_epi16(_mm256_packs_epi32(raw(a), raw(b)), zeros),
                                            _mm256_adds_epi16(_mm256_packs_epi32(raw(c), raw(d)), zeros));
  return reinterpret_cast<ByteVec>(_mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// A shuffle looks up 16 entries, and gives 0 for a negative index. So in each half of the table, an index that counts
// down by 16 finds its own part and all before it, and the parts are stored as differences.
class Table {
 public:
  ANYCONV_INLINE explicit Table(const Byte* entries) {
    const auto part = [&](int i) { return _mm256_broadcastsi128_si256(load_as<__m128i>(entries + 16 * i)); };
    ANYCONV_UNROLL
    for (int i = 0; i < 16; ++i) parts_[i] = i % 8 ? part(i) ^ part(i - 1) : part(i);
  }

  ANYCONV_INLINE ByteVec operator()(ByteVec indices) const {
    __m256i index = raw(indices & 0x7f), low = _mm256_setzero_si256(), high = low;
    ANYCONV_UNROLL
    for (int i = 0; i < 8; ++i) {
      low ^= _mm256_shuffle_epi8(parts_[i], index);
      high ^= _mm256_shuffle_epi8(parts_[8 + i], index);
      index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
    }
    return reinterpret_cast<ByteVec>(_mm256_blendv_epi8(low, high, raw(indices)));
  }

 private:
  __m256i parts_[16];
};

constexpr int operand_shift = 0;

#ifdef __AVXVNNI__

constexpr int word_size = 4, dot_macs_per_cycle = 64;

// In assembly, or GCC copies each sum before it adds to it.
ANYCONV_INLINE IntVec dot(IntVec sum, IntVec operands, IntVec weights) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(operands), "x"(weights));
  return sum;
}

template <int Rows>
ANYCONV_INLINE IntVec interleave(const Byte* const (&rows)[Rows], int count) {
  const __m128i first = _mm_unpacklo_epi8(load_quarter(rows[0], count), load_quarter(rows[1 % Rows], count));
  const __m128i second = _mm_unpacklo_epi8(load_quarter(rows[2 % Rows], count), load_quarter(rows[3 % Rows], count));
  return reinterpret_cast<IntVec>(
      _mm256_set_m128i(_mm_unpackhi_epi16(first, second), _mm_unpacklo_epi16(first, second)));
}

#else

constexpr int word_size = 2, dot_macs_per_cycle = 24;

// In assembly, or GCC copies and spills the sums.
ANYCONV_INLINE IntVec dot(IntVec sum, IntVec operands, IntVec weights) {
  IntVec products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(operands), "x"(weights));
  return sum;
}

template <int Rows>
ANYCONV_INLINE IntVec interleave(const Byte* const (&rows)[Rows], int count) {
  const __m128i pairs = _mm_unpacklo_epi8(load_quarter(rows[0], count), load_quarter(rows[1 % Rows], count));
  return reinterpret_cast<IntVec>(_mm256_cvtepu8_epi16(pairs));
}

#endif

}  // namespace anyconv::ANYCONV_ISA
