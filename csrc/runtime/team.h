// The threads of one run, and their parallel for, with work stealing.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/scratch.h"

namespace anyconv {

class Seat;
class ThreadPool;

// The calling thread, plus the workers that the pool lends it. Their number changes from step to step, as other runs
// begin and end, and is below `threads`.
class Team {
 public:
  // `task` must outlive it. The pool is the process's, unless one is given.
  Team(int threads, const ScratchLayout& task, const ScratchLayout& shared);
  Team(int threads, const ScratchLayout& task, const ScratchLayout& shared, ThreadPool& pool);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  // Calls task(index, scratch) for each index below `count`, and returns when all are done. Tasks must not throw.
  //
  // Each member starts on its own consecutive share, so that from step to step a core finds its part of an image in its
  // cache. It then steals the back half of what others have left. A caller that has no workers looks for some again
  // after each task.
  template <class Task>
  void for_each(Index count, const Task& task) {
    for_each_in_runs(count, 1, [&](Index index, std::optional<Index>, char* scratch) { task(index, scratch); });
  }

  // For tasks that reuse what their neighbours left in the scratch. Calls task(index, previous, scratch), where
  // `previous` is the same member's last index. A member joins another's share only if that has `fewest` tasks left.
  template <class Task>
  void for_each_in_runs(Index count, Index fewest, const Task& task) {
    Index index = 0;
    for (std::optional<Index> previous; index < count && !finds_help(count - index); previous = index++)
      task(index, previous, task_scratch_);
    if (index >= count) return;
    closure_ = &task;
    call_ = [](const void* closure, Index index, std::optional<Index> previous, char* scratch) {
      (*static_cast<const Task*>(closure))(index, previous, scratch);
    };
    distribute({index, count}, fewest);
  }

  // The same, but each member goes through its share from the end. That is where the step before left off, so a pass
  // over its output finds as much of it in cache as can be.
  template <class Task>
  void for_each_backwards(Index count, const Task& task) {
    is_backwards_ = true;
    for_each(count, task);
    is_backwards_ = false;
  }

  // Lays out the scratch memory anew, for the steps that follow.
  void reserve(const ScratchLayout& task, const ScratchLayout& shared);
  char* shared_scratch() const { return shared_scratch_; }

  // The members at present, with the caller.
  Index size() const;

 private:
  friend class Worker;

  // The tasks that a member has yet to start. Both ends lie in one word, so that a task is taken only once.
  class alignas(cache_line) Share {
   public:
    void assign(Range tasks) { ends_.store(packed(tasks), std::memory_order_relaxed); }
    std::optional<Index> take_first();
    std::optional<Range> take_back_half(Index fewest);

   private:
    static std::uint64_t packed(Range tasks) { return std::uint64_t(tasks.end) << 32 | tasks.begin; }
    static Range unpacked(std::uint64_t ends) { return {Index(ends & UINT32_MAX), Index(ends >> 32)}; }

    std::atomic<std::uint64_t> ends_;
  };

  bool steals_work() const;
  bool finds_help(Index tasks);
  void equip_workers();
  void distribute(Range tasks, Index fewest);
  void work(Index member, char* scratch);
  void run_share(Index member, std::optional<Index>& previous, char* scratch);

  const int threads_;
  const ScratchLayout* task_layout_;
  char* task_scratch_;
  char* shared_scratch_;
  ThreadPool& pool_;
  Seat& seat_;
  Index demand_ = 1;
  std::vector<Share> shares_;

  Range tasks_{0, 0};
  Index members_ = 0, fewest_ = 1;
  bool is_backwards_ = false;
  const void* closure_ = nullptr;
  void (*call_)(const void*, Index, std::optional<Index>, char*) = nullptr;
};

}  // namespace anyconv
