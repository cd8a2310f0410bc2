// The register tile of the float32 GEMM micro-kernels, with its post-ops and its prefetching.
#pragma once

#include "simd/vec.h"

namespace anyconv::ANYCONV_ISA {

constexpr Index line_bytes = 64;

// Software prefetch of what the caller needs next, paced to end with the call, so that weights arrive from DRAM while
// the FMA units are busy.
struct Prefetcher {
  std::uintptr_t address, step;
  std::uintptr_t row_end, row_gap, row_stride;

  template <bool HasRows>
  ANYCONV_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
    if constexpr (HasRows) {
      const std::uintptr_t wraps = opaque(-std::uintptr_t{address >= row_end});
      address += wraps & row_gap, row_end += wraps & row_stride;
    }
  }
};

// For a call that advances it so many times.
ANYCONV_INLINE Prefetcher paced_prefetcher(const GemmArgs& args, Index advances) {
  const Index size = args.prefetch.size;
  if (size <= 0 || advances <= 0) return {reinterpret_cast<std::uintptr_t>(args.b), 0, 0, 0, 0};
  const Index step = size < advances * line_bytes ? (size + advances - 1) / advances : line_bytes;
  const auto first = reinterpret_cast<std::uintptr_t>(args.prefetch.data);
  const std::uintptr_t row = args.prefetch_row, stride = args.prefetch_stride;
  return {first, static_cast<std::uintptr_t>(step), first + row, stride - row, stride};
}

struct Range {
  Index begin, end;
};

// Each access to a row of the output or the addend also asks for that row's part of the next panel. Into L2 only: the
// rows of a tile are often a power of two apart, and would evict one another from L1.
ANYCONV_INLINE void prefetch_next_panel(const float* row) {
  constexpr Index width = tile_vectors * lanes, line = line_bytes / sizeof(float);
  ANYCONV_UNROLL
  for (Index i = 0; i < width; i += line) prefetch(row, width + i);
}

template <int Rows, int Vectors>
struct Tile {
  Vec sums[Rows][Vectors];

  template <class Body>
  ANYCONV_INLINE void for_each(Body body) {
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) {
      ANYCONV_UNROLL
      for (int j = 0; j < Vectors; ++j) body(sums[i][j], j);
    }
  }

  template <class Element>
  ANYCONV_INLINE void add_outer_product(Element a, const float* b) {
    Vec columns[Vectors];
    ANYCONV_UNROLL
    for (int j = 0; j < Vectors; ++j) columns[j] = load(b + j * lanes);
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec value = broadcast(a(i));
      ANYCONV_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] = fma_in_place(sums[i][j], value, columns[j]);
    }
  }

  template <bool Partial>
  ANYCONV_INLINE void write_back(const GemmArgs& args, Index row, bool has_low, bool has_high) {
    const Index column = args.column;
    const int last_count = args.columns - (Vectors - 1) * lanes;
    if (const float* const* table = args.post_ops.addend) {
      table = opaque(table + row);
      ANYCONV_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const float* addend = table[i] + column;
        prefetch_next_panel(addend);
        ANYCONV_UNROLL
        for (int j = 0; j < Vectors - 1; ++j) sums[i][j] += load(addend + j * lanes);
        sums[i][Vectors - 1] += load<Partial>(addend + (Vectors - 1) * lanes, last_count);
      }
    }
    if (has_low) for_each([low = broadcast(args.post_ops.low)](Vec& sum, int) { sum = at_least(sum, low); });
    if (has_high) for_each([high = broadcast(args.post_ops.high)](Vec& sum, int) { sum = at_most(sum, high); });
    float* const* table = opaque(args.out + row);
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) {
      float* out = table[i] + column;
      prefetch_next_panel(out);
      ANYCONV_UNROLL
      for (int j = 0; j < Vectors - 1; ++j) store(out + j * lanes, sums[i][j]);
      store<Partial>(out + (Vectors - 1) * lanes, sums[i][Vectors - 1], last_count);
    }
  }
};

ANYCONV_INLINE void load_bias(const GemmArgs& args, Vec* bias) {
  if (!args.post_ops.bias) return;
  for_each_vector(args.columns, [&](Index j, auto partial, int count) {
    bias[j / lanes] = load<partial.value>(args.post_ops.bias + args.column + j, count);
  });
}

// Family::of<rows, vectors>
template <class Family, int Rows, int Vectors = tile_vectors>
ANYCONV_INLINE auto tiles_of(int rows, int vectors) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return tiles_of<Family, Rows, Vectors - 1>(rows, vectors);
  }
  if constexpr (Rows > 1) {
    if (rows < Rows) return tiles_of<Family, Rows - 1, Vectors>(rows, vectors);
  }
  return Family::template of<Rows, Vectors>;
}

// Calls run(height, range) for tiles of nearly equal height: a last tile of one or two rows would wait on the FMA
// latency.
template <class Run>
ANYCONV_INLINE void for_each_height(Index rows, Index tiles, Run run) {
  const int height = static_cast<int>(rows / tiles);
  const Index taller = (rows - tiles * height) * (height + 1);
  if (taller > 0) run(height + 1, Range{0, taller});
  run(height, Range{taller, rows});
}

}  // namespace anyconv::ANYCONV_ISA
