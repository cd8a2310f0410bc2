#include "amx/conv.h"

namespace anyconv::amx {
namespace {

// What a prologue writes. Long rows of bf16 are spread over the cache's sets, since tiles are loaded from them.
Image prepared_image(const Image& x, Bf16Form form) {
  if (form.is_split) return x.dense_float32();
  return x.copied(StorageType::bfloat16,
                  x.channels % (4 * bf16_tile::depth) ? x.channels : x.channels + bf16_tile::depth);
}

}  // namespace

// A "set" is what has weights of its own: a group, or a sample.
template <class T>
Bf16Conv<T>::Bf16Conv(const Target& target, const ConvDescriptor& conv, const std::optional<View>& packed,
                      const Epilogue& epilogue, const std::optional<avx::Prologue>& prologue, Bf16Form form,
                      bool per_sample)
    : RowStep(conv),
      output_(target, conv.y, epilogue, *this),
      panels_(per_sample ? conv.x.shape[0] : conv.groups, conv.y.shape[1] / conv.groups, conv.x.shape[1] / conv.groups,
              conv.window.kernel_rows(), conv.window.columns.kernel, form),
      gemm_(target.bf16()),
      x_(conv.x, conv.x.type),
      staging_(target, conv, form, task_scratch),
      per_sample_(per_sample),
      input_(prologue ? prepared_image(x_, form) : x_),
      reads_in_place_(conv.is_pointwise() && input_.type == StorageType::bfloat16 && input_.evenly_spaced() &&
                      panels_.channels % bf16_tile::depth == 0) {
  require(packed.has_value() == (conv.window.taps() > 0), "a convolution has weights exactly if it has taps");
  require(!(prologue || per_sample) || (conv.is_pointwise() && conv.groups == 1), "this needs a plain 1x1 convolution");
  reads(conv.x);
  if (packed) {
    require(packed->size() >= panels_.size(), "the packed weights are too few");
    weights_ = checked_vector(*packed, packed->size(), StorageType::bfloat16);
    reads(*packed);
  }
  if (prologue) {
    const auto& [program, operands] = *prologue;
    declare_program(program, operands, conv.x, *this);
    prologue_.emplace(target, program, conv.x, target.residence(conv.x), operands, *this);
  }
  plan_tasks(target, conv.window.planes.kernel);

  chunk_stride_ = chunk_stride_for(band_size_ + staging_.halo());
  part_size_ = staging_.subimages() * panels_.chunks() * chunk_stride_;
  for (Index chunk = 0; chunk < panels_.chunks(); ++chunk) {
    for (const auto& [subimage, shift] : staging_.taps())
      staged_offsets_.push_back((subimage * panels_.chunks() + chunk) * chunk_stride_ + shift * bf16_tile::depth);
    if (reads_in_place_) in_place_offsets_.push_back(chunk * bf16_tile::depth);
  }
  for (Index panel = 0; panel < panels_together_; ++panel) panel_offsets_.push_back(panels_.offset(0, panel));
  band_ = task_scratch.reserve<Band>(1);
  staged_ = task_scratch.reserve<Bf16>(form.parts() * part_size_);
  prepared_ = task_scratch.reserve<char>(prologue_ ? band_size_ * input_.pixel_stride * size_of(input_.type) : 0);
  partial_sums_ = task_scratch.reserve<float>(slabs_ > 1 ? band_size_ * bf16_tile::width : 0);
  outputs_ = task_scratch.reserve<T*>(band_size_);
  addends_ = task_scratch.reserve<const T*>(band_size_);
}

// Threads share out the positions of a large image, and the panels of a small one. Sharing out panels divides the
// weights that each thread fetches, but all of them then stage the input, much of it from another core's cache.
template <class T>
void Bf16Conv<T>::plan_tasks(const Target& target, Index planes) {
  constexpr Index together_bytes = 128 << 10, short_band = 512, shortest_band = 3 * block, tasks_to_share = 4;
  constexpr double post_op_cycles = 300, bytes_per_cycle = 5;
  const Index tiles = divide_up(positions_of(0).size(), bf16_tile::rows), blocks = divide_up(tiles, 2);
  const Index computed_rows = round_up(positions_of(0).size(), std::min<Index>(gemm_.mr, bf16_tile::rows));
  const Index count = panels_.count();
  const Index panel_bytes = std::max<Index>(panels_.panel_size() * sizeof(Bf16), 1);
  const Index position_bytes =
      std::max<Index>(staging_.subimages() * panels_.chunks(), 1) * panels_.form.parts() * cache_line;
  const double products = (2.0 * panels_.form.parts() - 1) * panels_.steps() * block * bf16_tile::b_size;
  const double block_cycles = products / gemm_.macs_per_cycle + post_op_cycles;
  const Index tasks = target.tasks_for(block_cycles * blocks * count * panels_.groups, blocks * count * panels_.groups);
  const Index threads = divide_up(std::min<Index>(tasks, target.threads), panels_.groups);

  const auto cycles = [&](Index slices) {
    const Index own_rows = std::min(divide_up(tiles, threads / slices) * bf16_tile::rows, computed_rows);
    const double own_blocks = static_cast<double>(own_rows) / block, own_panels = divide_up(count, slices);
    const double moved = slices > 1 ? position_bytes + own_panels * bf16_tile::width * sizeof(T) : 0;
    return std::max(own_blocks * block_cycles, panel_bytes / bytes_per_cycle) * own_panels +
           own_blocks * block * moved / bytes_per_cycle;
  };
  for (Index slices = 2; slices <= std::min(threads, count); ++slices) {
    if (cycles(slices) < cycles(slices_)) slices_ = slices;
  }

  // Each band reads all the weights of its slice, so it is long unless those stay in cache. It also stages its halo
  // again, for each plane of the kernel. A thread with few turns gets more bands, or else shorter turns, to steal from.
  const Index own_panels = divide_up(count, slices_), sharers = threads / slices_;
  const Index each = std::clamp<Index>(tasks / target.threads, 1, tasks_to_share);
  const Index together = std::clamp<Index>(together_bytes / panel_bytes, 1, count);
  const bool are_cached = own_panels * panel_bytes <= target.cache_bytes / 2;
  Index longest = target.cache_bytes / (are_cached ? 4 : 2) / position_bytes;
  if (are_cached) {
    const Index bands = divide_up(sharers * divide_up(each, divide_up(own_panels, together)), panels_.groups);
    const Index length = std::clamp(divide_up(blocks, bands) * block, shortest_band, short_band);
    longest = std::min(longest, std::max(length, 4 * planes * staging_.halo()));
  }
  const Index wanted = round_up(divide_up(blocks, divide_up(std::max<Index>(longest, 1), block)), sharers);
  // Half a block is slower for its size, so bands end in one only where that shortens a thread's whole share.
  unit_ = divide_up(tiles, wanted) % 2 && (wanted == sharers || wanted > blocks) ? bf16_tile::rows : block;
  const Index units = divide_up(positions_of(0).size(), unit_);
  bands_ = std::min(wanted, units);
  band_size_ = divide_up(units, bands_) * unit_;
  if (band_size_ > block && panel_bytes > target.cache_bytes / 4)
    slabs_ = std::clamp<Index>(divide_up(panel_bytes, target.cache_bytes / 16), 1, panels_.steps());
  const Index own_bands = divide_up(panels_.groups * slices_ * bands_, target.threads);
  panels_together_ = slabs_ > 1 ? 1 : std::min(together, divide_up(own_panels, divide_up(each, own_bands)));
  turns_ = divide_up(own_panels, panels_together_);
  tasks_per_thread_ = divide_up(this->tasks(), target.threads);
  longest_prefetch_ = target.cache_bytes / 4 / Index{sizeof(Bf16)};

  // A thief has to stage the band too, unless it is its own. What the victim has left tells how slow that is.
  const bool is_staged = panels_.groups * bands_ == 1 || (reads_in_place_ && !prologue_);
  const double staging = is_staged ? 0 : block * position_bytes / bytes_per_cycle / (panels_together_ * block_cycles);
  fewest_stolen_ = 1 + static_cast<Index>(staging * tasks_per_thread_ / (staging + tasks_per_thread_));
}

template <class T>
auto Bf16Conv<T>::task_at(Index index) const -> Task {
  const Index band = index / turns_, slice = band / bands_;
  return {slice / slices_, band % bands_, index % turns_, Range{0, panels_.count()}.part(slice % slices_, slices_)};
}

template <class T>
Range Bf16Conv<T>::positions_of(Index set) const {
  const Image& y = output_.image;
  const Range pixels{0, y.pixels()};
  return staging_.positions_of(per_sample_ ? pixels.part(set, y.batch) : pixels);
}

template <class T>
Range Bf16Conv<T>::positions_of(const Task& task) const {
  const Range all = positions_of(task.set), units = Range{0, divide_up(all.size(), unit_)}.part(task.band, bands_);
  return {all.begin + units.begin * unit_, std::min(all.end, all.begin + units.end * unit_)};
}

template <class T>
void Bf16Conv<T>::run(const Context& context) const {
  context.team.for_each_in_runs(
      tasks(), fewest_stolen_, [&](Index index, std::optional<Index> previous, char* scratch) {
        const Task task = task_at(index), last = task_at(previous.value_or(index));
        Band* band = band_.in(scratch);
        if (!previous || task.set != last.set || task.band != last.band)
          band = new (band) Band(stage(context, task.set, positions_of(task), scratch));
        const bool is_last = (index + 1) % tasks_per_thread_ == 0 && context.next;
        const double place = (index + 1 - 0.5 * tasks_per_thread_) / tasks();
        const Bytes afterwards = is_last ? context.next->opening(context, place) : Bytes{};
        take_turn(context, Bf16GemmScope(gemm_), *band, task.panels, task.turn, afterwards, scratch);
      });
}

template <class T>
Bytes Bf16Conv<T>::opening(const Context& context, double place) const {
  const Task task = task_at(static_cast<Index>(place * tasks()));
  const Range first = task.panels.block(0, panels_together_);
  const Index size = std::min(first.size() * panels_.panel_size(), longest_prefetch_);
  return bytes_of(context.data<Bf16>(*weights_) + panels_.offset(task.set, first.begin), size);
}

template <class T>
void Bf16Conv<T>::compute_rows(const Context& context, Range rows, char* scratch) const {
  if (rows.size() <= 0) return;
  const Range positions = staging_.positions_of({rows.begin * output_.image.width, rows.end * output_.image.width});
  const Bf16GemmScope gemm(gemm_);
  for (Index group = 0; group < panels_.groups; ++group) {
    for (Index number = 0; number < divide_up(positions.size(), band_size_); ++number) {
      const Band band = stage(context, group, positions.block(number, band_size_), scratch);
      for (Index turn = 0; turn < divide_up(panels_.count(), panels_together_); ++turn)
        take_turn(context, gemm, band, {0, panels_.count()}, turn, {}, scratch);
    }
  }
}

// With a prologue, it is an image of which only these pixels exist, in the scratch.
template <class T>
Source Bf16Conv<T>::read_input(const Context& context, Range pixels, char* scratch) const {
  if (!prologue_) return {x_, context.data<char>(x_.address)};
  const Index origin = pixels.begin * input_.pixel_stride;
  prologue_->run(context, pixels, {0, x_.channels}, input_, prepared_.in(scratch), origin, scratch);
  return {input_, reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(prepared_.in(scratch)) -
                                                origin * size_of(input_.type))};
}

// One block of rows reads each weight once, so its prefetches need only run a little ahead.
template <class T>
Bytes Bf16Conv<T>::upcoming_weights(const Bf16* weights, Range own, Range next, Index rows) const {
  constexpr Index lead = 16384;  // eight pages
  const Index size = own.size() * panels_.panel_size(),
              next_size = std::max<Index>(next.size(), 0) * panels_.panel_size();
  const Range ahead = rows <= block && !panels_.form.is_split
                          ? Range{lead, size + std::min(lead, next_size)}
                          : Range{size, size + std::min(next_size, longest_prefetch_)};
  return ahead.size() > 0 ? bytes_of(weights + ahead.begin, ahead.size()) : Bytes{};
}

// All rows go through one slab of the panel's steps while the next is fetched. The sums keep their order.
template <class T>
void Bf16Conv<T>::run_slabs(const Bf16GemmScope& gemm, const Bf16GemmArgs<T>& whole, bool has_next,
                            char* scratch) const {
  for (Index slab = 0; slab < slabs_; ++slab) {
    const bool is_last = slab + 1 == slabs_;
    const Range own = Range{0, whole.steps}.part(slab, slabs_),
                next = Range{0, whole.steps}.part((slab + 1) % slabs_, slabs_);
    Bf16GemmArgs<T> args = whole;
    args.b += own.begin * bf16_tile::b_size, args.step_offsets += own.begin, args.steps = own.size();
    args.short_steps = std::clamp<Index>(whole.short_steps - (whole.steps - own.end), 0, own.size());
    if (slab > 0) args.earlier_sums = partial_sums_.in(scratch);
    if (!is_last)
      args.partial_sums = partial_sums_.in(scratch), args.outputs = Residence::own_cache, args.out_stride = 0;
    if (!is_last || has_next) {
      const Bf16* const ahead = whole.b + is_last * panels_.panel_size() + next.begin * bf16_tile::b_size;
      args.upcoming[0] = bytes_of(ahead, next.size() * bf16_tile::b_size);
      args.upcoming[1] = whole.b_low ? bytes_of(ahead + whole.b_low, next.size() * bf16_tile::b_size) : Bytes{};
    }
    gemm.run(args);
  }
}

template <class T>
auto Bf16Conv<T>::stage(const Context& context, Index set, Range positions, char* scratch) const -> Band {
  const Range pixels = staging_.pixels_of(positions);
  if (pixels.size() == 0) return {set, positions, pixels, {x_, nullptr}, true, {}};
  const Range channels = Range{0, x_.channels}.block(per_sample_ ? 0 : set, panels_.channels);
  const Source x = read_input(context, pixels, scratch);

  Bf16GemmArgs<T> args{};
  bool is_finite = true;
  const Index readable = prologue_ ? positions.begin + band_size_ : x_.address.in_band() ? positions.end : x_.pixels();
  if (reads_in_place_ && positions.begin + round_up(positions.size(), bf16_tile::rows) <= readable) {
    args.a = x.at<Bf16>(x_.pixel(pixels.begin), channels.begin);
    args.a_stride = input_.pixel_stride;
    args.step_offsets = in_place_offsets_.data();
  } else {
    const Stage to{staged_.in(scratch), chunk_stride_, panels_.form.is_split ? part_size_ : 0};
    is_finite = staging_.stage(x, {positions.begin, positions.end + staging_.halo()}, channels, to, scratch);
    args.a = to.data;
    args.a_stride = bf16_tile::depth;
    args.step_offsets = staged_offsets_.data();
    args.a_low = to.low;
  }

  T** outputs = outputs_.in(scratch);
  const T** addends = addends_.in(scratch);
  if (staging_.has_gaps()) std::fill_n(outputs, positions.size(), nullptr);
  staging_.for_each_run(positions, [&](const Pixel& first, Index place, Index count) {
    output_.locate(context, first, count, outputs + place, addends + place);
  });
  args.out = outputs;
  args.outputs = output_.residence;
  args.post_ops = output_.post_ops(context, addends);
  args.rows = positions.size();
  args.steps = panels_.steps();
  args.short_depth = panels_.tap_depth() % bf16_tile::depth;
  args.short_steps = args.short_depth ? panels_.taps() : 0;
  args.panel_offsets = panel_offsets_.data();
  args.b_low = panels_.low();
  return {set, positions, pixels, x, is_finite, args};
}

template <class T>
void Bf16Conv<T>::take_turn(const Context& context, const Bf16GemmScope& gemm, const Band& band, Range panels,
                            Index turn, Bytes afterwards, char* scratch) const {
  const Range own = panels.block(turn, panels_together_), next = panels.block(turn + 1, panels_together_);
  if (band.pixels.size() == 0 || own.size() <= 0) return;
  const Range filters = panels_.columns(own);
  Bf16GemmArgs<T> args = band.args;
  args.b = weights_ ? context.data<Bf16>(*weights_) + panels_.offset(band.set, own.begin) : nullptr;
  args.column = (per_sample_ ? 0 : band.set) * panels_.filters + filters.begin;
  args.columns = filters.size();
  args.upcoming[0] = upcoming_weights(args.b, own, next, args.rows);
  if (own.end == panels.end) {
    const Range following{band.positions.end, band.positions.end + args.rows};
    args.upcoming[1] = afterwards.size
                           ? afterwards
                           : staging_.footprint({x_, context.data<char>(x_.address)}, following, panels_.channels);
  }
  const auto stride_if_filled = [&](const Image& image) {
    const bool is_filled = image.evenly_spaced() && 2 * filters.size() > image.pixel_stride;
    return is_filled && output_.residence >= Residence::shared_cache ? image.pixel_stride : 0;
  };
  args.out_stride = stride_if_filled(output_.image);
  args.addend_stride = output_.residual() ? stride_if_filled(*output_.residual()) : 0;
  slabs_ > 1 ? run_slabs(gemm, args, next.size() > 0, scratch) : gemm.run(args);
  output_.interpret(context, band.pixels, {args.column, args.column + args.columns}, scratch);
  correct(context, band.x, band.pixels, own, band.is_finite, scratch);
}

template class Bf16Conv<float>;
template class Bf16Conv<Bf16>;

StepPtr bf16_conv(const Target& target, const ConvDescriptor& conv, const std::optional<View>& packed,
                  const Epilogue& epilogue, const std::optional<avx::Prologue>& prologue, bool is_joined,
                  bool per_sample) {
  return typed_step<Bf16Conv>(conv.y.type, target, conv, packed, epilogue, prologue, Bf16Form{false, is_joined},
                              per_sample);
}

}  // namespace anyconv::amx
