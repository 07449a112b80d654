#include "engine/sliding_windows.h"

#include <algorithm>
#include <utility>

#include "base/memory.h"

namespace torch_ext::engine {
namespace {

constexpr Range kNothing{INT64_MAX, 0};

void include(Range& bytes, Range rows, int64_t row_bytes) {
  bytes = {smaller(bytes.begin, rows.begin * row_bytes), larger(bytes.end, rows.end * row_bytes)};
}

// Works back from the last stage. `made` holds the row at which each stage has stopped. It goes on from there even if
// its readers skip rows, so no window has a gap. The step's windows are the bytes that it reads and writes.
ChainStep next_step(const StageChain& chain, Range last_rows, std::vector<int64_t>& made) {
  ChainStep step{std::vector<Range>(chain.stages.size()), std::vector<Range>(chain.buffers.size(), kNothing)};
  for (int64_t index = std::ssize(chain.stages) - 1; index >= 0; --index) {
    const RowGeometry& geometry = chain.rows[index];
    Range rows = last_rows;
    if (const int64_t window = chain.window_of(chain.stages[index].output.buffer); window != kNone) {
      Range& bytes = step.windows[window];
      if (bytes == kNothing) continue;
      rows = geometry.whole_tiles({bytes.begin / geometry.output_bytes, ceil_div(bytes.end, geometry.output_bytes)});
      if (made[index] != kNone) rows.begin = made[index];
      if (rows.size() <= 0) continue;
      include(bytes, rows, geometry.output_bytes);
    }
    step.rows[index] = rows;
    made[index] = rows.end;
    each_row_operand(chain.stages[index], geometry, [&](const Address& operand, int64_t row_bytes, bool like_output) {
      if (const int64_t window = chain.window_of(operand.buffer); window != kNone)
        include(step.windows[window], like_output ? rows : geometry.rows_read_by(rows), row_bytes);
    });
  }
  return step;
}

// A window keeps what has been made until no later step reads it. It begins at a cache line, as a whole buffer does.
void keep_between_steps(std::vector<ChainStep>& steps, size_t window) {
  int64_t end = 0;
  for (ChainStep& step : steps) end = step.windows[window].end = larger(end, step.windows[window].end);
  int64_t begin = end;
  for (auto step = steps.rbegin(); step != steps.rend(); ++step)
    begin = step->windows[window].begin = smaller(begin, step->windows[window].begin) / kCacheLine * kCacheLine;
}

}  // namespace

int64_t StageChain::window_of(int64_t buffer) const {
  const auto found = std::ranges::find(buffers, buffer);
  return found == buffers.end() ? kNone : found - buffers.begin();
}

std::vector<ChainStep> chain_steps(const StageChain& chain, int64_t begin, std::span<const int64_t> ends) {
  std::vector<int64_t> made(chain.stages.size(), kNone);
  std::vector<ChainStep> steps;
  for (const int64_t end : ends) steps.push_back(next_step(chain, {std::exchange(begin, end), end}, made));
  for (size_t window = 0; window < chain.buffers.size(); ++window) keep_between_steps(steps, window);
  return steps;
}

std::vector<int64_t> window_sizes(std::span<const ChainStep> steps) {
  std::vector<int64_t> sizes(steps[0].windows.size());
  for (const ChainStep& step : steps) {
    for (size_t window = 0; window < sizes.size(); ++window)
      sizes[window] = larger(sizes[window], round_up(step.windows[window].size(), kCacheLine));
  }
  return sizes;
}

}  // namespace torch_ext::engine
