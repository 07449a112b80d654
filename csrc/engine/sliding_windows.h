// The steps of stages that run depth first. The last stage makes a few rows at each step, and the others only what
// those need. A value between them is then a window of rows, which slides down its image.
#pragma once

#include <span>

#include "engine/plan.h"

namespace torch_ext::engine {

// Consecutive stages. Only the last one's result is read by any other.
struct StageChain {
  std::span<Stage> stages;
  std::span<const RowGeometry> rows;  // of each stage
  std::vector<int64_t> buffers;       // that the other stages write

  // kNone for a buffer that is whole.
  int64_t window_of(int64_t buffer) const;
};

// Calls visit(address, bytes from row to row, whether it has the output's rows) for the inputs and the residual.
template <class Visit>
void each_row_operand(const Stage& stage, const RowGeometry& rows, Visit visit) {
  for (size_t i = 0; i < stage.inputs.size(); ++i) visit(stage.inputs[i], rows.input_bytes[i], false);
  if (stage.residual.buffer != kNoBuffer) visit(stage.residual, rows.residual_bytes, true);
}

struct ChainStep {
  std::vector<Range> rows;     // that each stage makes
  std::vector<Range> windows;  // the bytes of each buffer that must be at hand
};

// Step i ends at row ends[i] of the last stage, and the first begins at `begin`. They must not cut a tile.
std::vector<ChainStep> chain_steps(const StageChain& chain, int64_t begin, std::span<const int64_t> ends);

// The most bytes that each window holds at once.
std::vector<int64_t> window_sizes(std::span<const ChainStep> steps);

}  // namespace torch_ext::engine
