#pragma once

#include "base/memory.h"
#include "ops/conv/algorithms.h"
#include "ops/conv/output_block.h"
#include "ops/conv/padded_taps.h"
#include "ops/conv/plan.h"

namespace torch_ext {

template <class F>
PlanRequest plan_request(const Context& context, const ConvProblem<F>& problem, unsigned winograd_tiles) {
  const ProductKernels<F>& kernels = context.products<F>();
  return {.shape = problem.shape,
          .lanes = kernels.lanes,
          .panel_vectors = kernels.panel_vectors,
          .unit = F::kUnit,
          .is_float32 = std::is_same_v<F, Float32>,
          .multiplies_wide = context.multiplies_wide(),
          .runs_on_xeon = context.runs_on_xeon(),
          .skips_padding = may_skip_padding<F>(context, problem),
          .winograd_tiles = winograd_tiles,
          .weights_kept = problem.filter.kept != nullptr,
          .forced = context.forced_algorithm,
          .pair_cost = problem.int16 ? context.target->pair_cost : 0,
          .bfloat16 = problem.bfloat16 && context.multiplies_bfloat16(),
          .paired = std::is_same_v<F, Float32> && problem.filter.kept != nullptr && context.pairs_floats()};
}

// With no input channels every sum is zero, and only the epilogue is left.
template <class F>
class EmptySums final : public ConvLayer<F> {
 public:
  using ConvLayer<F>::ConvLayer;

 private:
  void compute(int64_t, const Source<typename F::Input>&, const typename F::Epilogue& epilogue) const override {
    const int64_t channels = this->shape_.out_channels;
    const Layout& layout = this->problem_.output;
    const Scratch<typename F::Sum> zeros(channels);
    std::fill_n(zeros.data(), channels, 0);
    const Extents outputs = this->shape_.outputs();
    for_each_row(outputs, [&](const Extents& row) {
      const Extents extents{1, 1, 1, outputs[kWidth]};
      const OutputBlock<F> output(epilogue, layout, offset_of(row, layout.strides), extents, {0, channels});
      const Scratch<int64_t> rows(outputs[kWidth]);
      list_offsets(extents, output.strides(), output.origin(), rows.data());
      this->context_.template products<F>().finish({zeros.data(), 0, outputs[kWidth], channels, rows.data()},
                                                   *output.epilogue());
      output.flush(this->context_);
    });
  }
};

template <class F>
Prepared prepare_plan(const Context& context, ConvProblem<F> problem, const Plan& plan) {
  problem.int16 = plan.int16;
  problem.paired = plan.paired;
  Prepared layer;
  if (problem.shape.in_channels == 0) {
    layer = std::make_unique<EmptySums<F>>(context, problem);
  } else if (plan.algorithm == Algorithm::depthwise) {
    layer = prepare_depthwise<F>(context, problem);
  } else if (plan.algorithm == Algorithm::planar) {
    layer = prepare_planar<F>(context, problem);
  } else if (plan.algorithm == Algorithm::dots) {
    if constexpr (std::is_same_v<F, Float32>) layer = prepare_dots(context, problem);
  } else if (plan.bfloat16) {
    if constexpr (std::is_same_v<F, Float32>) layer = prepare_direct<Bfloat16Pairs>(context, problem);
  } else if (plan.saturating) {
    if constexpr (std::is_same_v<F, Int16Pairs>) layer = prepare_direct<SaturatingQuads>(context, problem);
  } else if (plan.algorithm == Algorithm::direct) {
    layer = prepare_direct<F>(context, problem);
  } else if constexpr (!std::is_same_v<F, ByteQuads>) {
    layer = prepare_winograd<F>(context, problem, plan.tile);
  }
  layer->algorithm = algorithm_name(plan);
  layer->int16 = plan.int16;
  return layer;
}

}  // namespace torch_ext
