// The AVX-512 BF16 GEMM micro-kernel, for processors without AMX. VDPBF16PS adds two products to each sum.
//
// A register tile is eight rows by one panel. It reads AMX's layout: a pair of k from each row of a is broadcast, and
// meets a row of pairs in b. A panel stays in L1 while the rows pass.
#include "microkernels/bf16_gemm.h"

namespace anyconv::ANYCONV_ISA {
namespace {

constexpr int height = 8;
static_assert(bf16_tile::rows % height == 0);

using Sums = Vec[height][panel_vectors];

ANYCONV_INLINE void multiply_step(const Bf16* a, Index a_stride, const Bf16* b, Sums& sums) {
#pragma GCC unroll 2
  for (Index k = 0; k < bf16_tile::depth; k += 2, b += 2 * bf16_tile::width) {
    IntVec columns[panel_vectors];
    ANYCONV_UNROLL
    for (int j = 0; j < panel_vectors; ++j) columns[j] = load_pairs(b + 2 * j * lanes);
    ANYCONV_UNROLL
    for (int i = 0; i < height; ++i) {
      const IntVec pair = broadcast_pair(a + i * a_stride + k);
      ANYCONV_UNROLL
      for (int j = 0; j < panel_vectors; ++j) sums[i][j] = add_pair_products(sums[i][j], pair, columns[j]);
    }
  }
}

template <class T>
void multiply(const Bf16GemmArgs<T>& args) {
  const Index panels = count_parts(args.columns, bf16_tile::width);
  Upcoming upcoming(args.upcoming, count_parts(args.rows, height) * panels * args.steps);
  for (Index panel = 0; panel < panels; ++panel) {
    for (Index row = 0; row < args.rows; row += height) {
      Sums sums = {};
      for (Index step = 0; step < args.steps; ++step) {
        const Bf16* const a = args.a + row * args.a_stride + args.step_offsets[step];
        const Bf16* const b = args.b + args.panel_offsets[panel] + step * bf16_tile::b_size;
        for (int term = 0; term < (args.a_low ? 3 : 1); ++term)
          multiply_step(a + (term == 1) * args.a_low, args.a_stride, b + (term == 2) * args.b_low, sums);
        upcoming.advance();
      }
      alignas(Vec) float rows[height * bf16_tile::width];
      ANYCONV_UNROLL
      for (int i = 0; i < height * panel_vectors; ++i)
        store(rows + i * lanes, sums[i / panel_vectors][i % panel_vectors]);
      write_rows(args, panel, row, row + height < args.rows ? row + height : args.rows, rows);
    }
  }
}

void do_nothing() {}

}  // namespace

extern constexpr Bf16Gemm gemm{
    {
        ANYCONV_NAME,
        ANYCONV_BASE::kernels,
        ANYCONV_FEATURES,
        StorageType::bfloat16,
        /*mr=*/height,
        /*nr=*/bf16_tile::width,
        /*kr=*/2,
        /*macs_per_cycle=*/64,  // two VDPBF16PS
    },
    ANYCONV_BF16::bf16_kernels,
    do_nothing,
    do_nothing,
    multiply<float>,
    multiply<Bf16>,
};

}  // namespace anyconv::ANYCONV_ISA
