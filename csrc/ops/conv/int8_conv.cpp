#include <cstdlib>
#include <stdexcept>
#include <string>

#include "ops/conv/conv.h"
#include "ops/conv/int8_weights.h"
#include "ops/conv/packed_weights.h"
#include "ops/conv/run_plan.h"

namespace torch_ext {
namespace {

// Integer Winograd computes four times the raw sum, and that must fit int32.
constexpr int64_t kLargestWinogradSum = int64_t{1} << 29;

}  // namespace

void int8_conv(const Context& context, ConvProblem<Pairs> problem) {
  const ConvShape& shape = problem.shape;
  const auto summarize = [&]() -> Buffer {
    return std::make_shared<WeightSummary>(summarize_weights(context, shape, problem.filter, problem.input));
  };
  PackedWeights* kept = problem.filter.kept;
  const Buffer held =
      kept != nullptr ? kept->get({nullptr, shape.groups}, 8 * shape.out_channels, summarize) : summarize();
  const auto& summary = *static_cast<const WeightSummary*>(held.get());

  // Raw sums may wrap around; the compensation wraps them back.
  const int32_t* bias = problem.epilogue.offset;
  const Scratch<int32_t> offsets(bias != nullptr ? shape.out_channels : 0);
  for (int64_t k = 0; bias != nullptr && k < shape.out_channels; ++k) {
    if (std::abs(int64_t{bias[k]}) + summary.worst_case[k] > INT32_MAX) {
      throw std::invalid_argument("bias " + std::to_string(bias[k]) + " could overflow int32 in output channel " +
                                  std::to_string(k) + "; pass it as a float tensor");
    }
    offsets[k] = static_cast<int32_t>(int64_t{summary.compensation[k]} + bias[k]);
  }
  problem.epilogue.offset = bias != nullptr ? offsets.data() : summary.compensation.data();

  const bool winograd_is_exact = summary.largest_magnitude * UINT8_MAX < kLargestWinogradSum;
  const Plan widened = plan_convolution(plan_request<Pairs>(context, problem, winograd_is_exact ? 1 : 0));
  if (context.target->integer->quads.gemm != nullptr && summary.fits_int8) {
    const Plan packed = plan_convolution(plan_request<Quads>(context, problem, 0));
    if (packed.cost <= widened.cost) {
      run_plan<Quads>(context, problem, packed);
      return;
    }
  }
  run_plan<Pairs>(context, problem, widened);
}

}  // namespace torch_ext
