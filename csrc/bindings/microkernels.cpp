// Bindings of the micro-kernel registry, from which Python chooses and which its cost model reads.
#include "bindings/bindings.h"
#include "runtime/cpu.h"
#include "runtime/registry.h"

namespace anyconv {

namespace py = pybind11;

void bind_microkernels(py::module_& module) {
  py::class_<Kernels>(module, "InstructionSet")
      .def_readonly("name", &Kernels::name)
      .def_readonly("lanes", &Kernels::lanes);
  py::class_<GemmMicrokernel>(module, "GemmMicrokernel")
      .def_readonly("name", &GemmMicrokernel::name)
      .def_property_readonly("instruction_set", [](const GemmMicrokernel& gemm) { return &gemm.instruction_set; })
      .def_readonly("operand_type", &GemmMicrokernel::operand_type)
      .def_readonly("mr", &GemmMicrokernel::mr)
      .def_readonly("nr", &GemmMicrokernel::nr)
      .def_readonly("kr", &GemmMicrokernel::kr)
      .def_readonly("macs_per_cycle", &GemmMicrokernel::macs_per_cycle);
  py::class_<Float32Gemm, GemmMicrokernel>(module, "Float32Gemm")
      .def_property_readonly("has_paired", [](const Float32Gemm& gemm) { return gemm.paired != nullptr; });
  py::class_<Bf16Gemm, GemmMicrokernel>(module, "Bf16Gemm");
  module.def("processor_model", [] {
    const auto [vendor, family, model] = processor_model();
    return std::tuple{vendor, family, model};
  });

  constexpr auto constants = py::return_value_policy::reference;
  module.def("instruction_sets", [] { return instruction_sets(cpu_features()); }, constants);
  module.def("float32_gemms", [] { return float32_gemms(cpu_features()); }, constants);
  module.def("bf16_gemms", [] { return bf16_gemms(cpu_features()); }, constants);
}

}  // namespace anyconv
