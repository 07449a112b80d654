#include <cstdlib>
#include <stdexcept>
#include <string>

#include "ops/conv/int8_plan.h"
#include "ops/conv/int8_weights.h"
#include "ops/conv/packed_weights.h"
#include "ops/conv/prepare_plan.h"

namespace torch_ext {
namespace {

constexpr double kWidenedCost = 1.2;  // beside the estimate, for widening the patch and streaming larger weights

// The small tile needs 4 times a raw sum to fit int32, and the large one 64 times. Dot products of bytes beat the
// latter in matrix registers, and where pairs are slow.
unsigned exact_winograd_tiles(const Context& context, const WeightSummary& summary) {
  const auto fits = [&](int64_t factor) { return summary.largest_one_sided * UINT8_MAX * factor <= INT32_MAX; };
  const Target& target = *context.target;
  const bool is_beaten = target.integer->quads.gemm != nullptr && (target.matrix != nullptr || target.pair_cost > 1);
  const bool is_wanted = !is_beaten || context.forced_algorithm != nullptr;
  return (fits(4) ? 1U << kSmallTile : 0) | (fits(64) && summary.fits_int8 && is_wanted ? 1U << kLargeIntegerTile : 0);
}

// For a target whose dot product takes signed bytes only. Staging shifts a patch by 128, and so does the depthwise
// kernel what it reads.
void as_signed(ConvProblem<ByteQuads>& problem, const Plan& plan, const WeightSummary& summary,
               std::vector<int32_t>& offsets) {
  if (plan.algorithm != Algorithm::depthwise) problem.input.is_signed = !problem.input.is_signed;
  for (size_t k = 0; k < offsets.size(); ++k)
    offsets[k] = static_cast<int32_t>(offsets[k] + int64_t{128} * summary.totals[k]);
}

}  // namespace

Int8Plan plan_int8_conv(const Context& context, ConvProblem<Int16Pairs> problem) {
  const ConvShape& shape = problem.shape;
  const auto summarize = [&] {
    return std::make_shared<const WeightSummary>(summarize_weights(context, shape, problem.filter, problem.input));
  };
  PackedWeights* kept = problem.filter.kept;
  const auto held =
      kept != nullptr && shape.in_channels > 0
          ? kept->summary({.groups = shape.groups, .part = problem.filter.part, .region = problem.filter.region},
                          summarize)
          : summarize();
  const WeightSummary& summary = *held;

  // Raw sums may wrap around; the compensation wraps them back.
  const int32_t* bias = problem.epilogue.offset;
  const auto offsets = std::make_shared<std::vector<int32_t>>(summary.compensation);
  for (int64_t k = 0; bias != nullptr && k < shape.out_channels; ++k) {
    if (std::abs(int64_t{bias[k]}) + summary.worst_case[k] > INT32_MAX) {
      throw std::invalid_argument("bias " + std::to_string(bias[k]) + " could overflow int32 in output channel " +
                                  std::to_string(k) + "; pass it as a float tensor");
    }
    (*offsets)[k] = static_cast<int32_t>(int64_t{summary.compensation[k]} + bias[k]);
  }
  problem.epilogue.offset = offsets->data();

  PlanRequest request = plan_request<Int16Pairs>(context, problem, exact_winograd_tiles(context, summary));
  request.saturating = context.target->integer->saturating.product.gemm != nullptr && summary.fits_int8 &&
                       (problem.has_small_bytes || context.forced_algorithm == algorithm_name({.saturating = true}));
  const Plan widened = plan_convolution(request);
  if (context.target->integer->quads.gemm != nullptr && summary.fits_int8) {
    const Plan packed = plan_convolution(plan_request<ByteQuads>(context, problem, 0));
    if (packed.cost <= kWidenedCost * widened.cost) {
      if (context.target->integer->signed_quads) as_signed(problem, packed, summary, *offsets);
      return {problem, packed, true, {offsets}};
    }
  }
  problem.saturating = widened.saturating;
  return {problem, widened, false, {offsets}};
}

Prepared prepare_int8_plan(const Context& context, const Int8Plan& planned) {
  Prepared layer =
      (planned.quads ? prepare_plan<ByteQuads> : prepare_plan<Int16Pairs>)(context, planned.problem, planned.plan);
  planned.lend_terms(*layer);
  return layer;
}

Prepared prepare_int8_conv(const Context& context, const ConvProblem<Int16Pairs>& problem) {
  return prepare_int8_plan(context, plan_int8_conv(context, problem));
}

}  // namespace torch_ext
