// float32 convolution on AMX, as split bf16 products.
//
// A float is the sum of a high and a low bf16, to within 2^-17 of itself. A product is then three bf16 products, since
// low * low is as small as that. So an output's error is relative to its own terms, and zeros stay zeros. The guard
// leaves two things to the float32 kernels: filters whose sums are expected to be exact, and values that are not finite
// or round to infinity, whose low parts are NaN.
#include <atomic>
#include <cmath>

#include "amx/conv.h"
#include "nnpack/fallback.h"
#include "nnpack/guard.h"

namespace anyconv::amx {
namespace {

// The panels are followed by a flag for each, which is set if it is computed directly. Such a panel holds each step's
// floats as [k][column], half of them in place of either part.
Index size_with_flags(const Bf16Panels& panels) { return panels.size() + panels.count(); }
constexpr Index half_step = bf16_tile::b_size / 2;

float weight_at(const Bf16Panels& panels, const Bf16* weights, Index k, Index filter) {
  const Index panel = filter / bf16_tile::width, column = filter % bf16_tile::width, row = k % bf16_tile::depth;
  const Bf16* step = weights + panels.offset(0, panel) + k / bf16_tile::depth * bf16_tile::b_size;
  if (weights[panels.size() + panel].bits) {
    const Index number = row * bf16_tile::width + column;
    float weight;
    std::memcpy(&weight, step + number / half_step * panels.low() + 2 * (number % half_step), sizeof weight);
    return weight;
  }
  const Bf16* high = step + (row / 2 * bf16_tile::width + column) * 2 + row % 2;
  return to_float(high[0]) + to_float(high[panels.low()]);
}

class SplitWeights final : public Step {
 public:
  SplitWeights(const Target& target, const View& weights, const View& split, bool is_joined)
      : weights_(nnpack::filters_of_one_group(weights)),
        packer_(target, weights, {true, is_joined}, *this),
        to_(checked_vector(split, size_with_flags(packer_.panels), StorageType::bfloat16)) {
    writes(split);
  }

  void run(const Context& context) const override {
    const Bf16Panels& panels = packer_.panels;
    context.team.for_each(panels.count(), [&](Index panel, char* scratch) {
      Bf16* to = context.data<Bf16>(to_) + panels.offset(0, panel);
      bool is_direct = !packer_.pack(context, 0, panel, to, scratch);
      const Range filters = panels.columns({panel, panel + 1});
      for (Index filter = filters.begin; filter < filters.end && !is_direct; ++filter)
        is_direct = nnpack::is_designed_filter(context.data(weights_.address), weights_, filter);
      context.data<Bf16>(to_)[panels.size() + panel].bits = is_direct;
      for (Index step = 0; is_direct && step < panels.steps(); ++step, to += bf16_tile::b_size) {
        const float* floats = packer_.gather(context, 0, panel, step, scratch);
        for (Index part = 0; part < 2; ++part)
          std::memcpy(static_cast<void*>(to + part * panels.low()), floats + part * half_step,
                      half_step * sizeof(float));
      }
    });
  }

 private:
  Image weights_;
  Bf16Packer packer_;
  Address to_;
};

class SplitConv final : public Bf16Conv<float> {
 public:
  SplitConv(const Target& target, const ConvDescriptor& conv, const std::optional<View>& split,
            const Epilogue& epilogue, const std::optional<avx::Prologue>& prologue, bool is_joined)
      : Bf16Conv(target, conv, split, epilogue, prologue, {true, is_joined}, false),
        lanes_(target.kernels.lanes),
        fallback_(
            target, conv, output_,
            [this](const Context& context, Range filters, float* to) { unpack(context, filters, to); }, *this) {
    require(conv.groups == 1, "a split convolution has one group");
    channels_last(conv.x);
    if (split) checked_vector(*split, size_with_flags(panels_), StorageType::bfloat16);
  }

 private:
  void unpack(const Context& context, Range filters, float* to) const {
    const Bf16* weights = context.data<Bf16>(*weights_);
    for (Index tap = 0; tap < geometry.window.taps(); ++tap) {
      for (Index channel = 0; channel < panels_.channels; ++channel) {
        const Index k = panels_.depth_of(tap / panels_.kernel_width, tap % panels_.kernel_width, channel);
        for (Index i = 0; i < round_up(filters.size(), lanes_); ++i)
          *to++ = i < filters.size() ? weight_at(panels_, weights, k, filters.begin + i) : 0;
      }
    }
  }

  // Whether an output pixel reads a value whose high part is not finite.
  bool reads_extreme(const Source& x, const Pixel& output) const {
    const Window& window = geometry.window;
    for (Index tap = 0; tap < window.taps(); ++tap) {
      const Pixel at = window.source(output, tap);
      if (!x.image.contains(at)) continue;
      const float* pixel = x.at<float>(at, 0);
      const auto is_extreme = [](float value) { return !std::isfinite(to_float(to_bf16(value))); };
      if (std::any_of(pixel, pixel + x.image.channels, is_extreme)) return true;
    }
    return false;
  }

  void correct(const Context& context, const Source& x, Range pixels, Range panels, bool is_finite,
               char* scratch) const override {
    if (!weights_) return;
    const Bf16* is_direct = context.data<Bf16>(*weights_) + panels_.size();
    for (Range run{panels.begin, panels.begin}; run.begin < panels.end; run.begin = run.end) {
      const bool everywhere = is_direct[run.begin].bits;
      while (run.end < panels.end && is_direct[run.end].bits == everywhere) ++run.end;
      if (is_finite && !everywhere) continue;
      fallback_.compute(context, x, panels_.columns(run), false, scratch, [&](auto add) {
        for (Index number = pixels.begin; number < pixels.end; ++number) {
          const Pixel pixel = output_.image.pixel(number);
          if (everywhere || reads_extreme(x, pixel)) add(pixel);
        }
      });
    }
  }

  Index lanes_;
  nnpack::ForwardFallback fallback_;
};

// A value that cannot be split makes a NaN of some sum, and then the direct step takes all of them again.
class SplitWeightGrad final : public Step {
 public:
  SplitWeightGrad(const Target& target, const ConvDescriptor& conv, const View& weight_grad, bool is_joined)
      : magnitudes_(target.kernels.magnitudes),
        split_(bf16_weight_grad(target, conv, weight_grad, is_joined, true)),
        direct_(avx::direct_weight_grad(target, conv, weight_grad)),
        x_(conv.x),
        y_(conv.y),
        weights_(weight_grad),
        window_(conv.window),
        tasks_(target.tasks_for(0.1 * weight_grad.size(), weights_.batch)) {
    accesses_ = split_->accesses();
    task_scratch.reserve<char>(std::max(split_->task_scratch.bytes(), direct_->task_scratch.bytes()));
    shared_scratch.reserve<char>(std::max(split_->shared_scratch.bytes(), direct_->shared_scratch.bytes()));
  }

  void run(const Context& context) const override {
    if (!nnpack::needs_direct_sum(context, x_, y_, window_)) {
      split_->run(context);
      if (is_finite(context)) return;
    }
    direct_->run(context);
  }

 private:
  bool is_finite(const Context& context) const {
    const Index size = weights_.channels * window_.taps();
    std::atomic<bool> all{true};
    context.team.for_each(tasks_, [&](Index task, char*) {
      const Range filters = Range{0, weights_.batch}.part(task, tasks_);
      const float* first = context.data(weights_.address) + filters.begin * size;
      if (!std::isfinite(magnitudes_.bounds_of_run(first, filters.size(), size, size).most)) all = false;
    });
    return all;
  }

  const MagnitudeKernels& magnitudes_;
  StepPtr split_, direct_;
  Image x_, y_, weights_;
  Window window_;
  Index tasks_;
};

}  // namespace

Index split_weights_size(const std::vector<Index>& shape, bool is_joined) {
  return size_with_flags({shape, {true, is_joined}});
}

StepPtr split_weights(const Target& target, const View& weights, const View& split, bool is_joined) {
  return std::make_shared<SplitWeights>(target, weights, split, is_joined);
}

StepPtr split_conv(const Target& target, const ConvDescriptor& conv, const std::optional<View>& split,
                   const Epilogue& epilogue, const std::optional<avx::Prologue>& prologue, bool is_joined) {
  return std::make_shared<SplitConv>(target, conv, split, epilogue, prologue, is_joined);
}

StepPtr split_weight_grad(const Target& target, const ConvDescriptor& conv, const View& weight_grad, bool is_joined) {
  return std::make_shared<SplitWeightGrad>(target, conv, weight_grad, is_joined);
}

}  // namespace anyconv::amx
