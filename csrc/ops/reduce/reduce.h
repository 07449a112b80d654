// Reductions and running sums along the middle axis of outer x length x inner dense values, in float32 or int64.
// Floats add up in float64, in an order that does not depend on the threads.
#pragma once

#include "ops/layer.h"

namespace torch_ext {

enum class Reduction : uint8_t { sum, sum_of_squares, mean, max, min, argmax, argmin, cumsum };

struct Reduce {
  Reduction reduction = Reduction::sum;
  bool integers = false;
  int64_t outer = 1, length = 1, inner = 1;
};

// An extreme is NaN if any value is, and its place, an int64, is the first. Extremes need a length of 1 or more.
Prepared prepare_reduce(const Context& context, const Reduce& reduce);

}  // namespace torch_ext
