// Shows a plan's stages to torch.profiler, and to torch_ext.profile.
#pragma once

#include "bindings/controls.h"
#include "engine/run.h"

namespace torch_ext {

// Null unless one of the two is watching the calling thread.
std::unique_ptr<engine::Observer> stage_observer();

Threads threads_to_run_on(const Threads& planned);

void start_timing(bool alone);
std::vector<controls::TimedStage> stop_timing();

}  // namespace torch_ext
