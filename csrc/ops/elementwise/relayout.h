#pragma once

#include "ops/layer.h"

namespace torch_ext {

// A copy of an image from one layout to another.
struct Relayout {
  Extents extents{};  // with a depth of 1
  int64_t channels = 0;
  int64_t element_bytes = 4;  // 1, 4 or 8
  Layout from, to;
};

Prepared prepare_relayout(const Context& context, const Relayout& problem);

}  // namespace torch_ext
