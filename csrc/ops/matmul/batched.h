#pragma once

#include "base/dims.h"
#include "ops/layer.h"

namespace torch_ext {

// A matrix multiplication for each index of `batch`. The product gives the sizes and strides of one.
struct BatchedProducts {
  Product<float> product;
  Dims batch;
  Dims a_strides, b_strides, c_strides;  // 0 broadcasts
};

Prepared prepare_batched_products(const Context& context, const BatchedProducts& products);

}  // namespace torch_ext
