#include "runtime/team.h"

#include <algorithm>
#include <utility>

#include "runtime/thread_pool.h"

namespace anyconv {
namespace {

thread_local Scratch callers_task_scratch, callers_shared_scratch;

}  // namespace

Team::Team(int threads, const ScratchLayout& task, const ScratchLayout& shared)
    : Team(threads, task, shared, ThreadPool::shared()) {}

Team::Team(int threads, const ScratchLayout& task, const ScratchLayout& shared, ThreadPool& pool)
    : threads_(threads),
      task_layout_(&task),
      task_scratch_(callers_task_scratch.reserve(task)),
      shared_scratch_(callers_shared_scratch.reserve(shared)),
      pool_(pool),
      seat_(pool.enter(threads)) {}

Team::~Team() { pool_.leave(seat_, demand_); }

void Team::reserve(const ScratchLayout& task, const ScratchLayout& shared) {
  task_layout_ = &task;
  task_scratch_ = callers_task_scratch.reserve(task);
  shared_scratch_ = callers_shared_scratch.reserve(shared);
  equip_workers();
}

Index Team::size() const { return seat_.workers().size() + 1; }

// Whether members take tasks from one another's shares. With small tasks the caller takes them all, and ThreadSanitizer
// would see no race among them. So there, with an odd number of `threads`, each member keeps to its own.
bool Team::steals_work() const { return !checks_races || threads_ % 2 == 0; }

// The first step with several tasks raises the demand, and so equips the workers that came with the seat too.
bool Team::finds_help(Index tasks) {
  const Index demand = std::clamp<Index>(tasks, demand_, threads_);
  if (demand > demand_ || pool_.is_unsettled(seat_)) {
    demand_ = demand;
    pool_.settle(seat_, demand);
    equip_workers();
  }
  return tasks > 1 && size() > 1;
}

void Team::equip_workers() {
  for (Worker* worker : seat_.workers()) worker->scratch.reserve(*task_layout_);
}

std::optional<Index> Team::Share::take_first() {
  for (std::uint64_t ends = ends_.load(std::memory_order_relaxed);;) {
    const Range left = unpacked(ends);
    if (left.size() == 0) return {};
    if (ends_.compare_exchange_weak(ends, packed({left.begin + 1, left.end}), std::memory_order_relaxed))
      return left.begin;
  }
}

std::optional<Range> Team::Share::take_back_half(Index fewest) {
  for (std::uint64_t ends = ends_.load(std::memory_order_relaxed);;) {
    const Range left = unpacked(ends);
    if (left.size() < fewest) return {};
    const Index middle = left.begin + left.size() / 2;
    if (ends_.compare_exchange_weak(ends, packed({left.begin, middle}), std::memory_order_relaxed))
      return Range{middle, left.end};
  }
}

// Backwards, the shares hold the mirror images of their tasks.
void Team::distribute(Range tasks, Index fewest) {
  const std::vector<Worker*>& workers = seat_.workers();
  tasks_ = tasks, fewest_ = fewest, members_ = std::min(tasks.size(), size());
  if (static_cast<Index>(shares_.size()) < members_) shares_ = std::vector<Share>(size());
  for (Index member = 0; member < members_; ++member) {
    const Range share = tasks.part(member, members_);
    const Index mirror = tasks.begin + tasks.end;
    shares_[member].assign(is_backwards_ ? Range{mirror - share.end, mirror - share.begin} : share);
  }
  for (Index member = 1; member < members_; ++member) workers[member - 1]->post(this, member);
  work(0, task_scratch_);
  for (Index member = 1; member < members_; ++member) {
    std::optional<Index> previous;
    if (!workers[member - 1]->collect(steals_work())) run_share(member, previous, task_scratch_);
  }
}

void Team::work(Index member, char* scratch) {
  std::optional<Index> previous;
  run_share(member, previous, scratch);
  for (Index turn = 1; turn < members_ && steals_work(); ++turn) {
    Share& victim = shares_[(member + turn) % members_];
    for (Index fewest = fewest_; const std::optional<Range> stolen = victim.take_back_half(fewest); fewest = 1) {
      shares_[member].assign(*stolen);
      run_share(member, previous, scratch);
    }
  }
}

void Team::run_share(Index member, std::optional<Index>& previous, char* scratch) {
  while (const std::optional<Index> taken = shares_[member].take_first()) {
    const Index index = is_backwards_ ? tasks_.begin + tasks_.end - 1 - *taken : *taken;
    call_(closure_, index, std::exchange(previous, index), scratch);
  }
}

}  // namespace anyconv
