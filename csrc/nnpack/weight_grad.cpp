// The weight gradient. Tiles of the input and of the output's gradient are transformed a block at a time, their
// products are summed over all tiles in the transformed domain, and one small transform at the end gives the 3x3 taps.
//
//   inputs, grads  [position][tile][channel]
//   sums           [position][output channel][input channel]
#include "avx/avx.h"
#include "avx/blocked_product.h"
#include "nnpack/nnpack.h"
#include "nnpack/tiling.h"

namespace anyconv::nnpack {
namespace {

class WinogradWeightGrad final : public Step {
 public:
  WinogradWeightGrad(const Target& target, const Sliding& conv, const View& weight_grad, Index tile)
      : target_(target),
        kernels_(winograd_kernels(target, tile)),
        tiling_(conv, tile),
        weights_(avx::checked_weight_grad(conv, weight_grad)) {
    reads(conv.x);
    reads(conv.y);
    writes(weight_grad);
    const Index in_channels = tiling_.x.channels, out_channels = tiling_.y.channels;
    blocks_ = divide_up(tiling_.count(), most_tiles);
    const auto reserve = [&](Index rows, Index channels) {
      const Index row_stride = spread_stride(channels), position_stride = spread_stride(rows * row_stride);
      return Stage{shared_scratch.reserve<float>(tiling_.positions * position_stride), row_stride, position_stride};
    };
    inputs_ = reserve(divide_up(tiling_.count(), blocks_), in_channels);
    grads_ = reserve(divide_up(tiling_.count(), blocks_), out_channels);
    sums_ = reserve(out_channels, in_channels);

    filter_parts_ =
        std::max(divide_up(out_channels, most_filters),
                 std::min(divide_up(4 * target.threads, tiling_.positions), divide_up(out_channels, 2 * tile_rows)));
    sum_table_ = task_scratch.reserve<float*>(most_filters);
    taps_ = task_scratch.reserve<float>(9 * sums_.row_stride);
  }

  void run(const Context& context) const override {
    for (Index block = 0; block < blocks_; ++block) {
      const Range tiles = Range{0, tiling_.count()}.part(block, blocks_);
      transform(context, tiles);
      multiply(context, tiles.size(), block > 0);
    }
    restore(context);
  }

 private:
  static constexpr Index most_tiles = 128, most_filters = 132;

  struct Stage {
    Region<float> region;
    Index row_stride, position_stride;

    float* at(const Context& context, Index position, Index row) const {
      return region.in(context.team.shared_scratch()) + position * position_stride + row * row_stride;
    }
  };

  void transform(const Context& context, Range tiles) const {
    const Image &x = tiling_.x, &y = tiling_.y;
    const Index tasks =
        target_.tasks_for(0.4 * tiles.size() * (x.channels + y.channels) * tiling_.positions, tiles.size());
    context.team.for_each(tasks, [&](Index task, char*) {
      const float* pixels[max_positions];
      const Range rows = Range{0, tiles.size()}.part(task, tasks);
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Pixel corner = tiling_.corner(tiles.begin + row);
        tiling_.list_inputs(context.data(x.address), corner, pixels);
        kernels_.transform_input(pixels, tiling_.tile * x.pixel_stride, 0, x.channels, inputs_.at(context, 0, row),
                                 inputs_.position_stride);
        tiling_.list_outputs(context.data(y.address), corner, pixels);
        kernels_.transform_output_grad(pixels, tiling_.tile * y.pixel_stride, 0, y.channels, grads_.at(context, 0, row),
                                       grads_.position_stride);
      }
    });
  }

  void multiply(const Context& context, Index tiles, bool accumulate) const {
    context.team.for_each(tiling_.positions * filter_parts_, [&](Index task, char* scratch) {
      const Index position = task / filter_parts_;
      const Range filters = Range{0, tiling_.y.channels}.part(task % filter_parts_, filter_parts_);
      float** sums = sum_table_.in(scratch);
      for (Index i = 0; i < filters.size(); ++i) sums[i] = sums_.at(context, position, filters.begin + i);
      const auto next_position = [&](const Stage& stage) {
        const Range share = Range{0, tiles * stage.row_stride}.part(task % filter_parts_, filter_parts_);
        return avx::Span{stage.at(context, std::min(position + 1, tiling_.positions - 1), 0) + share.begin,
                         share.size()};
      };
      const avx::Matrix grads{grads_.at(context, position, 0) + filters.begin, grads_.row_stride};
      const avx::Matrix inputs{inputs_.at(context, position, 0), inputs_.row_stride};
      const Index columns = round_up(tiling_.x.channels, target_.kernels.lanes);
      avx::TransposedProduct{grads,   inputs, sums,       filters.size(),
                             columns, tiles,  accumulate, {next_position(grads_), next_position(inputs_)}}
          .run(target_.kernels.gemm);
    });
  }

  void restore(const Context& context) const {
    const Index channels = tiling_.x.channels;
    context.team.for_each(tiling_.y.channels, [&](Index filter, char* scratch) {
      float* taps[9];
      for (Index tap = 0; tap < 9; ++tap) taps[tap] = taps_.in(scratch) + tap * sums_.row_stride;
      kernels_.restore_weight_grad(sums_.at(context, 0, filter), sums_.position_stride, taps, channels);
      float* out = context.data(weights_.address) + filter * channels * 9;
      target_.kernels.elementwise.copy_block(taps[0], 1, sums_.row_stride, out, 9, channels, 9);
    });
  }

  Target target_;
  const WinogradKernels& kernels_;
  Tiling tiling_;
  Image weights_;
  Index blocks_, filter_parts_;
  Stage inputs_, grads_, sums_;
  Region<float*> sum_table_;
  Region<float> taps_;
};

}  // namespace

StepPtr winograd_weight_grad(const Target& target, const Sliding& conv, const View& weight_grad, Index tile) {
  return std::make_shared<WinogradWeightGrad>(target, conv, weight_grad, tile);
}

}  // namespace anyconv::nnpack
