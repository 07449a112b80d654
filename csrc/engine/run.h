// Runs a plan, with all threads inside one parallel region.
#pragma once

#include <span>

#include "engine/plan.h"

namespace torch_ext::engine {

// Hears of each stage on the calling thread. Stages then run one at a time.
struct Observer {
  virtual ~Observer() = default;
  virtual void begin(const Stage& stage) = 0;
  virtual void end(const Stage& stage) = 0;
};

struct RunOptions {
  Observer* observer = nullptr;
  // For guard pages and sanitizers: gives each temporary memory of its own, in place of the arena.
  Buffer (*allocate)(int64_t bytes) = nullptr;
};

// `tensors` are the inputs, and then the outputs.
void run_plan(const Threads& threads, const Plan& plan, std::span<void* const> tensors, const RunOptions& options = {});

}  // namespace torch_ext::engine
