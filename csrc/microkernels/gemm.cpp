// The float32 GEMM micro-kernel behind direct, 1x1, Winograd and FFT convolution, their gradients, and matmul.
//
// A register tile has up to `tile_rows` rows by `tile_vectors` vectors. Each step along K loads one row of the panel b
// and broadcasts one float from each row of a, so a needs no packing: channels-last pixels are its rows. At a depth of
// 16 a tile is only 192 FMAs, so every instruction around the inner loop counts.
#include "microkernels/float32_tile.h"

namespace anyconv::ANYCONV_BASE {
extern const Kernels kernels;
}

namespace anyconv::ANYCONV_ISA {
namespace {

enum class Form { taps, one_tap, gathered, transposed };

// Calls step(k) for each k of [begin, end), and advances the prefetcher once in `steps_per_prefetch`.
constexpr int steps_per_prefetch = 2;

template <bool HasRows, class Step>
ANYCONV_INLINE void for_each_step(Index begin, Index end, Prefetcher& prefetcher, Step step) {
  constexpr int group = 2 * steps_per_prefetch;
  Index k = begin;
  for (; k <= end - group; k += group) {
    k = opaque(k);
    ANYCONV_UNROLL
    for (int i = 0; i < group; ++i) {
      if (i % steps_per_prefetch == 0) prefetcher.advance<HasRows>();
      step(k + i);
    }
  }
#pragma GCC unroll 1
  for (; k < end; ++k) step(k = opaque(k));
}

template <int Rows>
ANYCONV_INLINE bool are_equal(const float* (&rows)[Rows]) {
  ANYCONV_UNROLL
  for (int i = 1; i < Rows; ++i) {
    if (rows[i] != rows[0]) return false;
  }
  return true;
}

template <Form form, int Rows, int Vectors>
ANYCONV_INLINE void sum_tile(const GemmArgs& args, Index row, Prefetcher& prefetcher, Tile<Rows, Vectors>& tile) {
  const float* b = args.b;
  const Index b_step = form == Form::taps || form == Form::one_tap ? Vectors * lanes : args.b_step;
  if constexpr (form == Form::transposed) {
    const float* a = args.transposed + row;
    for_each_step<true>(0, args.depth, prefetcher, [&, a_step = args.a_step](Index) ANYCONV_INLINE_LAMBDA {
      __builtin_prefetch(a + 2 * tile_rows);  // the next tile's part of this row
      tile.add_outer_product([&](int i) { return a[i]; }, b);
      a = opaque(a + a_step), b = opaque(b + b_step);
    });
  } else {
    const float* const* table = opaque(args.a + row);
    for (Index left = form == Form::taps ? args.taps : 1; left > 0; --left, table += args.a_tap_stride) {
      const float* a[Rows];
      ANYCONV_UNROLL
      for (int i = 0; i < Rows; ++i) a[i] = table[i];
      if (form == Form::taps && a[0] == args.zeros && are_equal(a)) {
        b += args.depth * b_step;
        continue;
      }
      const Index first = args.a_offset;
      const Index* offsets = args.offsets;
      for_each_step<false>(first, first + args.depth, prefetcher, [&](Index k) ANYCONV_INLINE_LAMBDA {
        tile.add_outer_product([&, at = form == Form::gathered ? offsets[k] : k](int i) { return a[i][at]; }, b);
        b = form == Form::gathered ? opaque(b + b_step) : b + b_step;
      });
    }
  }
}

template <Form form, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tiles(const GemmArgs& args, Range rows, const Vec* bias,
                                              Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;
  const bool has_low = args.post_ops.low > -infinity, has_high = args.post_ops.high < infinity;
  for (Index row = rows.begin; row < rows.end; row += Rows) {
    Tile<Rows, Vectors> tile;
    tile.for_each([&](Vec& sum, int j) { sum = bias[j]; });
    sum_tile<form>(args, row, prefetcher, tile);
    if (args.columns == Vectors * lanes) {
      tile.template write_back<false>(args, row, has_low, has_high);
    } else {
      tile.template write_back<true>(args, row, has_low, has_high);
    }
  }
  shared_prefetcher = prefetcher;
}

template <Form form>
struct InForm {
  template <int Rows, int Vectors>
  static constexpr auto of = multiply_tiles<form, Rows, Vectors>;
};

void multiply_panel(const GemmArgs& args) {
  const int vectors = (args.columns + lanes - 1) / lanes;
  const Index tiles = (args.rows + tile_rows - 1) / tile_rows;
  Prefetcher prefetcher = paced_prefetcher(args, tiles * args.taps * (args.depth / steps_per_prefetch));

  Vec bias[tile_vectors] = {};
  load_bias(args, bias);
  for_each_height(args.rows, tiles, [&](int rows, Range range) {
    const auto multiply = !args.a                         ? tiles_of<InForm<Form::transposed>, tile_rows>(rows, vectors)
                          : args.offsets                  ? tiles_of<InForm<Form::gathered>, tile_rows>(rows, vectors)
                          : args.taps == 1 && !args.zeros ? tiles_of<InForm<Form::one_tap>, tile_rows>(rows, vectors)
                                                          : tiles_of<InForm<Form::taps>, tile_rows>(rows, vectors);
    multiply(args, range, bias, prefetcher);
  });
}

void pack_b(const float* from, Index k_stride, Index n_stride, Index depth, Index columns, float* to) {
  const Index width = (columns + lanes - 1) / lanes * lanes;
  if (columns < width) __builtin_memset(to, 0, depth * width * sizeof(float));
  ANYCONV_BASE::kernels.elementwise.copy_block(from, k_stride, n_stride, to, width, depth, columns);
}

}  // namespace

extern const PairedGemm paired_gemm;

extern constexpr Float32Gemm gemm{
    {
        ANYCONV_NAME,
        ANYCONV_BASE::kernels,
        ANYCONV_FEATURES,
        StorageType::float32,
        /*mr=*/tile_rows,
        /*nr=*/tile_vectors * lanes,
        /*kr=*/1,
        /*macs_per_cycle=*/2 * lanes,  // two FMA units
    },
    pack_b,
    multiply_panel,
    &paired_gemm,
};

}  // namespace anyconv::ANYCONV_ISA
