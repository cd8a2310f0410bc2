// Letting other Python threads run during a native call.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <thread>

namespace anyconv {

// Like pybind11's gil_scoped_release, but safe on a daemon thread. Before 3.14, an interpreter that is shutting down
// ends such a thread when it asks for the GIL. That unwinds its stack, which would abort the process or release Python
// objects without the GIL. So the thread sleeps until the process is gone, as it does from 3.14 on.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() noexcept(false) {
    struct Sleeper {
      bool is_ended = true;
      ~Sleeper() {
        while (is_ended) std::this_thread::sleep_for(std::chrono::hours(1));
      }
    } sleeper;
    PyEval_RestoreThread(state_);
    sleeper.is_ended = false;
  }

 private:
  PyThreadState* state_;
};

}  // namespace anyconv
