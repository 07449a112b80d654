#include "ops/conv/conv.h"
#include "ops/conv/run_plan.h"

namespace torch_ext {
namespace {

// A multiply on half the lanes costs half as much on some CPUs, and as much on others.
constexpr double kNarrowerCost = 0.9;

struct Choice {
  Context context;
  Plan plan;
};

template <class F>
Choice choose(const Context& context, const ConvProblem<F>& problem, int winograd_tiles) {
  const auto plan_on = [&](const Context& candidate) {
    PlanRequest request = plan_request<F>(candidate, problem, winograd_tiles);
    if (context.strict) {
      // Algorithms sum in different orders, so the plan must not see the batch size, or whether weights are kept.
      request.shape.axes[kBatch] = {};
      request.weights_kept = true;
    }
    return plan_convolution(request);
  };
  const Plan plan = plan_on(context);
  Context narrow = context;
  narrow.target = context.target->narrower;
  const bool few_channels = problem.shape.group_outputs() < context.products<F>().lanes;
  if (few_channels && narrow.target != nullptr && narrow.target->common != nullptr) {
    if (const Plan other = plan_on(narrow); other.cost * kNarrowerCost < plan.cost) return {narrow, other};
  }
  return {context, plan};
}

}  // namespace

template <class T>
void float_conv(const Context& context, const ConvProblem<FloatFormat<T>>& problem) {
  const Choice choice = choose<FloatFormat<T>>(context, problem, context.strict ? 0 : kWinogradTileCount);
  run_plan<FloatFormat<T>>(choice.context, problem, choice.plan);
}

bool float_conv_pair(const Context& context, const ConvProblem<Float32>& first, const ConvProblem<Float32>& second) {
  if (!suits_one_pass(first.shape, second.shape, context.threads.count)) return false;
  const int tiles = context.strict ? 0 : kWinogradTileCount;
  const Choice direct = choose<Float32>(context, first, tiles);
  const Choice depthwise = choose<Float32>(context, second, tiles);
  if (direct.plan.algorithm != Algorithm::direct || depthwise.plan.algorithm != Algorithm::depthwise) return false;
  // Both must cut the channels at the same vectors. Targets with FMA round alike, so either one will do.
  direct_then_depthwise(depthwise.context, first, second);
  latest_algorithm() = "pair";
  return true;
}

template void float_conv<float>(const Context&, const ConvProblem<Float32>&);
template void float_conv<double>(const Context&, const ConvProblem<Float64>&);

}  // namespace torch_ext
