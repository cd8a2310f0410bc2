// NNPACK: 3x3 convolution with stride 1 by Winograd's F(m x m, 3 x 3), on AVX's matrix-product kernel.
//
// Each tile of m x m outputs costs (m + 2)^2 multiplications per pair of channels, in place of 9 m^2. The input
// gradient is the forward pass with the weights flipped and transposed.
#pragma once

#include "avx/epilogue.h"
#include "runtime/step.h"
#include "runtime/window.h"

namespace anyconv::nnpack {

struct Blocking {
  Index tile;   // m: 2, 4 or 6
  Index tiles;  // how many go through the three stages together, at most
  // Either each thread takes blocks of its own, which stay in its cache but read all the weights, or all threads share
  // each stage of one block, and each reads a part of the weights.
  bool shared;
};

Index winograd_weights_size(const Target&, Index out_channels, Index in_channels, Index tile);
StepPtr transform_weights(const Target&, const View& weights, Index tile, const View& transformed);
StepPtr winograd_conv(const Target&, const Sliding&, const View& transformed, const avx::Epilogue&, const Blocking&);
StepPtr winograd_weight_grad(const Target&, const Sliding&, const View& weight_grad, Index tile);

}  // namespace anyconv::nnpack
