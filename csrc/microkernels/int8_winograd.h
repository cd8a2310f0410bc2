// The transforms of Winograd's F(2x2, 3x3) in integers, for the instruction sets whose operands are int16.
//
// Inputs grow to 11 bits and weights, which are doubled along each axis, to 13. So nothing is rounded, and the output
// transform gives four times the exact sum.
#pragma once

#include "simd/int8.h"

namespace anyconv::ANYCONV_ISA {

inline void winograd_input(const Byte* const* pixels, Index channels, std::int16_t* to, Index stride) {
  constexpr int count = lanes == 4 ? 8 : int8_winograd::channel_step;
  using Narrow = Byte __attribute__((vector_size(count)));
  using Wide = std::int16_t __attribute__((vector_size(2 * count)));
  for (Index channel = 0; channel < channels; channel += count) {
    Wide rows[4][4];
    ANYCONV_UNROLL
    for (int i = 0; i < 4; ++i) {
      Wide d[4];
      ANYCONV_UNROLL
      for (int j = 0; j < 4; ++j) d[j] = __builtin_convertvector(load_as<Narrow>(pixels[4 * i + j] + channel), Wide);
      rows[i][0] = d[0] - d[2], rows[i][1] = d[1] + d[2], rows[i][2] = d[2] - d[1], rows[i][3] = d[1] - d[3];
    }
    ANYCONV_UNROLL
    for (int j = 0; j < 4; ++j) {
      const Wide column[] = {rows[0][j] - rows[2][j], rows[1][j] + rows[2][j], rows[2][j] - rows[1][j],
                             rows[1][j] - rows[3][j]};
      ANYCONV_UNROLL
      for (int i = 0; i < 4; ++i) __builtin_memcpy(to + (4 * i + j) * stride + channel, &column[i], sizeof(Wide));
    }
  }
}

inline void winograd_output(const std::int32_t* products, Index stride, Index tiles, Index columns, std::int32_t* top,
                            std::int32_t* bottom) {
  constexpr Index width = int8_block::width;
  const auto quarter = [](WrappingVec sum) { return reinterpret_cast<IntVec>(sum) >> 2; };
  for (Index tile = 0; tile < tiles; ++tile) {
    for (Index column = 0; column < columns; column += lanes) {
      WrappingVec left[4], right[4];
      ANYCONV_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto m = [&](int j) {
          return load_as<WrappingVec>(products + (4 * i + j) * stride + tile * width + column);
        };
        left[i] = m(0) + m(1) + m(2), right[i] = m(1) - m(2) - m(3);
      }
      const Index first = 2 * tile * width + column;
      store(top + first, quarter(left[0] + left[1] + left[2]));
      store(top + first + width, quarter(right[0] + right[1] + right[2]));
      store(bottom + first, quarter(left[1] - left[2] - left[3]));
      store(bottom + first + width, quarter(right[1] - right[2] - right[3]));
    }
  }
}

}  // namespace anyconv::ANYCONV_ISA
