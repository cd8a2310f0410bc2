// A segment: steps that run one after another in one native call.
#pragma once

#include "runtime/step.h"

namespace anyconv {

class Segment {
 public:
  // What the steps ask of the buffer in one slot.
  struct Need {
    Index slot, bytes, alignment;
    bool writable;

    void check(const void* data, Index size, bool is_writable) const;
  };

  Segment(std::vector<StepPtr> steps, int threads);

  // In order of their slots. The caller checks each buffer against its need before a run.
  const std::vector<Need>& needs(bool resident) const { return resident ? resident_needs_ : transient_needs_; }
  std::size_t size() const { return steps_.size(); }

  // If `seconds` is given, it receives the time of each step.
  void run(char* const* resident, char* const* transient, double* seconds = nullptr) const;
  // Runs the steps `count` times. After each, the transient buffers move on by their `strides`, in bytes.
  void repeat(char* const* resident, std::vector<char*> transient, const std::vector<Index>& strides,
              Index count) const;

 private:
  void run_step(std::size_t index, Context& context) const;

  std::vector<StepPtr> steps_;
  std::vector<const Step*> next_;  // per step, for its context
  std::vector<Need> resident_needs_, transient_needs_;
  int threads_;
  ScratchLayout task_scratch_, shared_scratch_;  // the largest of any step
};

}  // namespace anyconv
