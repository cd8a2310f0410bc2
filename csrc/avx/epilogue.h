// What happens to a convolution's sums on their way to the output: program(clamp(sum + bias + residual), operands).
#pragma once

#include <limits>
#include <optional>

#include "avx/interpreter.h"

namespace anyconv::avx {

constexpr float unbounded = std::numeric_limits<float>::infinity();
constexpr Finish no_finish{nullptr, nullptr, -unbounded, unbounded};

struct Epilogue {
  std::optional<View> bias, residual;
  float low = -unbounded, high = unbounded;
  std::optional<Program> program;  // its input 0 is the clamped value, and the operands follow
  std::vector<View> operands;      // broadcast to the output's shape
};

// A convolution's output, with its epilogue prepared. Kernels apply the first part in registers, and the program is
// interpreted in place while the fresh pixels are still in cache.
class Output {
 public:
  Output(const Target& target, const View& view, const Epilogue& epilogue, Step& step);

  const Image image;

  // Fills row tables for `count` pixels of one image row. `addends` is left alone if there is no residual.
  void locate(const Context& context, const Pixel& first, Index count, float** pixels, const float** addends) const;
  Finish finish(const Context& context, const float* const* addends) const;
  // To be called on each piece of the output after the kernels. Pixels go by their row-major numbers.
  void interpret(const Context& context, Range pixels, Range channels, char* scratch) const;

 private:
  std::optional<Address> bias_;
  std::optional<Image> residual_;
  float low_, high_;
  std::vector<Image> operands_;  // the output itself comes first
  bool evenly_spaced_ = true;
  std::optional<Interpreter> interpreter_;
};

}  // namespace anyconv::avx
