// The numerical guard of fast convolution: it finds the results that must be computed directly instead.
//
// A transform mixes a tile's pixels, so its rounding error is relative to the largest of them, and never quite zero.
// That is harmless where all is of one magnitude and nothing is expected to be exact. The guard checks the first from
// each pixel's magnitude, its largest over the channels, and the second from the weights. A verdict depends on one tile
// and the weights alone. docs/cpu-kernels.md states the rules, which libdnn/guard.cl follows too.
//
// A large value in a receptive field excuses the rounding only if the filter reads it. So a field is measured on the
// witnesses alone: the channels in which no filter has a weight that is zero or negligible.
#pragma once

#include "nnpack/tiling.h"

namespace anyconv::nnpack {

// The magnitudes of one tile after another. Padding has none, and a NaN has infinity.
class TileMagnitudes {
 public:
  // `gains` weigh the channels, and may be null. `zeros` stands for a pixel of padding.
  TileMagnitudes(const Kernels& kernels, const Image& image, const float* data, Extent extent, const float* gains,
                 const float* zeros)
      : extent(extent), kernels_(kernels.magnitudes), image_(image), data_(data), gains_(gains), zeros_(zeros) {}

  // The columns that a tile shares with the one before are not measured again.
  void measure(const Pixel& corner);
  // A shortcut past measuring and `judge_outputs`, given the tile's largest magnitude: true if a few pixels, one in
  // each receptive field, show that all verdicts are `fast`. It needs the witnesses' gains.
  bool probe(const Pixel& corner, Extent taps, Extent outputs, float peak) const;
  const float* column(Index number) const { return values_ + number * extent.rows; }

  const Extent extent;
  Range rows{}, columns{};  // those inside the image
  Bounds bounds{};

 private:
  const MagnitudeKernels& kernels_;
  const Image& image_;
  const float *data_, *gains_, *zeros_;
  Pixel corner_{-1, 0, 0};
  float values_[max_tile_pixels + 2 * MagnitudeKernels::slack];
};

// ---- The forward pass

enum class Verdict : std::uint8_t {
  fast,    // the transform's result stands
  zero,    // the receptive field is all zeros
  direct,  // it is faint beside the rest of the tile, or the tile is not finite or could overflow
};

// Returns whether any of the tile's first `outputs` is not fast, and only then is sure to have filled their verdicts,
// in row-major order.
bool judge_outputs(const TileMagnitudes& inputs, const TileMagnitudes& witnesses, Extent taps, Extent outputs,
                   Verdict* verdicts);

// From grouped weights, which have five axes.
Image filters_of_one_group(View weights);

// Whether a filter has one sign or round weights, so that its user expects a direct sum's results. It is quick to
// say no.
bool is_designed_filter(const float* data, const Image& weights, Index filter);

// What the guard keeps of the weights, as floats.
struct WeightReport {
  float* gains;          // for each input channel: its largest weight, with all filters brought to one scale
  float* witness_gains;  // the same, but zero for a channel that is no witness
  float* is_direct;      // for each panel of filters: 1 if it must be computed directly everywhere, or else 0

  WeightReport(float* data, Index in_channels)
      : gains(data), witness_gains(data + in_channels), is_direct(data + 2 * in_channels) {}
  static Index size(Index in_channels, Index panels) { return 2 * in_channels + panels; }
};

// Makes the report from pieces of the weights, while they are staged for packing.
class WeightSurvey {
 public:
  // A piece is a panel of filters, and a chunk of `chunk` input channels.
  WeightSurvey(const Target& target, const Image& weights, Index chunk, Step& step);

  // Each of `taps` is [channel][filter], with the filters padded by zeros to whole vectors.
  void add(const Context& context, Index panel, Index chunk, const float* const* taps) const;
  void conclude(const Context& context, const WeightReport& report) const;

 private:
  Range filters(Index panel) const { return Range{0, weights_.batch}.block(panel, panel_width_); }
  Index stride(Index panel) const { return round_up(filters(panel).size(), kernels_.lanes); }
  WeightMagnitudes piece(const Context& context, Index panel, Index chunk) const;
  bool needs_direct(const Context& context, Index panel) const;
  void measure_channels(const Context& context, Index panel) const;

  const Kernels& kernels_;
  Image weights_;
  Index panel_width_, taps_, chunk_, chunks_, panels_, piece_size_;
  Region<float> pieces_, kernel_bounds_, filter_peaks_, filter_scales_;
  Region<Index> faint_counts_;
  Region<Bounds> channel_bounds_;
};

// ---- The weight gradient

// Whether one tile's share of the sum must be computed directly.
bool needs_direct_share(const TileMagnitudes& inputs, const TileMagnitudes& grads);

// Whether a region has no faint or extreme pixel. If that holds for both operands, it holds for each tile there.
bool is_even(const Kernels& kernels, const Image& image, const float* data, const Pixel& corner, Extent extent);

// Whether all of the sum must be: direct convolution would get it exactly, or be sure of its sign.
bool needs_direct_sum(const Context& context, const Image& x, const Image& y_grad, const Window& window);

}  // namespace anyconv::nnpack
