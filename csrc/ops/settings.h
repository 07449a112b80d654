// Process-wide choices: the target, strict mode, and the algorithm that a test forces.
#pragma once

#include <string>
#include <vector>

#include "ops/context.h"

namespace torch_ext {

// The targets that are built and that this CPU runs, slowest first.
std::vector<std::string> supported_targets();

// Throws std::invalid_argument while TORCH_EXT_ISA names no target.
Context current_context(Threads threads);

void set_strict(bool on);

// For tests and benchmarks. "emulated" runs the 16-lane and VNNI code on any CPU; "" restores the default.
void force_target(const std::string& name);
void force_algorithm(const std::string& name);

}  // namespace torch_ext
