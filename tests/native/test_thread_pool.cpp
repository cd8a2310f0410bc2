// The pool's policy, on pools of any number of cores. Most tests interleave several runs on one thread, step by step,
// so nothing depends on timing.
#include <functional>
#include <optional>

#include "rig.h"
#include "runtime/thread_pool.h"

namespace anyconv::test {
namespace {

using namespace std::chrono_literals;
using ThreadIds = std::vector<std::thread::id>;

const ScratchLayout no_scratch;

struct Run : Team {
  Run(ThreadPool& pool, int threads) : Team(threads, no_scratch, no_scratch, pool) {}

  // Returns the members that it had.
  Index step(Index tasks = 64) {
    for_each(tasks, [](Index, char*) {});
    return size();
  }
};

// Holds each thread that arrives until `count` have, which shows that so many work at once.
class Meeting {
 public:
  explicit Meeting(Index count) : missing_(count) {}

  void arrive() {
    std::unique_lock lock(mutex_);
    if (--missing_ == 0) all_here_.notify_all();
    if (!all_here_.wait_for(lock, 20s, [this] { return missing_ <= 0; })) has_failed_ = true;
  }
  void check() const { require(missing_ <= 0 && !has_failed_, "too few threads worked at once"); }

 private:
  std::mutex mutex_;
  std::condition_variable all_here_;
  Index missing_;
  bool has_failed_ = false;
};

// The thread of each of `count` tasks that all run at once.
ThreadIds threads_of(Team& team, Index count) {
  ThreadIds ids(count);
  Meeting meeting(count);
  team.for_each(count, [&](Index task, char*) {
    ids[task] = std::this_thread::get_id();
    meeting.arrive();
  });
  meeting.check();
  return ids;
}

// Three steps: one in which a run asks, one in which the others give way, and one in which it takes.
std::vector<Index> settled_sizes(std::deque<Run>& runs) {
  std::vector<Index> sizes;
  for (int round = 0; round < 3; ++round) {
    sizes.clear();
    for (Run& run : runs) sizes.push_back(run.step());
  }
  return sizes;
}

template <class Body>
void on_threads(Index count, Body body) {
  std::vector<std::thread> threads;
  for (Index index = 0; index < count; ++index) threads.emplace_back(body, index);
  for (std::thread& thread : threads) thread.join();
}

void cores_are_divided_evenly(Rig&) {
  const std::pair<std::vector<int>, std::vector<Index>> cases[] = {
      {{16}, {16}},
      {{4}, {4}},
      {{16, 16, 16, 16}, {4, 4, 4, 4}},
      {{4, 4, 4, 4}, {4, 4, 4, 4}},
      {{16, 16, 16}, {6, 5, 5}},
      {{1, 16, 3, 16}, {1, 6, 3, 6}},
      {{20}, {20}},
      {{20, 20}, {10, 10}},
      {std::vector<int>(16, 16), std::vector<Index>(16, 1)},
      {std::vector<int>(40, 16), std::vector<Index>(40, 1)},
  };
  ThreadPool pool(16, 0s);
  for (const auto& [threads, sizes] : cases) {
    std::deque<Run> runs;
    for (int each : threads) runs.emplace_back(pool, each).step();
    require(settled_sizes(runs) == sizes, "the teams have the wrong sizes");
  }
}

void concurrent_callers_fill_the_cores(Rig&) {
  for (int threads : {4, 16}) {
    ThreadPool pool(16, 0s);
    Meeting entered(4), working(16);
    on_threads(4, [&](Index) {
      Run run(pool, threads);
      entered.arrive();
      run.for_each(4, [&](Index, char*) { working.arrive(); });
    });
    working.check();
  }
}

void workers_move_between_steps(Rig&) {
  ThreadPool pool(16, 0s);
  Run first(pool, 16);
  require(first.step() == 16, "a lone run lacks workers");
  {
    Run second(pool, 16);
    require(second.step() == 1, "a run got workers while all cores were busy");
    require(first.step(1) == 8 && second.step() == 8, "a run did not give up half at its next step");
  }
  require(first.step() == 16, "a run did not take the workers that were left");
}

void a_caller_without_workers_gets_them_within_a_step(Rig&) {
  ThreadPool pool(4, 0s);
  std::optional<Run> first(std::in_place, pool, 4);
  first->step();
  Run second(pool, 4);
  Meeting rest(4);
  second.for_each(5, [&](Index task, char*) { task == 0 ? first.reset() : rest.arrive(); });
  rest.check();
}

void a_run_takes_no_more_than_it_has_tasks_for(Rig&) {
  ThreadPool pool(16, 1h);
  Run large(pool, 16);
  large.step();
  Run(pool, 16).step();
  Run(pool, 16).step(3);  // the seat's next run starts with this demand
  Run small(pool, 16);
  require(large.step() == 13 && small.step(3) == 3, "a small run holds cores that it cannot use");
}

void each_share_keeps_its_thread(Rig&) {
  for (const auto grace : {0h, 1h}) {
    ThreadPool pool(6, grace);
    ThreadIds first;
    for (int round = 0; round < 3; ++round) {
      Run(pool, 2).step();
      Run run(pool, 6);
      if (round == 0) first = threads_of(run, 6);
      require(threads_of(run, 6) == first, "a share moved to another thread");
    }
  }
}

void a_gap_between_two_calls_moves_no_worker(Rig&) {
  ThreadPool pool(8, 1h);
  std::deque<Run> runs;
  for (int index = 0; index < 2; ++index) runs.emplace_back(pool, 8);
  settled_sizes(runs);
  const ThreadIds before = threads_of(runs[1], 4);
  runs.pop_back();
  require(runs[0].step() == 4, "a run took the cores of a caller that is about to return");
  require(threads_of(runs.emplace_back(pool, 8), 4) == before, "a returning caller got other workers");
}

void a_vacant_seat_expires(Rig&) {
  ThreadPool pool(8, 1ms);
  std::deque<Run> runs;
  for (int index = 0; index < 2; ++index) runs.emplace_back(pool, 8);
  settled_sizes(runs);
  runs.pop_back();
  std::this_thread::sleep_for(2ms);
  require(runs[0].step() == 8, "cores stayed idle after their caller had gone");
}

void the_odd_core_goes_round(Rig&) {
  ThreadPool pool(4, 1h);
  std::deque<Run> runs;
  for (int index = 0; index < 3; ++index) runs.emplace_back(pool, 4);
  for (int round = 0; round < 4; ++round) {
    require(settled_sizes(runs) == std::vector<Index>{2, 1, 1}, "the oldest run lacks the odd core");
    runs.pop_front();
    runs.emplace_back(pool, 4);
  }
}

void workers_without_a_core_do_not_spin(Rig&) {
  ThreadPool pool(4, 0s);
  Seat& first = pool.enter(4);
  pool.settle(first, 4);
  const std::vector<Worker*> workers = first.workers();
  const auto parked = [&] { return std::count_if(workers.begin(), workers.end(), std::mem_fn(&Worker::is_parked)); };
  pool.leave(first, 4);
  for (Index callers = 0; callers <= 4; ++callers) {
    require(parked() == std::max<Index>(callers - 1, 0), "the callers and the spinning workers do not match the cores");
    pool.enter(1);
  }
}

// The tasks that the caller runs, of 16, while the worker stalls in its first until the caller has reached `last`.
std::vector<Index> beside_a_stalled_worker(Index fewest, Index last) {
  ThreadPool pool(2, 0s);
  Run run(pool, 2);
  Meeting started(2), released(2);
  const std::thread::id caller = std::this_thread::get_id();
  std::vector<Index> order;
  bool knows_previous = true;
  run.for_each_in_runs(16, fewest, [&](Index task, std::optional<Index> previous, char*) {
    if (task % 8 == 0) started.arrive();
    if (task == 8 || task == last) released.arrive();
    if (task == 8) std::this_thread::sleep_for(5ms);
    if (std::this_thread::get_id() != caller) return;
    knows_previous &= order.empty() ? !previous : previous == order.back();
    order.push_back(task);
  });
  released.check();
  require(knows_previous, "a task was told of another predecessor");
  return order;
}

void thieves_take_back_halves(Rig&) {
  require(beside_a_stalled_worker(7, 9) == std::vector<Index>{0, 1, 2, 3, 4, 5, 6, 7, 12, 13, 14, 15, 10, 11, 9},
          "a stalled worker kept tasks, or lost them in another order");
  require(beside_a_stalled_worker(8, 7).size() == 8, "a thief joined a share with too few tasks left");
}

void a_worker_that_never_starts_loses_no_task(Rig&) {
  ThreadPool pool(4, 0s);
  Run run(pool, 4);
  for (int round = 0; round < 20; ++round) {
    std::vector<Index> counts(13);
    run.for_each_in_runs(13, 100, [&](Index task, std::optional<Index>, char*) { ++counts[task]; });
    require(counts == std::vector<Index>(13, 1), "a task was lost or repeated");
    std::this_thread::sleep_for(1ms);  // so that the workers fall asleep
  }
}

// Two callers stay throughout, so with one more at work there are never over five workers.
void teams_in_flux_run_each_task_once(Rig& rig) {
  constexpr Index callers = 5, rounds = 60, steps = 4, tasks = 13;
  ThreadPool pool(8, rig.between(0, 1) * 50us);
  const Run bystanders[] = {{pool, 1}, {pool, 1}};
  std::vector<Index> counts(callers * tasks);
  std::atomic<Index> workers{0};
  std::atomic<bool> is_oversubscribed{false};
  on_threads(callers, [&](Index caller) {
    const std::thread::id own = std::this_thread::get_id();
    ScratchLayout layout;
    for (Index round = 0; round < rounds; ++round) {
      const Region<char> region = layout.reserve<char>(1);
      Team team(3 + caller, layout, no_scratch, pool);
      for (Index step = 0; step < steps; ++step) {
        team.for_each(tasks, [&](Index task, char* scratch) {
          const bool is_worker = std::this_thread::get_id() != own;
          if ((workers += is_worker) > 5) is_oversubscribed = true;
          counts[caller * tasks + task] += *region.in(scratch) = 1;
          if (task == step) std::this_thread::yield();
          workers -= is_worker;
        });
      }
    }
  });
  require(counts == std::vector<Index>(callers * tasks, rounds * steps), "a task was lost or repeated");
  require(!is_oversubscribed, "more threads worked than there are cores");
}

}  // namespace

std::vector<Test> thread_pool_tests() {
  return {{"cores are divided evenly", 1, cores_are_divided_evenly},
          {"concurrent callers fill the cores", 1, concurrent_callers_fill_the_cores},
          {"workers move between steps", 1, workers_move_between_steps},
          {"a caller without workers gets them within a step", 1, a_caller_without_workers_gets_them_within_a_step},
          {"a run takes no more than it has tasks for", 1, a_run_takes_no_more_than_it_has_tasks_for},
          {"each share keeps its thread", 1, each_share_keeps_its_thread},
          {"a gap between two calls moves no worker", 1, a_gap_between_two_calls_moves_no_worker},
          {"a vacant seat expires", 1, a_vacant_seat_expires},
          {"the odd core goes round", 1, the_odd_core_goes_round},
          {"workers without a core do not spin", 1, workers_without_a_core_do_not_spin},
          {"thieves take back halves", 1, thieves_take_back_halves},
          {"a worker that never starts loses no task", 1, a_worker_that_never_starts_loses_no_task},
          {"teams in flux run each task once", 3, teams_in_flux_run_each_task_once}};
}

}  // namespace anyconv::test
