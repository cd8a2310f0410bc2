// Winograd's inner product in a 1x1 convolution: its weights, and the staging of its input.
//
// The algorithm adds elements of a pixel to those of a filter, so they must be of one size. All scales are powers of
// two, and so exact. Each channel's gain moves from the weights to the input. Then each pixel and each filter is scaled
// until the products of its pairs have a norm of about 1, which minimizes their share of the rounding error. Half of
// the pairs change a sign, so that those products do not pile up on rectified data. An output depends on no other
// pixel than its own.
#pragma once

#include "avx/panels.h"

namespace anyconv::avx {

// Where the parts of the packed weights start. They follow the panels, which lie as for direct convolution.
struct PairedLayout {
  Index gains, junk, scales, is_direct, size;  // a panel whose flag is 1 holds its weights unscaled

  explicit PairedLayout(const Panels& panels)
      : gains(panels.offset(1, 0)),
        junk(gains + round_up(panels.depth, panels.width)),
        scales(junk + panels.padded_channels),
        is_direct(scales + panels.padded_channels),
        size(is_direct + panels.count()) {}
};

// Takes the place of the direct micro-kernel in a task of up to `block` pixels.
class Pairing {
 public:
  Pairing(const Float32Gemm& gemm, const Panels& panels, Index block, ScratchLayout& task_scratch);

  // A call's depth starts at a multiple of this.
  static Index chunk(const Float32Gemm& gemm) { return PairedGemm::vectors_per_chunk * gemm.instruction_set.lanes; }

  // Once, before the pixels meet these panels.
  void stage(const float* weights, Range panels, const float* const* pixels, Index count, char* scratch) const;
  void run(const float* weights, Index panel, const GemmArgs& args, char* scratch) const;

 private:
  const Float32Gemm& gemm_;
  PairedLayout layout_;
  Index depth_;
  std::vector<Index> channels_;  // of the rows of a scaled panel
  Region<float> staged_;
  Region<float*> table_;
  Region<PairedRow> rows_;
};

}  // namespace anyconv::avx
