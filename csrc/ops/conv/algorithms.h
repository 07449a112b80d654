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

// For stride 1 or, in floats with one group and no dilation, one below the filter's size.
template <class F>
Prepared prepare_winograd(const Context& context, const ConvProblem<F>& problem, int tile);

// A float32 convolution, and the target that it runs on.
struct Targeted {
  Context context;
  ConvProblem<Float32> problem;
};

// A direct layer, a depthwise one and, if there is one, a 1x1 one. Null where they had better run apart.
Prepared prepare_bottleneck(const Targeted& expand, const Targeted& depthwise, const Targeted* project);

// `pointwise` is a 1x1 layer that reads the result of the pass.
Prepared prepare_staged(const Elementwise& pass, const Targeted& pointwise);

}  // namespace torch_ext
