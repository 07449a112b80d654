// Adds, subtracts, multiplies or divides two tensors of any strides, in one pass.
#pragma once

#include <vector>

#include "ops/layer.h"

namespace torch_ext {

struct BroadcastAxis {
  int64_t size = 1;
  int64_t left = 0, right = 0, output = 0;  // strides; 0 broadcasts
};

// The job gives only the operation and the activations.
Prepared prepare_broadcast(const Context& context, std::vector<BroadcastAxis> axes, const ArithmeticJob& job);

}  // namespace torch_ext
