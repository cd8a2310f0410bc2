// Packed int8 weights: panels of filters in the order in which a micro-kernel reads them.
//
// With w and z a weight and its zero point as signed bytes, and x and y an operand and its zero point, a sum is
//   Σ (x - y)(w - z) = Σ x w - y Σ (w - z) - z Σ x.
// So the panels are followed by each filter's Σ (w - z) and its z; and if any z is not 0, by a panel of ones for Σ x.
// Weights that are widened to int16 are w - z, and need no such panel. Winograd's 16 points are laid out as groups.
#pragma once

#include "int8/int8.h"

namespace anyconv::int8 {

struct PackedWeights {
  PackedWeights(const Int8Gemm& gemm, const Filters& filters);

  bool is_depthwise, is_winograd;
  // Narrow groups are merged into one whose weights are block-diagonal, so that they fill a vector.
  Index merged, groups, filters, channels;
  Index pixel_size;  // the channels, rounded up as they are staged
  // The depth is made of segments, whose operands are contiguous: a kernel row, or under dilation one tap.
  Index segments, segment_taps, segment_depth;
  Index nr, kr, padded_filters;
  Index weight_bytes;
  std::vector<int> zeros;  // of each filter
  bool needs_input_sums;

  Index depth() const { return segments * segment_depth; }
  Index filter_bytes() const { return depth() * weight_bytes; }
  // In bytes. A filter is counted within its group, and must be the first of a panel.
  Index offset(Index group, Index filter) const { return (group * padded_filters + filter) * filter_bytes(); }
  Index ones_offset() const { return offset(groups, 0); }
  Index totals_offset() const {
    return round_up(ones_offset() + (needs_input_sums ? ones() * depth() : 0), cache_line);
  }
  Index zeros_offset() const { return totals_offset() + groups * padded_filters * sizeof(std::int32_t); }
  Index size() const { return zeros_offset() / sizeof(std::int32_t) + groups * padded_filters; }
  Index ones() const { return is_depthwise ? int8_block::width : nr; }  // how many filters are all ones

  // Checks a convolution's operands, and tells `step` of them.
  void declare(const ConvDescriptor& conv, const Filters& source, const View& packed, const View& zero,
               Step& step) const;
  // What the sums of some filters start from, for a zero point as an operand.
  void initial_sums(const std::int8_t* packed, Index group, Range own, int zero, std::int32_t* to) const;
  const std::int32_t* zeros_in(const std::int8_t* packed, Index group) const {
    return reinterpret_cast<const std::int32_t*>(packed + zeros_offset()) + group * padded_filters;
  }
};

StepPtr depthwise(const Target& target, const Int8Gemm& gemm, const ConvDescriptor& conv, const Filters& filters,
                  const View& packed, const View& zero, const std::vector<Stage>& stages);
StepPtr winograd(const Target& target, const Int8Gemm& gemm, const ConvDescriptor& conv, const Filters& filters,
                 const View& packed, const View& zero, const std::vector<Stage>& stages);

}  // namespace anyconv::int8
