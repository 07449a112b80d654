#pragma once

#include "base/dims.h"
#include "ops/layer.h"

namespace torch_ext {

// Copies a tensor that is not empty from any strides to any others.
Prepared prepare_strided_copy(const Context& context, const Dims& sizes, const Dims& from, const Dims& to,
                              int64_t element_bytes);

}  // namespace torch_ext
