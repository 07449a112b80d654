// Writes slices into the places along one dimension that a vector of indices names, as index_copy does.
#pragma once

#include "base/dims.h"
#include "ops/layer.h"

namespace torch_ext {

// The first input is the source, and the second the int64 indices. Of two equal ones, the later wins.
struct Scatter {
  Dims sizes;  // of the source
  Dims source_strides, output_strides;
  int64_t axis = 0;
  int64_t limit = 0;  // the output's size along it
  int64_t index_stride = 0;
  int64_t element_bytes = 0;
  bool wraps = false;  // a negative index counts from the end
};

// The layer throws std::out_of_range before it writes anything.
Prepared prepare_scatter(const Context& context, const Scatter& scatter);

}  // namespace torch_ext
