#pragma once

#include "ops/conv/conv.h"

namespace torch_ext {

// An int8 convolution with its compensation, its algorithm and its format.
struct Int8Plan {
  ConvProblem<Int16Pairs> problem;
  Plan plan;
  bool quads = false;
  std::vector<std::shared_ptr<const void>> terms;  // that the problem points to

  void lend_terms(Layer& layer) const {
    for (const auto& each : terms) layer.keep_alive(each);
  }
};

Int8Plan plan_int8_conv(const Context& context, ConvProblem<Int16Pairs> problem);
Prepared prepare_int8_plan(const Context& context, const Int8Plan& planned);

}  // namespace torch_ext
