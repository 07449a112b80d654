#pragma once

#include "engine/plan.h"

namespace torch_ext::engine {

// Fuses consecutive stages where the values between them would leave the cache. It changes no bit.
void fuse_depth_first(const Context& context, Plan& plan);

}  // namespace torch_ext::engine
