// The loop of element-wise kernels. It converts bfloat16 as it loads and stores.
#pragma once

#include "simd/vec.h"

namespace anyconv::ANYCONV_ISA {

constexpr bool takes_bf16 = sizeof(Element) < sizeof(float);

template <int Count>
struct Vectors {
  Vec at[Count];

  ANYCONV_INLINE Vec operator[](int j) const { return at[j]; }
};

// Vectors that are loaded as they are used, and so take no registers meanwhile.
struct Floats {
  const float* first;

  ANYCONV_INLINE Vec operator[](int j) const { return load(first + j * lanes); }
};

// A position in some rows. In a bfloat16 extension, their type costs one predictable branch for several vectors.
class Cursor {
 public:
  ANYCONV_INLINE explicit Cursor(const BlockRows& rows) : rows_(rows) {}

  ANYCONV_INLINE bool is_far() const { return rows_.residence >= Residence::shared_cache; }

  // The operands are several streams already, so each is prefetched as one, a few blocks ahead.
  template <int Count>
  ANYCONV_INLINE void fetch_ahead(Index offset) const {
    if (is_far()) for_each_line<Count>(offset, [](const auto* line) { prefetch(line, 4096); });
  }

  template <int Count>
  ANYCONV_INLINE auto read(Index offset) const {
    if constexpr (takes_bf16) {
      Vectors<Count> values;
      visit(offset, [&](const auto* first) ANYCONV_INLINE_LAMBDA {
        ANYCONV_UNROLL
        for (int j = 0; j < Count; ++j) values.at[j] = load(first + j * lanes);
      });
      return values;
    } else {
      return Floats{static_cast<const float*>(rows_.data) + offset};
    }
  }

  template <int Count>
  ANYCONV_INLINE void write(Index offset, const Vectors<Count>& values) const {
    if (rows_.residence == Residence::any_core) for_each_line<Count>(offset, prefetch_for_store);
    visit(offset, [&](auto* first) ANYCONV_INLINE_LAMBDA { store_all(first, values.at); });
  }

  ANYCONV_INLINE void next_row(Index columns) {
    visit(columns + rows_.gap, [&](auto* next) ANYCONV_INLINE_LAMBDA { rows_.data = next; });
  }

 private:
  // Calls body(pointer), with the type that the rows have.
  template <class Body>
  ANYCONV_INLINE void visit(Index offset, Body body) const {
    takes_bf16&& rows_.is_bf16 ? body(static_cast<Element*>(rows_.data) + offset)
                               : body(static_cast<float*>(rows_.data) + offset);
  }

  template <int Count, class Body>
  ANYCONV_INLINE void for_each_line(Index offset, Body body) const {
    visit(offset, [&](const auto* first) ANYCONV_INLINE_LAMBDA {
      ANYCONV_UNROLL
      for (int i = 0; i < Count * lanes; i += 64 / sizeof *first) body(first + i);
    });
  }

  BlockRows rows_;
};

template <int Count, class Function, class... Operands>
ANYCONV_INLINE Vectors<Count> apply(Function function, const Operands&... operands) {
  Vectors<Count> results;
  ANYCONV_UNROLL
  for (int j = 0; j < Count; ++j) results.at[j] = function(operands[j]...);
  return results;
}

// Four vectors at a time, so that the long chains of a transcendental function can be interleaved. Only one of a
// program's instructions touches each operand, so without prefetching, memory would idle during the others.
template <class Function, class... Cursors>
ANYCONV_INLINE void sweep_rows(Sweep block, Function function, Cursor out, Cursors... operands) {
  constexpr int group = 4;
  const bool prefetches = (out.is_far() || ... || operands.is_far());
  for (Index row = 0; row < block.rows; ++row) {
    Index i = 0;
    for (; i + group * lanes <= block.columns; i += group * lanes) {
      if (prefetches) (out.fetch_ahead<group>(i), ..., operands.template fetch_ahead<group>(i));
      out.write(i, apply<group>(function, operands.template read<group>(i)...));
    }
    for (; i < block.columns; i += lanes) out.write(i, apply<1>(function, operands.template read<1>(i)...));
    (out.next_row(block.columns), ..., operands.next_row(block.columns));
  }
}

template <class Function, class... Operands>
ANYCONV_INLINE void sweep(Sweep block, const BlockRows& out, Function function, const Operands&... operands) {
  if ((out.gap | ... | operands.gap) == 0) block.columns *= block.rows, block.rows = 1;
  sweep_rows(block, function, Cursor(out), Cursor(operands)...);
}

}  // namespace anyconv::ANYCONV_ISA
