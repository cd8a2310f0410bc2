#include "avx/avx.h"
#include "conv_case.h"
#include "nnpack/nnpack.h"
#include "tinycnn/tinycnn.h"

namespace anyconv::test {
namespace {

ConvCase random_conv(Rig& rig) {
  const Window window = random_window(rig, random_axis(rig));
  const Index groups = rig.one_of({1, 1, 2}), inputs = rig.one_of({1, 3, 3, 17, 33});
  return {rig, window, groups, inputs, awkward_channels(rig), 10};
}

void tinycnn_is_exact(Rig& rig) {
  const ConvCase conv = random_conv(rig);
  conv.check_forward("im2col", [&](const ConvDescriptor& descriptor, const Epilogue& epilogue) {
    return std::vector{tinycnn::conv(rig.target, descriptor, conv.weights.view, epilogue)};
  });
  const Tensor x_grad = rig.image(conv.x.view.shape);
  rig.run({tinycnn::conv_input_grad(rig.target, conv.between(x_grad.view, conv.y_grad.view), conv.weights.view, {})});
  expect_equal("the input gradient", x_grad, conv.x_grad);
  conv.check_weight_grad("im2col", tinycnn::conv_weight_grad);
}

// The weights, packed for direct convolution.
Tensor packed_panels(const ConvCase& conv) {
  Rig& rig = conv.rig;
  const View grouped = conv.grouped_weights();
  const Index filters = conv.weights.view.shape[0], inputs = conv.weights.view.shape[1];
  const Tensor packed =
      rig.dense({avx::direct_weights_size(rig.target, filters, inputs, conv.window.taps(), conv.groups)});
  rig.run({avx::pack_direct_weights(rig.target, grouped, packed.view)});
  return packed;
}

void direct_is_exact(Rig& rig) {
  const ConvCase conv = random_conv(rig);
  const Tensor packed = packed_panels(conv);
  conv.check_forward("direct", [&](const ConvDescriptor& descriptor, const Epilogue& epilogue) {
    return std::vector{avx::direct_conv(rig.target, descriptor, packed.view, epilogue)};
  });
  conv.check_weight_grad("direct", avx::direct_weight_grad);
}

void padded_is_exact(Rig& rig) {
  const Window window = random_window(rig, random_axis(rig));
  const bool large = rig.between(0, 3) == 0;  // enough pixels for several pieces
  const Index inputs = rig.one_of({1, 3, 6}), outputs = large ? 3 : awkward_channels(rig);
  ConvCase conv(rig, window, 1, inputs, outputs, large ? 70 : 10);
  if (rig.between(0, 1)) {
    const Tensor planar = rig.dense(conv.x.view.shape);
    planar.for_each([&](const Odometer& at, float& value) { value = conv.x(at[0], at[1], at[2], at[3]); });
    conv.x = planar;
  }
  const Tensor packed = packed_panels(conv);
  conv.check_forward("padded", [&](const ConvDescriptor& descriptor, const Epilogue& epilogue) {
    return std::vector{avx::padded_conv(rig.target, descriptor, packed.view, epilogue)};
  });
  conv.check_weight_grad("padded", avx::padded_weight_grad);
}

// x = x' - b, where x' = x + b lies elsewhere.
void a_prologue_is_exact(Rig& rig) {
  const Axis point{1, 1, 1, 0, 0};
  const Index inputs = awkward_channels(rig);
  ConvCase conv(rig, {point, point}, 1, inputs, awkward_channels(rig), 24);
  const Tensor offsets = rig.filled(rig.strided(conv.x.view.shape, {rig.one_of({0, inputs}), 1, 0, 0}));
  conv.x.for_each([&](const Odometer& at, float& value) { value += offsets(at[0], at[1], 0, 0); });
  const Program minus{{{Op::input, 0, 0, 0, 0, 0}, {Op::input, 1, 1, 0, 0, 0}, {Op::sub, 2, 0, 1, 0, 0}}, {2}};
  const Tensor packed = packed_panels(conv);
  conv.check_forward("a prologue", [&](const ConvDescriptor& descriptor, const Epilogue& epilogue) {
    return std::vector{
        avx::direct_conv(rig.target, descriptor, packed.view, epilogue, avx::Prologue{minus, {offsets.view}})};
  });
}

void dot_is_exact(Rig& rig) {
  const Axis point{1, 1, 1, 0, 0};
  const Index inputs = awkward_channels(rig);
  const ConvCase conv(rig, {point, point}, 1, inputs, awkward_channels(rig), 2);
  conv.check_forward("dot", [&](const ConvDescriptor& descriptor, const Epilogue& epilogue) {
    return std::vector{avx::dot_conv(rig.target, descriptor, conv.weights.view, epilogue)};
  });
}

void depthwise_is_exact(Rig& rig) {
  const Axis usual{rig.one_of({3, 5, 7}), rig.between(1, 2), 1, 1, 1};
  const Window window = random_window(rig, rig.between(0, 2) ? usual : random_axis(rig));
  const Index width = rig.one_of({1, 1, 1, 2, 4, rig.target.kernels.lanes});
  const ConvCase conv(rig, window, width == 1 ? awkward_channels(rig) : rig.between(1, 5), width, width, 20);
  const Tensor packed =
      rig.dense({avx::depthwise_weights_size(rig.target, conv.groups * width, window.taps() * width)});
  conv.check_forward("depthwise", [&](const ConvDescriptor& descriptor, const Epilogue& epilogue) {
    return std::vector{avx::pack_depthwise_weights(rig.target, conv.grouped_weights(), packed.view),
                       avx::depthwise_conv(rig.target, descriptor, packed.view, epilogue)};
  });
  if (width == 1) conv.check_weight_grad("depthwise", avx::depthwise_weight_grad);
}

Data any_data(Rig& rig) { return static_cast<Data>(rig.one_of({0, 1, 1, 2, 2})); }

void pairing_is_accurate(Rig& rig) {
  if (!rig.target.gemm.paired) return;
  const auto axis = [&] { return Axis{1, rig.between(1, 2), 1, rig.between(0, 1), 0}; };
  const Axis rows = axis();
  const Window window{rows, axis()};
  const Index inputs = rig.one_of({5, 48, 65, 150}), outputs = awkward_channels(rig);
  const Data data = any_data(rig);
  const ConvCase conv(rig, window, 1, inputs, outputs, 24, data);
  const Tensor packed = rig.dense({avx::paired_weights_size(rig.target, outputs, inputs)});
  const auto steps = [&](const ConvDescriptor& descriptor, const Epilogue& epilogue) {
    return std::vector{avx::pack_paired_weights(rig.target, conv.grouped_weights(), packed.view),
                       avx::paired_conv(rig.target, descriptor, packed.view, epilogue)};
  };
  conv.check_forward("paired", steps, data == Data::whole ? 0 : 2e-6);
}

void check_tiled(const ConvCase& conv, const std::string& name, Index tile, Data data) {
  const double tolerance = data == Data::whole ? 0 : 2e-5;
  Rig& rig = conv.rig;
  const View& weights = conv.weights.view;
  const Index planes = conv.window.planes.kernel;
  const Tensor packed =
      rig.dense({nnpack::transformed_weights_size(rig.target, weights.shape[0], weights.shape[1], planes, tile)});
  const nnpack::Blocking blocking{tile, rig.between(1, 20), rig.between(0, 1) == 1};
  const auto steps = [&](const ConvDescriptor& descriptor, const Epilogue& epilogue) {
    return std::vector{nnpack::transform_weights(rig.target, weights, planes, tile, packed.view),
                       nnpack::tiled_conv(rig.target, descriptor, packed.view, epilogue, blocking)};
  };
  conv.check_forward(name, steps, tolerance);
  const auto weight_grad = [&](const Target& target, const ConvDescriptor& descriptor, const View& out) {
    return nnpack::tiled_weight_grad(target, descriptor, out, tile);
  };
  conv.check_weight_grad(name, weight_grad, tolerance);
}

Window tiled_window(Rig& rig, const Axis& rows, const Axis& columns) {
  const Index planes = rows.kernel * columns.kernel > 100 ? 1 : rig.one_of({1, 2, 3, 3});
  return with_any_depth(rig, {planes, 1, 1, rig.between(-1, 3), rig.between(0, 3)}, rows, columns);
}

void winograd_is_accurate(Rig& rig) {
  const auto axis = [&] { return Axis{3, 1, 1, rig.between(-1, 2), rig.between(0, 2)}; };
  const Axis rows = axis();
  const Window window = tiled_window(rig, rows, axis());
  const bool large = rig.between(0, 2) == 0;  // enough tiles for several blocks
  const Index inputs = large ? 3 : rig.one_of({1, 3, 17, 33}), outputs = large ? 2 : awkward_channels(rig);
  const Data data = any_data(rig);
  const ConvCase conv(rig, window, 1, inputs, outputs, large ? 90 : 14, data);
  for (Index tile : {2, 4, 6}) check_tiled(conv, "F(" + std::to_string(tile) + ",3)", tile, data);
}

void fft_is_accurate(Rig& rig) {
  const Index tile = rig.one_of({8, 16, 32});
  const bool large = rig.between(0, 3) == 0;  // enough tiles for several blocks
  const auto axis = [&] {
    const Index kernel = large ? rig.between(4, 7) : rig.one_of({1, 4, 5, tile / 2 + 1});
    return Axis{kernel, 1, 1, rig.between(-1, kernel), rig.between(0, kernel)};
  };
  const Axis rows = axis();
  const Window window = tiled_window(rig, rows, axis());
  const Index inputs = large ? 2 : rig.one_of({1, 3, 17}), outputs = large ? 3 : rig.one_of({1, 3, 16, 17, 65});
  const Data data = any_data(rig);
  check_tiled(ConvCase(rig, window, 1, inputs, outputs, large ? 70 : 8, data), "FFT " + std::to_string(tile), tile,
              data);
}

}  // namespace

std::vector<Test> conv_tests() {
  return {{"TINYCNN's three passes are exact", 12, tinycnn_is_exact},
          {"direct convolution is exact", 48, direct_is_exact},
          {"padded convolution is exact", 36, padded_is_exact},
          {"a prologue is exact", 18, a_prologue_is_exact},
          {"dot products are exact", 12, dot_is_exact},
          {"depthwise convolution is exact", 60, depthwise_is_exact},
          {"the paired GEMM is accurate", 36, pairing_is_accurate},
          {"Winograd is accurate", 36, winograd_is_accurate},
          {"the FFT is accurate", 24, fft_is_accurate}};
}

}  // namespace anyconv::test
