// The table of a bfloat16 extension, with the kernels that convert to and from the type, and stage a GEMM's operands.
#include "microkernels/image_kernels.h"

namespace anyconv::ANYCONV_ISA {
namespace {

// The interpreter converts a narrow block, and then computes on it with no load in flight. So the stored side is
// fetched a few blocks ahead.
constexpr Index prefetch_distance = 2048;
ANYCONV_INLINE void prefetch_bf16(const Bf16* from, const float*) { prefetch(from, prefetch_distance); }
ANYCONV_INLINE void prefetch_bf16(const float*, const Bf16* to) { prefetch(to, prefetch_distance); }

template <class From, class To>
void convert(const From* from, Index from_stride, To* to, Index to_stride, Index rows, Index columns) {
  if (from_stride == columns && to_stride == columns) columns *= rows, rows = 1;
  for (; rows > 0; --rows, from += from_stride, to += to_stride) {
    for_each_vector(columns, [=](Index i, auto partial, int count) {
      prefetch_bf16(from + i, to + i);
      store<partial.value>(to + i, load<partial.value>(from + i, count), count);
    });
  }
}

// Calls body(source, target, partial, count) for each vector of each chunk. The count is 0 in the padding.
template <class T, class Body>
ANYCONV_INLINE void for_each_staged(const T* from, Index stride, const StagedRows& rows, Body body) {
  constexpr Index chunk = StagedRows::chunk;
  const Index whole = rows.size / chunk * chunk;
  const Index ahead = (prefetch_distance / rows.size + 1) * stride;
  const int rest = static_cast<int>(rows.size - whole);
  for (Index row = 0; row < rows.count; ++row, from += stride) {
    Bf16* to = rows.to + row * chunk;
    for (Index first = 0; first < whole; first += chunk, to += rows.chunk_stride) {
      ANYCONV_UNROLL
      for (int i = 0; i < chunk; i += 64 / sizeof(T)) prefetch(from + first + i, ahead);
      ANYCONV_UNROLL
      for (int i = 0; i < chunk; i += lanes) body(from + first + i, to + i, Flag<false>{}, lanes);
    }
    if (rest == 0) continue;
    prefetch(from + whole, ahead);
    ANYCONV_UNROLL
    for (int i = 0; i < chunk; i += lanes)
      body(from + whole + i, to + i, Flag<true>{}, rest - i > lanes ? lanes : rest > i ? rest - i : 0);
  }
}

template <bool Partial>
ANYCONV_INLINE Vec load_padded(const float* from, int count) {
  return count > 0 ? load<Partial>(from, count) : Vec{};
}

__attribute__((flatten)) void stage_bf16(const Bf16* from, Index stride, const StagedRows rows) {
  for_each_staged(from, stride, rows, [](const Bf16* source, Bf16* target, auto partial, int count) {
    store_packed(target, partial.value ? load_packed(source, count) : load_packed(source));
  });
}

__attribute__((flatten)) void stage_float(const float* from, Index stride, const StagedRows rows) {
  for_each_staged(from, stride, rows, [](const float* source, Bf16* target, auto partial, int count) {
    store(target, load_padded<partial.value>(source, count));
  });
}

// The low part is NaN or infinite exactly if the high part is.
__attribute__((flatten)) bool stage_split(const float* from, Index stride, const StagedRows rows, Index low) {
  IntVec largest{};
  for_each_staged(from, stride, rows, [&](const float* source, Bf16* target, auto partial, int count) {
    const Vec value = load_padded<partial.value>(source, count);
    const PackedBf16 high = narrow(value);
    const Vec rest = value - widen(high);
    store_packed(target, high);
    store(target + low, rest);
    const IntVec magnitude = bits(abs(rest));
    largest = magnitude > largest ? magnitude : largest;
  });
  return sum_lanes(largest < bits(broadcast(infinity)) ? Vec{} : broadcast(1)) == 0;
}

void interleave_pairs(const Bf16* first, const Bf16* second, Bf16* to, Index size) {
  for (Index i = 0; i < size; i += lanes) {
    const IntVec pairs = __builtin_convertvector(load_packed(first + i), IntVec) | bits(load(second + i));
    __builtin_memcpy(static_cast<void*>(to + 2 * i), &pairs, sizeof pairs);
  }
}

}  // namespace

extern const ElementwiseKernels elementwise_kernels;
extern constexpr Bf16Kernels bf16_kernels{image_kernels,        elementwise_kernels, convert<Bf16, float>,
                                          convert<float, Bf16>, stage_bf16,          stage_float,
                                          stage_split,          interleave_pairs};

}  // namespace anyconv::ANYCONV_ISA
