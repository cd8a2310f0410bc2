// Staging and depthwise convolution, for the operands of one dot-product instruction.
//
// A dot product sums the operands within a word, and a depthwise filter has no channels to sum. So a word gets one
// pixel and channel from several rows: a line of such words is interleaved for each output row, and then a kernel
// column takes one instruction for up to four taps.
#include "microkernels/int8_winograd.h"
#include "simd/int8.h"

namespace anyconv::ANYCONV_ISA {
namespace {

ANYCONV_INLINE void stage_one(Byte value, Byte* to) {
  to[0] = value ^ operand_shift;
  if (operand_bytes == 2) to[1] = 0;
}

ANYCONV_INLINE void stage_run(const Byte* __restrict from, Index size, Byte* __restrict to) {
  if constexpr (operand_bytes == 1) {
    for_each_byte_vector(size, [&](Index i, int count) ANYCONV_INLINE_LAMBDA {
      store_bytes(to + i, load_bytes(from + i, count) ^ operand_shift, count);
    });
  } else {
    for (Index i = 0; i < size; ++i) reinterpret_cast<std::int16_t*>(to)[i] = from[i];
  }
}

// An image in C order, as a network's input is, with up to four channels.
ANYCONV_INLINE Index stage_planes(const Byte* from, Index plane, Index pixels, Index channels, Byte* to) {
  const auto row = [&](Index channel) { return from + (channel < channels ? channel : 0) * plane; };
  Index done = 0;
  for (; done + lanes <= pixels; done += lanes) {
    IntVec words[operand_bytes];
    for (int j = 0; j < operand_bytes; ++j) {
      const Byte* rows[word_size];
      for (int i = 0; i < word_size; ++i) rows[i] = row(j * word_size + i) + done;
      words[j] = interleave(rows, lanes);
    }
    Vec mixed[2] = {from_bits(words[0])};
    if (operand_bytes == 2) interleave(from_bits(words[0]), from_bits(words[operand_bytes - 1]), mixed[0], mixed[1]);
    __builtin_memcpy(to + 4 * done * operand_bytes, mixed, sizeof words);
  }
  return done;
}

void stage(const Byte* from, Index pixel_stride, Index channel_stride, Index pixels, Index channels, Byte* to) {
  const Index size = (channels + 3) / 4 * 4;
  if (channel_stride == 1 && pixel_stride == size && channels == size) return stage_run(from, pixels * size, to);
  Index pixel = pixel_stride == 1 && size == 4 ? stage_planes(from, channel_stride, pixels, channels, to) : 0;
  for (; pixel < pixels; ++pixel) {
    const Byte* const in = from + pixel * pixel_stride;
    Byte* const out = to + pixel * size * operand_bytes;
    if (channel_stride == 1 && size > 4) {
      stage_run(in, channels, out);
    } else {
      for (Index i = 0; i < channels; ++i) stage_one(in[i * channel_stride], out + i * operand_bytes);
    }
  }
}

// The last word of a kernel column may have fewer rows.
template <int Rows = word_size>
ANYCONV_INLINE void interleave_line(const Int8DepthwiseArgs::Row* rows, Index height, Index channel, int count,
                                    Index pixels, std::int32_t* to) {
  if constexpr (Rows > 1) {
    if (height < Rows) return interleave_line<Rows - 1>(rows, height, channel, count, pixels, to);
  }
  const Byte* from[Rows];
  Index strides[Rows];
  ANYCONV_UNROLL
  for (int i = 0; i < Rows; ++i) from[i] = rows[i].first + channel, strides[i] = rows[i].pixel_stride;
  for (Index pixel = 0; pixel < pixels; ++pixel) {
    store(to + pixel * lanes, interleave(from, count));
    ANYCONV_UNROLL
    for (int i = 0; i < Rows; ++i) from[i] += strides[i];
  }
}

__attribute__((noinline)) void interleave_lines(const Int8DepthwiseArgs& args, Index row, Index channel) {
  const Index span = args.before + args.inside + args.after, left = args.channels - channel;
  std::int32_t* to = args.line + args.before * lanes;
  for (Index tap = 0; tap < args.kernel_height; tap += word_size, to += span * lanes) {
    const Int8DepthwiseArgs::Row* rows = args.rows + row * args.kernel_height + tap;
    const Index height = args.kernel_height - tap;
    left >= lanes ? interleave_line(rows, height, channel, lanes, args.inside, to)
                  : interleave_line(rows, height, channel, static_cast<int>(left), args.inside, to);
  }
}

// The usual strides are constants, so that a tile's addresses need no registers.
template <int Stride>
void depthwise_with(const Int8DepthwiseArgs& given) {
  constexpr int tile = int8_block::depthwise_tile;
  const Int8DepthwiseArgs args = given;
  const Index span = args.before + args.inside + args.after, step = (Stride ? Stride : args.stride) * lanes;
  const Index height = (args.kernel_height + word_size - 1) / word_size;  // in words
  const unsigned ones = word_size == 4 ? 0x01010101 : 0x00010001;
  const IntVec padding = IntVec{} + static_cast<int>(ones * (args.zero ^ operand_shift));
  for (Index word = 0; word < height; ++word) {
    std::int32_t* line = args.line + word * span * lanes;
    for (Index i = 0; i < args.before; ++i) store(line + i * lanes, padding);
    for (Index i = span - args.after; i < span; ++i) store(line + i * lanes, padding);
  }
  for (Index channel = 0; channel < args.channels; channel += lanes) {
    const IntVec initial = load(args.initial + channel);
    const std::int8_t* const filters = args.weights + channel * height * args.kernel_width * sizeof(int);
    for (Index row = 0; row < args.output_rows; ++row) {
      interleave_lines(given, row, channel);
      for (Index output = 0; output < args.outputs; output += tile) {
        IntVec sums[tile];
        ANYCONV_UNROLL
        for (int i = 0; i < tile; ++i) sums[i] = initial;
        const std::int8_t* weights = filters;
        for (Index word = 0; word < height; ++word) {
          const std::int32_t* words = args.line + word * span * lanes + output * step;
          for (Index tap = 0; tap < args.kernel_width;
               ++tap, words += args.dilation * lanes, weights += sizeof(IntVec)) {
            const IntVec column = load_as<IntVec>(weights);
            ANYCONV_UNROLL
            for (int i = 0; i < tile; ++i) sums[i] = dot(sums[i], load(words + i * step), column);
          }
        }
        std::int32_t* const to = args.sums + (row * args.outputs + output) * int8_block::width + channel;
        ANYCONV_UNROLL
        for (int i = 0; i < tile; ++i) store(to + i * int8_block::width, sums[i]);
      }
    }
  }
}

void depthwise(const Int8DepthwiseArgs& args) {
  args.stride == 1 ? depthwise_with<1>(args) : args.stride == 2 ? depthwise_with<2>(args) : depthwise_with<0>(args);
}

}  // namespace

extern constexpr DotKernels dot_kernels{operand_bytes,
                                        operand_shift,
                                        stage,
                                        depthwise,
                                        operand_bytes == 2 ? winograd_input : nullptr,
                                        operand_bytes == 2 ? winograd_output : nullptr};

}  // namespace anyconv::ANYCONV_ISA
