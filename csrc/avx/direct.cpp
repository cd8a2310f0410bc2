// Direct convolution as an indirect GEMM: the rows of A are found through a table of pointers, so there is no im2col.
//
// A task takes a block of pixels, whose inputs stay in L2, through a run of panels. The weights stream past in the
// order in which they are packed, and each call of the micro-kernel prefetches the next one's. A 1x1 convolution
// may run on the paired micro-kernel instead; see pairing.h.
#include "avx/avx.h"
#include "avx/pairing.h"
#include "avx/panels.h"
#include "runtime/depth_first.h"
#include "runtime/simple_step.h"

namespace anyconv::avx {
namespace {

class DirectConv final : public RowStep {
 public:
  DirectConv(const Target& target, const ConvDescriptor& conv, const std::optional<View>& packed,
             const Epilogue& epilogue, const std::optional<Prologue>& prologue, bool is_paired)
      : RowStep(conv),
        gemm_(target.gemm),
        mr_(is_paired ? gemm_.paired->mr : gemm_.mr),
        x_(channels_last(conv.x)),
        output_(target, conv.y, epilogue, *this),
        window_(conv.window),
        groups_(conv.groups),
        panels_(gemm_, output_.image.channels / groups_, x_.channels / groups_, window_.taps()) {
    reads(conv.x);
    require(packed.has_value() == (window_.taps() > 0), "a convolution has weights exactly if it has taps");
    require(!is_paired || (groups_ == 1 && window_.taps() == 1), "a paired convolution has one group and one tap");
    if (packed) {
      weights_ = checked_vector(*packed, is_paired ? PairedLayout(panels_).size : panels_.offset(groups_, 0));
      reads(*packed);
    }
    zeros_.resize(x_.channels);
    is_flat_ = conv.is_pointwise() && x_.evenly_spaced() && output_.image.evenly_spaced() &&
               (!output_.residual() || output_.residual()->evenly_spaced());
    if (prologue) {
      const auto& [program, operands] = *prologue;
      require(conv.is_pointwise() && groups_ == 1, "only a plain 1x1 convolution has a prologue");
      declare_program(program, operands, conv.x, *this);
      prologue_.emplace(target, program, conv.x, target.residence(conv.x), operands, *this);
    }
    plan_tasks(target, is_paired);
    cut_depth(target, is_paired);
    choose_streams(target);

    const Index block = block_ = divide_up(divide_up(output_.image.pixels(), mr_), pixel_blocks_) * mr_;
    inputs_ = task_scratch.reserve<const float*>(window_.taps() * block);
    outputs_ = task_scratch.reserve<float*>(block);
    addends_ = task_scratch.reserve<const float*>(block);
    prepared_ = task_scratch.reserve<float>(prologue_ ? block * x_.channels : 0);
    if (is_paired) pairing_.emplace(gemm_, panels_, block, task_scratch);
  }

  void run(const Context& context) const override {
    const Index pixels = output_.image.pixels();
    context.team.for_each(slices_ * pixel_blocks_ * runs_, [&](Index task, char* scratch) {
      const Index slice = task / runs_ / pixel_blocks_;
      const Range tiles = Range{0, divide_up(pixels, mr_)}.part(task / runs_ % pixel_blocks_, pixel_blocks_);
      const Range panels = Range{0, groups_ * panels_.count()}.part(slice * runs_ + task % runs_, slices_ * runs_);
      compute(context, {tiles.begin * mr_, std::min(pixels, tiles.end * mr_)}, panels, scratch);
    });
  }

  void compute_rows(const Context& context, Range rows, char* scratch) const override {
    const Range pixels{rows.begin * output_.image.width, rows.end * output_.image.width};
    const Index blocks = divide_up(pixels.size(), block_);
    for (Index block = 0; block < blocks; ++block)
      compute(context, pixels.part(block, blocks), {0, groups_ * panels_.count()}, scratch);
  }

 private:
  // Tasks are ordered by slice of panels, block of pixels and run of panels, and threads take consecutive ones. So they
  // divide the pixels among them, unless the weights are the larger operand; then each gets a slice of those.
  void plan_tasks(const Target& target, bool is_paired) {
    const Index pixels = output_.image.pixels(), tiles = divide_up(pixels, mr_), panels = groups_ * panels_.count();
    const Index weight_bytes = panels_.offset(groups_, 0) * sizeof(float);
    const Index fresh_taps = std::clamp<Index>(window_.planes.kernel * window_.rows.stride * window_.columns.stride, 1,
                                               std::max<Index>(window_.taps(), 1));
    const Index pixel_bytes = x_.channels / groups_ * fresh_taps * sizeof(float);
    const Index max_tiles = weight_bytes <= target.cache_bytes / 4 ? 8 : 36;
    pixel_blocks_ = divide_up(tiles, std::clamp<Index>(target.cache_bytes / 2 / pixel_bytes / mr_, 9, max_tiles + 1));

    const double cycles =
        static_cast<double>(pixels) * output_.image.channels * (panels_.depth + 8) / gemm_.macs_per_cycle;
    const Index wanted = target.tasks_for(cycles, tiles * panels);
    if (prologue_) {  // tasks that shared pixels would each run it
      pixel_blocks_ = std::min(tiles, round_up(std::max(pixel_blocks_, std::min(wanted, tiles / 8)), target.threads));
      return;
    }
    if (is_paired) {  // likewise for staging, so threads share pixels only if there are too few
      Index parts = target.threads;
      while (parts > 1 && (target.threads % parts || tiles < 8 * parts)) --parts;
      slices_ = std::min(target.threads / parts, panels);
      pixel_blocks_ = std::min(tiles, round_up(pixel_blocks_, divide_up(target.threads, slices_)));
      return;
    }
    if (weight_bytes > pixels * pixel_bytes * groups_) {
      slices_ = std::min({Index{target.threads}, panels, wanted});
    } else {
      pixel_blocks_ = std::max(pixel_blocks_, std::min(wanted, tiles / 4));
    }
    runs_ = std::clamp<Index>(divide_up(wanted, slices_ * pixel_blocks_), 1, panels / slices_);
    // Each block of pixels reads the weights again, so more blocks are only for threads that would be idle.
    const Index blocks = divide_up(target.threads, slices_ * runs_);
    pixel_blocks_ = std::max(pixel_blocks_, std::min({blocks, wanted, tiles / 2}));
  }

  // Each tile of pixels reads all of a panel, so a deep one is taken in pieces, whose sums meet in the output.
  void cut_depth(const Target& target, bool is_paired) {
    const Index taps = window_.taps(), channels = x_.channels / groups_;
    const Index most =
        std::max<Index>(target.cache_bytes / (is_paired ? 8 : 16) / Index{sizeof(float)} / panels_.stride(0), 1);
    const Index tap_runs =
        std::clamp<Index>(divide_up(taps, std::max<Index>(most / channels, 1)), 1, std::max<Index>(taps, 1));
    const Index unit = is_paired ? Pairing::chunk(gemm_) : 1, units = divide_up(channels, unit);
    const Index channel_runs = taps > 0 ? std::min(divide_up(channels, most), units) : 1;
    for (Index i = 0; i < tap_runs; ++i) {
      for (Index j = 0; j < channel_runs; ++j) {
        const Range own = Range{0, units}.part(j, channel_runs);
        pieces_.push_back({Range{0, taps}.part(i, tap_runs), {own.begin * unit, std::min(own.end * unit, channels)}});
      }
    }
  }

  // Weights that stay in cache need no prefetching, so it can go to the next block of the images instead. Each call of
  // the micro-kernel takes a share of one, and the calls are apportioned by size.
  void choose_streams(const Target& target) {
    const Image& y = output_.image;
    if (panels_.offset(groups_, 0) * Index{sizeof(float)} > target.cache_bytes / 4 || slices_ * runs_ > 1) return;
    std::vector<Image> images = output_.operands();
    images.insert(images.begin(), {y, x_});
    const auto is_unfit = [&](const Image& image) {
      return !image.is_dense() || image.address.in_band() || image.pixels() != y.pixels();
    };
    images.erase(std::remove_if(images.begin(), images.end(), is_unfit), images.end());
    std::vector<Index> calls(images.size());
    for (Index left = images.empty() ? 0 : groups_ * panels_.count() * pieces_.size(); left > 0; --left) {
      std::size_t best = 0;
      for (std::size_t i = 1; i < images.size(); ++i) {
        if (images[i].channels * (2 * calls[best] + 1) > images[best].channels * (2 * calls[i] + 1)) best = i;
      }
      ++calls[best];
    }
    for (std::size_t i = 0; i < images.size(); ++i) {
      const Index size = images[i].channels * size_of(images[i].type);
      for (Index part = 0; part < calls[i]; ++part) streams_.push_back({images[i].address, size, part, calls[i]});
    }
  }

  // Fills table[tap][pixel] for some pixels of one row.
  void locate_inputs(const float* x, const Pixel& first, Index count, const float** table, Index table_stride) const {
    const Axis& columns = window_.columns;
    const Index step = columns.stride * x_.pixel_stride;
    for (Index j = 0; j < columns.kernel; ++j) {
      const Range inside = columns.outputs_within(j, first.column + count, {0, x_.width});
      const Index begin = std::max<Index>(inside.begin - first.column, 0);
      for (Index i = 0; i < window_.kernel_rows(); ++i) {
        const float** entries = table + (i * columns.kernel + j) * table_stride;
        const Pixel at = window_.source(first, i, j);
        const Index end = x_.contains_row(at) ? std::max(begin, inside.end - first.column) : begin;
        const Index start = x_.offset(at);
        std::fill(entries, entries + begin, zeros_.data());
        for (Index p = begin; p < end; ++p) entries[p] = x + (start + p * step);
        std::fill(entries + end, entries + count, zeros_.data());
      }
    }
  }

  // Runs the prologue into the scratch, and fills the table with its results.
  void prepare_inputs(const Context& context, Range pixels, const float** table, char* scratch) const {
    float* prepared = prepared_.in(scratch);
    prologue_->run(context, pixels, {0, x_.channels}, x_.dense_float32(), prepared, pixels.begin * x_.channels,
                   scratch);
    for (Index i = 0; i < pixels.size(); ++i) table[i] = prepared + i * x_.channels;
  }

  void compute(const Context& context, Range pixels, Range panels, char* scratch) const {
    const float** inputs = inputs_.in(scratch);
    float** outputs = outputs_.in(scratch);
    const float** addends = addends_.in(scratch);
    if (is_flat_) {
      const float* x = context.data(x_.address) + pixels.begin * x_.pixel_stride;
      for (Index i = 0, stride = x_.pixel_stride; i < pixels.size(); ++i) inputs[i] = x + i * stride;
      output_.locate(context, {0, 0, pixels.begin}, pixels.size(), outputs, addends);
    } else {
      output_.image.for_each_run(pixels, [&](const Pixel& first, Index done, Index count) {
        if (!prologue_) locate_inputs(context.data(x_.address), first, count, inputs + done, pixels.size());
        output_.locate(context, first, count, outputs + done, addends + done);
      });
    }
    if (prologue_) prepare_inputs(context, pixels, inputs, scratch);
    if (pairing_) pairing_->stage(context.data(*weights_), panels, inputs, pixels.size(), scratch);

    GemmArgs args{};
    args.a_tap_stride = args.rows = pixels.size();
    args.zeros = window_.taps() > 1 ? zeros_.data() : nullptr;
    args.out = outputs;
    const PostOps<float> post_ops = output_.post_ops(context, addends);
    const Index inputs_per_group = x_.channels / groups_;
    const Range upcoming{pixels.end, std::min(pixels.end + pixels.size(), output_.image.pixels())};
    Range channels{output_.image.channels, 0};
    const Index per_group = panels_.count();
    Index group = panels.begin / per_group, panel = panels.begin % per_group, call = 0;
    for (Index left = panels.size(); left > 0; --left) {
      args.b = weights_ ? context.data(*weights_) + panels_.offset(group, panel) : nullptr;
      args.column = group * panels_.channels + panels_.columns(panel).begin;
      args.columns = static_cast<int>(panels_.columns(panel).size());
      for (const Piece& piece : pieces_) {
        args.a = inputs + piece.taps.begin * pixels.size();
        args.a_offset = group * inputs_per_group + piece.channels.begin;
        args.taps = piece.taps.size();
        args.depth = piece.channels.size();
        args.post_ops = post_ops;
        if (&piece != &pieces_.front()) args.post_ops.bias = nullptr, args.post_ops.addend = outputs;
        if (&piece != &pieces_.back()) args.post_ops.low = -unbounded, args.post_ops.high = unbounded;
        const Index size = args.taps * args.depth * panels_.stride(panel);
        args.prefetch = streams_.empty() ? bytes_of(args.b + size, size) : streams_[call++].share_of(context, upcoming);
        pairing_ ? pairing_->run(context.data(*weights_), panel, args, scratch) : gemm_.run(args);
        args.b += size;
      }
      channels = {std::min(channels.begin, args.column), args.column + args.columns};
      if (++panel == per_group) panel = 0, ++group;
    }
    output_.interpret(context, pixels, channels, scratch);
  }

  // Some whole taps, or some channels of one.
  struct Piece {
    Range taps, channels;
  };

  // One part of a dense image's pixels.
  struct Stream {
    Address address;
    Index pixel_bytes, part, parts;

    Bytes share_of(const Context& context, Range pixels) const {
      const Range own = pixels.part(part, parts);
      return {context.data<char>(address) + own.begin * pixel_bytes, own.size() * pixel_bytes};
    }
  };

  const Float32Gemm& gemm_;
  Index mr_;
  Image x_;
  Output<float> output_;
  Window window_;
  Index groups_;
  Panels panels_;
  std::vector<Piece> pieces_;
  std::optional<Address> weights_;
  bool is_flat_;                 // whether all pixels can be taken as one row
  std::vector<Stream> streams_;  // for each call, or none
  std::optional<PixelProgram> prologue_;
  std::optional<Pairing> pairing_;
  Index slices_ = 1, pixel_blocks_, runs_ = 1;
  Index block_;  // the most pixels in one
  std::vector<float> zeros_;
  Region<const float*> inputs_, addends_;
  Region<float*> outputs_;
  Region<float> prepared_;
};

}  // namespace

Index direct_weights_size(const Target& target, Index out_channels, Index group_inputs, Index taps, Index groups) {
  require(groups > 0 && out_channels % groups == 0, "groups must divide the channels");
  return Panels(target.gemm, out_channels / groups, group_inputs, taps).offset(groups, 0);
}

// Groups may lie apart in any way, as those of an input gradient do, so the weights have five axes: (group, output
// channel, input channel, row, column).
StepPtr pack_direct_weights(const Target& target, const View& weights, const View& packed) {
  require(weights.type == StorageType::float32 && weights.shape.size() == 5,
          "weights to pack are float32 with five axes");
  const std::vector<Index> shape = weights.shape, strides = weights.strides;
  const Index channels = shape[2], taps = shape[3] * shape[4];
  const Panels panels(target.gemm, shape[1], channels, taps);
  const Address from = weights.address, to = checked_vector(packed, panels.offset(shape[0], 0));
  const Index count = shape[0] * panels.count(), tasks = target.tasks_for(static_cast<double>(packed.size()), count);
  const auto pack_b = target.gemm.pack_b;
  return simple_step({weights}, packed, tasks, [=](const Context& context, Index task) {
    const Range numbers = Range{0, count}.part(task, tasks);
    for (Index number = numbers.begin; number < numbers.end; ++number) {
      const Index group = number / panels.count(), panel = number % panels.count(), stride = panels.stride(panel);
      const Range columns = panels.columns(panel);
      const float* source = context.data(from) + group * strides[0] + columns.begin * strides[1];
      float* out = context.data(to) + panels.offset(group, panel);
      for (Index tap = 0; tap < taps; ++tap) {
        pack_b(source + tap / shape[4] * strides[3] + tap % shape[4] * strides[4], strides[2], strides[1], channels,
               columns.size(), out + tap * channels * stride);
      }
    }
  });
}

StepPtr direct_conv(const Target& target, const ConvDescriptor& conv, const std::optional<View>& packed,
                    const Epilogue& epilogue, const std::optional<Prologue>& prologue) {
  return std::make_shared<DirectConv>(target, conv, packed, epilogue, prologue, false);
}

StepPtr paired_conv(const Target& target, const ConvDescriptor& conv, const View& packed, const Epilogue& epilogue,
                    const std::optional<Prologue>& prologue) {
  require(target.gemm.paired, "this micro-kernel has no paired form");
  return std::make_shared<DirectConv>(target, conv, packed, epilogue, prologue, true);
}

}  // namespace anyconv::avx
