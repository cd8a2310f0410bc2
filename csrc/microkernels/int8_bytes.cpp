// Requantization, quantization, lookup tables and pooling, on blocks of 8-bit activations.
//
// Four vectors of int32 narrow to one of bytes, so columns go four vectors at a time. Their coefficients stay in
// registers for all rows.
#include "simd/int8.h"

namespace anyconv::ANYCONV_ISA {
namespace {

template <int Value>
struct Count {
  static constexpr int value = Value;
};

// Calls body(first column, Count of vectors, lanes of each); only a single vector may be partial. Code that
// is not `Hot` has fewer cases, to compile sooner.
template <bool Hot, class Body>
ANYCONV_INLINE void for_each_strip(Index columns, Body body) {
  Index first = 0;
  for (; first + 4 * lanes <= columns; first += 4 * lanes) body(first, Count<4>{}, lanes);
  if constexpr (Hot) {
    if (first + 2 * lanes <= columns) body(first, Count<2>{}, lanes), first += 2 * lanes;
    if (first + lanes <= columns) body(first, Count<1>{}, lanes), first += lanes;
  }
  for (; first < columns; first += lanes)
    body(first, Count<1>{}, columns - first < lanes ? static_cast<int>(columns - first) : lanes);
}

ANYCONV_INLINE Vec load_floats(const float* from, int count, int = 0) {
  return count == lanes ? load(from) : load_first(from, count);
}

ANYCONV_INLINE Vec load_floats(const Byte* from, int count, int zero) { return to_floats(widen(from, count) - zero); }

ANYCONV_INLINE Vec load_floats(const std::int32_t* from, int count, int) {
  return to_floats(count == lanes ? load(from) : bits(load_first(reinterpret_cast<const float*>(from), count)));
}

ANYCONV_INLINE Vec load_coefficients(Coefficients from, Index column, int count) {
  return from.step ? load_floats(from.data + column, count) : broadcast(*from.data);
}

// The values must be at most 255 - zero.
template <int Vectors>
ANYCONV_INLINE ByteVec round_to_bytes(const Vec (&values)[Vectors], int zero) {
  const auto rounded = [&](int j) ANYCONV_INLINE_LAMBDA { return round_to_int(values[j % Vectors]); };
  return narrow(rounded(0), rounded(1), rounded(2), rounded(3), zero);
}

template <class In, class Addend, class Out>
void rescale_as(const RescaleArgs& given) {
  constexpr bool has_addend = !__is_same(Addend, void), rounds = __is_same(Out, Byte);
  const RescaleArgs args = given;  // which a store of bytes could otherwise change
  const Vec low = broadcast(args.low), high = broadcast(args.high - (rounds ? args.out_zero : 0));
  const Vec addend_factor = broadcast(args.addend_factor);
  const ByteVec least = ByteVec{} + static_cast<Byte>(rounds ? args.low : 0);
  for_each_strip<(rounds && !__is_same(Addend, float) && lanes > 4)>(
      args.columns, [&](Index column, auto vectors, int count) ANYCONV_INLINE_LAMBDA {
        Vec factors[vectors.value], offsets[vectors.value], values[vectors.value];
        ANYCONV_UNROLL
        for (int j = 0; j < vectors.value; ++j) {
          factors[j] = load_coefficients(args.factor, column + j * lanes, count);
          offsets[j] = load_coefficients(args.offset, column + j * lanes, count);
        }
        for (Index row = 0; row < args.rows; ++row) {
          const In* in = static_cast<const In*>(args.in.data) + row * args.in.stride + column;
          Out* out = static_cast<Out*>(args.out.data) + row * args.out.stride + column;
          ANYCONV_UNROLL
          for (int j = 0; j < vectors.value; ++j) {
            values[j] = multiply_add(load_floats(in + j * lanes, count, args.zero), factors[j], offsets[j]);
            if constexpr (has_addend) {
              const Addend* addend = static_cast<const Addend*>(args.addend.data) + row * args.addend.stride + column;
              const Vec term = load_floats(addend + j * lanes, count, args.addend_zero);
              values[j] = multiply_add(term, addend_factor, values[j]);
            }
            if constexpr (rounds) {
              values[j] = at_most(values[j], high);
            } else {
              values[j] = clamp(values[j], low, high);
              count == lanes ? store(out + j * lanes, values[j]) : store_first(out, values[j], count);
            }
          }
          if constexpr (rounds) {
            const ByteVec bytes = round_to_bytes(values, args.out_zero);
            store_bytes(out, bytes > least ? bytes : least, vectors.value * count);
          }
        }
      });
}

template <class In, class Out>
void rescale_to(const RescaleArgs& args) {
  if (!args.addend.data) return rescale_as<In, void, Out>(args);
  args.addend.type == StorageType::uint8 ? rescale_as<In, Byte, Out>(args) : rescale_as<In, float, Out>(args);
}

template <class In>
void rescale_from(const RescaleArgs& args) {
  args.out.type == StorageType::uint8 ? rescale_to<In, Byte>(args) : rescale_to<In, float>(args);
}

void rescale(const RescaleArgs& args) {
  args.in.type == StorageType::uint8 ? rescale_from<Byte>(args) : rescale_from<std::int32_t>(args);
}

// A product with the reciprocal alone would round some values otherwise than ONNX does. One step of Newton's method
// corrects it, at a third of the cost of a division; but only with a fused multiply-add.
ANYCONV_INLINE Vec divide(Vec value, Vec scale, [[maybe_unused]] Vec reciprocal) {
#ifdef ANYCONV_VECTOR_GENERIC
  return value / scale;
#else
  const Vec estimate = clamp(value * reciprocal, broadcast(-256), broadcast(256));  // so that infinity gives no NaN
  return multiply_add(multiply_add(estimate, -scale, value), reciprocal, estimate);
#endif
}

void quantize(Rows in, Rows out, Index rows, Index columns, float scale, int zero) {
  const Vec high = broadcast(255 - zero), scales = broadcast(scale), reciprocals = 1 / scales;
  for_each_strip<false>(columns, [&](Index column, auto vectors, int count) ANYCONV_INLINE_LAMBDA {
    for (Index row = 0; row < rows; ++row) {
      const float* from = static_cast<const float*>(in.data) + row * in.stride + column;
      Vec steps[vectors.value];
      ANYCONV_UNROLL
      for (int j = 0; j < vectors.value; ++j)
        steps[j] = at_most(divide(load_floats(from + j * lanes, count), scales, reciprocals), high);
      store_bytes(static_cast<Byte*>(out.data) + row * out.stride + column, round_to_bytes(steps, zero),
                  vectors.value * count);
    }
  });
}

void look_up(Rows in, Rows out, Index rows, Index columns, const Byte* entries) {
  const Table table(entries);
  if (in.stride == columns && out.stride == columns) columns *= rows, rows = 1;
  for (Index row = 0; row < rows; ++row) {
    const Byte* from = static_cast<const Byte*>(in.data) + row * in.stride;
    Byte* to = static_cast<Byte*>(out.data) + row * out.stride;
    for_each_byte_vector(columns, [&](Index i, int count) ANYCONV_INLINE_LAMBDA {
      store_bytes(to + i, table(load_bytes(from + i, count)), count);
    });
  }
}

void subtract(std::int32_t* sums, const std::int32_t* input_sums, bool per_column, const std::int32_t* zeros,
              Index rows, Index columns) {
  for (Index column = 0; column < columns; column += lanes) {
    const WrappingVec factors = -load_as<WrappingVec>(zeros + column);
    for (Index i = 0; i < rows * int8_block::width; i += int8_block::width) {
      const WrappingVec products = factors * load_as<WrappingVec>(input_sums + i + (per_column ? column : 0));
      store(sums + i + column, wrapping_add(load(sums + i + column), reinterpret_cast<IntVec>(products)));
    }
  }
}

template <class Body>
ANYCONV_INLINE void for_each_tap(const PoolWindow& window, Index channel, Body body) {
  for (Index row = 0; row < window.rows; ++row) {
    const Byte* first = window.first + row * window.row_stride + channel;
    for (Index column = 0; column < window.columns; ++column) body(first + column * window.column_stride);
  }
}

void max_pool(const PoolWindow& window, Byte* out) {
  for_each_byte_vector(window.channels, [&](Index channel, int count) ANYCONV_INLINE_LAMBDA {
    ByteVec most{};
    for_each_tap(window, channel, [&](const Byte* tap) ANYCONV_INLINE_LAMBDA {
      const ByteVec value = load_bytes(tap, count);
      most = value > most ? value : most;
    });
    store_bytes(out + channel, most, count);
  });
}

void sum_pool(const PoolWindow& window, std::int32_t initial, std::int32_t* sums) {
  for_each_strip<true>(window.channels, [&](Index channel, auto vectors, int count) ANYCONV_INLINE_LAMBDA {
    IntVec totals[vectors.value] = {};
    for_each_tap(window, channel, [&](const Byte* tap) ANYCONV_INLINE_LAMBDA {
      ANYCONV_UNROLL
      for (int j = 0; j < vectors.value; ++j) totals[j] += widen(tap + j * lanes, count);
    });
    ANYCONV_UNROLL
    for (int j = 0; j < vectors.value; ++j) store(sums + channel + j * lanes, totals[j] + initial);
  });
}

}  // namespace

extern constexpr ByteKernels byte_kernels{rescale, quantize, look_up, subtract, max_pool, sum_pool};

}  // namespace anyconv::ANYCONV_ISA
