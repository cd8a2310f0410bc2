// Normalization and softmax in one pass over memory, where element-wise programs would take two or three.
#include "avx/avx.h"
#include "runtime/simple_step.h"

namespace anyconv::avx {
namespace {

// The count, the means and the sums of squared deviations of some pixels, per channel.
struct Moments {
  double* data;
  Index channels;

  static Index size(Index channels) { return round_up(1 + 2 * channels, cache_line / sizeof(double)); }
  double& count() const { return data[0]; }
  double& mean(Index channel) const { return data[1 + channel]; }
  double& squares(Index channel) const { return data[1 + channels + channel]; }

  // Takes in `more` pixels, whose mean and squares are other(channel).
  template <class Other>
  void merge(double more, Other other) const {
    const double share = more / (count() + more), weight = count() * share;
    for (Index channel = 0; channel < channels; ++channel) {
      const auto [other_mean, other_squares] = other(channel);
      const double difference = other_mean - mean(channel);
      mean(channel) += difference * share;
      squares(channel) += other_squares + difference * difference * weight;
    }
    count() += more;
  }
};

// A task sums chunks of pixels in float32, each about the mean of those before it, and merges them in float64 (Chan).
// No chunk is more than eight times as long as all before it, which bounds its squares by nine times the total.
template <class T>
class ChannelMoments final : public Step {
 public:
  ChannelMoments(const Target& target, const View& x, Index groups, const View& means, const View& variances)
      : kernels_(target.images<T>().normalization),
        x_(channels_last(x, type_of<T>)),
        groups_(groups),
        means_(checked_vector(means, groups * x_.channels)),
        variances_(checked_vector(variances, groups * x_.channels)),
        padded_(round_up(x_.channels, target.kernels.lanes)),
        residence_(target.residence(x)) {
    require(x_.evenly_spaced() && (groups == 1 || groups == x_.batch), "moments are of even pixels, or of each sample");
    reads(x);
    writes(means);
    writes(variances);
    pixels_ = x_.pixels() / groups;
    const Index most = groups * divide_up(pixels_, longest_chunk);
    parts_ = divide_up(target.tasks_for(2.0 * x.size() / target.kernels.lanes, most), groups);
    floats_ = task_scratch.reserve<float>(3 * padded_);
    totals_ = shared_scratch.reserve<double>(groups * parts_ * Moments::size(x_.channels));
  }

  void run(const Context& context) const override {
    context.team.for_each(groups_ * parts_, [&](Index task, char* scratch) {
      const Range pixels = Range{0, groups_ * pixels_}.block(task / parts_, pixels_).part(task % parts_, parts_);
      measure(context.data<T>(x_.address), pixels, moments_of(context, task), floats_.in(scratch));
    });
    context.team.for_each(groups_, [&](Index group, char*) {
      const Moments total = moments_of(context, group * parts_);
      for (Index part = 1; part < parts_; ++part) {
        const Moments other = moments_of(context, group * parts_ + part);
        total.merge(other.count(), [&](Index i) { return std::pair{other.mean(i), other.squares(i)}; });
      }
      for (Index i = 0; i < x_.channels; ++i) {
        context.data(means_)[group * x_.channels + i] = static_cast<float>(total.mean(i));
        const double squares = std::max(total.squares(i), 0.0);  // in this order, it keeps a NaN
        context.data(variances_)[group * x_.channels + i] = static_cast<float>(squares / total.count());
      }
    });
  }

 private:
  static constexpr Index shortest_chunk = 8, longest_chunk = 512;

  Moments moments_of(const Context& context, Index task) const {
    return {totals_.in(context.team.shared_scratch()) + task * Moments::size(x_.channels), x_.channels};
  }

  // The first chunk is short, and is taken about its own first pixel.
  void measure(const T* x, Range pixels, const Moments& moments, float* floats) const {
    float *centres = floats, *sums = floats + padded_, *squares = floats + 2 * padded_;
    std::fill_n(moments.data, Moments::size(x_.channels), 0.0);
    for (Index i = 0; i < padded_; ++i)
      centres[i] = i < x_.channels ? to_float(x[pixels.begin * x_.pixel_stride + i]) : 0;
    for (Index done = 0; done < pixels.size();) {
      const Index count = std::min(std::clamp(8 * done, shortest_chunk, longest_chunk), pixels.size() - done);
      std::fill_n(sums, 2 * padded_, 0.0f);
      kernels_.add_deviations({centres, sums, squares, x_.channels, residence_},
                              x + (pixels.begin + done) * x_.pixel_stride, x_.pixel_stride, count);
      moments.merge(count, [&, inverse = 1.0 / count](Index i) {
        const double offset = sums[i] * inverse;
        return std::pair{centres[i] + offset, squares[i] - sums[i] * offset};
      });
      for (Index i = 0; i < x_.channels; ++i) centres[i] = static_cast<float>(moments.mean(i));
      done += count;
    }
  }

  const NormalizationKernels<T>& kernels_;
  Image x_;
  Index groups_;
  Address means_, variances_;
  Index padded_, pixels_, parts_;
  Residence residence_;
  Region<float> floats_;
  Region<double> totals_;
};

// With few channels, blocks of pixels are transposed, so that vectors run along the pixels.
class Softmax final : public Step {
 public:
  Softmax(const Target& target, const View& x, const View& y)
      : kernels_(target.kernels),
        x_(channels_last(x)),
        y_(channels_last(y)),
        transposes_(x_.channels < 2 * kernels_.lanes) {
    require(x.shape == y.shape && x_.evenly_spaced() && y_.evenly_spaced(), "the pixels of a softmax lie evenly");
    reads(x);
    writes(y);
    tasks_ = target.tasks_for(20.0 * x.size() / kernels_.lanes, x_.pixels());
    planes_ = task_scratch.reserve<float>(transposes_ ? x_.channels * block : 0);
  }

  void run(const Context& context) const override {
    context.team.for_each(tasks_, [&](Index task, char* scratch) {
      const Range pixels = Range{0, x_.pixels()}.part(task, tasks_);
      for (Index first = pixels.begin; first < pixels.end; first += transposes_ ? block : 1) {
        const float* x = context.data(x_.address) + first * x_.pixel_stride;
        float* y = context.data(y_.address) + first * y_.pixel_stride;
        transposes_ ? run_block(x, y, std::min(block, pixels.end - first), planes_.in(scratch))
                    : kernels_.softmax.of_row(x, y, x_.channels);
      }
    });
  }

 private:
  static constexpr Index block = 112;

  void run_block(const float* x, float* y, Index pixels, float* planes) const {
    kernels_.elementwise.copy_block(x, 1, x_.pixel_stride, planes, block, x_.channels, pixels);
    kernels_.softmax.of_columns(planes, block, x_.channels, pixels);
    kernels_.elementwise.copy_block(planes, 1, block, y, y_.pixel_stride, pixels, x_.channels);
  }

  const Kernels& kernels_;
  Image x_, y_;
  bool transposes_;
  Index tasks_;
  Region<float> planes_;
};

}  // namespace

StepPtr channel_moments(const Target& target, const View& x, Index groups, const View& means, const View& variances) {
  return typed_step<ChannelMoments>(x.type, target, x, groups, means, variances);
}

StepPtr normalize_pixels(const Target& target, const View& x_view, const View& scale, const View& bias, float epsilon,
                         const View& y_view, const View& means, const View& variances) {
  const Image x = channels_last(x_view, y_view.type), y = channels_last(y_view, y_view.type);
  require(x_view.shape == y_view.shape && x.evenly_spaced() && y.evenly_spaced(), "pixels to normalize lie evenly");
  const Address weights[] = {checked_vector(scale, x.channels), checked_vector(bias, x.channels)};
  const Address statistics[] = {checked_vector(means, x.pixels()), checked_vector(variances, x.pixels())};
  const Index tasks = target.tasks_for(x.pixels() * (40 + 4.0 * x.channels / target.kernels.lanes), x.pixels());
  const StepPtr step = with_element(y.type, [&](auto element) {
    using T = decltype(element);
    const auto kernel = target.images<T>().normalization.normalize_rows;
    return simple_step({x_view, scale, bias}, y_view, tasks, [=](const Context& context, Index task) {
      const Range pixels = Range{0, x.pixels()}.part(task, tasks);
      kernel({context.data<T>(x.address) + pixels.begin * x.pixel_stride, context.data(weights[0]),
              context.data(weights[1]), context.data<T>(y.address) + pixels.begin * y.pixel_stride,
              context.data(statistics[0]) + pixels.begin, context.data(statistics[1]) + pixels.begin, x.pixel_stride,
              y.pixel_stride, pixels.size(), x.channels, epsilon});
    });
  });
  step->writes(means);
  step->writes(variances);
  return step;
}

StepPtr softmax_pixels(const Target& target, const View& x, const View& y) {
  return std::make_shared<Softmax>(target, x, y);
}

}  // namespace anyconv::avx
