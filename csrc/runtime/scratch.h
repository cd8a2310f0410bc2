// Working memory that belongs to a thread, and grows to the most that any step has asked of it.
#pragma once

#include <cstddef>

#include "simd/kernels.h"

namespace anyconv {

class Scratch {
 public:
  Scratch() = default;
  ~Scratch() { release(); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Aligned to a cache line. Growing loses the contents.
  char* reserve(Index bytes);
  char* data() const { return data_; }

 private:
  void release();

  char* data_ = nullptr;
  std::size_t size_ = 0, alignment_ = 0;
};

}  // namespace anyconv
