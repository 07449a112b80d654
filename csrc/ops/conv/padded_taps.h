// On a small image, many rows of a filter lie on the padding. Leaving those out changes no value.
#pragma once

#include <algorithm>

#include "ops/conv/plan.h"
#include "ops/panels.h"

namespace torch_ext {

// The output rows in `lines` whose filter row `tap` meets the image, counted from the first of them.
inline Range lines_inside(const Window& down, Range lines, int64_t tap) {
  return indices_inside(lines.begin * down.stride + tap * down.dilation - down.padding, down.stride, lines.size(),
                        down.input);
}

// The share of the products that is left; 1 where skipping would not pay for the extra pass over the sums.
inline double share_inside(const ConvShape& shape) {
  constexpr double kLargestShare = 0.92;
  constexpr int64_t kFewestPixels = 24;  // of an image, which reads the weights on its own
  const Window& down = shape.axes[kHeight];
  // Each run must be a chunk of its own, so that the others sum as they always do.
  const bool has_long_runs = 2 * taps_per_run(shape) * shape.group_inputs() > kChunkDepth;
  if (down.taps == 1 || !has_long_runs || shape.axes[kDepth].taps != 1) return 1;
  if (down.output * shape.axes[kWidth].output < kFewestPixels) return 1;
  double lines = 0;
  for (int64_t tap = 0; tap < down.taps; ++tap)
    lines += static_cast<double>(lines_inside(down, {0, down.output}, tap).size());
  const double share = lines / static_cast<double>(down.taps * down.output);
  return share <= kLargestShare ? share : 1;
}

// The job's rows are a box's pixels: `lines` of one image after another, each of `width`.
inline void multiply_inside(const Context& context, const GemmJob<Float32>& job, const Window& down, Range lines,
                            int64_t width) {
  std::fill_n(job.sums, job.rows * job.sums_stride, 0.0F);
  GemmJob<Float32> part = job;
  part.run_count = 1;
  part.add_sums = true;
  part.epilogue = nullptr;
  part.cold_output = false;
  for (int64_t run = 0; run < job.run_count; ++run) {
    const Range inside = lines_inside(down, lines, run * down.taps / job.run_count);
    const float* const next = part.weights + job.run_length * job.weight_stride;
    part.runs = job.runs + run;
    part.rows = inside.size() * width;
    part.upcoming = run + 1 < job.run_count ? next : job.upcoming;
    for (int64_t first = inside.begin * width; part.rows > 0 && first < job.rows; first += lines.size() * width) {
      part.input_rows = job.input_rows + first;
      part.sums = job.sums + first * job.sums_stride;
      multiply_panel(context, part);
    }
    part.weights = next;
  }
  context.products<Float32>().finish(
      {job.sums, job.sums_stride, job.rows, job.columns, job.output_rows, 0, job.channel}, *job.epilogue);
}

}  // namespace torch_ext
