// Two steps run over bands of rows, so that the image between them stays in one core's cache and never reaches memory.
#pragma once

#include "runtime/step.h"
#include "runtime/window.h"

namespace anyconv {

// A step that slides a window over an image, and can compute any of its output rows on the calling thread.
class RowStep : public Step {
 public:
  explicit RowStep(const Sliding& sliding) : geometry(sliding) {}

  // Rows are numbered through the whole batch.
  virtual void compute_rows(const Context& context, Range rows, char* scratch) const = 0;

  const Sliding geometry;
};

// Both must be RowSteps. The first writes, and the second reads, one dense channels-last image in `band_slot`.
StepPtr chain(const Target& target, const StepPtr& first, const StepPtr& second);

}  // namespace anyconv
