// For tests: puts each result against a page that faults when it is touched.
#pragma once

#include <c10/core/Allocator.h>

#include <string>

namespace torch_ext {

// `side` is "before", "after", or "" for off.
void guard_outputs(const std::string& side);

// Null while it is off.
c10::Allocator* guarded_allocator();

}  // namespace torch_ext
