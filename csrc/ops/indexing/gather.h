// Copies the rows that index tensors pick, as an embedding does.
#pragma once

#include <vector>

#include "base/dims.h"
#include "base/dtype.h"
#include "ops/layer.h"

namespace torch_ext {

// What an index outside its dimension gives.
enum class OutOfRange : uint8_t { raises, wraps_once, gives_zeros };

// The first input is the data, and the others are the indices. Strides are along `sizes`, and 0 broadcasts.
struct Gather {
  struct Index {
    Dtype dtype;  // int64 or int32
    Dims strides;
    int64_t limit = 0;
    int64_t data_stride = 0;
  };
  Dims sizes;  // of the result, without its row
  Dims data_strides, output_strides;
  std::vector<Index> indices;
  int64_t row_bytes = 0;  // adjacent on both sides
  int64_t element_bytes = 0;
  OutOfRange out_of_range = OutOfRange::raises;
};

// The layer throws std::out_of_range before it reads outside the data.
Prepared prepare_gather(const Context& context, Gather gather);

}  // namespace torch_ext
