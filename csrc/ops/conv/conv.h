// Convolution's entry points. Each takes a shape that has at least one output.
#pragma once

#include "ops/context.h"
#include "ops/conv/problem.h"

namespace torch_ext {

template <class T>
void float_conv(const Context& context, const ConvProblem<FloatFormat<T>>& problem);

// Runs a 2-D convolution and the one that reads its output, without storing that. It gives the values that two
// calls would. False, with nothing done, where two calls are the better way.
bool float_conv_pair(const Context& context, const ConvProblem<Float32>& first, const ConvProblem<Float32>& second);

// The transposed convolution whose windows map its outputs to its inputs: each holds the sizes and the
// filter, stride and padding that the user gave. One group, no dilation, and taps >= stride.
void transposed_conv(const Context& context, const ConvProblem<Float32>& problem);

// Sums (x - zx)(w - zw) exactly. The input's padding_pixel holds zx, and the epilogue's offset, if
// any, an int32 bias. Throws std::invalid_argument if a sum could pass int32.
void int8_conv(const Context& context, ConvProblem<Pairs> problem);

// Writes the zero-point compensation of every output as [output channel][depth][height][width].
// `zero_points` holds zx for each input channel.
void zero_point_compensation(const Context& context, const ConvShape& shape, const Filter& filter,
                             const int32_t* zero_points, bool padding_only, int32_t* output);

}  // namespace torch_ext
