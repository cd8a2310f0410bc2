#include "runtime/epilogue.h"

#include "runtime/step.h"

namespace anyconv {

void Epilogue::declare(const View& output, Step& step) const {
  step.writes(output);
  if (bias) {
    checked_vector(*bias, Image(output).channels);
    step.reads(*bias);
  }
  std::vector<View> images = operands;
  if (residual) images.push_back(*residual);
  for (const View& image : images) {
    require(image.shape == output.shape && image.type == Type::float32, "an epilogue's operands are like its output");
    step.reads(image);
  }
  if (program) {
    program->check(1 + operands.size());
    require(program->results.size() == 1, "an epilogue has one result");
  }
}

}  // namespace anyconv
