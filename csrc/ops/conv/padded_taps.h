// On a small image, many taps of a filter lie on the padding. Leaving those out changes no value, because sums are
// still cut into the same chunks.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "base/memory.h"
#include "ops/conv/blocks.h"
#include "ops/conv/plan.h"
#include "ops/conv/problem.h"
#include "ops/panels.h"

namespace torch_ext {

// Adjacent outputs along one axis, and the taps that meet the image for each of them.
struct Band {
  Range outputs, taps;
};
std::vector<Band> bands_of(const Window& window);

// A rectangle of outputs, which needs only some taps.
struct TapCell {
  Band down, across;
};

// They cover an image. None if too few products would be saved. `unit` is the format's.
std::vector<TapCell> tap_cells(const ConvShape& shape, int64_t unit, int64_t longest_chunk = kChunkDepth);

// The share of the products' time that is left.
double share_inside(const ConvShape& shape, const std::vector<TapCell>& cells);

// A quantized input is padded with its zero point.
template <class T>
bool pads_with_zeros(const Source<T>& source, int64_t channels) {
  const auto is_zero = [&](T value) { return value == static_cast<T>(source.is_signed ? 128 : 0); };
  const T* const pixel = source.padding_pixel;
  return source.border == Border::constant &&
         (pixel == nullptr ? is_zero(0) : std::all_of(pixel, pixel + channels, is_zero));
}

// Matrix registers take 16 rows at once, which is more than most cells have. Large quads are listed in the box's order.
template <class F>
bool may_skip_padding(const Context& context, const ConvProblem<F>& problem) {
  const bool uses_matrix =
      std::is_same_v<F, Bfloat16Pairs> || (std::is_same_v<F, ByteQuads> && context.target->matrix != nullptr);
  return !uses_matrix && !std::is_same_v<F, SaturatingQuads> &&
         pads_with_zeros(problem.input, problem.shape.in_channels);
}

// Some runs of a product, and the part of each that is needed, in elements.
struct NeededRuns {
  Range runs, depth;
  bool operator==(const NeededRuns&) const = default;
};

// The pixels of a box, sorted by cell.
class CellRows {
 public:
  CellRows(const ConvShape& shape, const std::vector<TapCell>& cells, const Box& box);

  // The job's rows are the box's pixels.
  template <class F>
  void multiply(const Context& context, GemmJob<F> job) const {
    const Scratch<int64_t> offsets(2 * job.rows);
    for (int64_t row = 0; row < job.rows; ++row) {
      offsets[row] = job.input_rows[pixels_[row]];
      offsets[job.rows + row] = job.output_rows[pixels_[row]];
    }
    job.input_rows = &offsets[0];
    job.output_rows = &offsets[job.rows];
    multiply_in_chunks(context, job, [&](const GemmJob<F>& chunk) {
      const int64_t first_run = chunk.runs - job.runs, before = chunk.depth_before * F::kUnit;
      const std::span<const Part> parts =
          parts_of({{first_run, first_run + chunk.run_count}, {before, before + chunk.run_length}}, F::kUnit);
      // The longest has the time to fetch the next weights.
      const Part& longest = *std::ranges::max_element(parts, {}, &Part::work);
      for (const Part& part : parts) multiply_part(context.products<F>(), chunk, part, &part == &longest);
    });
  }

 private:
  struct Group {
    const TapCell* cell;
    int64_t end;  // of its rows
  };

  // Rows that need the same runs, which count from the start of their chunk.
  struct Part {
    Range rows;
    NeededRuns needed;
    int64_t work() const { return rows.size() * needed.runs.size() * needed.depth.size(); }
  };

  NeededRuns needed(const TapCell& cell, const NeededRuns& chunk, int64_t unit) const;
  // The result lasts until the next call.
  std::span<const Part> parts_of(const NeededRuns& chunk, int64_t unit) const;

  template <class F>
  void multiply_part(const ProductKernels<F>& kernels, GemmJob<F> job, const Part& part, bool fetches) const {
    const Range rows = part.rows, runs = part.needed.runs, depth = part.needed.depth;
    if (!fetches) job.upcoming = nullptr;
    job.rows = rows.size();
    job.input_rows += rows.begin;
    job.output_rows += rows.begin;
    job.sums += rows.begin * job.sums_stride;
    if (runs.size() == 0) {
      if (!job.add_sums) std::fill_n(job.sums, job.rows * job.sums_stride, 0);
      if (job.epilogue != nullptr)
        kernels.finish({job.sums, job.sums_stride, job.rows, job.columns, job.output_rows, 0, job.channel},
                       *job.epilogue);
      return;
    }
    job.weights += (runs.begin * job.run_length + depth.begin) / F::kUnit * job.weight_stride;
    job.input += depth.begin;
    job.runs += runs.begin;
    job.run_count = runs.size();
    job.run_length = depth.size();
    kernels.gemm(job);
  }

  const ConvShape& shape_;
  const Scratch<int64_t> pixels_;
  const Scratch<Group> groups_;
  const Scratch<Part> parts_;
  int64_t count_ = 0;
};

}  // namespace torch_ext
