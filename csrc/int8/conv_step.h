// What the integer convolutions share: their checked operands, and the stages after their sums.
#pragma once

#include "int8/stages.h"
#include "int8/weights.h"

namespace anyconv::int8 {

class ConvStep : public Step {
 protected:
  // `x` is the input, checked for the layouts that the algorithm takes.
  ConvStep(const Target& target, const Int8Gemm& gemm, const ConvDescriptor& conv, const Image& x,
           const Filters& filters, const View& packed, const View& zero, const std::vector<Stage>& stages)
      : gemm_(gemm),
        packed_(gemm, filters),
        stages_(target, gemm.bytes, stages, StorageType::int32, 0, conv.y, *this),
        x_(x),
        y_(stages_.image),
        window_(conv.window),
        weights_(packed.address),
        zero_(zero.address) {
    packed_.declare(conv, filters, packed, zero, *this);
  }

  const Int8Gemm& gemm_;
  const PackedWeights packed_;
  const Stages stages_;
  const Image x_, y_;
  const Window window_;
  const Address weights_, zero_;
};

}  // namespace anyconv::int8
