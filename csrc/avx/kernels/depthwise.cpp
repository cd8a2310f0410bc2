// Depthwise convolution of one output row, with vectors along the channels.
//
// A tile is up to seven neighbouring pixels by one vector, and sweeps over the channels so that memory is read in
// order. Where the kernel width and the stride are constants, each input vector is loaded once for all the taps of a
// kernel row that use it.
#include "simd/vec.h"

namespace anyconv::ANYCONV_ISA {
namespace {

constexpr int tile_pixels = 7;

// Sweeping over the channels of several pixels defeats the processor's prefetcher. So each vector of a tile asks for
// its share of the `pixels` that follow `last`, in the order in which they lie if they are dense.
ANYCONV_INLINE void prefetch_after(const float* last, Index pixels, Index channels, Index channel) {
  constexpr Index line = 16, head_start = 256;
  for (Index i = 0; i < pixels * lanes; i += line) prefetch(last, channels + head_start + channel * pixels + i);
}

// Only the bottom rows of a window are new; the others were read for the previous output row.
template <int Pixels>
ANYCONV_INLINE void prefetch_inputs(const DepthwiseRow& row, const float* const* table, Index stride, Index channel) {
  if (Pixels < tile_pixels || !row.streams || row.kernel_width == 0) return;
  for (Index i = row.kernel_height - 1; i >= 0 && i >= row.kernel_height - stride; --i) {
    prefetch_after(table[i * row.row_step + (Pixels - 1) * stride], Pixels * stride, row.channels, channel);
  }
}

// Width 0 stands for any width, stride and dilation.
template <int Pixels, int Width, int Stride, bool Partial>
ANYCONV_INLINE void forward_vector(const DepthwiseRow& row, const float* const* table, const float* weights,
                                   float* const* out, const Finish& finish, Index channel, int count) {
  Vec sums[Pixels];
  const Vec bias = finish.bias ? load<Partial>(finish.bias + channel, count) : Vec{};
  ANYCONV_UNROLL
  for (int p = 0; p < Pixels; ++p) sums[p] = bias;

  prefetch_inputs<Pixels>(row, table, Width > 0 ? Stride : row.stride, channel);
  if (Pixels == tile_pixels && row.streams) {
    const Index next_tile = 2 * Pixels * (out[1] - out[0]);
    ANYCONV_UNROLL
    for (int p = 0; p < Pixels; ++p) prefetch(out[p], channel + next_tile);
  }

  weights += channel;
  for (Index i = 0; i < row.kernel_height; ++i) {
    const float* const* inputs = table + i * row.row_step;
    if constexpr (Width > 0) {
      Vec taps[Width];
      ANYCONV_UNROLL
      for (int j = 0; j < Width; ++j, weights += row.tap_stride) taps[j] = load(weights);
      ANYCONV_UNROLL
      for (int x = 0; x < (Pixels - 1) * Stride + Width; ++x) {
        Vec value = load<Partial>(inputs[x] + channel, count);
        keep_in_register(value);
        ANYCONV_UNROLL
        for (int j = 0; j < Width; ++j) {
          const int p = (x - j) / Stride;
          if (x >= j && (x - j) % Stride == 0 && p < Pixels) sums[p] = multiply_add(value, taps[j], sums[p]);
        }
      }
    } else {
      for (Index j = 0; j < row.kernel_width; ++j, weights += row.tap_stride) {
        const Vec tap = load(weights);
        ANYCONV_UNROLL
        for (int p = 0; p < Pixels; ++p) {
          const float* input = inputs[p * row.stride + j * row.dilation];
          sums[p] = multiply_add(load<Partial>(input + channel, count), tap, sums[p]);
        }
      }
    }
  }

  if (finish.addend) {
    ANYCONV_UNROLL
    for (int p = 0; p < Pixels; ++p) sums[p] += load<Partial>(finish.addend[p] + channel, count);
  }
  const Vec low = broadcast(finish.low), high = broadcast(finish.high);
  ANYCONV_UNROLL
  for (int p = 0; p < Pixels; ++p) store<Partial>(out[p] + channel, clamp(sums[p], low, high), count);
}

// Covers as many pixels from `x` on as make whole tiles, and returns where it stopped.
template <int Pixels, int Width, int Stride>
Index forward_tiles(const DepthwiseRow row, const float* weights, float* const* out, const Finish finish, Index x) {
  for (; x + Pixels <= row.width; x += Pixels) {
    const float* const* table = row.table + x * row.stride;
    const Finish tile_finish{finish.bias, finish.addend ? finish.addend + x : nullptr, finish.low, finish.high};
    Index channel = 0;
    for (; channel + lanes <= row.channels; channel += lanes) {
      forward_vector<Pixels, Width, Stride, false>(row, table, weights, out + x, tile_finish, channel, lanes);
    }
    if (const int count = static_cast<int>(row.channels - channel)) {
      forward_vector<Pixels, 0, 0, true>(row, table, weights, out + x, tile_finish, channel, count);
    }
  }
  return x;
}

struct Specialisation {
  Index width, stride;
  Index (*tiles)(DepthwiseRow, const float*, float* const*, Finish, Index);
};

constexpr Specialisation specialisations[] = {
    {3, 1, forward_tiles<tile_pixels, 3, 1>}, {3, 2, forward_tiles<tile_pixels, 3, 2>},
    {5, 1, forward_tiles<tile_pixels, 5, 1>}, {5, 2, forward_tiles<tile_pixels, 5, 2>},
    {7, 1, forward_tiles<tile_pixels, 7, 1>},
};

void forward(const DepthwiseRow& row, const float* weights, float* const* out, const Finish& finish) {
  auto tiles = forward_tiles<tile_pixels, 0, 0>;
  for (const Specialisation& special : specialisations) {
    if (row.dilation == 1 && row.kernel_width == special.width && row.stride == special.stride) tiles = special.tiles;
  }
  Index x = tiles(row, weights, out, finish, 0);
  x = forward_tiles<3, 0, 0>(row, weights, out, finish, x);
  forward_tiles<1, 0, 0>(row, weights, out, finish, x);
}

template <int Pixels>
Index weight_grad_tiles(const DepthwiseRow row, const float* out_grad, Index pixel_stride, float* weight_grad,
                        Index x) {
  for (; x + Pixels <= row.width; x += Pixels) {
    for_each_vector(row.channels, [&](Index channel, auto partial, int count) {
      Vec grads[Pixels];
      ANYCONV_UNROLL
      for (int p = 0; p < Pixels; ++p)
        grads[p] = load<partial.value>(out_grad + (x + p) * pixel_stride + channel, count);
      prefetch_inputs<Pixels>(row, row.table + x * row.stride, row.stride, channel);
      if (row.streams) prefetch_after(out_grad + (x + Pixels - 1) * pixel_stride, Pixels, row.channels, channel);
      float* total = weight_grad + channel;
      for (Index i = 0; i < row.kernel_height; ++i) {
        for (Index j = 0; j < row.kernel_width; ++j, total += row.tap_stride) {
          const float* const* inputs = row.table + i * row.row_step + x * row.stride + j * row.dilation;
          Vec sum{};
          ANYCONV_UNROLL
          for (int p = 0; p < Pixels; ++p) {
            sum = multiply_add(load<partial.value>(inputs[p * row.stride] + channel, count), grads[p], sum);
          }
          store(total, load(total) + sum);
        }
      }
    });
  }
  return x;
}

void add_weight_grad(const DepthwiseRow& row, const float* out_grad, Index pixel_stride, float* weight_grad) {
  const Index x = weight_grad_tiles<tile_pixels>(row, out_grad, pixel_stride, weight_grad, 0);
  weight_grad_tiles<1>(row, out_grad, pixel_stride, weight_grad, x);
}

}  // namespace

extern constexpr DepthwiseKernels depthwise_kernels{forward, add_weight_grad};

}  // namespace anyconv::ANYCONV_ISA
