// The matrix product as its definition reads.
#include "runtime/simple_step.h"
#include "tinycnn/tinycnn.h"

namespace anyconv::tinycnn {

StepPtr matmul(const Target& target, const Product& product) {
  const Index size = product.out.size();
  const Index tasks = target.tasks_for(static_cast<double>(size) * product.depth(), size);
  return simple_step({product.a, product.b}, product.out, tasks, [=](const Context& context, Index task) {
    const auto& [a, b, out] = product;
    const Range elements = Range{0, size}.part(task, tasks);
    for (Index element = elements.begin; element < elements.end; ++element) {
      const Index column = element % product.columns(), row = element / product.columns() % product.rows();
      const Index sample = element / product.columns() / product.rows();
      const float* left = context.data(a.address) + sample * a.strides[0] + row * a.strides[1];
      const float* right = context.data(b.address) + sample * b.strides[0] + column * b.strides[2];
      double sum = 0;
      for (Index k = 0; k < product.depth(); ++k) sum += double{left[k * a.strides[2]]} * right[k * b.strides[1]];
      context.data(out.address)[sample * out.strides[0] + row * out.strides[1] + column * out.strides[2]] =
          static_cast<float>(sum);
    }
  });
}

}  // namespace anyconv::tinycnn
