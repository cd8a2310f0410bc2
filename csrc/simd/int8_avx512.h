// Integer vectors with AVX-512BW. With VNNI a word is four bytes. Without it, it is two int16 for VPMADDWD, since
// VPMADDUBSW would saturate.
#pragma once

namespace anyconv::ANYCONV_ISA {

template <class Vector>
ANYCONV_INLINE __m512i raw(Vector value) {
  return reinterpret_cast<__m512i>(value);
}

ANYCONV_INLINE __mmask64 first_bytes(int count) { return ~__mmask64{0} >> (byte_lanes - count); }

ANYCONV_INLINE ByteVec load_bytes(const Byte* from, int count) {
  return reinterpret_cast<ByteVec>(count == byte_lanes ? _mm512_loadu_si512(from)
                                                       : _mm512_maskz_loadu_epi8(first_bytes(count), from));
}

// A later load cannot be forwarded from a masked store, so the usual sizes have plain ones.
ANYCONV_INLINE void store_bytes(Byte* to, ByteVec value, int count) {
  if (__builtin_constant_p(count)) return static_cast<void>(__builtin_memcpy(to, &value, count));
  _mm512_mask_storeu_epi8(to, first_bytes(count), raw(value));
}

ANYCONV_INLINE __m128i load_quarter(const Byte* from, int count) {
  return count == lanes ? load_as<__m128i>(from) : _mm_maskz_loadu_epi8(first_lanes(count), from);
}

ANYCONV_INLINE IntVec widen(const Byte* from, int count) {
  return reinterpret_cast<IntVec>(_mm512_maskz_cvtepu8_epi32(all_lanes, load_quarter(from, count)));
}

// To the nearest, and a tie to the even one. What is too small, or NaN, gives the least int32.
ANYCONV_INLINE IntVec round_to_int(Vec value) {
  return reinterpret_cast<IntVec>(_mm512_maskz_cvtps_epi32(all_lanes, value));
}

// Adds the zero point, and saturates.
ANYCONV_INLINE ByteVec narrow(IntVec a, IntVec b, IntVec c, IntVec d, int zero) {
  const __m512i zeros = _mm512_set1_epi16(static_cast<short>(zero));
  const __m512i mixed = _mm512_packus_epi16(_mm512_adds_epi16(_mm512_packs_epi32(raw(a), raw(b)), zeros),
                                            _mm512_adds_epi16(_mm512_packs_epi32(raw(c), raw(d)), zeros));
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return reinterpret_cast<ByteVec>(_mm512_maskz_permutexvar_epi32(all_lanes, order, mixed));
}

// The table is 128 pairs of bytes in four registers, so that it needs no VBMI.
class Table {
 public:
  ANYCONV_INLINE explicit Table(const Byte* entries) { __builtin_memcpy(parts_, entries, sizeof parts_); }

  ANYCONV_INLINE ByteVec operator()(ByteVec indices) const {
    const __m512i both = raw(indices);
    __m512i even = pairs(_mm512_srli_epi16(both, 1), _mm512_slli_epi16(both, 8));
    __m512i odd = pairs(_mm512_srli_epi16(both, 9), both);
    even = _mm512_mask_srli_epi16(even, _mm512_test_epi16_mask(both, _mm512_set1_epi16(1)), even, 8);
    odd = _mm512_mask_slli_epi16(odd, _mm512_testn_epi16_mask(both, _mm512_set1_epi16(0x100)), odd, 8);
    return reinterpret_cast<ByteVec>(_mm512_mask_blend_epi8(0xaaaaaaaaaaaaaaaa, even, odd));
  }

 private:
  ANYCONV_INLINE __m512i pairs(__m512i low_bits, __m512i top_bit) const {
    return _mm512_mask_blend_epi16(_mm512_movepi16_mask(top_bit),
                                   _mm512_permutex2var_epi16(parts_[0], low_bits, parts_[1]),
                                   _mm512_permutex2var_epi16(parts_[2], low_bits, parts_[3]));
  }

  __m512i parts_[4];
};

constexpr int operand_shift = 0;

#ifdef __AVX512VNNI__

constexpr int word_size = 4, dot_macs_per_cycle = 128;

// In assembly, or GCC copies each sum before it adds to it.
ANYCONV_INLINE IntVec dot(IntVec sum, IntVec operands, IntVec weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(operands), "v"(weights));
  return sum;
}

#else

constexpr int word_size = 2, dot_macs_per_cycle = 32;

ANYCONV_INLINE IntVec dot(IntVec sum, IntVec operands, IntVec weights) {
  asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16(raw(operands), raw(weights))));
  return sum;
}

#endif

// A load broadcasts a row to all four quarters for free, and one shuffle places it.
template <int Rows>
ANYCONV_INLINE IntVec interleave(const Byte* const (&rows)[Rows], int count) {
  constexpr __mmask64 first_operands = 0x1111111111111111;
  const __m512i sources = raw(lane_numbers() * 0x01010101);
  __m512i words = _mm512_setzero_si512();
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) {
    const __m512i row = _mm512_maskz_broadcast_i32x4(all_lanes, load_quarter(rows[i], count));
    words = _mm512_mask_shuffle_epi8(words, first_operands << (i * 4 / word_size), row, sources);
  }
  return reinterpret_cast<IntVec>(words);
}

}  // namespace anyconv::ANYCONV_ISA
