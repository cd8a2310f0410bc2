// The int8 GEMM micro-kernel of Arm's i8mm. SMMLA multiplies two rows of eight operands by two columns of eight.
//
// A tile is 8 rows by 8 columns, in 16 registers that each hold 2 x 2 sums.
#include "simd/int8.h"

namespace anyconv::ANYCONV_ISA {
namespace {

constexpr int row_pairs = 4, column_pairs = 4, panel_width = 2 * column_pairs, depth_step = 8;

ANYCONV_INLINE IntVec low_halves(IntVec a, IntVec b) { return vcombine_s32(vget_low_s32(a), vget_low_s32(b)); }
ANYCONV_INLINE IntVec high_halves(IntVec a, IntVec b) { return vcombine_s32(vget_high_s32(a), vget_high_s32(b)); }

// An odd last row is computed twice.
template <int Pairs>
void multiply_tile(const Int8GemmArgs& args, Index row, Index column) {
  IntVec sums[Pairs][column_pairs];
  const std::int8_t* rows[2 * Pairs];
  ANYCONV_UNROLL
  for (int i = 0; i < 2 * Pairs; ++i) {
    const Index position = args.positions[row + i < args.rows ? row + i : args.rows - 1];
    rows[i] = reinterpret_cast<const std::int8_t*>(args.a) + position * args.a_stride;
  }
  ANYCONV_UNROLL
  for (int j = 0; j < column_pairs; ++j) {
    const int32x2_t initial = vld1_s32(args.initial + column + 2 * j);
    ANYCONV_UNROLL
    for (int i = 0; i < Pairs; ++i) sums[i][j] = vcombine_s32(initial, initial);
  }
  const std::int8_t* b = args.b + column * args.segments * args.depth;
  for (Index segment = 0; segment < args.segments; ++segment) {
    const Index first = args.offsets[segment];
    for (Index k = first; k < first + args.depth; k += depth_step, b += panel_width * depth_step) {
      ANYCONV_UNROLL
      for (int i = 0; i < Pairs; ++i) {
        const int8x16_t operands = vcombine_s8(vld1_s8(rows[2 * i] + k), vld1_s8(rows[2 * i + 1] + k));
        ANYCONV_UNROLL
        for (int j = 0; j < column_pairs; ++j)
          sums[i][j] = vmmlaq_s32(sums[i][j], operands, vld1q_s8(b + 2 * j * depth_step));
      }
    }
  }
  ANYCONV_UNROLL
  for (int i = 0; i < Pairs; ++i) {
    std::int32_t* const to = args.sums + (row + 2 * i) * int8_block::width + column;
    ANYCONV_UNROLL
    for (int j = 0; j < column_pairs; j += 2) {
      store(to + 2 * j, low_halves(sums[i][j], sums[i][j + 1]));
      store(to + int8_block::width + 2 * j, high_halves(sums[i][j], sums[i][j + 1]));
    }
  }
}

void multiply(const Int8GemmArgs& args) {
  for (Index column = 0; column < args.columns; column += panel_width) {
    Index row = 0;
    for (; row + 2 * row_pairs <= args.rows + 1; row += 2 * row_pairs) multiply_tile<row_pairs>(args, row, column);
    for (; row < args.rows; row += 2) multiply_tile<1>(args, row, column);
  }
}

}  // namespace

extern constexpr Int8Gemm gemm{
    {ANYCONV_NAME, ANYCONV_BASE::kernels, ANYCONV_FEATURES, StorageType::int8, /*mr=*/2 * row_pairs,
     /*nr=*/panel_width, /*kr=*/depth_step, /*macs_per_cycle=*/2 * dot_macs_per_cycle},
    ANYCONV_BYTES::byte_kernels,
    ANYCONV_DOTS::dot_kernels,
    depth_step,
    /*block_rows=*/48,
    /*spans_gaps=*/false,
    [] {},
    [] {},
    multiply,
};

}  // namespace anyconv::ANYCONV_ISA
