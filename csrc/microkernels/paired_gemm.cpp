// The float32 GEMM micro-kernel for cores whose adders work beside their FMA units: Winograd's inner product.
//
//   a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1
//
// The last two terms, the "junk", are summed once for each row of a and each column of b. So a pair of products takes
// one FMA and two additions. With a third, plain product to each pair, two adders and two FMA units are all busy, and
// do three products a cycle. avx/pairing.h says how the operands are scaled.
#include "microkernels/float32_tile.h"
#include "microkernels/magnitudes.h"

namespace anyconv::ANYCONV_ISA {
namespace {

// A pair needs twice the registers for b, and two for its sums.
constexpr int paired_rows = tile_vectors > 2 ? tile_rows - 1 : tile_rows - 2;
constexpr Index chunk = PairedGemm::vectors_per_chunk * lanes;

// Of positive numbers; it rounds down.
ANYCONV_INLINE Vec power_of_two(Vec value) { return from_bits(bits(value) & 0x7f800000); }
ANYCONV_INLINE Vec inverse_of_power(Vec power) { return from_bits(0x7f000000 - bits(power)); }

// Lane i is of row i.
struct Measures {
  Vec peaks, sums, squares;  // the last two are of the pairs' products
};

// The rows' reductions share their shuffles and their latency.
template <int Rows, class Factor>
ANYCONV_INLINE Measures measure(const float* const* rows, Index depth, const float* gains, Factor factor) {
  IntVec peaks[Rows] = {};
  Vec sums[Rows] = {}, squares[Rows] = {};
  const auto take = [&](int i, Vec value) ANYCONV_INLINE_LAMBDA {
    peaks[i] = larger(peaks[i], bits(abs(value)));
    return value * factor(i);
  };
  Index first = 0;
  for (; first + chunk <= depth; first += chunk) {
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const auto at = [&](Index k) ANYCONV_INLINE_LAMBDA { return take(i, load(rows[i] + k) * load(gains + k)); };
      const Vec product = at(first) * at(first + lanes);
      sums[i] += product, squares[i] = multiply_add(product, product, squares[i]);
      at(first + 2 * lanes);
    }
  }
  for_each_vector(depth - first, [&](Index k, auto partial, int count) ANYCONV_INLINE_LAMBDA {
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) take(i, load<partial.value>(rows[i] + first + k, count) * load(gains + first + k));
  });
  const auto add = [](Vec a, Vec b) { return a + b; };
  return {nan_as_infinity(largest_lanes(peaks)), reduce_rows(sums, add), reduce_rows(squares, add)};
}

template <int Rows>
ANYCONV_INLINE void stage_rows(const float* const* sources, Index depth, const float* gains, float* const* targets,
                               PairedRow* summaries) {
  const float* from[Rows];
  float* to[Rows];
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) from[i] = sources[i], to[i] = targets[i];
  const Vec one = broadcast(1);
  Measures found = measure<Rows>(from, depth, gains, [](int) { return 1.0f; });
  const IntVec is_finite = found.peaks < infinity, is_zero = found.peaks == 0;

  // Far from 1, the squares of the products would overflow or vanish, so such rows are measured again in a unit.
  constexpr float most_growth = 0x1p10f, least_peak = 0x1p-126f * most_growth;
  const Vec peak = at_least(found.peaks, broadcast(least_peak));
  const Vec unit = is_finite & ~is_zero & ((peak < 0x1p-20f) | (peak > 0x1p20f)) ? power_of_two(peak) : one;
  const Vec inverse_unit = inverse_of_power(unit);
  bool is_far = false;
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) is_far |= unit[i] != 1;
  if (is_far) found = measure<Rows>(from, depth, gains, [=](int i) { return inverse_unit[i]; });

  const Vec norm = at_least(sqrt(sqrt(found.squares)), peak * inverse_unit / most_growth);
  const Vec size = is_finite ? power_of_two(norm) : one, growth = inverse_of_power(size);
  const Vec junk = found.sums * growth * growth;
  const Vec scale = is_zero ? Vec{} : is_finite ? unit * size : broadcast(__builtin_nanf(""));
  Vec factors[Rows];
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) summaries[i] = {junk[i], scale[i]}, factors[i] = broadcast((inverse_unit * growth)[i]);
  for_each_vector(depth, [&](Index k, auto partial, int count) ANYCONV_INLINE_LAMBDA {
    const Vec gain = load(gains + k);
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) store(to[i] + k, load<partial.value>(from[i] + k, count) * gain * factors[i]);
  });
}

void stage(const float* const* from, Index rows, Index depth, const float* gains, float* const* to,
           PairedRow* summaries) {
  constexpr int together = lanes / 2;
  Index row = 0;
  for (; row + together <= rows; row += together)
    stage_rows<together>(from + row, depth, gains, to + row, summaries + row);
  for (; row < rows; ++row) stage_rows<1>(from + row, depth, gains, to + row, summaries + row);
}

template <int Rows, int Vectors>
ANYCONV_INLINE void add_pair(Tile<Rows, Vectors>& tile, const float* (&a)[Rows], Index k, const float* b) {
  Vec first[Vectors], second[Vectors];
  ANYCONV_UNROLL
  for (int j = 0; j < Vectors; ++j) {
    first[j] = load(b + j * lanes), second[j] = load(b + (Vectors + j) * lanes);
    keep_in_register(first[j]), keep_in_register(second[j]);
  }
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) {
    const Vec a0 = broadcast(a[i][k]), a1 = broadcast(a[i][k + lanes]);
    ANYCONV_UNROLL
    for (int j = 0; j < Vectors; ++j) tile.sums[i][j] = multiply_add(a0 + second[j], a1 + first[j], tile.sums[i][j]);
  }
}

template <int Rows, int Vectors>
ANYCONV_INLINE void sum_tile(const GemmArgs& args, Index row, Prefetcher& prefetcher, Tile<Rows, Vectors>& tile) {
  constexpr Index b_step = Vectors * lanes;
  const float *a[Rows], *b = args.b;
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) a[i] = args.a[row + i];
  Index k = args.a_offset;
  const Index end = k + args.depth;
#pragma GCC unroll 1
  for (const Index stop = end - args.depth % chunk; k < stop; b += 3 * b_step) {
    prefetcher.advance<false>();
    add_pair(tile, a, k, b);
    tile.add_outer_product([&](int i) { return a[i][k + 2 * lanes]; }, b + 2 * b_step);
    k = opaque(k + 1 + (~k & (lanes - 1) ? 0 : chunk - lanes));
  }
#pragma GCC unroll 1
  for (; k < end; k = opaque(k + 1), b += b_step) tile.add_outer_product([&](int i) { return a[i][k]; }, b);
}

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tiles(const PairedArgs& paired, Range rows, const Vec* bias,
                                              Prefetcher& shared_prefetcher) {
  const GemmArgs& args = paired.gemm;
  Prefetcher prefetcher = shared_prefetcher;
  const bool has_low = args.post_ops.low > -infinity, has_high = args.post_ops.high < infinity;
  for (Index row = rows.begin; row < rows.end; row += Rows) {
    Tile<Rows, Vectors> tile;
    // Reading the rows through Tile::for_each makes GCC spill sums, which costs a fifth.
    const auto for_each = [&](auto body) ANYCONV_INLINE_LAMBDA {
      ANYCONV_UNROLL
      for (int i = 0; i < Rows; ++i) {
        ANYCONV_UNROLL
        for (int j = 0; j < Vectors; ++j) body(tile.sums[i][j], paired.rows[row + i], j);
      }
    };
    if (args.a_offset == 0) {
      for_each([&](Vec& sum, PairedRow own, int j) { sum = -own.junk - load(paired.column_junk + j * lanes); });
    } else {
      tile.for_each([](Vec& sum, int) { sum = Vec{}; });
    }
    sum_tile(args, row, prefetcher, tile);
    for_each([&](Vec& sum, PairedRow own, int j) {
      sum = multiply_add(sum, own.scale * load(paired.column_scales + j * lanes), bias[j]);
    });
    if (args.columns == Vectors * lanes) {
      tile.template write_back<false>(args, row, has_low, has_high);
    } else {
      tile.template write_back<true>(args, row, has_low, has_high);
    }
  }
  shared_prefetcher = prefetcher;
}

struct Tiles {
  template <int Rows, int Vectors>
  static constexpr auto of = multiply_tiles<Rows, Vectors>;
};

void multiply_panel(const PairedArgs& paired) {
  const GemmArgs& args = paired.gemm;
  const int vectors = (args.columns + lanes - 1) / lanes;
  const Index tiles = (args.rows + paired_rows - 1) / paired_rows;
  Prefetcher prefetcher = paced_prefetcher(args, tiles * (args.depth / chunk) * lanes);
  Vec bias[tile_vectors] = {};
  load_bias(args, bias);
  for_each_height(args.rows, tiles, [&](int rows, Range range) {
    tiles_of<Tiles, paired_rows>(rows, vectors)(paired, range, bias, prefetcher);
  });
}

}  // namespace

extern constexpr PairedGemm paired_gemm{paired_rows, stage, multiply_panel};

}  // namespace anyconv::ANYCONV_ISA
