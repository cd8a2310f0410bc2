// For a step that needs no scratch and little planning: a function in place of a class.
#pragma once

#include <initializer_list>

#include "runtime/step.h"

namespace anyconv {

// The step calls task(context, index) for each index below `tasks`.
template <class Task>
StepPtr simple_step(std::initializer_list<View> inputs, const View& output, Index tasks, Task task) {
  struct SimpleStep final : Step {
    Index tasks;
    Task task;

    SimpleStep(Index tasks, Task task) : tasks(tasks), task(std::move(task)) {}
    void run(const Context& context) const override {
      context.team.for_each(tasks, [&](Index index, char*) { task(context, index); });
    }
  };
  const auto step = std::make_shared<SimpleStep>(tasks, std::move(task));
  for (const View& input : inputs) step->reads(input);
  step->writes(output);
  return step;
}

}  // namespace anyconv
