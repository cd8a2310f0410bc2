// The integer kernels: convolution, pooling and element-wise work on uint8 images, channels-last.
//
// A step computes a block of int32 sums, or loads one, and takes it through its `stages` while it is in L1. Each stage
// takes the type that the one before it gives.
#pragma once

#include <variant>

#include "microkernels/int8.h"
#include "ops/program.h"
#include "ops/window.h"
#include "runtime/step.h"

namespace anyconv::int8 {

// Operands are broadcast to the output's shape.

// As RescaleArgs says. The coefficients may differ between channels and samples. With no `out_zero` it gives float32.
struct Rescale {
  View factor, offset;
  int zero;
  std::optional<View> addend;
  float addend_factor;
  int addend_zero;
  std::optional<int> out_zero;
  float low, high;
};

// From float32. Its operands are float32 scalars, so that a run can compute them.
struct Quantize {
  View scale, zero;
};

struct Lookup {
  View table;
};

// On float32. The program's input 0 is the block, and the operands follow.
struct Interpret {
  Program program;
  std::vector<View> operands;
};

using Stage = std::variant<Rescale, Quantize, Lookup, Interpret>;

// What the packed weights of a convolution depend on, besides their values.
struct Filters {
  std::vector<Index> shape;
  Index groups;
  bool is_dilated;         // along the width
  std::vector<int> zeros;  // the zero points: none, one, or one for each filter
  bool is_unsigned;        // the values are from 0 to 255, and not from -128 to 127
  bool is_winograd;
};

// Whether such filters have a Winograd form. The convolution then needs a stride and a dilation of 1.
bool has_winograd_form(const Int8Gemm& gemm, const std::vector<Index>& shape, Index groups);

// In int32 elements.
Index weights_size(const Int8Gemm& gemm, const Filters& filters);
// The weights are whole numbers, stored as int8, uint8 or float32.
StepPtr pack_weights(const Target& target, const Int8Gemm& gemm, const Filters& filters, const View& weights,
                     const View& packed);

// The sums of (x - zero) * (weight - its zero point). `zero` is a float32 scalar.
StepPtr conv(const Target& target, const Int8Gemm& gemm, const ConvDescriptor& conv, const Filters& filters,
             const View& packed, const View& zero, const std::vector<Stage>& stages);

// Taps outside the image are left out.
StepPtr max_pool(const Target& target, const Int8Gemm& gemm, const ConvDescriptor& pool);
StepPtr sum_pool(const Target& target, const Int8Gemm& gemm, const ConvDescriptor& pool, int zero,
                 const std::vector<Stage>& stages);

StepPtr map(const Target& target, const Int8Gemm& gemm, const View& x, const View& y, const std::vector<Stage>& stages);

}  // namespace anyconv::int8
