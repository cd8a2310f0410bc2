// Bindings of the descriptors, and of the functions that prepare steps from them.
#include "amx/amx.h"
#include "avx/avx.h"
#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "nnpack/nnpack.h"
#include "runtime/depth_first.h"
#include "runtime/peak.h"
#include "tinycnn/tinycnn.h"

namespace anyconv {
namespace {

namespace py = pybind11;

Program make_program(const std::vector<std::tuple<std::string, std::vector<int>, double>>& code,
                     std::vector<int> results) {
  Program program{{}, std::move(results)};
  for (auto [name, operands, immediate] : code) {
    const Op op = op_named(name);
    require(static_cast<int>(operands.size()) == arity(op), "an instruction has the wrong number of operands");
    operands.resize(3);
    if (op == Op::input) operands[0] = immediate >= 0 && immediate < INT32_MAX ? static_cast<int>(immediate) : -1;
    program.code.push_back({op, static_cast<int>(program.code.size()), operands[0], operands[1], operands[2],
                            static_cast<float>(immediate)});
  }
  return program;
}

Map make_map(Program program, std::vector<View> inputs,
             const std::vector<std::pair<View, std::optional<std::string>>>& outputs, std::vector<bool> reduced) {
  Map map{std::move(program), std::move(inputs), {}, std::move(reduced)};
  for (const auto& [view, reduction] : outputs) {
    map.outputs.push_back({view, std::nullopt});
    if (reduction) map.outputs.back().reduction = *reduction == "sum" ? Op::add : op_named(*reduction);
  }
  return map;
}

void bind_records(py::module_& module) {
  py::class_<Target>(module, "Target")
      .def(py::init<const Float32Gemm&, const Bf16Gemm*, int, Index, bool>())
      .def_readonly("cached_floats", &Target::cached_floats);
  py::enum_<StorageType> types(module, "StorageType");
  types.def_property_readonly("itemsize", &size_of);
  for (const StorageTypeInfo& each : storage_types) types.value(each.name, each.type);
  py::class_<View>(module, "View")
      .def(py::init([](bool resident, Index slot, Index offset, StorageType type, std::vector<Index> shape,
                       std::vector<Index> strides) {
        View view{{resident, slot, offset}, type, std::move(shape), std::move(strides)};
        access_of(view, false);  // so that no step ever plans with sizes that overflow
        return view;
      }));
  using Sizes = std::vector<Index>;
  py::class_<ConvDescriptor>(module, "ConvDescriptor")
      .def(py::init(
          [](View x, View y, Sizes kernel, Sizes stride, Sizes dilation, Sizes pad_begin, Sizes pad_end, Index groups) {
            const auto axis = [&](int i) {
              return Axis{kernel.at(i), stride.at(i), dilation.at(i), pad_begin.at(i), pad_end.at(i)};
            };
            const Window window = kernel.size() == 3 ? Window(axis(0), axis(1), axis(2)) : Window(axis(0), axis(1));
            return ConvDescriptor(std::move(x), std::move(y), window, groups);
          }));
  py::class_<MatmulDescriptor>(module, "MatmulDescriptor").def(py::init<View, View, View>());
  py::class_<ScoreTerm>(module, "ScoreTerm")
      .def(py::init([](const std::string& kind, float fill, std::optional<View> operand) {
        using Kind = ScoreTerm::Kind;
        return ScoreTerm{kind == "bias" ? Kind::bias : kind == "mask" ? Kind::mask : Kind::causal, fill, operand};
      }));
  py::class_<AttentionDescriptor>(module, "AttentionDescriptor")
      .def(py::init<View, View, View, View, View, float, std::vector<ScoreTerm>, bool>());
  py::class_<Program>(module, "Program").def(py::init(&make_program));
  py::class_<Map>(module, "Map").def(py::init(&make_map));
  py::class_<Epilogue>(module, "Epilogue")
      .def(py::init<std::optional<View>, std::optional<View>, float, float, std::optional<Program>,
                    std::vector<View>>());
  py::class_<nnpack::Blocking>(module, "Blocking").def(py::init<Index, Index, bool>());
  py::class_<Step, StepPtr>(module, "Step").doc() = "A kernel launch, prepared for one Target.";
}

}  // namespace

void bind_steps(py::module_& module) {
  bind_records(module);
  module.attr("BAND_SLOT") = band_slot;
  module.def("depth_first", depth_first);
  module.def("measure_peak", measure_peak, py::call_guard<WithoutGil>());

  module.def("tiny_conv", tinycnn::conv);
  module.def("tiny_conv_input_grad", tinycnn::conv_input_grad);
  module.def("tiny_conv_weight_grad", tinycnn::conv_weight_grad);
  module.def("tiny_max_pool", tinycnn::max_pool);
  module.def("tiny_max_pool_grad", tinycnn::max_pool_grad);
  module.def("tiny_average_pool", tinycnn::average_pool);
  module.def("tiny_average_pool_grad", tinycnn::average_pool_grad);
  module.def("tiny_resample", tinycnn::resample);
  module.def("tiny_matmul", tinycnn::matmul);
  module.def("tiny_map", tinycnn::map);
  module.def("gather", tinycnn::gather);
  module.def("scatter", tinycnn::scatter);
  module.def("uniform", tinycnn::uniform);

  module.def("direct_weights_size", avx::direct_weights_size);
  module.def("pack_direct_weights", avx::pack_direct_weights);
  module.def("direct_conv", avx::direct_conv);
  module.def("direct_weight_grad", avx::direct_weight_grad);
  module.def("paired_weights_size", avx::paired_weights_size);
  module.def("pack_paired_weights", avx::pack_paired_weights);
  module.def("paired_conv", avx::paired_conv);
  module.def("padded_conv", avx::padded_conv);
  module.def("padded_weight_grad", avx::padded_weight_grad);
  module.def("dot_conv", avx::dot_conv);
  module.def("depthwise_weights_size", avx::depthwise_weights_size);
  module.def("pack_depthwise_weights", avx::pack_depthwise_weights);
  module.def("depthwise_conv", avx::depthwise_conv);
  module.def("depthwise_weight_grad", avx::depthwise_weight_grad);
  module.def("max_pool", avx::max_pool);
  module.def("max_pool_grad", avx::max_pool_grad);
  module.def("average_pool", avx::average_pool);
  module.def("average_pool_grad", avx::average_pool_grad);
  module.def("resample", avx::resample);
  module.def("resample_planes", avx::resample_planes);
  module.def("interleave", avx::interleave);
  module.def("channel_moments", avx::channel_moments);
  module.def("weighted_deviations", avx::weighted_deviations);
  module.def("normalize_pixels", avx::normalize_pixels);
  module.def("softmax_pixels", avx::softmax_pixels);
  module.def("matmul", avx::matmul);
  module.def("attention", avx::attention);
  module.def("attention_grad", avx::attention_grad);
  module.def("attention_bias_grad", avx::attention_bias_grad);
  module.def("map", avx::map);
  module.def("copy", avx::copy);

  module.def("transformed_weights_size", nnpack::transformed_weights_size);
  module.def("transform_weights", nnpack::transform_weights);
  module.def("tiled_conv", nnpack::tiled_conv);
  module.def("tiled_weight_grad", nnpack::tiled_weight_grad);

  module.def("bf16_weights_size", amx::bf16_weights_size);
  module.def("pack_bf16_weights", amx::pack_bf16_weights);
  module.def("bf16_conv", amx::bf16_conv);
  module.def("bf16_weight_grad", amx::bf16_weight_grad);
  module.def("split_weights_size", amx::split_weights_size);
  module.def("split_weights", amx::split_weights);
  module.def("split_conv", amx::split_conv);
  module.def("split_weight_grad", amx::split_weight_grad);
}

}  // namespace anyconv
