// Convolution's entry points. Each takes a shape that has at least one output.
#pragma once

#include <string>

#include "ops/conv/conv_layer.h"
#include "ops/conv/plan.h"
#include "ops/elementwise/elementwise.h"

namespace torch_ext {

template <class T>
Prepared prepare_float_conv(const Context& context, const ConvProblem<FloatFormat<T>>& problem);

// These two run 2-D layers that each read the one before, without storing what lies between. They give the values
// that the single layers would, and return null where those are the better way.
Prepared prepare_conv_chain(const Context& context, const ConvProblem<Float32>& first,
                            const ConvProblem<Float32>& second, const ConvProblem<Float32>* third);
Prepared prepare_pass_and_conv(const Context& context, const Elementwise& pass, const ConvProblem<Float32>& conv);

// Null unless the planned algorithm can write an output whose channels lie in runs.
Prepared prepare_conv_in_runs(const Context& context, const ConvProblem<Float32>& problem);

// The transposed convolution whose windows map its outputs to its inputs: each holds the sizes and the
// filter, stride, dilation and padding that the user gave. The filter's channels count all inputs, and its batch a
// group's outputs.
Prepared prepare_transposed_conv(const Context& context, const ConvProblem<Float32>& problem);

// Sums (x - zx)(w - zw) exactly. The input's padding_pixel holds zx, and the epilogue's offset, if
// any, an int32 bias. Throws std::invalid_argument if a sum could pass int32.
Prepared prepare_int8_conv(const Context& context, const ConvProblem<Int16Pairs>& problem);

// A layer of a quantized model: activation(sum * input scale * weight_scale + bias + residual).
struct QuantizedConv {
  ConvShape shape;
  Layout input, output;
  Filter filter;  // int8, with no zero point
  const float* weight_scale = nullptr;
  const float* bias = nullptr;
  Quantization input_range;
  std::optional<Quantization> residual_range, output_range;
  Activation activation;
  const float* slopes = nullptr;
};
Prepared prepare_quantized_conv(const Context& context, const QuantizedConv& layer);

// As those for float32 above. The transposed one has one group.
Prepared prepare_conv_chain(const Context& context, const QuantizedConv& first, const QuantizedConv& second,
                            const QuantizedConv* third);
Prepared prepare_pass_and_conv(const Context& context, const Elementwise& pass, const QuantizedConv& conv);
Prepared prepare_quantized_transposed(const Context& context, const QuantizedConv& layer);

// What the packings of those two depend on, beside the weight.
std::string transposed_use(const ConvShape& shape);
inline std::string quantized_use(const Quantization& input) { return "zero point " + std::to_string(input.zero_point); }

// Writes the zero-point compensation of every output as [output channel][depth][height][width].
// `zero_points` holds zx for each input channel.
void zero_point_compensation(const Context& context, const ConvShape& shape, const Filter& filter,
                             const int32_t* zero_points, bool padding_only, int32_t* output);

// For a single call: runs a layer on the tensors that its problem points to.
template <class Problem>
void convolve(const Context& context, const Layer& layer, const Problem& problem) {
  const void* input = problem.input.data;
  latest_algorithm() = layer.algorithm;
  run_layer(context, layer, {&input, problem.epilogue.residual, nullptr, problem.epilogue.output});
}

}  // namespace torch_ext
