// AVX: portable drivers that block, pack and thread work for the kernels in microkernels/.
//
// Images have contiguous channels and any other strides. Depthwise convolution, pooling, `resample`, moments and
// `normalize_pixels` also take bfloat16, if all their images have it. An input gradient needs no driver of its own: it
// is a few forward convolutions, with strided views of the weights and of the output.
#pragma once

#include <tuple>

#include "avx/epilogue.h"
#include "ops/attention.h"
#include "ops/matmul.h"
#include "ops/program.h"
#include "ops/window.h"
#include "runtime/step.h"

namespace anyconv::avx {

// What a plain 1x1 convolution reads in place of its input: a program of that input, and of operands in its shape.
using Prologue = std::pair<Program, std::vector<View>>;

// Any convolution. A window with no taps has no weights, and gives the epilogue of zero.
Index direct_weights_size(const Target&, Index out_channels, Index group_inputs, Index taps, Index groups);
StepPtr pack_direct_weights(const Target&, const View& grouped_weights, const View& packed);
StepPtr direct_conv(const Target&, const ConvDescriptor&, const std::optional<View>& packed, const Epilogue&,
                    const std::optional<Prologue>& = {});
StepPtr direct_weight_grad(const Target&, const ConvDescriptor&, const View& weight_grad);

// Winograd's inner product, for one group and one tap.
Index paired_weights_size(const Target&, Index out_channels, Index in_channels);
StepPtr pack_paired_weights(const Target&, const View& grouped_weights, const View& packed);
StepPtr paired_conv(const Target&, const ConvDescriptor&, const View& packed, const Epilogue&,
                    const std::optional<Prologue>& = {});

// For one group of few input channels. The input may have any strides, and the weights are packed as above.
StepPtr padded_conv(const Target&, const ConvDescriptor&, const View& packed, const Epilogue&);
StepPtr padded_weight_grad(const Target&, const ConvDescriptor&, const View& weight_grad);

// Requires the dense (output channel, input channel, row, column) layout in which all weight gradients are written.
Image checked_weight_grad(const ConvDescriptor&, const View& weight_grad);

// A 1x1 convolution of very few pixels, which reads the weights once, as they lie.
StepPtr dot_conv(const Target&, const ConvDescriptor&, const View& weights, const Epilogue&);

// The forward pass also takes groups that have as many outputs as inputs, where that number divides the lanes.
Index depthwise_weights_size(const Target&, Index channels, Index depth);
StepPtr pack_depthwise_weights(const Target&, const View& grouped_weights, const View& packed);
StepPtr depthwise_conv(const Target&, const ConvDescriptor&, const std::optional<View>& packed, const Epilogue&);
StepPtr depthwise_weight_grad(const Target&, const ConvDescriptor&, const View& weight_grad);

// A convolution that writes every n-th row of an image: the step, the first row, and n.
using Phase = std::tuple<StepPtr, Index, Index>;
// Runs the phases in order on each band of y, and then the epilogue's program.
StepPtr interleave(const Target&, const std::vector<Phase>&, const View& y, const Epilogue&);

// Each channel's mean and biased variance, over the batch or, with as many groups, over each sample. The `writer`,
// if not null, is the RowStep that computes x, and runs as part of this step.
StepPtr channel_moments(const Target&, const View& x, Index groups, const View& means, const View& variances,
                        const StepPtr& writer);
// Likewise the sums of weights * (x - centres) and of the weights, which are an image like x and what a writer writes.
StepPtr weighted_deviations(const Target&, const View& weights, const View& x, const View& centres, Index groups,
                            const View& product_sums, const View& weight_sums, const StepPtr& writer);
// Normalizes each pixel over its channels.
StepPtr normalize_pixels(const Target&, const View& x, const View& scale, const View& bias, float epsilon,
                         const View& y, const View& means, const View& variances);
StepPtr softmax_pixels(const Target&, const View& x, const View& y);

StepPtr max_pool(const Target&, const ConvDescriptor&);
StepPtr max_pool_grad(const Target&, const ConvDescriptor&, const View& x_grad);
StepPtr average_pool(const Target&, const ConvDescriptor&, bool count_pads);
StepPtr average_pool_grad(const Target&, const ConvDescriptor&, bool count_pads);

// `rows` and `columns` are tables of taps. The second form reads any strides, and writes rows that are contiguous.
StepPtr resample(const Target&, const View& x, const View& rows, const View& columns, const View& y, const Epilogue&);
StepPtr resample_planes(const Target&, const View& x, const View& rows, const View& columns, const View& y);

// The output's rows must be contiguous.
StepPtr matmul(const Target&, const MatmulDescriptor&);

// With `rounds`, the operands of their GEMMs are bfloat16. For a bias, the batch's last axes are those of its `grad`.
StepPtr attention(const Target&, const AttentionDescriptor&, bool rounds, const View& y);
StepPtr attention_grad(const Target&, const AttentionDescriptor&, bool rounds, const View& y_grad, const View& deltas,
                       const View& q_grad, const View& k_grad, const View& v_grad);
StepPtr attention_bias_grad(const Target&, const AttentionDescriptor&, bool rounds, const View& y_grad,
                            const View& deltas, std::size_t term, const View& grad);

// These two are fastest where the last loop is contiguous; a copy's source may be so in the last but one instead.
StepPtr map(const Target&, const Map&);
StepPtr copy(const Target&, const View& from, const View& to);

}  // namespace anyconv::avx
