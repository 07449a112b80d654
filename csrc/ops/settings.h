// Process-wide choices: the target, strict mode, and what a test forces.
#pragma once

#include <string>

#include "ops/context.h"

namespace torch_ext {

// Throws std::invalid_argument while TORCH_EXT_ISA names no target.
Context current_context(Threads threads);

void set_strict(bool on);

// For tests and benchmarks. "" restores the default.
void force_target(const std::string& name);
void force_algorithm(const std::string& name);
void force_chaining(const std::string& name);  // "never" or "always"

}  // namespace torch_ext
