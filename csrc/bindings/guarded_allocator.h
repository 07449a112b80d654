// For tests: puts each result against a page that faults when it is touched.
#pragma once

#include <c10/core/Allocator.h>

#include <string>

#include "base/memory.h"

namespace torch_ext {

// `side` is "before", "after", or "" for off.
void guard_outputs(const std::string& side);

// Null while it is off.
c10::Allocator* guarded_allocator();

// Memory from it, for a temporary of the engine.
Buffer guarded_buffer(int64_t bytes);

}  // namespace torch_ext
