// The windows of a box of outputs, as the rows of a matrix product. They are read where they lie, or else in a patch.
#pragma once

#include <optional>

#include "ops/conv/patch.h"
#include "ops/conv/plan.h"

namespace torch_ext {

// A 1x1 filter does not care where rows end, so rows that adjoin become one, and boxes can be cut anywhere.
template <class Problem>
Problem with_rows_joined(Problem problem) {
  Window& across = problem.shape.axes[kWidth];
  for (const int axis : {kHeight, kDepth, kBatch}) {
    Window& outer = problem.shape.axes[axis];
    const auto adjoins = [&](const Layout& layout) {
      return outer.input == 1 || layout.strides[axis] == across.input * layout.strides[kWidth];
    };
    if (!is_pointwise(across) || !is_pointwise(outer) || !adjoins(problem.input.layout) || !adjoins(problem.output))
      break;
    across.input = across.output = across.input * outer.input;
    outer = {};
  }
  return problem;
}

// True if the box reads no padding, and the kernel can take the input as it is.
template <class F>
bool reads_in_place(const ConvProblem<F>& problem, const Box& box) {
  const ConvShape& shape = problem.shape;
  const Layout& layout = problem.input.layout;
  const int64_t run_taps = taps_per_run(shape);
  if (!std::is_same_v<typename F::KernelInput, typename F::Input> || problem.input.is_signed) return false;
  if (layout.channel_stride != 1 || (run_taps > 1 && layout.strides[kWidth] != shape.in_channels)) return false;
  if (run_taps * shape.group_inputs() % F::kUnit != 0) return false;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (!is_inside(spanning_axis(shape.axes[axis], box[axis]), shape.axes[axis])) return false;
  }
  return true;
}

template <class F>
class WindowRows {
  using KernelInput = typename F::KernelInput;

 public:
  WindowRows(const Context& context, const ConvProblem<F>& problem, const Source<typename F::Input>& source,
             const Box& box, Range inputs)
      : offsets_(2 * volume(extents_of(box)) + problem.shape.taps()) {
    const ConvShape& shape = problem.shape;
    const Extents extents = extents_of(box);
    const int64_t run_taps = taps_per_run(shape);
    Extents run_extents = shape.filter();
    run_extents[kWidth] /= run_taps;
    const int64_t pixels = volume(extents);
    job_ = {.input_rows = &offsets_[pixels],
            .rows = pixels,
            .runs = &offsets_[2 * pixels],
            .run_count = volume(run_extents),
            .run_length = round_up(run_taps * shape.group_inputs(), F::kUnit),
            .output_rows = offsets_.data()};

    Region region = region_under(shape, box, source.layout.channel_stride != 1);
    Extents strides = problem.input.layout.strides;
    if (reads_in_place<F>(problem, box)) {
      job_.input = reinterpret_cast<const KernelInput*>(source.data) + inputs.begin;
      for (int axis = 0; axis < kAxes; ++axis) {
        job_.input += region[axis].origin * strides[axis];
        region[axis].output_step = extents[axis] > 1 ? shape.axes[axis].stride : 0;
        region[axis].tap_step = run_extents[axis] > 1 ? shape.axes[axis].dilation : 0;
      }
    } else {
      job_.input = patch_.emplace(context, shape, source, region, inputs, inputs.size()).data();
      strides = patch_->strides();
    }
    list_offsets(extents, stepped(strides, region, &PatchAxis::output_step), 0, &offsets_[pixels]);
    list_offsets(run_extents, stepped(strides, region, &PatchAxis::tap_step), 0, &offsets_[2 * pixels]);
  }

  const GemmJob<F>& job() const { return job_; }
  int64_t* output_rows() const { return offsets_.data(); }  // the job's, for the caller to fill
  bool are_copied() const { return patch_.has_value(); }

 private:
  const Scratch<int64_t> offsets_;
  std::optional<Patch<KernelInput>> patch_;
  GemmJob<F> job_;
};

}  // namespace torch_ext
