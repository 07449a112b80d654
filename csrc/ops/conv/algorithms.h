// The convolution algorithms. Each takes a problem with at least one output and one input channel.
#pragma once

#include "ops/conv/conv_layer.h"
#include "ops/elementwise/elementwise.h"

namespace torch_ext {

// One matrix product for each group, on pixels where they lie.
template <class F>
Prepared prepare_direct(const Context& context, const ConvProblem<F>& problem);

// For groups that fit inside one vector.
template <class F>
Prepared prepare_depthwise(const Context& context, const ConvProblem<F>& problem);

// For groups with few output channels.
template <class F>
Prepared prepare_planar(const Context& context, const ConvProblem<F>& problem);

// For one group with at most kDotsColumns output channels.
Prepared prepare_dots(const Context& context, const ConvProblem<Float32>& problem);

// For stride 1 or, in floats with one group and no dilation, one below the filter's size.
template <class F>
Prepared prepare_winograd(const Context& context, const ConvProblem<F>& problem, int tile);

// A convolution, and the target that it runs on.
template <class F>
struct Targeted {
  Context context;
  ConvProblem<F> problem;
};

// A direct layer, a depthwise one and, if there is one, a 1x1 one. Null where they had better run apart.
template <class F>
Prepared prepare_bottleneck(const Targeted<F>& expand, const Targeted<F>& depthwise, const Targeted<F>* project);

// `pointwise` is a 1x1 layer that reads the result of the pass. Null unless its outputs are evenly spaced.
template <class F>
Prepared prepare_staged(const Elementwise& pass, const Targeted<F>& pointwise);

}  // namespace torch_ext
