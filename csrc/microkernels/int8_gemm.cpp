// The int8 GEMM micro-kernel of dot products: VNNI, SDOT, or multiply-adds of int16 pairs.
//
// It has the register tile of the float32 one. Each step broadcasts a word of each row of a, and loads a word of each
// column of b.
#include "simd/int8.h"

namespace anyconv::ANYCONV_ISA {
namespace {

constexpr int panel_width = tile_vectors * lanes, step_bytes = panel_width * sizeof(int);

// Each step of a tile prefetches one address, and moves it on.
struct Prefetch {
  const char* next;
  Index stride;
};

template <int Height, int Vectors>
void multiply_tile(const Int8GemmArgs& args, Index row, Index column, Prefetch& prefetch) {
  IntVec sums[Height][Vectors];
  const Byte* rows[Height];
  ANYCONV_UNROLL
  for (int i = 0; i < Height; ++i) {
    rows[i] = args.a + args.positions[row + i] * args.a_stride;
    ANYCONV_UNROLL
    for (int j = 0; j < Vectors; ++j) sums[i][j] = load(args.initial + column + j * lanes);
  }
  const std::int8_t* b = args.b + column * args.segments * args.depth * operand_bytes;
  auto [upcoming, stride] = prefetch;
  for (Index segment = 0; segment < args.segments; ++segment) {
    const Index first = args.offsets[segment], end = first + args.depth * operand_bytes;
    for (Index k = first; k < end; k = opaque(k + 4), b += step_bytes, upcoming += stride) {
      IntVec weights[Vectors];
      ANYCONV_UNROLL
      for (int j = 0; j < Vectors; ++j) weights[j] = load_as<IntVec>(b + j * sizeof(IntVec));
      __builtin_prefetch(upcoming, 0, 2);
      ANYCONV_UNROLL
      for (int i = 0; i < Height; ++i) {
        const IntVec operands = IntVec{} + load_as<int>(rows[i] + k);
        ANYCONV_UNROLL
        for (int j = 0; j < Vectors; ++j) sums[i][j] = dot(sums[i][j], operands, weights[j]);
      }
    }
  }
  prefetch.next = upcoming;
  std::int32_t* const to = args.sums + row * int8_block::width + column;
  ANYCONV_UNROLL
  for (int i = 0; i < Height; ++i) {
    ANYCONV_UNROLL
    for (int j = 0; j < Vectors; ++j) store(to + i * int8_block::width + j * lanes, sums[i][j]);
  }
}

template <int Vectors>
void multiply_panel(const Int8GemmArgs& args, Index column, Prefetch& prefetch) {
  if constexpr (Vectors > 1) {
    if (args.columns - column <= (Vectors - 1) * lanes) return multiply_panel<Vectors - 1>(args, column, prefetch);
  }
  Index row = 0;
  for (; row + tile_rows <= args.rows; row += tile_rows) multiply_tile<tile_rows, Vectors>(args, row, column, prefetch);
  for (; row + 2 <= args.rows; row += 2) multiply_tile<2, Vectors>(args, row, column, prefetch);
  if (row < args.rows) multiply_tile<1, Vectors>(args, row, column, prefetch);
}

void multiply(const Int8GemmArgs& args) {
  constexpr Index line = 64;
  const Index tiles = (args.rows + tile_rows - 1) / tile_rows * ((args.columns + panel_width - 1) / panel_width);
  Prefetch prefetch{reinterpret_cast<const char*>(args.b), 0};
  if (args.upcoming.size > 0) {
    const Index stride = args.upcoming.size * word_size / (tiles * args.segments * args.depth) + 1;
    prefetch = {static_cast<const char*>(args.upcoming.data), stride < line ? stride : line};
  }
  for (Index column = 0; column < args.columns; column += panel_width)
    multiply_panel<tile_vectors>(args, column, prefetch);
}

}  // namespace

extern constexpr Int8Gemm gemm{
    {ANYCONV_NAME, ANYCONV_BASE::kernels, ANYCONV_FEATURES, StorageType::int8, /*mr=*/tile_rows, /*nr=*/panel_width,
     /*kr=*/word_size, dot_macs_per_cycle},
    ANYCONV_BYTES::byte_kernels,
    ANYCONV_DOTS::dot_kernels,
    /*depth_step=*/word_size,
    /*block_rows=*/8 * tile_rows,
    /*spans_gaps=*/false,
    [] {},
    [] {},
    multiply,
};

}  // namespace anyconv::ANYCONV_ISA
