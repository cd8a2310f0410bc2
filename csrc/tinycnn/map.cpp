// An element-wise program, one element at a time, with the C library's functions and sums in double precision.
#include <cmath>

#include "runtime/loops.h"
#include "tinycnn/tinycnn.h"

namespace anyconv::tinycnn {
namespace {

float compute(const Instruction& instruction, const float* values) {
  const int count = arity(instruction.op);
  const float a = count > 0 ? values[instruction.a] : 0, b = count > 1 ? values[instruction.b] : 0;
  // clang-format off
  switch (instruction.op) {
    case Op::neg:        return -a;
    case Op::abs:        return std::abs(a);
    case Op::sqrt:       return std::sqrt(a);
    case Op::exp:        return std::exp(a);
    case Op::log:        return std::log(a);
    case Op::tanh:       return std::tanh(a);
    case Op::sigmoid:    return 1 / (1 + std::exp(-a));
    case Op::erf:        return std::erf(a);
    case Op::floor:      return std::floor(a);
    case Op::add:        return a + b;
    case Op::sub:        return a - b;
    case Op::mul:        return a * b;
    case Op::div:        return a / b;
    case Op::max:        return a > b || std::isnan(a) ? a : b;
    case Op::min:        return a < b || std::isnan(a) ? a : b;
    case Op::pow:        return std::pow(a, b);
    case Op::less:       return a < b;
    case Op::less_equal: return a <= b;
    case Op::equal:      return a == b;
    case Op::where:      return a != 0 ? b : values[instruction.c];
    default:             return instruction.constant;
  }
  // clang-format on
}

class ScalarMap final : public Step {
 public:
  ScalarMap(const Target& target, const Map& map) : map_(map) {
    map.declare(*this);
    std::vector<std::size_t> order;  // the reduced loops go inside, so that each total is finished in one go
    for (bool reduced : {false, true}) {
      for (std::size_t loop = 0; loop < map.reduced.size(); ++loop) {
        if (map.reduced[loop] != reduced) continue;
        order.push_back(loop);
        (reduced ? terms_ : kept_) *= map.shape()[loop];
      }
    }
    counts_ = permuted(map.shape(), order);
    for (View& input : map_.inputs) input.strides = permuted(input.strides, order);
    for (MapOutput& output : map_.outputs) output.view.strides = permuted(output.view.strides, order);
    tasks_ = target.tasks_for(10.0 * kept_ * terms_ * map.program.code.size(), kept_);
    values_ = task_scratch.reserve<float>(map.program.code.size());
    totals_ = task_scratch.reserve<double>(map.outputs.size());
  }

  void run(const Context& context) const override {
    context.team.for_each(tasks_, [&](Index task, char* scratch) {
      const Range kept = Range{0, kept_}.part(task, tasks_);
      Odometer position(counts_, kept.begin * terms_);
      for (Index i = 0; i < kept.size(); ++i) {
        for (Index term = 0; term < terms_; ++term, position.advance()) {
          evaluate(context, position, values_.in(scratch));
          store(context, position, term, values_.in(scratch), totals_.in(scratch));
        }
      }
    });
  }

 private:
  void evaluate(const Context& context, const Odometer& position, float* values) const {
    for (const Instruction& instruction : map_.program.code) {
      if (instruction.op == Op::input) {
        const View& input = map_.inputs[instruction.a];
        values[instruction.result] =
            read_as_float(context.data<char>(input.address), input.type, position.offset(input.strides));
      } else {
        values[instruction.result] = compute(instruction, values);
      }
    }
  }

  void store(const Context& context, const Odometer& position, Index term, const float* values, double* totals) const {
    for (std::size_t i = 0; i < map_.outputs.size(); ++i) {
      const auto& [view, reduction] = map_.outputs[i];
      float value = values[map_.program.results[i]];
      if (reduction) {
        totals[i] = term == 0 ? value : combine(*reduction, totals[i], value);
        if (term + 1 < terms_) continue;
        value = static_cast<float>(totals[i]);
      }
      write_from_float(context.data<char>(view.address), view.type, position.offset(view.strides), value);
    }
  }

  Map map_;
  std::vector<Index> counts_;
  Index kept_ = 1, terms_ = 1, tasks_;
  Region<float> values_;
  Region<double> totals_;
};

}  // namespace

StepPtr map(const Target& target, const Map& map) { return std::make_shared<ScalarMap>(target, map); }

}  // namespace anyconv::tinycnn
