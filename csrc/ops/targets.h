// The targets that are built, and which of them this CPU runs.
#pragma once

#include <string>
#include <vector>

#include "kernels/target.h"

namespace torch_ext {

// Slowest first.
std::vector<std::string> supported_targets();

// The last one up to the name `cap`, or of all for "". Null if no target has that name.
const Target* best_target(const std::string& cap);

// Null unless it runs here. "emulated", which only tests use, runs the 16-lane and VNNI code on any CPU.
const Target* target_named(const std::string& name);

}  // namespace torch_ext
