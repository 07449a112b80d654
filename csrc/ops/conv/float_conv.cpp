#include "ops/conv/conv.h"
#include "ops/conv/run_plan.h"

namespace torch_ext {
namespace {

// A multiply on half the lanes costs half as much on some CPUs, and as much on others.
constexpr double kNarrowerCost = 0.9;

template <class F>
bool plan_and_run(const Context& context, const ConvProblem<F>& problem, int winograd_tiles) {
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
    if (const Plan other = plan_on(narrow); other.cost * kNarrowerCost < plan.cost)
      return run_plan<F>(narrow, problem, other);
  }
  return run_plan<F>(context, problem, plan);
}

}  // namespace

template <class T>
void float_conv(const Context& context, const ConvProblem<FloatFormat<T>>& problem) {
  // Winograd gives up on a NaN or an infinity, which must reach only the outputs whose window holds it.
  if (context.strict || !plan_and_run<FloatFormat<T>>(context, problem, kWinogradTileCount)) {
    plan_and_run<FloatFormat<T>>(context, problem, 0);
  }
}

template void float_conv<float>(const Context&, const ConvProblem<Float32>&);
template void float_conv<double>(const Context&, const ConvProblem<Float64>&);

}  // namespace torch_ext
