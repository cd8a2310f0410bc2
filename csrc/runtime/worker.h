// A worker thread of the pool, with its mailbox.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "runtime/scratch.h"

namespace anyconv {

class Team;

// A team posts a job, and takes it back if the worker has not started by the time that the caller is done, so a worker
// that is asleep or descheduled delays nobody. Only its present owner, a team or the pool, calls it.
class Worker {
 public:
  Worker();
  ~Worker();

  void post(Team* team, Index member);
  // Returns once the worker is no longer part of the posted job, and says whether it ever was.
  bool collect(bool may_withdraw);
  // Between jobs it spins for a while. This sends it to sleep at once, until the next job.
  void park() { state_ = parked; }
  bool is_parked() const { return state_ == parked; }

  Scratch scratch;

 private:
  enum State { idle, parked, posted, running, stopped };

  void signal(State state);
  void serve();
  void sleep();

  alignas(cache_line) std::atomic<State> state_{idle};
  std::atomic<bool> asleep_{false};
  Team* team_ = nullptr;
  Index member_ = 0;
  alignas(cache_line) std::mutex mutex_;
  std::condition_variable wake_;
  std::thread thread_;
};

}  // namespace anyconv
