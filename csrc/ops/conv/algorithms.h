// The convolution algorithms. Each takes a problem with at least one output and one input channel.
#pragma once

#include "ops/context.h"
#include "ops/conv/problem.h"

namespace torch_ext {

// One matrix product for each group, on pixels where they lie.
template <class F>
void direct_conv(const Context& context, const ConvProblem<F>& problem);

// For groups that fit inside one vector.
template <class F>
void depthwise_conv(const Context& context, const ConvProblem<F>& problem);

bool suits_one_pass(const ConvShape& first, const ConvShape& second, int64_t threads);
// For shapes that suit it. The first's output, which is the second's input, is never stored, and needs no place.
void direct_then_depthwise(const Context& context, const ConvProblem<Float32>& first,
                           const ConvProblem<Float32>& second);

// For groups with few output channels.
template <class F>
void planar_conv(const Context& context, const ConvProblem<F>& problem);

// For stride 1 or, in floats with one group and no dilation, one below the filter's size.
template <class F>
void winograd_conv(const Context& context, const ConvProblem<F>& problem, int tile);

}  // namespace torch_ext
