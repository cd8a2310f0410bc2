#include "runtime/worker.h"

#include <chrono>

#include "runtime/cpu.h"
#include "runtime/team.h"

namespace anyconv {
namespace {

// Long enough to bridge the steps of a run and back-to-back runs, short enough not to show as load.
constexpr std::chrono::microseconds spin_time{200};

// Returns whether `ready` came true in time.
template <class Ready>
bool spin_until(Ready ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + spin_time;
  do {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

Worker::Worker() : thread_([this] { serve(); }) {}

Worker::~Worker() {
  signal(stopped);
  thread_.join();
}

void Worker::post(Team* team, Index member) {
  team_ = team;
  member_ = member;
  signal(posted);
}

bool Worker::collect(bool may_withdraw) {
  State expected = posted;
  if (may_withdraw && state_ == posted && state_.compare_exchange_strong(expected, idle)) return false;
  while (!spin_until([this] { return state_ == idle; })) std::this_thread::yield();
  return true;
}

void Worker::signal(State state) {
  state_ = state;
  if (asleep_) {
    const std::lock_guard lock(mutex_);
    wake_.notify_one();
  }
}

void Worker::serve() {
  const FlushDenormals flush;
  for (;;) {
    State state;
    spin_until([&] { return (state = state_) != idle; });
    if (state == stopped) return;
    if (state != posted) {
      sleep();
    } else if (state_.compare_exchange_strong(state, running)) {
      team_->work(member_, scratch.data());
      state_.store(idle, std::memory_order_release);
    }
  }
}

// Any wake-up ends it, even if the job is gone by then: more are likely to follow, and spinning catches them.
void Worker::sleep() {
  std::unique_lock lock(mutex_);
  asleep_ = true;
  if (const State state = state_; state == idle || state == parked) wake_.wait(lock);
  asleep_ = false;
}

}  // namespace anyconv
