#include "runtime/segment.h"

#include <chrono>
#include <map>
#include <string>

#include "runtime/cpu.h"

namespace anyconv {

void Segment::Need::check(const void* data, Index size, bool is_writable) const {
  const auto fail = [&](const std::string& fault) {
    throw std::invalid_argument("the buffer in slot " + std::to_string(slot) + " " + fault);
  };
  if (size < bytes) fail("has " + std::to_string(size) + " bytes, but the steps need " + std::to_string(bytes));
  if (reinterpret_cast<std::uintptr_t>(data) & (alignment - 1)) fail("is not aligned to its elements");
  if (writable && !is_writable) fail("is read-only, but a step writes it");
}

Segment::Segment(std::vector<StepPtr> steps, int threads) : steps_(std::move(steps)), threads_(threads) {
  require(threads > 0, "a segment needs a thread");
  std::map<std::pair<bool, Index>, Need> needs;
  for (const StepPtr& step : steps_) {
    require(step != nullptr, "a segment's steps cannot be null");
    if (step->task_scratch.bytes() > task_scratch_.bytes()) task_scratch_ = step->task_scratch;
    if (step->shared_scratch.bytes() > shared_scratch_.bytes()) shared_scratch_ = step->shared_scratch;
    for (const Access& access : step->accesses()) {
      Need& need = needs[{access.start.resident, access.start.slot}];
      need = {access.start.slot, std::max(need.bytes, access.end), std::max(need.alignment, access.alignment),
              need.writable || access.writes};
    }
  }
  for (const auto& [key, need] : needs) (key.first ? resident_needs_ : transient_needs_).push_back(need);
  next_.resize(steps_.size());
  for (std::size_t i = steps_.size(); i-- > 1;) next_[i - 1] = steps_[i]->has_opening() ? steps_[i].get() : next_[i];
}

void Segment::run_step(std::size_t index, Context& context) const {
  const Step& step = *steps_[index];
  context.next = next_[index];
  if (checks_addresses) context.team.reserve(step.task_scratch, step.shared_scratch);  // with this step's guards
  step.run(context);
}

void Segment::run(char* const* resident, char* const* transient, double* seconds) const {
  using Clock = std::chrono::steady_clock;
  const FlushDenormals flush;
  Team team(threads_, task_scratch_, shared_scratch_);
  Context context{resident, transient, team};
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    const Clock::time_point start = seconds ? Clock::now() : Clock::time_point{};
    run_step(i, context);
    if (seconds) *seconds++ = std::chrono::duration<double>(Clock::now() - start).count();
  }
}

void Segment::repeat(char* const* resident, std::vector<char*> transient, const std::vector<Index>& strides,
                     Index count) const {
  const FlushDenormals flush;
  Team team(threads_, task_scratch_, shared_scratch_);
  Context context{resident, transient.data(), team};
  for (Index done = 0; done < count; ++done) {
    for (const Need& need : transient_needs_) transient[need.slot] += done ? strides[need.slot] : 0;
    for (std::size_t i = 0; i < steps_.size(); ++i) run_step(i, context);
  }
}

}  // namespace anyconv
