#pragma once

#include "engine/plan.h"

namespace torch_ext::engine {

// For each buffer, the stages from its first writer to its last user.
std::vector<Range> lifetimes(const Plan& plan);

// Orders the stages, and then lays out the arena.
void schedule(Plan& plan);

// Gives each temporary its room, and tells each stage what to wait for.
void lay_out_arena(Plan& plan);

}  // namespace torch_ext::engine
