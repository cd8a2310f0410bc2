// The loop of element-wise kernels. It converts bfloat16 as it loads and stores.
#pragma once

#include "simd/vec.h"

namespace anyconv::ANYCONV_ISA {

template <int Count>
struct Vectors {
  Vec at[Count];
};

// A position in some rows. Their type costs one predictable branch for several vectors.
class Cursor {
 public:
  ANYCONV_INLINE explicit Cursor(const BlockRows& rows) : rows_(rows) {}

  template <int Count>
  ANYCONV_INLINE Vectors<Count> read(Index offset) const {
    Vectors<Count> values;
    visit<Count>(offset, [&](const auto* first) ANYCONV_INLINE_LAMBDA {
      ANYCONV_UNROLL
      for (int j = 0; j < Count; ++j) values.at[j] = load(first + j * lanes);
    });
    return values;
  }

  template <int Count>
  ANYCONV_INLINE void write(Index offset, const Vectors<Count>& values) const {
    visit<Count>(offset, [&](auto* first) ANYCONV_INLINE_LAMBDA {
      if (rows_.residence == Residence::any_core) for_each_line<Count>(first, prefetch_for_store);
      store_all(first, values.at);
    });
  }

  ANYCONV_INLINE void next_row(Index columns) {
    rows_.data = static_cast<char*>(rows_.data) + (columns + rows_.gap) * (rows_.is_bf16 ? 2 : 4);
  }

 private:
  template <int Count, class T, class Body>
  static ANYCONV_INLINE void for_each_line(const T* first, Body body) {
    ANYCONV_UNROLL
    for (int i = 0; i < Count * lanes; i += 64 / sizeof(T)) body(first + i);
  }

  // Calls body(pointer), with the type that the rows have. The operands are several streams already, so each is
  // prefetched as one.
  template <int Count, class Body>
  ANYCONV_INLINE void visit(Index offset, Body body) const {
    const auto typed = [&](auto* first) ANYCONV_INLINE_LAMBDA {
      if (rows_.residence >= Residence::shared_cache)
        for_each_line<Count>(first, [&](const void* line) { prefetch_ahead(line, Residence::shared_cache); });
      body(first);
    };
    sizeof(Element) < sizeof(float) && rows_.is_bf16 ? typed(static_cast<Element*>(rows_.data) + offset)
                                                     : typed(static_cast<float*>(rows_.data) + offset);
  }

  BlockRows rows_;
};

template <int Count, class Function, class... Operands>
ANYCONV_INLINE Vectors<Count> apply(Function function, const Operands&... operands) {
  Vectors<Count> results;
  ANYCONV_UNROLL
  for (int j = 0; j < Count; ++j) results.at[j] = function(operands.at[j]...);
  return results;
}

// Four vectors at a time, so that the long chains of a transcendental function can be interleaved. Only one of a
// program's instructions touches each operand, so without prefetching, memory would idle during the others.
template <class Function, class... Cursors>
ANYCONV_INLINE void sweep_rows(Sweep block, Function function, Cursor out, Cursors... operands) {
  constexpr int group = 4;
  for (Index row = 0; row < block.rows; ++row) {
    Index i = 0;
    for (; i + group * lanes <= block.columns; i += group * lanes)
      out.write(i, apply<group>(function, operands.template read<group>(i)...));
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
