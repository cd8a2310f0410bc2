// The AVX-512 BF16 GEMM micro-kernel, for processors without AMX. VDPBF16PS adds two products to each sum.
//
// A register tile is eight rows by one panel. It reads AMX's layout: a pair of k from each row of a is broadcast, and
// meets a row of pairs in b. A panel stays in L1 while the rows pass.
#include "microkernels/bf16_gemm.h"

namespace anyconv::ANYCONV_ISA {
namespace {

constexpr int height = 8;
static_assert(bf16_tile::rows % height == 0);

constexpr Index tile_size = height * bf16_tile::width;

// Prefetches some memory at an even pace, up to `Lines` lines a turn. Zen drops most of a burst.
template <int Lines>
struct Stream {
  std::uintptr_t address, step;

  ANYCONV_INLINE Stream(Bytes bytes, Index turns) : address(reinterpret_cast<std::uintptr_t>(bytes.data)) {
    const Index even = turns > 0 ? count_parts(bytes.size, turns * Lines) : 0;
    step = even < 64 ? even : 64;
  }

  ANYCONV_INLINE void advance() {
    ANYCONV_UNROLL
    for (int i = 0; i < Lines; ++i, address = opaque(address + step))
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
};

struct Streams {
  Stream<2> first;  // a single tile of rows consumes two lines of weights a turn
  Stream<1> second;
};

struct Steps {
  const Index* offsets;
  Index count, depth;  // of each, if they are short
};

// to = from + a * b. Inlined among the outer loops, it has GCC move sums about and spill them.
template <bool IsShort>
__attribute__((noinline)) void multiply_tile(const Bf16* rows, Index a_stride, Steps steps, const Bf16* b,
                                             const float* from, float* to, Streams& shared_streams) {
  Streams streams = shared_streams;
  Vec sums[height * panel_vectors];
  ANYCONV_UNROLL
  for (int i = 0; i < height * panel_vectors; ++i) sums[i] = load(from + i * lanes);
  for (Index step = 0; step < steps.count; ++step, b += bf16_tile::b_size) {
    const Bf16* a[height];
    ANYCONV_UNROLL
    for (int i = 0; i < height; ++i) a[i] = opaque(i ? a[i - 1] + a_stride : rows + steps.offsets[step]);
    const auto turn = [&](Index k) ANYCONV_INLINE_LAMBDA {
      streams.first.advance();
      if (IsShort || k % 4 == 0) streams.second.advance();
      IntVec columns[panel_vectors];
      ANYCONV_UNROLL
      for (int j = 0; j < panel_vectors; ++j) columns[j] = load_pairs(b + k * bf16_tile::width + 2 * j * lanes);
      ANYCONV_UNROLL
      for (int i = 0; i < height; ++i) {
        const IntVec pair = broadcast_pair(a[i] + k);
        ANYCONV_UNROLL
        for (int j = 0; j < panel_vectors; ++j)
          sums[i * panel_vectors + j] = add_pair_products(sums[i * panel_vectors + j], pair, columns[j]);
      }
    };
    if constexpr (IsShort) {
#pragma GCC unroll 1
      for (Index k = 0; k < steps.depth; k = opaque(k + 2)) turn(k);
    } else {
      ANYCONV_UNROLL
      for (Index k = 0; k < bf16_tile::depth; k += 2) turn(k);
    }
  }
  ANYCONV_UNROLL
  for (int i = 0; i < height * panel_vectors; ++i) store(to + i * lanes, sums[i]);
  shared_streams = streams;
}

template <class T>
void multiply(const Bf16GemmArgs<T>& args) {
  alignas(Vec) static constexpr float zeros[tile_size] = {};
  alignas(Vec) float sums[tile_size];
  const Index panels = count_parts(args.columns, bf16_tile::width), terms = args.a_low ? 3 : 1;
  const Steps whole{args.step_offsets, args.steps - args.short_steps, bf16_tile::depth};
  const Steps rest{args.step_offsets + whole.count, args.short_steps, args.short_depth};
  const Index depth = whole.count * whole.depth + rest.count * rest.depth;
  const Index turns = count_parts(args.rows, height) * panels * terms * depth / 2;
  const auto or_idle = [](Bytes bytes) { return bytes.size > 0 ? bytes : Bytes{zeros, 0}; };
  Streams streams{{or_idle(args.upcoming[0]), turns}, {or_idle(args.upcoming[1]), turns / 2}};
  for (Index panel = 0; panel < panels; ++panel) {
    for (Index row = 0; row < args.rows; row += height) {
      const float* from = args.earlier_sums ? args.earlier_sums + row * bf16_tile::width : zeros;
      float* const to = args.partial_sums ? args.partial_sums + row * bf16_tile::width : sums;
      for (int term = 0; term < terms; ++term, from = to) {
        const Bf16* a = args.a + row * args.a_stride + (term == 1) * args.a_low;
        const Bf16* b = args.b + args.panel_offsets[panel] + (term == 2) * args.b_low;
        if (whole.count > 0 || rest.count == 0)
          multiply_tile<false>(a, args.a_stride, whole, b, from, to, streams), from = to;
        if (rest.count > 0)
          multiply_tile<true>(a, args.a_stride, rest, b + whole.count * bf16_tile::b_size, from, to, streams);
      }
      if (!args.partial_sums) write_rows(args, panel, row, row + height < args.rows ? row + height : args.rows, sums);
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
