// Pooling of one window, and its gradients, with vectors along the channels.
#include "simd/vec.h"

namespace anyconv::ANYCONV_ISA {
namespace {

template <class Body>
ANYCONV_INLINE void for_each_pixel(const Patch& patch, Index channel, Body body) {
  for (Index i = 0; i < patch.rows; ++i) {
    for (Index j = 0; j < patch.columns; ++j) body(patch.first + i * patch.row_step + j * patch.column_step + channel);
  }
}

// Four vectors at a time hide the latency of `combine` and share the loop overhead.
template <class Combine, class Conclude>
ANYCONV_INLINE void reduce_patch(const Patch patch, Index channels, float start, float* out, Combine combine,
                                 Conclude conclude) {
  constexpr int vectors = 4;
  Index done = 0;
  for (; done + vectors * lanes <= channels; done += vectors * lanes) {
    Vec results[vectors];
    ANYCONV_UNROLL
    for (int v = 0; v < vectors; ++v) results[v] = broadcast(start);
    for_each_pixel(patch, done, [&](const float* pixel) {
      ANYCONV_UNROLL
      for (int v = 0; v < vectors; ++v) results[v] = combine(results[v], load(pixel + v * lanes));
    });
    ANYCONV_UNROLL
    for (int v = 0; v < vectors; ++v) store(out + done + v * lanes, conclude(results[v]));
  }
  for_each_vector(channels - done, [&](Index channel, auto partial, int count) {
    constexpr bool is_partial = partial.value;
    Vec result = broadcast(start);
    for_each_pixel(patch, done + channel,
                   [&](const float* pixel) { result = combine(result, load<is_partial>(pixel, count)); });
    store<is_partial>(out + done + channel, conclude(result), count);
  });
}

void max_pool(const Patch& patch, Index channels, float* out) {
  reduce_patch(patch, channels, -infinity, out, [](Vec a, Vec b) { return max(a, b); }, [](Vec a) { return a; });
}

void average_pool(const Patch& patch, Index channels, float divisor, float* out) {
  reduce_patch(patch, channels, 0, out, [](Vec a, Vec b) { return a + b; }, [=](Vec sum) { return sum / divisor; });
}

// The gradient goes to the first maximum, and a NaN is the maximum.
void add_max_grad(const Patch& x, const Patch& x_grad, Index channels, const float* out_grad) {
  for_each_vector(channels, [&, x, x_grad](Index channel, auto partial, int count) {
    constexpr bool is_partial = partial.value;
    Vec best = broadcast(-infinity);
    IntVec winner{}, tap{};
    for_each_pixel(x, channel, [&](const float* pixel) {
      const Vec value = load<is_partial>(pixel, count);
      const IntVec wins = ~(value <= best) & (best == best);
      best = wins ? value : best;
      winner = wins ? tap : winner;
      tap += 1;
    });
    const Vec grad = load<is_partial>(out_grad + channel, count);
    for_each_pixel(x_grad, channel, [&](float* pixel) {
      store<is_partial>(pixel, load<is_partial>(pixel, count) + from_bits(bits(grad) & (winner == 0)), count);
      winner -= 1;
    });
  });
}

void add_average_grad(const Patch& x_grad, Index channels, float divisor, const float* out_grad) {
  for_each_vector(channels, [&, x_grad](Index channel, auto partial, int count) {
    constexpr bool is_partial = partial.value;
    const Vec share = load<is_partial>(out_grad + channel, count) / divisor;
    for_each_pixel(x_grad, channel,
                   [&](float* pixel) { store<is_partial>(pixel, load<is_partial>(pixel, count) + share, count); });
  });
}

}  // namespace

extern constexpr PoolKernels pool_kernels{max_pool, average_pool, add_max_grad, add_average_grad};

}  // namespace anyconv::ANYCONV_ISA
