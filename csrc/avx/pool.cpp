// Pooling. The forward passes share out output rows. Windows overlap, so gradients share out samples and channels.
#include "avx/avx.h"
#include "runtime/chain.h"
#include "runtime/simple_step.h"

namespace anyconv::avx {
namespace {

struct Pooling {
  Image x, y;
  Window window;
  double cycles;

  Pooling(const Target& target, const Sliding& pool)
      : x(channels_last(pool.x)), y(channels_last(pool.y)), window(pool.window) {
    pool.require_channelwise();
    cycles = y.pixels() * (20 + static_cast<double>(window.taps()) * divide_up(y.channels, target.kernels.lanes));
  }

  // The window of output `at`, in an image of x's shape whose wanted channels start at `data`.
  Patch patch(const Image& image, float* data, const Pixel& at) const {
    const Range rows = window.rows.taps_within(at.row, {0, x.height});
    const Range columns = window.columns.taps_within(at.column, {0, x.width});
    if (rows.size() == 0 || columns.size() == 0) return {};
    const Pixel first{at.sample, window.rows.source(at.row, rows.begin),
                      window.columns.source(at.column, columns.begin)};
    return {data + image.offset(first), rows.size(), window.rows.dilation * image.row_stride, columns.size(),
            window.columns.dilation * image.pixel_stride};
  }

  float divisor(const Pixel& at, bool count_pads) const {
    const Index count = window.rows.counted_taps(at.row, x.height, count_pads) *
                        window.columns.counted_taps(at.column, x.width, count_pads);
    return static_cast<float>(std::max<Index>(count, 1));
  }

  template <class Body>
  void for_each_output(Range pixels, Body body) const {
    y.for_each_run(pixels, [&](Pixel at, Index, Index count) {
      for (; count > 0; --count, ++at.column) body(at);
    });
  }
};

// Calls body(pooling, patch, pixel, output) for each output pixel.
template <class Body>
class Forward final : public RowStep {
 public:
  Forward(const Target& target, const Sliding& pool, Body body)
      : RowStep(pool),
        pooling_(target, pool),
        tasks_(target.tasks_for(pooling_.cycles, pooling_.y.pixels())),
        body_(body) {
    reads(pool.x);
    writes(pool.y);
  }

  void run(const Context& context) const override {
    context.team.for_each(
        tasks_, [&](Index task, char*) { compute(context, Range{0, pooling_.y.pixels()}.part(task, tasks_)); });
  }

  void compute_rows(const Context& context, Range rows, char*) const override {
    compute(context, {rows.begin * pooling_.y.width, rows.end * pooling_.y.width});
  }

 private:
  void compute(const Context& context, Range pixels) const {
    float* x = context.data(pooling_.x.address);
    float* y = context.data(pooling_.y.address);
    pooling_.for_each_output(pixels, [&](const Pixel& at) {
      body_(pooling_, pooling_.patch(pooling_.x, x, at), at, y + pooling_.y.offset(at));
    });
  }

  Pooling pooling_;
  Index tasks_;
  Body body_;
};

template <class Body>
StepPtr forward(const Target& target, const Sliding& pool, Body body) {
  return std::make_shared<Forward<Body>>(target, pool, body);
}

// The step clears the gradient, and calls body(context, pooling, its patch, pixel, channels, output's gradient).
template <class Body>
StepPtr backward(const Target& target, const Sliding& pool, std::initializer_list<View> inputs, const View& x_grad,
                 Body body) {
  require(x_grad.shape == pool.x.shape, "a gradient has the shape of its tensor");
  const Pooling pooling(target, pool);
  const Image grad = channels_last(x_grad);
  constexpr Index line = cache_line / sizeof(float);
  const Index lines = divide_up(grad.channels, line);
  const Index slices = std::min(lines, divide_up(target.threads, std::max<Index>(grad.batch, 1)));
  return simple_step(inputs, x_grad, grad.batch * slices, [=](const Context& context, Index task) {
    const Index sample = task / slices, outputs = pooling.y.height * pooling.y.width;
    const Range slice = Range{0, lines}.part(task % slices, slices);
    const Range channels{slice.begin * line, std::min(grad.channels, slice.end * line)};
    float* data = context.data(grad.address) + channels.begin;
    const float* y = context.data(pooling.y.address) + channels.begin;

    // Rows are cleared just before the first window that can reach them, while they stay in cache.
    Index cleared = 0;
    const auto clear_until = [&](Index end) {
      for (; cleared < std::min(end, grad.height); ++cleared) {
        const float zero = 0;
        const bool dense = grad.pixel_stride == channels.size();
        target.kernels.elementwise.copy_block(&zero, 0, 0, data + grad.offset({sample, cleared, 0}), grad.pixel_stride,
                                              dense ? 1 : grad.width, channels.size() * (dense ? grad.width : 1));
      }
    };
    pooling.for_each_output({sample * outputs, (sample + 1) * outputs}, [&](const Pixel& at) {
      if (at.column == 0) clear_until(pooling.window.rows.source(at.row, pooling.window.rows.kernel - 1) + 1);
      body(context, pooling, pooling.patch(grad, data, at), at, channels, y + pooling.y.offset(at));
    });
    clear_until(grad.height);
  });
}

}  // namespace

StepPtr max_pool(const Target& target, const Sliding& pool) {
  return forward(target, pool,
                 [kernel = target.kernels.pool.max](const Pooling& pooling, const Patch& patch, const Pixel&,
                                                    float* out) { kernel(patch, pooling.x.channels, out); });
}

StepPtr average_pool(const Target& target, const Sliding& pool, bool count_pads) {
  const auto kernel = target.kernels.pool.average;
  return forward(target, pool, [=](const Pooling& pooling, const Patch& patch, const Pixel& at, float* out) {
    kernel(patch, pooling.x.channels, pooling.divisor(at, count_pads), out);
  });
}

StepPtr max_pool_grad(const Target& target, const Sliding& pool, const View& x_grad) {
  const auto kernel = target.kernels.pool.add_max_grad;
  const auto body = [=](const Context& context, const Pooling& pooling, const Patch& patch, const Pixel& at,
                        Range channels, const float* y_grad) {
    float* x = context.data(pooling.x.address) + channels.begin;
    kernel(pooling.patch(pooling.x, x, at), patch, channels.size(), y_grad);
  };
  return backward(target, pool, {pool.x, pool.y}, x_grad, body);
}

StepPtr average_pool_grad(const Target& target, const Sliding& pool, bool count_pads) {
  const auto kernel = target.kernels.pool.add_average_grad;
  const auto body = [=](const Context&, const Pooling& pooling, const Patch& patch, const Pixel& at, Range channels,
                        const float* y_grad) {
    kernel(patch, channels.size(), pooling.divisor(at, count_pads), y_grad);
  };
  return backward(target, pool, {pool.y}, pool.x, body);
}

}  // namespace anyconv::avx
