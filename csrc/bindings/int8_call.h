// The part of a call that all int8 convolutions share.
#pragma once

#include <vector>

#include "bindings/conv_geometry.h"

namespace torch_ext {

struct Int8Call {
  const char* op;
  const Tensor& input;
  const Tensor& weight;
  std::vector<int32_t> input_zero_points;   // one for each input channel
  std::vector<int32_t> weight_zero_points;  // one for each output channel
  bool keep_weights;

  void run(const ConvShape& shape, const QuantEpilogue& epilogue, const ConvLayouts& layouts) const;
};

}  // namespace torch_ext
