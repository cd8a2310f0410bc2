// Integer vectors with NEON and its dot product. SDOT takes only signed bytes, so activations are shifted by 128.
#pragma once

namespace anyconv::ANYCONV_ISA {

ANYCONV_INLINE ByteVec load_bytes(const Byte* from, int count) {
  ByteVec value{};
  copy_short(&value, from, count);
  return value;
}

ANYCONV_INLINE void store_bytes(Byte* to, ByteVec value, int count) { copy_short(to, &value, count); }

ANYCONV_INLINE std::uint32_t load_quarter(const Byte* from, int count) {
  if (count == lanes) return load_as<std::uint32_t>(from);
  return from[0] | (count > 1 ? from[1] << 8 : 0) | (count > 2 ? from[2] << 16 : 0);
}

ANYCONV_INLINE IntVec widen(const Byte* from, int count) {
  const uint8x16_t bytes = vreinterpretq_u8_u32(vdupq_n_u32(load_quarter(from, count)));
  return vreinterpretq_s32_u8(vqtbl1q_u8(bytes, vreinterpretq_u8_s32(IntVec{0, 1, 2, 3} | -256)));
}

// To the nearest, and a tie to the even one. What is too small, or NaN, gives the least int32.
ANYCONV_INLINE IntVec round_to_int(Vec value) { return vcvtnq_s32_f32(value == value ? value : -infinity); }

// Adds the zero point, and saturates.
ANYCONV_INLINE ByteVec narrow(IntVec a, IntVec b, IntVec c, IntVec d, int zero) {
  const int16x8_t zeros = vdupq_n_s16(static_cast<short>(zero));
  return vqmovun_high_s16(vqmovun_s16(vqaddq_s16(vqmovn_high_s32(vqmovn_s32(a), b), zeros)),
                          vqaddq_s16(vqmovn_high_s32(vqmovn_s32(c), d), zeros));
}

class Table {
 public:
  ANYCONV_INLINE explicit Table(const Byte* entries) { __builtin_memcpy(parts_, entries, sizeof parts_); }

  ANYCONV_INLINE ByteVec operator()(ByteVec indices) const {
    uint8x16_t found = vqtbl4q_u8(parts_[0], indices);
    ANYCONV_UNROLL
    for (int i = 1; i < 4; ++i) found = vqtbx4q_u8(found, parts_[i], indices - static_cast<Byte>(64 * i));
    return found;
  }

 private:
  uint8x16x4_t parts_[4];
};

constexpr int word_size = 4, operand_shift = 128, dot_macs_per_cycle = 32;

ANYCONV_INLINE IntVec dot(IntVec sum, IntVec operands, IntVec weights) {
  return vdotq_s32(sum, vreinterpretq_s8_s32(operands), vreinterpretq_s8_s32(weights));
}

template <int Rows>
ANYCONV_INLINE IntVec interleave(const Byte* const (&rows)[Rows], int count) {
  const uint32x4_t quarters{load_quarter(rows[0], count), load_quarter(rows[1 % Rows], count),
                            load_quarter(rows[2 % Rows], count), load_quarter(rows[3 % Rows], count)};
  const uint8x16_t order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(quarters), order) ^ operand_shift);
}

}  // namespace anyconv::ANYCONV_ISA
