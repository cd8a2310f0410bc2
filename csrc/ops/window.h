// The descriptor of convolution and pooling. Output sizes come from the views, and every tap is bounds-checked.
#pragma once

#include "runtime/view.h"

namespace anyconv {

struct Axis {
  Index kernel, stride, dilation;
  Index pad_begin;  // may be negative
  Index pad_end;    // only counts towards an average

  Index source(Index output, Index tap) const { return output * stride - pad_begin + tap * dilation; }
  Index span(Index outputs) const { return (outputs - 1) * stride + std::max<Index>(kernel - 1, 0) * dilation + 1; }

  // The taps of one output whose sources lie in `bounds`.
  Range taps_within(Index output, Range bounds) const {
    return steps_within(source(output, 0), dilation, kernel, bounds);
  }
  // Those of the first `outputs` whose source for one tap lies in `bounds`.
  Range outputs_within(Index tap, Index outputs, Range bounds) const {
    return steps_within(source(0, tap), stride, outputs, bounds);
  }
  // How many taps an average over an input of `size` divides by.
  Index counted_taps(Index output, Index size, bool count_pads) const {
    return taps_within(output, count_pads ? Range{-pad_begin, size + pad_end} : Range{0, size}).size();
  }

 private:
  static Range steps_within(Index start, Index step, Index count, Range bounds) {
    const Index end = start + (count - 1) * step < bounds.end ? count
                      : start < bounds.end                    ? divide_up(bounds.end - start, step)
                                                              : 0;
    return {start >= bounds.begin ? 0 : std::min(end, divide_up(bounds.begin - start, step)), end};
  }
};

struct Window {
  Axis rows, columns;

  Window(const Axis& rows, const Axis& columns) : rows(rows), columns(columns) {
    constexpr Index limit = Index{1} << 31;  // keeps the arithmetic of Axis within 64 bits
    for (const Axis& axis : {rows, columns}) {
      require(axis.kernel >= 0 && axis.stride > 0 && axis.dilation > 0, "a window's steps must be positive");
      require(std::max({axis.kernel, axis.stride, axis.dilation, axis.pad_begin, axis.pad_end}) <= limit &&
                  std::min(axis.pad_begin, axis.pad_end) >= -limit,
              "a window is too large");
    }
  }

  Index taps() const { return rows.kernel * columns.kernel; }
};

// The operands of any pass of a convolution or of pooling, named as in the forward pass. Weights are passed apart,
// because each algorithm has its own form of them.
struct ConvDescriptor {
  View x, y;
  Window window;
  Index groups;

  ConvDescriptor(View x_view, View y_view, const Window& window, Index groups)
      : x(std::move(x_view)), y(std::move(y_view)), window(window), groups(groups) {
    require(x.shape.size() == 4 && y.shape.size() == 4, "an image has four axes");
    require(x.shape[0] == y.shape[0], "the input and the output differ in their batch");
    require(groups > 0 && x.shape[1] % groups == 0 && y.shape[1] % groups == 0, "groups must divide the channels");
  }

  Image checked_weights(const View& weights) const {
    const Image image(weights);
    require(
        weights.shape == std::vector<Index>{y.shape[1], x.shape[1] / groups, window.rows.kernel, window.columns.kernel},
        "the weights do not fit the images");
    return image;
  }

  // Whether each output pixel reads the input pixel in its place, and no other.
  bool is_pointwise() const {
    const auto is_point = [](const Axis& axis) { return axis.kernel == 1 && axis.stride == 1 && axis.pad_begin == 0; };
    return is_point(window.rows) && is_point(window.columns) && x.shape[2] == y.shape[2] && x.shape[3] == y.shape[3];
  }

  void require_channelwise() const {
    require(x.shape[1] == groups && y.shape[1] == groups, "each channel must be a group of its own");
  }
};

}  // namespace anyconv
