#include "avx/pairing.h"

#include <bitset>
#include <cmath>

#include "avx/avx.h"
#include "nnpack/guard.h"

namespace anyconv::avx {
namespace {

// A filter's scale leaves its terms before they are summed, so a large one would let ordinary terms underflow.
constexpr float max_weight = 0x1p8f;

float power_of_two_below(float value) { return value > 0 ? std::ldexp(1.0f, std::ilogb(value)) : 0; }
float inverse_or_zero(float value) { return value != 0 ? 1 / value : 0; }

// The rows of a scaled panel lie in the order in which the micro-kernel takes them.
Index channel_of(Index row, Index depth, Index lanes) {
  constexpr Index vectors = PairedGemm::vectors_per_chunk;
  const Index within = row % (vectors * lanes), start = row - within;
  return start + vectors * lanes > depth ? row : start + within % vectors * lanes + within / vectors;
}

// A copy of a panel, with its filters and its channels brought to one scale.
class BalancedPanel {
 public:
  BalancedPanel(const float* weights, Index depth, Index width, Index lanes, const float* scales, const float* gains)
      : depth_(depth),
        width_(width),
        lanes_(lanes),
        values_(depth * width),
        means_(width),
        sums_(width),
        norms_(width) {
    const Index chunk = PairedGemm::vectors_per_chunk * lanes;
    std::vector<float> by_filter(width);
    std::transform(scales, scales + width, by_filter.begin(), inverse_or_zero);
    for (Index k = 0; k < depth; ++k) {
      if (gains[k] == 0) continue;
      live_.push_back(k);
      if (k % chunk < lanes && k - k % chunk + chunk <= depth && gains[k + lanes] != 0) pairs_.push_back(k);
      const float by_channel = 1 / gains[k];
      for (Index j = 0; j < width; ++j) {
        values_[k * width + j] = weights[k * width + j] * by_filter[j] * by_channel;
        means_[j] += std::abs(at(k, j));
      }
    }
    std::vector<double> squares(width);
    for (Index k : pairs_) {
      for (Index j = 0; j < width; ++j) {
        const double product = double{at(k, j)} * at(k + lanes, j);
        sums_[j] += product, squares[j] += product * product;
      }
    }
    for (Index j = 0; j < width; ++j) {
      means_[j] /= std::max<std::size_t>(live_.size(), 1);
      norms_[j] = std::max(static_cast<float>(std::sqrt(std::sqrt(squares[j]))), means_[j]);
    }
  }

  // Whether a filter all but ignores channels that others read, so that the rounding of large inputs there could drown
  // its own terms. One such input raises the error by its square root, and a pair of them in proportion.
  bool has_faint_weights() const {
    const auto single = [&](Index k, Index j) { return std::abs(at(k, j)); };
    const auto pair = [&](Index k, Index j) { return std::max(single(k, j), single(k + lanes_, j)); };
    return exceeds(live_, single, 0x1p-24f, means_, 0) ||
           exceeds(live_, single, 0x1p-13f, means_, 3 + live_.size() / 128) ||
           exceeds(pairs_, pair, 0x1p-12f, norms_, 0) || exceeds(pairs_, pair, 0x1p-9f, norms_, 2) ||
           exceeds(pairs_, pair, 0x1p-7f, norms_, std::min<std::size_t>(2 + pairs_.size() / 64, lanes_ - 1));
  }

  float size(Index j) const { return power_of_two_below(norms_[j]); }  // by which `store` divides a filter
  float junk(Index j) const { return norms_[j] ? static_cast<float>(sums_[j] / size(j) / size(j)) : 0; }

  void store(float* to) const {
    std::vector<float> growth(width_);
    for (Index j = 0; j < width_; ++j) growth[j] = inverse_or_zero(size(j));
    for (Index row = 0; row < depth_; ++row) {
      const Index k = channel_of(row, depth_, lanes_);
      for (Index j = 0; j < width_; ++j) to[row * width_ + j] = at(k, j) * growth[j];
    }
  }

 private:
  float at(Index k, Index j) const { return values_[k * width_ + j]; }

  // Whether a filter has more than `most` magnitudes below a share of its unit.
  template <class Magnitude>
  bool exceeds(const std::vector<Index>& channels, Magnitude magnitude, float share, const std::vector<float>& units,
               std::size_t most) const {
    std::vector<unsigned> counts(width_);
    for (Index k : channels) {
      for (Index j = 0; j < width_; ++j) counts[j] += magnitude(k, j) < share * units[j];
    }
    return *std::max_element(counts.begin(), counts.end()) > most;
  }

  Index depth_, width_, lanes_;
  std::vector<Index> live_, pairs_;  // the channels that some filter reads, and the first ones of the pairs of those
  std::vector<float> values_, means_;
  std::vector<double> sums_;
  std::vector<float> norms_;  // the square roots of the L2 norms of the pairs' products
};

// Packs the panels as for direct convolution, and then scales those that pass the guard.
class PairedWeights final : public Step {
 public:
  PairedWeights(const Target& target, const View& weights, const View& packed)
      : filters_(nnpack::filters_of_one_group(weights)),
        panels_(target.gemm, filters_.batch, filters_.channels, 1),
        layout_(panels_),
        lanes_(target.kernels.lanes),
        chunk_(Pairing::chunk(target.gemm)),
        packed_(checked_vector(packed, layout_.size)),
        pack_(pack_direct_weights(target, weights, View{packed_, packed.type, {layout_.gains}, {1}})),
        channel_sums_(shared_scratch.reserve<float>(panels_.count() * panels_.depth)) {
    reads(weights);
    writes(packed);
  }

  void run(const Context& context) const override {
    pack_->run(context);
    float *packed = context.data(packed_), *sums = channel_sums_.in(context.team.shared_scratch());
    std::fill(packed + layout_.gains, packed + layout_.size, 0.0f);
    context.team.for_each(panels_.count(),
                          [&](Index panel, char*) { survey(context, panel, packed, sums + panel * panels_.depth); });
    choose_gains(sums, packed + layout_.gains);
    context.team.for_each(panels_.count(), [&](Index panel, char*) {
      float& is_direct = packed[layout_.is_direct + panel];
      is_direct = is_direct || !scale(panel, packed);
    });
    for (Index k = 0; k < panels_.depth; ++k) packed[layout_.gains + k] *= PairedGemm::max_gain;
  }

 private:
  // Leaves each filter's largest weight as its scale, and sums each channel's weights relative to those.
  void survey(const Context& context, Index panel, float* packed, float* channel_sums) const {
    const Range filters = panels_.columns(panel);
    const Index stride = panels_.stride(panel);
    const float* weights = packed + panels_.offset(0, panel);
    std::vector<float> peaks(stride), totals(stride), by_filter(stride);
    for (Index k = 0; k < panels_.depth; ++k) {
      for (Index j = 0; j < stride; ++j) {
        const float size = std::abs(weights[k * stride + j]);
        peaks[j] = std::max(peaks[j], size), totals[j] += size;
      }
    }
    float* scales = packed + layout_.scales + filters.begin;
    bool is_direct = false;
    for (Index j = 0; j < filters.size() && !is_direct; ++j) {
      is_direct = std::isnan(totals[j]) || peaks[j] > max_weight ||
                  nnpack::is_designed_filter(context.data(filters_.address), filters_, filters.begin + j);
      scales[j] = power_of_two_below(peaks[j]);
      by_filter[j] = inverse_or_zero(scales[j]);
    }
    packed[layout_.is_direct + panel] = is_direct;
    for (Index k = 0; k < panels_.depth; ++k) {
      float parts[4] = {};
      for (Index j = 0; j < stride && !is_direct; j += 4) {
        for (Index i = 0; i < 4; ++i) parts[i] += std::abs(weights[k * stride + j + i]) * by_filter[j + i];
      }
      channel_sums[k] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    }
  }

  // At most 1, and 0 for a channel that no filter reads. The signs are the Thue-Morse sequence, which no periodic
  // pattern in the data follows.
  void choose_gains(const float* channel_sums, float* gains) const {
    for (Index k = 0; k < panels_.depth; ++k) {
      float sum = 0;
      for (Index panel = 0; panel < panels_.count(); ++panel) sum += channel_sums[panel * panels_.depth + k];
      const bool is_negative = k % chunk_ < lanes_ && std::bitset<64>(k / chunk_ * lanes_ + k % chunk_).count() % 2;
      gains[k] = power_of_two_below(sum / panels_.channels) * (is_negative ? -1 : 1);
    }
  }

  // Returns false, and leaves the weights, if the guard refuses them.
  bool scale(Index panel, float* packed) const {
    const Index stride = panels_.stride(panel), first = panels_.columns(panel).begin;
    float *weights = packed + panels_.offset(0, panel), *scales = packed + layout_.scales + first;
    const BalancedPanel balanced(weights, panels_.depth, stride, lanes_, scales, packed + layout_.gains);
    if (balanced.has_faint_weights()) return false;
    for (Index j = 0; j < stride; ++j) {
      packed[layout_.junk + first + j] = balanced.junk(j);
      scales[j] *= balanced.size(j) / PairedGemm::max_gain;
    }
    balanced.store(weights);
    return true;
  }

  Image filters_;
  Panels panels_;
  PairedLayout layout_;
  Index lanes_, chunk_;
  Address packed_;
  StepPtr pack_;
  Region<float> channel_sums_;  // [panel][channel]
};

}  // namespace

Pairing::Pairing(const Float32Gemm& gemm, const Panels& panels, Index block, ScratchLayout& task_scratch)
    : gemm_(gemm),
      layout_(panels),
      depth_(panels.depth),
      staged_(task_scratch.reserve<float>(block * spread_stride(depth_))),
      table_(task_scratch.reserve<float*>(block)),
      rows_(task_scratch.reserve<PairedRow>(block)) {
  for (Index row = 0; row < depth_; ++row) channels_.push_back(channel_of(row, depth_, gemm.instruction_set.lanes));
}

void Pairing::stage(const float* weights, Range panels, const float* const* pixels, Index count, char* scratch) const {
  const float* is_direct = weights + layout_.is_direct;
  if (std::count(is_direct + panels.begin, is_direct + panels.end, 0.0f) == 0) return;
  float** table = table_.in(scratch);
  for (Index i = 0; i < count; ++i) table[i] = staged_.in(scratch) + i * spread_stride(depth_);
  gemm_.paired->stage(pixels, count, depth_, weights + layout_.gains, table, rows_.in(scratch));
}

// All outputs of a pixel that is not finite are infinite or NaN, whatever the scales. A direct sum tells which.
void Pairing::run(const float* weights, Index panel, const GemmArgs& args, char* scratch) const {
  if (weights[layout_.is_direct + panel]) return gemm_.run(args);
  const PairedRow* rows = rows_.in(scratch);
  for (Range run{0, 0}; run.end < args.rows; run.begin = run.end) {
    const bool is_direct = std::isnan(rows[run.begin].scale);
    while (run.end < args.rows && std::isnan(rows[run.end].scale) == is_direct) ++run.end;
    PairedArgs own{args, rows + run.begin, weights + layout_.junk + args.column,
                   weights + layout_.scales + args.column};
    own.gemm.a = table_.in(scratch) + run.begin;
    own.gemm.out += run.begin;
    own.gemm.rows = run.size();
    if (args.post_ops.addend) own.gemm.post_ops.addend += run.begin;
    if (is_direct) {
      own.gemm.offsets = channels_.data();
      own.gemm.b_step = round_up(args.columns, gemm_.instruction_set.lanes);
      gemm_.run(own.gemm);
    } else {
      gemm_.paired->run(own);
    }
  }
}

Index paired_weights_size(const Target& target, Index out_channels, Index in_channels) {
  return PairedLayout(Panels(target.gemm, out_channels, in_channels, 1)).size;
}

StepPtr pack_paired_weights(const Target& target, const View& weights, const View& packed) {
  const std::vector<Index>& shape = weights.shape;
  require(shape.size() == 5 && shape[0] * shape[3] * shape[4] == 1, "paired weights have one group and one tap");
  return std::make_shared<PairedWeights>(target, weights, packed);
}

}  // namespace anyconv::avx
