// The matrix-product micro-kernel behind direct, 1x1 and Winograd convolution and their gradients.
//
// A tile of up to 6 rows by `tile_vectors` vectors stays in registers. Each step of the depth loads one row of the
// panel b and broadcasts one float from each row of a, so a needs no packing: channels-last pixels are its rows.
#include "simd/vec.h"

namespace anyconv::ANYCONV_ISA {
namespace {

constexpr Index line_bytes = 64;

// Walks over the caller's upcoming memory at the pace that ends with the product, so that weights arrive from DRAM
// while the FMA units are busy.
struct Prefetcher {
  std::uintptr_t address, step;

  ANYCONV_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }
};

// Into L2 only: the rows of a tile are often a power of two apart, and would evict one another from L1.
ANYCONV_INLINE void prefetch_next_panel(const float* row, Index column) {
  constexpr Index width = tile_vectors * lanes, line = line_bytes / sizeof(float);
  ANYCONV_UNROLL
  for (Index i = 0; i < width; i += line) prefetch(row, column + width + i);
}

template <int Rows, int Vectors, bool Partial>
ANYCONV_INLINE void finish_tile(const PanelProduct& product, Index row, Vec (&sums)[Rows][Vectors]) {
  const Finish& finish = product.finish;
  const Index column = product.column;
  const int last_count = product.columns - (Vectors - 1) * lanes;
  const auto load_vector = [&](const float* from, int j) {
    return j == Vectors - 1 ? load<Partial>(from + j * lanes, last_count) : load(from + j * lanes);
  };
  if (finish.bias) {
    ANYCONV_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      const Vec bias = load_vector(finish.bias + column, j);
      ANYCONV_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i][j] += bias;
    }
  }
  if (finish.addend) {
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const float* addend = finish.addend[row + i] + column;
      ANYCONV_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] += load_vector(addend, j);
    }
  }
  if (finish.low > -infinity || finish.high < infinity) {
    const Vec low = broadcast(finish.low), high = broadcast(finish.high);
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) {
      ANYCONV_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] = clamp(sums[i][j], low, high);
    }
  }
  float* const* table = product.out + row;
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) {
    float* out = table[i] + column;
    ANYCONV_UNROLL
    for (int j = 0; j < Vectors - 1; ++j) store(out + j * lanes, sums[i][j]);
    store<Partial>(out + (Vectors - 1) * lanes, sums[i][Vectors - 1], last_count);
  }
}

template <int Rows, int Vectors, class Element>
ANYCONV_INLINE void add_outer_product(Element a, const float* b, Vec (&sums)[Rows][Vectors]) {
  Vec columns[Vectors];
  ANYCONV_UNROLL
  for (int j = 0; j < Vectors; ++j) columns[j] = load(b + j * lanes);
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) {
    const Vec value = broadcast(a(i));
    ANYCONV_UNROLL
    for (int j = 0; j < Vectors; ++j) sums[i][j] = multiply_add(value, columns[j], sums[i][j]);
  }
}

template <int Rows, int Vectors>
ANYCONV_INLINE void sum_over_taps(const PanelProduct& product, Index row, Prefetcher& prefetcher,
                                  Vec (&sums)[Rows][Vectors]) {
  const float* b = product.b;
  for (Index tap = 0; tap < product.taps; ++tap) {
    const float* a[Rows];
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) a[i] = product.a[tap * product.a_tap_stride + row + i] + product.a_offset;
    const Index depth = product.depth;
#pragma GCC unroll 2
    for (Index k = 0; k != depth; ++k, b += Vectors * lanes) {
      prefetcher.advance();
      add_outer_product([&](int i) { return a[i][k]; }, b, sums);
    }
  }
}

template <int Rows, int Vectors>
ANYCONV_INLINE void sum_transposed(const PanelProduct& product, Index row, Prefetcher& prefetcher,
                                   Vec (&sums)[Rows][Vectors]) {
  const float *a = product.transposed + row, *b = product.b;
  const Index a_step = product.a_step, b_step = product.b_step;
#pragma GCC unroll 2
  for (Index k = product.depth; k > 0; --k, a += a_step, b += b_step) {
    prefetcher.advance();
    __builtin_prefetch(a + 2 * tile_rows);  // the next tile's part of this row
    add_outer_product([&](int i) { return a[i]; }, b, sums);
  }
}

template <int Rows, int Vectors, bool Packed>
void multiply_tiles(const PanelProduct& product, Index row, Index tiles, Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;
  for (; tiles > 0; --tiles, row += Rows) {
    Vec sums[Rows][Vectors];
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) {
      ANYCONV_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] = Vec{};
      prefetch_next_panel(product.out[row + i], product.column);
      if (product.finish.addend) prefetch_next_panel(product.finish.addend[row + i], product.column);
    }
    if constexpr (Packed) {
      sum_over_taps(product, row, prefetcher, sums);
    } else {
      sum_transposed(product, row, prefetcher, sums);
    }
    if (product.columns == Vectors * lanes) {
      finish_tile<Rows, Vectors, false>(product, row, sums);
    } else {
      finish_tile<Rows, Vectors, true>(product, row, sums);
    }
  }
  shared_prefetcher = prefetcher;
}

template <bool Packed, int Rows = tile_rows, int Vectors = tile_vectors>
ANYCONV_INLINE void dispatch(int rows, int vectors, const PanelProduct& product, Index row, Index tiles,
                             Prefetcher& prefetcher) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return dispatch<Packed, Rows, Vectors - 1>(rows, vectors, product, row, tiles, prefetcher);
  }
  if constexpr (Rows > 1) {
    if (rows < Rows) return dispatch<Packed, Rows - 1, Vectors>(rows, vectors, product, row, tiles, prefetcher);
  }
  multiply_tiles<Rows, Vectors, Packed>(product, row, tiles, prefetcher);
}

void multiply_panel(const PanelProduct& product) {
  const int vectors = (product.columns + lanes - 1) / lanes;
  const Index tiles = (product.rows + tile_rows - 1) / tile_rows;
  const Index steps = tiles * product.taps * product.depth;

  Prefetcher prefetcher{reinterpret_cast<std::uintptr_t>(product.b), 0};
  if (product.upcoming_size > 0 && steps > 0) {
    const Index step = (product.upcoming_size * Index{sizeof(float)} + steps - 1) / steps;
    prefetcher = {reinterpret_cast<std::uintptr_t>(product.upcoming),
                  static_cast<std::uintptr_t>(step < line_bytes ? step : line_bytes)};
  }

  // Tiles of nearly equal height: a last tile of one or two rows would wait on the FMA latency.
  const int height = static_cast<int>(product.rows / tiles);
  const Index taller = product.rows - tiles * height;
  const auto run = [&](int rows, Index row, Index count) {
    product.a ? dispatch<true>(rows, vectors, product, row, count, prefetcher)
              : dispatch<false>(rows, vectors, product, row, count, prefetcher);
  };
  if (taller > 0) run(height + 1, 0, taller);
  run(height, taller * (height + 1), tiles - taller);
}

// Several rows at once keep several streams from memory in flight.
template <int Rows>
void dot_tile(const float* a, const float* b, Index b_stride, Index depth, float* out) {
  Vec sums[Rows] = {};
  for_each_vector(depth, [&](Index k, auto partial, int count) {
    const Vec values = load<partial.value>(a + k, count);
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i)
      sums[i] = multiply_add(values, load<partial.value>(b + i * b_stride + k, count), sums[i]);
  });
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) out[i] = sum_lanes(sums[i]);
}

void dot_rows(const float* a, const float* b, Index b_stride, Index count, Index depth, float* out) {
  constexpr int streams = 8;
  Index j = 0;
  for (; j + streams <= count; j += streams) dot_tile<streams>(a, b + j * b_stride, b_stride, depth, out + j);
  for (; j < count; ++j) dot_tile<1>(a, b + j * b_stride, b_stride, depth, out + j);
}

}  // namespace

extern constexpr GemmKernels gemm_kernels{tile_vectors * lanes, multiply_panel, dot_rows};

}  // namespace anyconv::ANYCONV_ISA
