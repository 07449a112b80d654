// Direct convolution: a matrix product for each box of pixels and panel of weights.
#pragma once

#include <optional>

#include "ops/conv/large_quads.h"
#include "ops/conv/output_block.h"
#include "ops/conv/padded_taps.h"
#include "ops/conv/panel_weights.h"
#include "ops/conv/rounded_filter.h"
#include "ops/conv/sparsity.h"
#include "ops/conv/window_rows.h"
#include "ops/linear/linear.h"
#include "ops/pairing/pairing.h"
#include "ops/rounding/rounded_tensor.h"

namespace torch_ext {

template <class F>
class Direct {
  using KernelInput = typename F::KernelInput;
  using Weight = typename F::Weight;

  struct Pack {
    const Direct& direct;
    void operator()(FilterColumns columns, Weight* to) const {
      pack_runs<F>(direct.context_, direct.shape_, direct.problem_.filter, columns, direct.run_taps_, to);
    }
  };

 public:
  using Weights = PanelWeights<Weight, Pack>;

  // With `shares_packing`, heavy weights are cut so that two threads can each pack half, and not as Winograd's are.
  Direct(const Context& context, const ConvProblem<F>& problem, bool shares_packing = false)
      : context_(context),
        problem_(problem),
        shape_(problem.shape),
        kernels_(context.products<F>()),
        panels_(kernels_, shape_, shares_packing && F::kUnit == 1 && has_heavy_weights()),
        run_taps_(taps_per_run(shape_)),
        depth_(packed_depth<F>(shape_, run_taps_)) {
    if constexpr (std::is_same_v<F, Float32>) {
      if (problem.int16)
        rounded_.emplace(context, problem, key(), panels_, shape_.taps() / run_taps_, run_taps_ * shape_.in_channels,
                         Pack{*this});
      if (problem.paired) prepare_pairs();
    }
  }

  const FilterPanels& panels() const { return panels_; }
  const std::optional<RoundedFilter>& rounded() const { return rounded_; }
  bool is_paired() const { return paired_.has_value(); }
  int64_t most_sparse_panels() const { return kSparseVectors / kernels_.panel_vectors; }

  // In vector multiplies.
  double work() const {
    constexpr int64_t kLoadCost = 8;  // of fetching a vector of weights from memory
    const double vectors = static_cast<double>(panels_.padded_columns()) / kernels_.lanes;
    return vectors * static_cast<double>(depth_) / F::kUnit * static_cast<double>(volume(shape_.outputs()) + kLoadCost);
  }

  int64_t weight_bytes() const { return panels_.padded_columns() * depth_ * (rounded_ ? 2 : int64_t{sizeof(Weight)}); }

  // Only weights that are kept are searched for infinities, and so only they skip zeros.
  Weights weights(bool used_once) const {
    Filter filter = problem_.filter;
    if (rounded_) filter.kept = nullptr;  // floats serve only the rare rows that cannot be rounded
    const Keep keep = !std::is_same_v<F, Float32> || filter.kept == nullptr ? Keep::as_packed
                      : filter.narrow != Dtype::other                       ? Keep::narrow
                                                                            : Keep::searched;
    return {context_, filter, key(), panels_, depth_, used_once || rounded_, Pack{*this}, keep};
  }

  BlockRequest block_request() const {
    constexpr double kPatchShare = 3.0 / 16;  // of L2, for a box's input, beside a chunk of weights
    constexpr int64_t kFewestPixels = 64;     // in a box; with fewer, weights cannot arrive from L3 in time
    constexpr int64_t kMorePixels = 120;      // the same, beside paired products or a slow L3
    constexpr int64_t kMostPixels = 256;      // keeps the tables of rows in L1
    const int64_t pixel_bytes = rounded_ ? depth_ * int64_t{sizeof(int16_t)}
                                : paired_
                                    ? depth_ * int64_t{sizeof(float)}
                                    : shape_.in_channels * int64_t{sizeof(KernelInput)} * shape_.pixels_per_output();
    // A box costs as much to set up as a few dozen of the thinnest pixels do to compute.
    constexpr int64_t kThinPixel = 1024;  // multiply-adds
    const int64_t most_pixels = kMostPixels * (depth_ * shape_.out_channels <= kThinPixel ? 4 : 1);
    const Extents outputs = shape_.outputs();
    const bool heavy = has_heavy_weights();
    // A Xeon's cores are slow to read each other's results. Each had better keep its pixels from layer to layer.
    constexpr int64_t kFewestOwnPixels = 60;
    const bool keeps_pixels = context_.runs_on_xeon() && volume(outputs) >= kFewestOwnPixels * context_.threads.count;
    const bool needs_more = paired_ || (rounded_ && context_.pairs_products()) || context_.runs_on_xeon();
    return {.extents = outputs,
            // Weights that outweigh a small image are better read once than the image is kept in L2.
            .size = heavy && volume(outputs) <= kMostPixels
                        ? kMostPixels
                        : bounded(share_of_l2(kPatchShare) / pixel_bytes, needs_more ? kMorePixels : kFewestPixels,
                                  most_pixels),
            .rows = smaller(shape_.axes[kHeight].taps, 4),
            .columns = panels_.count(),
            .heavy_weights = heavy && !keeps_pixels};
  }

  void compute(const Box& box, Range slice, const Weights& weights, const Source<typename F::Input>& source,
               const Destination<F>& to, bool input_in_cache = false) const {
    const WindowRows<F> windows(context_, problem_, source, box, panels_.inputs(slice));
    GemmJob<F> rows = windows.job();
    rows.cold_input = !windows.are_copied() && !input_in_cache && prefetches();
    int64_t* const output_rows = windows.output_rows();
    if constexpr (std::is_same_v<F, Float32>) {
      if (rounded_) return round_and_multiply(rows, output_rows, extents_of(box), slice, weights, to);
      if (paired_) {
        const Scratch<float> memory(rows.rows * paired_->row_stride());
        paired_->pair(context_, rows, memory.data(), weights.known_finite() ? kLeastPairedDensity : 0);
        const PairedRows paired(context_, *paired_, memory.data(), rows.rows);
        return multiply(rows, output_rows, box, slice, weights, to, &paired);
      }
    }
    multiply(rows, output_rows, box, slice, weights, to);
  }

  // The same, for a layer whose pixels form one row, and whose input has been rounded.
  void compute(const Box& box, Range slice, const Weights& weights, const RoundedTensor& tensor, void* input,
               const Destination<F>& to) const
    requires std::is_same_v<F, Float32>
  {
    const Range pixels = box[kWidth];
    tensor.prefetch(input, pixels);
    const Scratch<int64_t> offsets(2 * pixels.size());
    int64_t* const output_rows = &offsets[pixels.size()];
    list_offsets(extents_of(box), {0, 0, 0, depth_}, 0, offsets.data());
    const GemmJob<F> floats{.input = tensor.floats(input, pixels.begin),
                            .input_rows = offsets.data(),
                            .rows = pixels.size(),
                            .runs = offsets.data(),
                            .run_count = 1,
                            .run_length = depth_,
                            .output_rows = output_rows};
    multiply_rounded(tensor.rounded(context_, input, pixels), false, floats, output_rows, extents_of(box), slice,
                     weights, to);
  }

 private:
  bool has_heavy_weights() const { return shape_.group_outputs() * shape_.taps() > volume(shape_.outputs()); }
  PackingKey key() const { return {&kernels_.gemm, shape_.groups, run_taps_}; }

  void prepare_pairs() {
    const Filter& filter = problem_.filter;
    paired_.emplace(context_, Panels(kernels_, shape_.out_channels), depth_, *filter.kept,
                    PackingKey{.part = filter.part, .region = filter.region},
                    [&](int64_t panel, float* to) { Pack{*this}(panels_.columns(panel), to); });
    if (!paired_->suit_pairs()) paired_.reset();
  }

  // Beside a short sum, the instructions that fetch rows cost more than they save: 15% on Zen 3 and on Zen 5.
  // A Xeon waits for a burst of them, and gains nothing.
  bool prefetches() const {
    const int64_t longest_short_sum = context_.target->isa >= Isa::avx512 ? 32 : 64;
    return depth_ > longest_short_sum && !context_.runs_on_xeon();
  }

  // Aims a job at the outputs of some panels.
  GemmJob<F> job_for(GemmJob<F> job, Range panels, const OutputBlock<F>& output, const Destination<F>& to,
                     typename F::Sum* sums) const {
    const int64_t width = panels_.columns(panels.begin).width;
    job.weight_stride = width * F::kUnit;
    job.columns = panels_.outputs(panels).size();
    job.sums = sums;
    job.sums_stride = width * panels.size();
    job.epilogue = output.epilogue();
    job.channel = panels_.outputs(panels).begin;
    job.cold_output = !to.in_cache && !output.staged() && prefetches();
    return job;
  }

  // Takes the rows through each panel of the slice, or through several at once where that skips their zeros.
  void multiply(const GemmJob<F>& rows, int64_t* output_rows, const Box& box, Range slice, const Weights& weights,
                const Destination<F>& to, const PairedRows* paired = nullptr) const {
    const Extents extents = extents_of(box);
    const int64_t sparse_vectors =
        fewest_sparse_vectors(context_, plain_rows(rows, paired), panels_.vectors(slice), weights, dense_share_);
    const int64_t most_panels = sparse_vectors <= kSparseVectors ? most_sparse_panels() : 1;
    const Scratch<typename F::Sum> sums(rows.rows * most_panels * panels_.widest());
    const Scratch<Weight> fresh_weights(weights.scratch_size());
    std::optional<CellRows> cells;
    if (!cells_.empty() && paired == nullptr) cells.emplace(shape_, cells_, box);
    std::optional<LargeQuads> large;
    if constexpr (std::is_same_v<F, SaturatingQuads>) large.emplace(context_, rows);
    for (Range taken{slice.begin, slice.begin}; taken.end < slice.end;) {
      taken = panels_.alike({taken.end, slice.end}, most_panels);
      const bool sparse = panels_.vectors(taken) >= sparse_vectors;
      if (!sparse) taken.end = taken.begin + 1;
      const OutputBlock<F> output(to.epilogue, to.layout, to.first, extents, panels_.outputs(taken));
      if (taken.begin == slice.begin || to.layout.channel_stride != 1) {
        list_offsets(extents, output.strides(), output.origin(), output_rows);
      }
      GemmJob<F> job = job_for(rows, taken, output, to, sums.data());
      job.input += (panels_.group(taken.begin) - panels_.group(slice.begin)) * shape_.group_inputs();
      job.weights = weights.get(taken.begin, fresh_weights);
      job.upcoming = weights.after(taken.end - 1, slice);
      job.cold_input &= taken.begin == slice.begin;
      if constexpr (std::is_same_v<F, Float32>) {
        if (paired != nullptr) multiply_paired(*paired, job, taken, slice, weights);
        job = plain_rows(job, paired);
        if (sparse) multiply_sparse(context_, job, taken.size(), job.weight_stride * depth_);
      }
      if constexpr (std::is_same_v<F, SaturatingQuads>) large->compensate(job);
      if (!sparse && job.rows > 0) cells ? cells->multiply(context_, job) : multiply_panel(context_, job);
      output.flush(context_);
    }
  }

  // One panel at a time, of those that the job is aimed at.
  void multiply_paired(const PairedRows& paired, GemmJob<F> job, Range panels, Range slice,
                       const Weights& weights) const {
    job.sums_stride = job.weight_stride;
    for (int64_t panel = panels.begin; panel < panels.end; ++panel, job.weights += job.weight_stride * depth_) {
      job.channel = panels_.columns(panel).channels.begin;
      job.columns = panels_.columns(panel).channels.size();
      job.upcoming = weights.after(panel, slice);
      paired.multiply(job);
    }
  }

  static GemmJob<F> plain_rows(const GemmJob<F>& job, const PairedRows* paired) {
    if constexpr (std::is_same_v<F, Float32>) {
      if (paired != nullptr) return paired->plain().of(job);
    }
    return job;
  }

  // Each window is rounded on its own, so no other pixel, let alone image, affects its bits.
  void round_and_multiply(const GemmJob<F>& rows, int64_t* output_rows, const Extents& extents, Range slice,
                          const Weights& weights, const Destination<F>& to) const {
    const RoundedRows rounded(context_, rounded_->sections(), panels_.outputs(slice).size(), rows.rows, rows.run_count);
    bool ordinary = true;
    for (int64_t run = 0; run < rows.run_count; ++run)
      ordinary &= rounded.fill({0, rows.rows}, run, rows.input + rows.runs[run], rows.input_rows, rounded_->balance());
    multiply_rounded(rounded, ordinary, rows, output_rows, extents, slice, weights, to);
  }

  // `rows` holds the floats of those that are spoiled. There are none if they are known to be `ordinary`.
  void multiply_rounded(const RoundedRows& rounded, bool ordinary, const GemmJob<F>& rows, int64_t* output_rows,
                        const Extents& extents, Range slice, const Weights& weights, const Destination<F>& to) const {
    RowSubset spoiled(ordinary ? 0 : rows.rows);
    for (int64_t row = 0; !ordinary && row < rows.rows; ++row) {
      if (rounded.is_spoiled(row)) spoiled.add(row);
    }
    const Scratch<float> sums(rows.rows * panels_.widest());
    for (int64_t panel = slice.begin; panel < slice.end; ++panel) {
      const OutputBlock<F> output(to.epilogue, to.layout, to.first, extents, panels_.columns(panel).channels);
      if (panel == slice.begin || output.staged())
        list_offsets(extents, output.strides(), output.origin(), output_rows);
      GemmJob<F> job = job_for(rows, {panel, panel + 1}, output, to, sums.data());
      job.upcoming = rounded_->panel(panel_after(panel, slice));
      if (spoiled.count() < rows.rows) rounded.multiply(rounded.job(job, rounded_->panel(panel)));
      if (spoiled.count() > 0) multiply_spoiled(spoiled.of(job), weights, panel);
      output.flush(context_);
    }
  }

  // A classifier's pooled features may be spoiled in every call, and packing would take most of its time.
  void multiply_spoiled(GemmJob<F> job, const Weights& weights, int64_t panel) const {
    const Filter& filter = problem_.filter;
    const bool is_few = volume(shape_.outputs()) <= kMostMatvecRows && !context_.strict;
    if (is_few && shape_.taps() == 1 && filter.layout.channel_stride == 1 && filter.pieces.empty()) {
      const int64_t stride = filter.layout.strides[kBatch];
      const FloatMatrix matrix{filter.data, filter.narrow == Dtype::other ? Dtype::float32 : filter.narrow, 1, stride};
      for (int64_t row = 0; row < job.rows; ++row) {
        context_.rows().matvec_by_dots({job.input + job.input_rows[row] + job.runs[0], 0, 1,
                                        matrix.from(0, job.channel).data, float_type(matrix.dtype), stride, depth_,
                                        job.columns, job.sums + row * job.sums_stride, job.sums_stride});
      }
      return kernels_.finish({job.sums, job.sums_stride, job.rows, job.columns, job.output_rows, 0, job.channel},
                             *job.epilogue);
    }
    const Scratch<Weight> fresh_weights(weights.scratch_size());
    job.weights = weights.get(panel, fresh_weights);
    multiply_in_chunks(context_, job, kernels_.gemm);
  }

  const Context& context_;
  const ConvProblem<F>& problem_;
  const ConvShape& shape_;
  const ProductKernels<F>& kernels_;
  const FilterPanels panels_;
  const int64_t run_taps_;
  const int64_t depth_;
  const std::vector<TapCell> cells_ = may_skip_padding<F>(context_, problem_)
                                          ? tap_cells(shape_, F::kUnit, larger(kChunkDepth, chunk_depth(context_)))
                                          : std::vector<TapCell>{};
  const double dense_share_ = share_inside(shape_, cells_);
  std::optional<RoundedFilter> rounded_;
  std::optional<PairedColumns> paired_;
};

}  // namespace torch_ext
