#pragma once

#include "engine/sliding_windows.h"

namespace torch_ext::engine {

// One stage in the place of a chain's, whose layers it takes. A task is a list of steps.
Stage fuse_stages(const StageChain& chain, std::vector<std::vector<ChainStep>> tasks);

}  // namespace torch_ext::engine
