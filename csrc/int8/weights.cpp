#include "int8/weights.h"

#include <cstring>

#include "int8/stages.h"
#include "runtime/simple_step.h"

namespace anyconv::int8 {
namespace {

std::vector<int> signed_zeros(const Filters& filters) {
  const Index count = filters.shape[0], given = filters.zeros.size();
  require(given <= 1 || given == count, "weights have one zero point, or one for each filter");
  std::vector<int> zeros(count, filters.is_unsigned ? -128 : 0);
  for (Index i = 0; given && i < count; ++i) zeros[i] += filters.zeros[i % given];
  for (int zero : zeros) require(zero >= -128 && zero <= 127, "a zero point is outside its type");
  return std::any_of(zeros.begin(), zeros.end(), [](int zero) { return zero; }) ? zeros : std::vector<int>{};
}

// Where one k of the depth comes from.
struct Origin {
  Index group;   // among the merged ones; -1 for padding
  Index offset;  // within a filter
};

std::vector<Origin> origins_of(const PackedWeights& packed, const Image& weights) {
  std::vector<Origin> origins(packed.depth(), {-1, 0});
  for (Index row = 0; row < weights.height; ++row) {
    for (Index column = 0; column < weights.width; ++column) {
      const Index tap = row * weights.width + column, offset = weights.offset({0, row, column});
      if (packed.is_depthwise) {
        origins[(row / packed.kr * weights.width + column) * packed.kr + row % packed.kr] = {0, offset};
        continue;
      }
      const Index first =
          tap / packed.segment_taps * packed.segment_depth + tap % packed.segment_taps * packed.pixel_size;
      for (Index i = 0; i < packed.channels; ++i)
        origins[first + i] = {i / weights.channels, offset + i % weights.channels * weights.channel_stride};
    }
  }
  return origins;
}

// Calls body(filter within the panel, k, its place), in the order of the places.
template <class Body>
void for_each_place(const PackedWeights& packed, Index filters, std::int8_t* panel, Body body) {
  for (Index step = 0; step < packed.depth(); step += packed.kr, panel += packed.nr * packed.kr) {
    for (Index j = 0; j < filters; ++j) {
      for (Index i = 0; i < packed.kr; ++i) body(j, step + i, panel[j * packed.kr + i]);
    }
  }
}

template <class T>
StepPtr pack_as(const PackedWeights& packed, int shift, const View& from, const View& to, Index tasks) {
  const Image weights = image_of(from);
  const Address address = checked_vector(to, packed.size(), StorageType::int32);
  const Index panels = packed.padded_filters / packed.nr, narrow = packed.filters / packed.merged;
  return simple_step({from}, to, tasks, [=, origins = origins_of(packed, weights)](const Context& context, Index task) {
    std::int8_t* const base = context.data<std::int8_t>(address);
    const Range own = Range{0, packed.groups * panels}.part(task, tasks);
    for (Index panel = own.begin; panel < own.end; ++panel) {
      const Index group = panel / panels, first = panel % panels * packed.nr;
      const Index count = std::clamp<Index>(packed.filters - first, 0, packed.nr);
      auto* totals = reinterpret_cast<std::uint32_t*>(base + packed.totals_offset()) + panel * packed.nr;
      auto* zeros = reinterpret_cast<std::int32_t*>(base + packed.zeros_offset()) + panel * packed.nr;
      const T* filters[int8_block::width];
      Index groups[int8_block::width];
      std::fill_n(totals, packed.nr, 0), std::fill_n(zeros, packed.nr, 0);
      for (Index j = 0; j < count; ++j) {
        const Index filter = group * packed.filters + first + j;
        filters[j] = context.data<T>(weights.address) + filter * weights.batch_stride;
        groups[j] = (first + j) / narrow;
        zeros[j] = packed.zeros.empty() ? 0 : packed.zeros[filter];
      }
      std::int8_t* const places = base + packed.offset(group, first);
      std::memset(places, 0, packed.nr * packed.depth());
      for_each_place(packed, count, places, [&](Index j, Index k, std::int8_t& place) {
        if (origins[k].group < 0) return;
        const T value = filters[j][origins[k].offset];
        const int whole = value == value ? static_cast<int>(std::clamp<float>(value, -128, 255)) - shift : 0;
        place = static_cast<std::int8_t>(origins[k].group == groups[j] ? whole : zeros[j]);
        totals[j] += place - zeros[j];
      });
    }
    for (Index first = 0; task == 0 && !packed.zeros.empty() && first < packed.ones(); first += packed.nr) {
      for_each_place(packed, packed.nr, base + packed.offset(packed.groups, first),
                     [&](Index, Index k, std::int8_t& place) { place = origins[k].group >= 0; });
    }
  });
}

}  // namespace

PackedWeights::PackedWeights(const Int8Gemm& gemm, const Filters& source) : merged(1), groups(source.groups) {
  const std::vector<Index>& shape = source.shape;
  require(
      shape.size() == 4 && *std::min_element(shape.begin(), shape.end()) > 0 && groups > 0 && shape[0] % groups == 0,
      "these filters have a wrong shape");
  zeros = signed_zeros(source);
  filters = shape[0] / groups, channels = shape[1];
  is_depthwise = groups > 1 && filters == 1 && channels == 1;
  if (is_depthwise) {
    nr = gemm.instruction_set.lanes, kr = 4 / gemm.dots.operand_bytes;
    filters = groups, groups = 1, pixel_size = 1;
    segments = divide_up(shape[2], kr), segment_taps = shape[3], segment_depth = shape[3] * kr;
  } else {
    nr = gemm.nr, kr = gemm.kr;
    const Index least = gemm.spans_gaps ? nr : gemm.instruction_set.lanes;
    for (Index count = 1; count <= groups && count * filters <= least; ++count) {
      if (groups % count == 0) merged = count;
    }
    groups /= merged, filters *= merged, channels *= merged, pixel_size = round_up(channels, 4);
    segment_taps = source.is_dilated ? 1 : shape[3], segments = shape[2] * shape[3] / segment_taps;
    segment_depth = round_up(segment_taps * pixel_size, gemm.depth_step);
  }
  padded_filters = round_up(filters, nr);
}

void PackedWeights::declare(const ConvDescriptor& conv, const Filters& source, const View& packed, const View& zero,
                            Step& step) const {
  const auto& [rows, columns] = conv.window;
  const std::vector<Index> shape{conv.y.shape[1], conv.x.shape[1] / conv.groups, rows.kernel, columns.kernel};
  require(source.shape == shape && source.groups == conv.groups && source.is_dilated == (columns.dilation > 1),
          "the weights do not fit the convolution");
  require(conv.x.type == StorageType::uint8, "an integer convolution reads uint8");
  require(rows.pad_begin >= 0 && columns.pad_begin >= 0, "padding cannot be negative");
  checked_vector(packed, size(), StorageType::int32);
  checked_scalar(zero);
  for (const View& view : {conv.x, packed, zero}) step.reads(view);
}

void PackedWeights::initial_sums(const std::int8_t* packed, Index group, Range own, int zero, std::int32_t* to) const {
  const auto* totals = reinterpret_cast<const std::uint32_t*>(packed + totals_offset()) + group * padded_filters;
  for (Index i = own.begin, end = round_up(own.end, nr); i < end; ++i)
    to[i] = static_cast<std::int32_t>(totals[i] * -zero);
}

Index weights_size(const Int8Gemm& gemm, const Filters& filters) { return PackedWeights(gemm, filters).size(); }

StepPtr pack_weights(const Target& target, const Int8Gemm& gemm, const Filters& filters, const View& weights,
                     const View& to) {
  const PackedWeights packed(gemm, filters);
  require(weights.shape == filters.shape, "the weights have a wrong shape");
  const Index tasks = target.tasks_for(4.0 * weights.size(), packed.groups * packed.padded_filters / packed.nr);
  const int shift = filters.is_unsigned ? 128 : 0;
  if (weights.type == StorageType::int8) return pack_as<std::int8_t>(packed, shift, weights, to, tasks);
  if (weights.type == StorageType::uint8) return pack_as<Byte>(packed, shift, weights, to, tasks);
  require(weights.type == StorageType::float32, "weights are int8, uint8 or float32");
  return pack_as<float>(packed, shift, weights, to, tasks);
}

}  // namespace anyconv::int8
