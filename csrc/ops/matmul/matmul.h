#pragma once

#include "ops/context.h"

namespace torch_ext {

// With beta 0, c is not read. Takes a product with at least one output and a depth of at least 1.
template <class T>
void matmul(const Context& context, const Product<T>& product);

}  // namespace torch_ext
