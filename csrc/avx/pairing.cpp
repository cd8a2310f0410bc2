#include "avx/pairing.h"

#include <bitset>
#include <cmath>

#include "avx/avx.h"
#include "nnpack/guard.h"

namespace anyconv::avx {
namespace {

float power_of_two_below(float value) { return value > 0 ? std::ldexp(1.0f, std::ilogb(value)) : 0; }
float inverse_or_zero(float value) { return value != 0 ? 1 / value : 0; }

// The rows of a scaled panel lie in the order in which the micro-kernel takes them.
Index channel_of(Index row, Index depth, Index lanes) {
  constexpr Index vectors = PairedGemm::vectors_per_chunk;
  const Index within = row % (vectors * lanes), start = row - within;
  return start + vectors * lanes > depth ? row : start + within % vectors * lanes + within / vectors;
}

// Packs the panels as for direct convolution, and then scales those that pass the guard.
class PairedWeights final : public Step {
 public:
  PairedWeights(const Target& target, const View& weights, const View& packed)
      : filters_(View{weights.address,
                      weights.type,
                      {weights.shape.begin() + 1, weights.shape.end()},
                      {weights.strides.begin() + 1, weights.strides.end()}}),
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
    std::vector<float> peaks(stride), totals(stride);
    for (Index k = 0; k < panels_.depth; ++k) {
      for (Index j = 0; j < stride; ++j) {
        const float size = std::abs(weights[k * stride + j]);
        peaks[j] = std::max(peaks[j], size), totals[j] += size;
      }
    }
    bool is_direct = false;
    for (Index j = 0; j < filters.size() && !is_direct; ++j) {
      is_direct = !(totals[j] < 0x1p45f) ||
                  nnpack::is_designed_filter(context.data(filters_.address), filters_, filters.begin + j);
      peaks[j] = inverse_or_zero(packed[layout_.scales + filters.begin + j] = power_of_two_below(peaks[j]));
    }
    packed[layout_.is_direct + panel] = is_direct;
    for (Index k = 0; k < panels_.depth; ++k) {
      float parts[4] = {};
      for (Index j = 0; j < stride && !is_direct; j += 4) {
        for (Index i = 0; i < 4; ++i) parts[i] += std::abs(weights[k * stride + j + i]) * peaks[j + i];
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

  // Returns false, and leaves the weights, if a filter all but ignores some channels that others read: the rounding
  // error of large inputs in those would drown its own terms.
  bool scale(Index panel, float* packed) const {
    const Index stride = panels_.stride(panel), depth = panels_.depth, first = panels_.columns(panel).begin;
    float *weights = packed + panels_.offset(0, panel), *scales = packed + layout_.scales + first;
    std::vector<float> by_filter(stride), by_channel(depth), means(stride);
    std::transform(scales, scales + stride, by_filter.begin(), inverse_or_zero);
    std::transform(packed + layout_.gains, packed + layout_.gains + depth, by_channel.begin(), inverse_or_zero);
    const auto relative = [&](Index k, Index j) { return weights[k * stride + j] * by_filter[j] * by_channel[k]; };
    const Index live = depth - std::count(by_channel.begin(), by_channel.end(), 0.0f);

    for (Index k = 0; k < depth; ++k) {
      for (Index j = 0; j < stride; ++j) means[j] += std::abs(relative(k, j));
    }
    for (float& mean : means) mean /= std::max<Index>(live, 1);
    // How many weights may be below each share of their filter's mean.
    for (const auto& [share, most] : {std::pair{0x1p-24f, Index{0}}, {0x1p-13f, 3 + live / 128}, {0x1p-5f, live / 4}}) {
      std::vector<int> counts(stride);
      for (Index k = 0; k < depth; ++k) {
        if (by_channel[k] == 0) continue;
        for (Index j = 0; j < stride; ++j) counts[j] += std::abs(relative(k, j)) < share * means[j];
      }
      if (*std::max_element(counts.begin(), counts.end()) > most) return false;
    }

    std::vector<double> sums(stride), squares(stride);
    for (Index start = 0; start + chunk_ <= depth; start += chunk_) {
      for (Index k = start; k < start + lanes_; ++k) {
        for (Index j = 0; j < stride; ++j) {
          const double product = double{relative(k, j)} * relative(k + lanes_, j);
          sums[j] += product, squares[j] += product * product;
        }
      }
    }
    std::vector<float> growth(stride);
    for (Index j = 0; j < stride; ++j) {
      const float size = power_of_two_below(std::max(static_cast<float>(std::sqrt(std::sqrt(squares[j]))), means[j]));
      growth[j] = inverse_or_zero(size);
      packed[layout_.junk + first + j] = static_cast<float>(sums[j] * growth[j] * growth[j]);
      scales[j] *= size / PairedGemm::max_gain;
    }
    std::vector<float> scaled(depth * stride);
    for (Index row = 0; row < depth; ++row) {
      const Index k = channel_of(row, depth, lanes_);
      for (Index j = 0; j < stride; ++j) scaled[row * stride + j] = relative(k, j) * growth[j];
    }
    std::copy(scaled.begin(), scaled.end(), weights);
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
  gemm_.paired.stage(pixels, count, depth_, weights + layout_.gains, table, rows_.in(scratch));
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
    own.gemm.offsets = channels_.data(), own.gemm.b_step = round_up(args.columns, gemm_.instruction_set.lanes);
    is_direct ? gemm_.run(own.gemm) : gemm_.paired.run(own);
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
