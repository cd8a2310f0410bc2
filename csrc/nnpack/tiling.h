// The tiles that cover a convolution's output, and the pixels that each one reads.
#pragma once

#include "runtime/step.h"
#include "runtime/window.h"

namespace anyconv::nnpack {

constexpr Index max_positions = 64;

inline const WinogradKernels& winograd_kernels(const Target& target, Index tile) {
  require(tile == 2 || tile == 4 || tile == 6, "a Winograd tile is 2, 4 or 6 pixels wide");
  return target.kernels.winograd[tile / 2 - 1];
}

class Tiling {
 public:
  Tiling(const Sliding& conv, Index tile)
      : tile(tile),
        positions((tile + 2) * (tile + 2)),
        x(channels_last(conv.x)),
        y(channels_last(conv.y)),
        zeros(std::max(x.channels, y.channels)),
        window_(conv.window),
        down_(divide_up(y.height, tile)),
        across_(divide_up(y.width, tile)) {
    for (const Axis& axis : {window_.rows, window_.columns}) {
      require(axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && conv.groups == 1,
              "Winograd needs a dense 3x3 kernel with stride 1 and one group");
    }
  }

  Index count() const { return y.batch * down_ * across_; }
  // The top left output of a tile.
  Pixel corner(Index number) const {
    return {number / across_ / down_, number / across_ % down_ * tile, number % across_ * tile};
  }

  void list_inputs(const float* data, const Pixel& corner, const float** table) const {
    list(x, data, {corner.sample, window_.rows.source(corner.row, 0), window_.columns.source(corner.column, 0)},
         tile + 2, table);
  }
  void list_outputs(const float* data, const Pixel& corner, const float** table) const {
    list(y, data, corner, tile, table);
  }

  const Index tile, positions;
  const Image x, y;
  const std::vector<float> zeros;

 private:
  void list(const Image& image, const float* data, const Pixel& corner, Index side, const float** table) const {
    const bool whole =
        image.contains(corner.row, corner.column) && image.contains(corner.row + side - 1, corner.column + side - 1);
    const Index start = image.offset(corner), row_stride = image.row_stride, pixel_stride = image.pixel_stride;
    for (Index i = 0; i < side; ++i) {
      for (Index j = 0; j < side; ++j) {
        const bool inside = whole || image.contains(corner.row + i, corner.column + j);
        *table++ = inside ? data + (start + i * row_stride + j * pixel_stride) : zeros.data();
      }
    }
  }

  Window window_;
  Index down_, across_;
};

// Cuts [tiles x channels] into tasks for a transform. Channels are cut only if the tiles are too few.
class TransformTasks {
 public:
  TransformTasks(const Target& target, Index tiles, Index channels, Index positions)
      : tiles_(tiles), channels_(channels), lines_(divide_up(channels, line)) {
    const Index wanted = target.tasks_for(3.0 * tiles * channels * positions / target.kernels.lanes, tiles * lines_);
    tile_parts_ = std::min(wanted, tiles);
    channel_parts_ = std::min(lines_, std::max<Index>(wanted / 2 / tile_parts_, 1));
  }

  Index count() const { return tile_parts_ * channel_parts_; }
  Range tiles(Index task) const { return Range{0, tiles_}.part(task / channel_parts_, tile_parts_); }
  Range channels(Index task) const {
    const Range lines = Range{0, lines_}.part(task % channel_parts_, channel_parts_);
    return {lines.begin * line, std::min(channels_, lines.end * line)};
  }

 private:
  static constexpr Index line = cache_line / sizeof(float);
  Index tiles_, channels_, lines_, tile_parts_, channel_parts_;
};

}  // namespace anyconv::nnpack
