#pragma once

#include "engine/plan.h"

namespace torch_ext::engine {

// Puts a 16-bit tensor, and a stage that makes it, before each int16 layer that asks for one. It changes no bit.
void round_inputs_apart(Plan& plan);

}  // namespace torch_ext::engine
