#pragma once

#include "engine/plan.h"

namespace torch_ext::engine {

// Orders the stages, lays the temporaries out in the arena, and tells each stage what to wait for.
void schedule(Plan& plan);

}  // namespace torch_ext::engine
