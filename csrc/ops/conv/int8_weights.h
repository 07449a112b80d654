// What the exact int8 operators need to know of a filter before they multiply.
#pragma once

#include <vector>

#include "ops/context.h"
#include "ops/conv/problem.h"

namespace torch_ext {

struct WeightSummary {
  // For each output channel, -sum of zx (w - zw), with zx shifted into uint8 as the input is. Padding is
  // staged as zx, so this one term serves the border as well as the interior.
  std::vector<int32_t> compensation;
  std::vector<int32_t> worst_case;  // the largest |sum| that any input gives
  std::vector<int32_t> totals;      // of w - zw
  int64_t largest_one_sided = 0;    // the largest sum of a channel's positive w - zw, or of its negative ones
  bool fits_int8 = true;            // every w - zw does
};

// Throws std::invalid_argument if a sum could pass int32.
WeightSummary summarize_weights(const Context& context, const ConvShape& shape, const Filter& filter,
                                const Source<uint8_t>& input);

}  // namespace torch_ext
