#include "nnpack/guard.h"

#include <cmath>

namespace anyconv::nnpack {
namespace {

// How far below the largest magnitude around it a smaller one may lie.
constexpr float field_range = 64;    // a receptive field, in its tile
constexpr float pixel_range = 1024;  // a pixel in a tile of the weight gradient, whose sum has many tiles
constexpr float tap_range = 1024;    // a tap, in its filter

// Two magnitudes up to `largest` can be transformed, multiplied and summed without overflow. So can a pixel that
// `min_gain` brings down to it.
constexpr float largest = 0x1p45f, min_gain = 0x1p-60f;

// The fraction of their filter's largest below which, by chance, one in ten sets of `count` normal weights has any.
float negligible_among(Index count) { return 1.0f / (32 * std::max<Index>(count, 256)); }

// So many negligible weights in one channel of a panel are no accident. The fallback could not recover them.
constexpr Index many_faint = 8;

// Calls test(value) on the values of some samples until it fails, which on ordinary data is at once.
template <class Test>
bool all_values(const float* data, const Image& image, Range samples, Test test) {
  for (Pixel at{samples.begin, 0, 0}; at.sample < samples.end; ++at.sample) {
    for (at.row = 0; at.row < image.height; ++at.row) {
      for (at.column = 0; at.column < image.width; ++at.column) {
        const float* pixel = data + image.offset(at);
        for (Index channel = 0; channel < image.channels; ++channel) {
          if (!test(pixel[channel * image.channel_stride])) return false;
        }
      }
    }
  }
  return true;
}

bool has_one_sign(const float* data, const Image& image, Range samples) {
  return all_values(data, image, samples, [](float value) { return value >= 0; }) ||
         all_values(data, image, samples, [](float value) { return value <= 0; });
}

bool is_whole(const float* data, const Image& image, Range samples, float scale = 1) {
  return all_values(data, image, samples, [=](float value) { return std::floor(value * scale) == value * scale; });
}

bool has_idle_tap(const Axis& axis, Index inputs, Index outputs) {
  return axis.outputs_within(0, outputs, {0, inputs}).size() == 0 ||
         axis.outputs_within(axis.kernel - 1, outputs, {0, inputs}).size() == 0;
}

// How many of a tile's pixels inside the image pass test(magnitude).
template <class Test>
Index count_pixels(const TileMagnitudes& tile, Test test) {
  Index count = 0;
  for (Index j = tile.columns.begin; j < tile.columns.end; ++j) {
    for (Index i = tile.rows.begin; i < tile.rows.end; ++i) count += test(tile.column(j)[i]);
  }
  return count;
}

// Whether any |pixel[c]| * gains[c] is above `limit`, or NaN. Behind a ReLU a branch for each channel would be
// unpredictable, so there is one for several.
bool exceeds(const float* pixel, const float* gains, Index channels, float limit) {
  constexpr Index together = 8;
  const auto count_below = [&](Index first, Index count) {
    int below = 0;
#pragma GCC unroll 1  // for the loop vectorizer
    for (Index i = 0; i < count; ++i) below += std::abs(pixel[first + i]) * gains[first + i] <= limit;
    return below;
  };
  Index first = 0;
  for (; first + together <= channels; first += together) {
    if (count_below(first, together) < together) return true;
  }
  return count_below(first, channels - first) < channels - first;
}

// The maximum over each receptive field, along the rows and then down the columns, at the index of its first pixel.
void measure_fields(const TileMagnitudes& tile, Extent taps, Extent outputs, float* fields) {
  const Index count = outputs.columns * tile.extent.rows, starts = count - taps.rows + 1;
  float across[max_tile_pixels];
  std::copy_n(tile.column(0), count, across);
  for (Index j = 1; j < taps.columns; ++j) {
    const float* next = tile.column(j);
    for (Index i = 0; i < count; ++i) across[i] = std::max(across[i], next[i]);
  }
  std::copy_n(across, starts, fields);
  for (Index tap = 1; tap < taps.rows; ++tap) {
    for (Index i = 0; i < starts; ++i) fields[i] = std::max(fields[i], across[i + tap]);
  }
}

}  // namespace

void TileMagnitudes::measure(const Pixel& corner) {
  const Index shift = corner.column - corner_.column;
  const bool overlaps =
      corner.sample == corner_.sample && corner.row == corner_.row && 0 < shift && shift < extent.columns;
  const Index kept = overlaps ? extent.columns - shift : 0;
  if (overlaps) std::copy_n(column(shift), kept * extent.rows, values_);
  corner_ = corner;
  rows = inside(corner.row, extent.rows, image_.height), columns = inside(corner.column, extent.columns, image_.width);

  const float* pixels[max_tile_pixels + MagnitudeKernels::slack];
  const Index count = (extent.columns - kept) * extent.rows, height = extent.rows;
  const Index start = image_.offset(corner), row_stride = image_.row_stride, pixel_stride = image_.pixel_stride;
  const bool whole = rows.size() == extent.rows && columns.size() == extent.columns;
  std::fill_n(pixels + count, MagnitudeKernels::slack, zeros_);
  if (!whole) std::fill_n(pixels, count, zeros_);
  for (Index i = rows.begin; i < rows.end; ++i) {
    for (Index j = std::max(kept, columns.begin); j < columns.end; ++j)
      pixels[(j - kept) * height + i] = data_ + (start + i * row_stride + j * pixel_stride);
  }
  kernels_.of_pixels(pixels, count, image_.channels, gains_, values_ + kept * height);
  bounds = kernels_.bounds(values_, area(extent));
}

bool TileMagnitudes::probe(const Pixel& corner, Extent taps, Extent outputs, float peak) const {
  if (peak == 0 || peak > largest) return peak == 0;
  // Neighbouring outputs, as many as there are taps, read a position in common. It is negative if that is padding.
  const auto common = [](Index first, Index output, Index taps, Index outputs, Index size) {
    const Index position = std::min(first + output + taps, size) - 1;
    return position < first + std::min(output + taps, outputs) - 1 ? -1 : position;
  };
  const float faint = peak / field_range;
  for (Index i = 0; i < outputs.rows; i += taps.rows) {
    const Index row = common(corner.row, i, taps.rows, outputs.rows, image_.height);
    for (Index j = 0; j < outputs.columns; j += taps.columns) {
      const Index column = common(corner.column, j, taps.columns, outputs.columns, image_.width);
      if (row < 0 || column < 0) return false;
      if (!exceeds(data_ + image_.offset({corner.sample, row, column}), gains_, image_.channels, faint)) return false;
    }
  }
  return true;
}

bool judge_outputs(const TileMagnitudes& inputs, const TileMagnitudes& witnesses, Extent taps, Extent outputs,
                   Verdict* verdicts) {
  if (inputs.bounds.most > largest) {
    std::fill_n(verdicts, area(outputs), Verdict::direct);
    return true;
  }
  const float faint = inputs.bounds.most / field_range;
  if (witnesses.bounds.least > faint || inputs.bounds.most == 0) return false;

  float fields[max_tile_pixels], witnessed[max_tile_pixels];
  measure_fields(inputs, taps, outputs, fields);
  measure_fields(witnesses, taps, outputs, witnessed);
  bool any = false;
  for (Index i = 0; i < outputs.rows; ++i) {
    for (Index j = 0; j < outputs.columns; ++j, ++verdicts) {
      const Index at = j * inputs.extent.rows + i;
      *verdicts = witnessed[at] > faint ? Verdict::fast : fields[at] == 0 ? Verdict::zero : Verdict::direct;
      any |= *verdicts != Verdict::fast;
    }
  }
  return any;
}

Image filters_of_one_group(View weights) {
  require(weights.shape.size() == 5 && weights.shape[0] == 1, "these weights have five axes and one group");
  weights.shape.erase(weights.shape.begin());
  weights.strides.erase(weights.strides.begin());
  return Image(weights);
}

// Whole numbers, or those of up to 12 bits times a power of two, have exact sums.
bool is_designed_filter(const float* data, const Image& weights, Index filter) {
  const Range one{filter, filter + 1};
  const auto is_short = [](float value) {
    std::uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return (bits & 0xfff) == 0 || std::floor(value) == value;
  };
  const bool is_one_sided = has_one_sign(data, weights, one);
  if (!is_one_sided && !all_values(data, weights, one, is_short)) return false;
  float peak = 0;
  all_values(data, weights, one, [&](float value) { return peak = std::max(peak, std::abs(value)), true; });
  return peak > 0 &&
         (is_one_sided || is_whole(data, weights, one, std::ldexp(1.0f, std::clamp(11 - std::ilogb(peak), 0, 127))));
}

WeightSurvey::WeightSurvey(const Target& target, const Image& weights, Index chunk, Step& step)
    : kernels_(target.kernels),
      weights_(weights),
      panel_width_(target.gemm.nr),
      taps_(weights.height * weights.width),
      chunk_(chunk),
      chunks_(divide_up(weights.channels, chunk)),
      panels_(divide_up(weights.batch, panel_width_)),
      piece_size_((taps_ + 1) * stride(0)),
      pieces_(step.shared_scratch.reserve<float>(panels_ * chunks_ * piece_size_)),
      kernel_bounds_(step.shared_scratch.reserve<float>(2 * panels_ * weights.channels * stride(0))),
      filter_peaks_(step.shared_scratch.reserve<float>(panels_ * stride(0))),
      filter_scales_(step.shared_scratch.reserve<float>(panels_ * stride(0))),
      faint_counts_(step.shared_scratch.reserve<Index>(panels_ * chunks_)),
      channel_bounds_(step.shared_scratch.reserve<Bounds>(panels_ * weights.channels)) {}

WeightMagnitudes WeightSurvey::piece(const Context& context, Index panel, Index chunk) const {
  char* shared = context.team.shared_scratch();
  float* taps = pieces_.in(shared) + (panel * chunks_ + chunk) * piece_size_;
  const Index size = weights_.channels * stride(0);
  float* most = kernel_bounds_.in(shared) + 2 * panel * size + chunk * chunk_ * stride(panel);
  return {taps, taps + taps_ * stride(panel), most, most + size};
}

void WeightSurvey::add(const Context& context, Index panel, Index chunk, const float* const* taps) const {
  const Index channels = Range{0, weights_.channels}.block(chunk, chunk_).size();
  const float faint = negligible_among(taps_ * stride(panel));
  faint_counts_.in(context.team.shared_scratch())[panel * chunks_ + chunk] =
      kernels_.magnitudes.of_weights(taps, taps_, channels, stride(panel), faint, piece(context, panel, chunk));
}

// Also finds the filters' peaks. One that ignores a tap or most channels would leave the others too few witnesses.
bool WeightSurvey::needs_direct(const Context& context, Index panel) const {
  char* shared = context.team.shared_scratch();
  const Index* faint_counts = faint_counts_.in(shared) + panel * chunks_;
  if (*std::max_element(faint_counts, faint_counts + chunks_) >= many_faint) return true;
  const WeightMagnitudes all = piece(context, panel, 0);
  const Index width = stride(panel);
  for (Index chunk = 1; chunk < chunks_; ++chunk) {
    const WeightMagnitudes other = piece(context, panel, chunk);
    kernels_.elementwise.accumulate(Op::max, other.taps, all.taps, taps_ * width);
    kernels_.elementwise.accumulate(Op::add, other.kernels, all.kernels, width);
  }
  for (Index i = 0; i < filters(panel).size(); ++i) {
    float peak = 0;
    for (Index tap = 0; tap < taps_; ++tap) {
      if (!(all.taps[tap * width + i] <= largest)) return true;
      peak = std::max(peak, all.taps[tap * width + i]);
    }
    filter_peaks_.in(shared)[filters(panel).begin + i] = peak;
    if (peak == 0) continue;
    Index faint = 0;
    for (Index tap = 0; tap < taps_; ++tap) {
      if (all.taps[tap * width + i] == 0) return true;
      faint += all.taps[tap * width + i] * tap_range < peak;
    }
    if (4 * faint > taps_ || 2 * all.kernels[i] <= weights_.channels) return true;
    if (is_designed_filter(context.data(weights_.address), weights_, filters(panel).begin + i)) return true;
  }
  return false;
}

void WeightSurvey::measure_channels(const Context& context, Index panel) const {
  char* shared = context.team.shared_scratch();
  const float* peaks = filter_peaks_.in(shared) + filters(panel).begin;
  float* scales = filter_scales_.in(shared) + filters(panel).begin;
  for (Index i = 0; i < stride(panel); ++i)
    scales[i] = i < filters(panel).size() && std::isnormal(peaks[i]) ? 1 / peaks[i] : 0;
  kernels_.magnitudes.of_channels(piece(context, panel, 0), scales, weights_.channels, stride(panel),
                                  channel_bounds_.in(shared) + panel * weights_.channels);
}

void WeightSurvey::conclude(const Context& context, const WeightReport& report) const {
  context.team.for_each(panels_, [&](Index panel, char*) {
    report.is_direct[panel] = needs_direct(context, panel);
    if (!report.is_direct[panel]) measure_channels(context, panel);
  });
  char* shared = context.team.shared_scratch();
  const Index channels = weights_.channels;
  const float negligible = negligible_among(taps_ * weights_.batch);
  std::fill_n(report.gains, channels, 0.0f);
  std::fill_n(report.witness_gains, channels, 1.0f);
  float peak = 0;
  for (Index panel = 0; panel < panels_; ++panel) {
    if (report.is_direct[panel]) continue;
    const float* peaks = filter_peaks_.in(shared) + filters(panel).begin;
    peak = std::max(peak, *std::max_element(peaks, peaks + filters(panel).size()));
    const Bounds* bounds = channel_bounds_.in(shared) + panel * channels;
    for (Index i = 0; i < channels; ++i) {
      report.gains[i] = std::max(report.gains[i], bounds[i].most);
      if (bounds[i].least < negligible) report.witness_gains[i] = 0;
    }
  }
  // With so few witnesses most outputs would be computed twice.
  if (8 * std::count(report.witness_gains, report.witness_gains + channels, 1.0f) < channels)
    std::fill_n(report.is_direct, panels_, 1.0f);
  for (Index i = 0; i < channels; ++i) {
    report.gains[i] = std::max(report.gains[i] * peak, min_gain);
    report.witness_gains[i] *= report.gains[i];
  }
}

// Each channel of a gradient behind a ReLU is zero at other pixels, so an outlier at any pixel reaches some sums only.
bool is_even(const Kernels& kernels, const Image& image, const float* data, const Pixel& corner, Extent extent) {
  const Range rows = inside(corner.row, extent.rows, image.height);
  const Range columns = inside(corner.column, extent.columns, image.width);
  if (rows.size() == 0 || columns.size() == 0) return true;
  const float* first = data + image.offset({corner.sample, corner.row + rows.begin, corner.column + columns.begin});
  const Index runs = image.row_stride == columns.size() * image.pixel_stride ? 1 : rows.size();
  Bounds all{largest, 0};
  for (Index run = 0; run < runs; ++run) {
    const Bounds own = kernels.magnitudes.bounds_of_run(
        first + run * image.row_stride, rows.size() / runs * columns.size(), image.pixel_stride, image.channels);
    all = {std::min(all.least, own.least), std::max(all.most, own.most)};
  }
  return all.most <= largest && all.least * pixel_range >= all.most;
}

bool needs_direct_share(const TileMagnitudes& inputs, const TileMagnitudes& grads) {
  if (std::max(inputs.bounds.most, grads.bounds.most) > largest) return true;
  if (inputs.bounds.most == 0 || grads.bounds.most == 0) return false;
  const auto has_no_faint = [](const TileMagnitudes& tile) {
    return tile.bounds.least * pixel_range >= tile.bounds.most;
  };
  const auto count_faint = [](const TileMagnitudes& tile) {
    return count_pixels(tile, [&](float magnitude) { return magnitude * pixel_range < tile.bounds.most; });
  };
  if (!has_no_faint(inputs) && count_faint(inputs) > 0) return true;
  if (has_no_faint(grads)) return false;
  // Strides and pooling leave pixels with no gradient at all, but not so many that the others stand alone.
  const Index zeros = count_pixels(grads, [](float magnitude) { return magnitude == 0; });
  return count_faint(grads) > zeros || 8 * zeros >= 7 * grads.rows.size() * grads.columns.size();
}

bool needs_direct_sum(const Context& context, const Image& x, const Image& y_grad, const Window& window) {
  const float *inputs = context.data(x.address), *grads = context.data(y_grad.address);
  const Range all_x{0, x.batch}, all_y{0, y_grad.batch};
  return has_idle_tap(window.rows, x.height, y_grad.height) || has_idle_tap(window.columns, x.width, y_grad.width) ||
         (is_whole(grads, y_grad, all_y) && is_whole(inputs, x, all_x)) ||
         (has_one_sign(grads, y_grad, all_y) && has_one_sign(inputs, x, all_x));
}

}  // namespace anyconv::nnpack
