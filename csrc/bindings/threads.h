#pragma once

#include "ops/context.h"

namespace torch_ext {

// The settings of the moment, on PyTorch's own thread pool.
Context aten_context();

}  // namespace torch_ext
