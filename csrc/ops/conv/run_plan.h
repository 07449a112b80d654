#pragma once

#include "base/memory.h"
#include "ops/conv/algorithms.h"
#include "ops/conv/output_block.h"
#include "ops/conv/plan.h"

namespace torch_ext {

template <class F>
PlanRequest plan_request(const Context& context, const ConvProblem<F>& problem, int winograd_tiles) {
  const ProductKernels<F>& kernels = context.products<F>();
  return {.shape = problem.shape,
          .lanes = kernels.lanes,
          .panel_vectors = kernels.panel_vectors,
          .unit = F::kUnit,
          .multiplies_wide = context.multiplies_wide(),
          .winograd_tiles = winograd_tiles,
          .weights_kept = problem.filter.kept != nullptr,
          .forced = context.forced_algorithm};
}

// With no input channels every sum is zero, and only the epilogue is left.
template <class F>
void finish_empty_sums(const Context& context, const ConvProblem<F>& problem) {
  const int64_t channels = problem.shape.out_channels;
  const Scratch<typename F::Sum> zeros(channels);
  std::fill_n(zeros.data(), channels, 0);
  const Extents outputs = problem.shape.outputs();
  for_each_row(outputs, [&](const Extents& row) {
    const Extents extents{1, 1, 1, outputs[kWidth]};
    const OutputBlock<F> output(problem.epilogue, problem.output, offset_of(row, problem.output.strides), extents,
                                {0, channels});
    const Scratch<int64_t> rows(outputs[kWidth]);
    list_offsets(extents, output.strides(), output.origin(), rows.data());
    context.products<F>().finish({zeros.data(), 0, outputs[kWidth], channels, rows.data()}, *output.epilogue());
    output.flush(context);
  });
}

template <class F>
void run_plan(const Context& context, const ConvProblem<F>& problem, const Plan& plan) {
  latest_algorithm() = algorithm_name(plan);
  if (problem.shape.in_channels == 0) {
    finish_empty_sums<F>(context, problem);
  } else if (plan.algorithm == Algorithm::direct) {
    direct_conv<F>(context, problem);
  } else if (plan.algorithm == Algorithm::depthwise) {
    depthwise_conv<F>(context, problem);
  } else if (plan.algorithm == Algorithm::planar) {
    planar_conv<F>(context, problem);
  } else if constexpr (!std::is_same_v<F, Quads>) {
    winograd_conv<F>(context, problem, plan.tile);
  }
}

}  // namespace torch_ext
