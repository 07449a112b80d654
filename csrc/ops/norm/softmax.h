// Softmax along the middle axis of outer x length x inner values.
#pragma once

#include "ops/layer.h"

namespace torch_ext {

struct Softmax {
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;
  int64_t input_stride = length * inner;  // along the outer axis
  int64_t output_stride = length * inner;
};

Prepared prepare_softmax(const Context& context, const Softmax& softmax);

}  // namespace torch_ext
