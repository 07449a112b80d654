#pragma once

#include "ops/layer.h"

namespace torch_ext {

// Copies whole float32 pixels. The second input holds an int32 for each of the output's: the number of the first
// input's pixel that goes there, counted from 1. Any other number gives zeros.
struct Gathering {
  int64_t from = 0, to = 0;  // pixels
  int64_t channels = 0;
  int64_t input_stride = 0, place_stride = 0, output_stride = 0;
};

Prepared prepare_gather(const Context& context, const Gathering& problem);

}  // namespace torch_ext
