// Bindings of the integer kernels.
#include "int8/int8.h"

#include "bindings/bindings.h"
#include "runtime/cpu.h"
#include "runtime/registry.h"

namespace anyconv {

namespace py = pybind11;

void bind_int8(py::module_& module) {
  py::class_<Int8Gemm, GemmMicrokernel>(module, "Int8Gemm");
  module.def("int8_gemms", [] { return int8_gemms(cpu_features()); }, py::return_value_policy::reference);

  py::class_<int8::Rescale>(module, "Rescale")
      .def(py::init<View, View, int, std::optional<View>, float, int, std::optional<int>, float, float>());
  py::class_<int8::Quantize>(module, "Quantize").def(py::init<View, View>());
  py::class_<int8::Lookup>(module, "Lookup").def(py::init<View>());
  py::class_<int8::Interpret>(module, "Interpret").def(py::init<Program, std::vector<View>>());
  py::class_<int8::Filters>(module, "Filters")
      .def(py::init<std::vector<Index>, Index, bool, std::vector<int>, bool, bool>());

  module.def("has_winograd_form", int8::has_winograd_form);
  module.def("int8_weights_size", int8::weights_size);
  module.def("pack_int8_weights", int8::pack_weights);
  module.def("int8_conv", int8::conv);
  module.def("int8_max_pool", int8::max_pool);
  module.def("int8_sum_pool", int8::sum_pool);
  module.def("int8_map", int8::map);
}

}  // namespace anyconv
