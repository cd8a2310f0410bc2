// A task takes consecutive rows of the second step's output, a band at a time. Rows of the middle image that two bands
// share are moved to the top of the buffer; only those that two tasks share are computed twice.
#include "runtime/chain.h"

#include <cstring>

namespace anyconv {
namespace {

class Chain final : public Step {
 public:
  Chain(const Target& target, std::shared_ptr<RowStep> first, std::shared_ptr<RowStep> second)
      : first_(std::move(first)),
        second_(std::move(second)),
        middle_(first_->geometry.y),
        y_(second_->geometry.y),
        axis_(second_->geometry.window.rows),
        row_size_(middle_.width * middle_.channels) {
    for (const View* view : {&first_->geometry.y, &second_->geometry.x}) {
      const Image image = channels_last(*view);
      require(view->shape == first_->geometry.y.shape && image.address.slot == band_slot && image.address.offset == 0 &&
                  image.evenly_spaced() && (image.pixels() == 1 || image.pixel_stride == image.channels),
              "chained steps must meet in one dense image in the band");
    }
    for (const RowStep* step : {first_.get(), second_.get()}) {
      const auto in_band = [](const Access& access) { return access.start.slot == band_slot; };
      require(std::count_if(step->accesses().begin(), step->accesses().end(), in_band) == 1,
              "only the image between chained steps is in the band");
      std::remove_copy_if(step->accesses().begin(), step->accesses().end(), std::back_inserter(accesses_), in_band);
    }

    const Index overlap = std::max<Index>(axis_.span(1) - axis_.stride, 0), rows = y_.batch * y_.height;
    const Index fitting = target.cache_bytes / 2 / Index{sizeof(float)} / row_size_;
    band_rows_ = std::min(y_.height, std::max<Index>(std::max(fitting - overlap, 2 * overlap) / axis_.stride, 1));
    constexpr Index fresh_per_repeated = 16;
    const Index affordable = rows * axis_.stride / std::max<Index>(overlap * fresh_per_repeated, 1) / target.threads;
    tasks_ = target.threads == 1 ? 1 : std::min(rows, target.threads * std::clamp<Index>(affordable, 1, 8));

    task_scratch.reserve<char>(std::max(first_->task_scratch.bytes(), second_->task_scratch.bytes()));
    band_ = task_scratch.reserve<float>(std::min(axis_.span(band_rows_), middle_.height) * row_size_);
  }

  void run(const Context& context) const override {
    context.team.for_each(tasks_, [&](Index task, char* scratch) {
      const Range rows = Range{0, y_.batch * y_.height}.part(task, tasks_);
      Range held{0, 0};
      for (Index row = rows.begin; row < rows.end;) {
        const Range band{row, row + std::min({band_rows_, y_.height - row % y_.height, rows.end - row})};
        held = compute_band(context, band, held, scratch);
        row = band.end;
      }
    });
  }

 private:
  // `held` are the rows of the middle image that the buffer holds. Returns those that it holds afterwards.
  Range compute_band(Context context, Range band, Range held, char* scratch) const {
    const Index top = axis_.source(band.begin % y_.height, 0), origin = band.begin / y_.height * middle_.height;
    const auto inside = [&](Index row) { return origin + std::clamp<Index>(row, 0, middle_.height); };
    const Range needed{inside(top), inside(top + axis_.span(band.size()))};
    const Index kept = std::clamp<Index>(held.end - needed.begin, 0, needed.size());
    float* buffer = band_.in(scratch);
    if (kept > 0)
      std::memmove(buffer, buffer + (needed.begin - held.begin) * row_size_, kept * row_size_ * sizeof(float));

    // Where the whole image would start. The steps touch only the rows that lie in the buffer.
    context.band =
        reinterpret_cast<char*>(reinterpret_cast<std::uintptr_t>(buffer) - needed.begin * row_size_ * sizeof(float));
    first_->compute_rows(context, {needed.begin + kept, needed.end}, scratch);
    second_->compute_rows(context, band, scratch);
    return needed;
  }

  std::shared_ptr<RowStep> first_, second_;
  Image middle_, y_;
  Axis axis_;
  Index row_size_, band_rows_, tasks_;
  Region<float> band_;
};

}  // namespace

StepPtr chain(const Target& target, const StepPtr& first, const StepPtr& second) {
  auto producer = std::dynamic_pointer_cast<RowStep>(first), consumer = std::dynamic_pointer_cast<RowStep>(second);
  require(producer && consumer, "only steps that work row by row can be chained");
  return std::make_shared<Chain>(target, std::move(producer), std::move(consumer));
}

}  // namespace anyconv
