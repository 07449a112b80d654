#include "ops/conv/conv.h"
#include "ops/conv/direct.h"
#include "ops/conv/parts.h"
#include "ops/conv/prepare_plan.h"
#include "ops/conv/regions.h"

namespace torch_ext {
namespace {

// A multiply on half the lanes costs half as much on some CPUs, and as much on others.
constexpr double kNarrowerCost = 0.9;
constexpr double kRegionCost = 5'000;  // of starting one, in the time of one vector multiply
constexpr double kRegionsShare = 0.8;  // of the whole's cost, since they take more memory
constexpr int64_t kUsualRows = 128;

struct Choice {
  Context context;
  Plan plan;
};

template <class F>
Choice choose(const Context& context, const ConvProblem<F>& problem) {
  const int winograd_tiles = context.strict ? 0 : kWinogradTileCount;
  const auto plan_on = [&](const Context& candidate) {
    PlanRequest request = plan_request<F>(candidate, problem, winograd_tiles);
    if (context.strict || problem.int16) {
      // Algorithms sum in different orders, so the plan must not see the batch size, or whether weights are kept.
      request.shape.axes[kBatch] = {};
      request.weights_kept = true;
    }
    if (problem.int16 && is_pointwise(problem.shape))  // a linear layer's rows hold the batch
      request.shape.axes = {Window{}, Window{}, Window{}, Window{kUsualRows, kUsualRows}};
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

bool may_be_cut(const ConvProblem<Float32>& problem) {
  return problem.shape.groups == 1 && problem.shape.axes[kHeight].dilation > 1;
}

// Null unless the regions together are clearly cheaper than the whole.
Prepared prepare_regions(const Context& context, const ConvProblem<Float32>& problem, double whole_cost) {
  const std::vector<ConvRegion> regions = regions_of(problem);
  double cost = 0;
  for (const ConvRegion& region : regions) cost += choose<Float32>(context, region.problem).plan.cost + kRegionCost;
  if (regions.empty() || cost > kRegionsShare * whole_cost) return nullptr;
  auto parts = std::make_unique<Parts>();
  for (const auto& [part, first_output] : regions) {
    const Choice choice = choose<Float32>(context, part);
    parts->add(prepare_plan<Float32>(choice.context, part, choice.plan), 0, first_output);
  }
  parts->algorithm = "regions";
  return parts;
}

// Null unless the plan picks this algorithm: a layer must give the same values whether it is fused or not.
std::optional<Targeted<Float32>> if_planned(const Context& context, const ConvProblem<Float32>& problem,
                                            Algorithm wanted) {
  const Choice choice = choose<Float32>(context, problem);
  if (choice.plan.algorithm != wanted || choice.plan.bfloat16 || problem.shape.in_channels == 0 || may_be_cut(problem))
    return std::nullopt;
  Targeted<Float32> planned{choice.context, problem};
  planned.problem.int16 = choice.plan.int16;
  return planned;
}

std::optional<Targeted<Float32>> if_pointwise(const Context& context, const ConvProblem<Float32>& problem) {
  if (!is_pointwise(problem.shape)) return std::nullopt;
  return if_planned(context, problem, Algorithm::direct);
}

}  // namespace

template <class T>
Prepared prepare_float_conv(const Context& context, const ConvProblem<FloatFormat<T>>& problem) {
  const Choice choice = choose<FloatFormat<T>>(context, problem);
  if constexpr (std::is_same_v<T, float>) {
    if (Prepared regions = may_be_cut(problem) ? prepare_regions(context, problem, choice.plan.cost) : nullptr)
      return regions;
  }
  return prepare_plan<FloatFormat<T>>(choice.context, problem, choice.plan);
}

Prepared prepare_conv_chain(const Context& context, const ConvProblem<Float32>& first,
                            const ConvProblem<Float32>& second, const ConvProblem<Float32>* third) {
  if (second.input.border != Border::constant) return nullptr;
  const auto depthwise = if_planned(context, second, Algorithm::depthwise);
  const auto expand = depthwise ? if_planned(context, first, Algorithm::direct) : std::nullopt;
  const auto project = expand && third != nullptr ? if_pointwise(context, *third) : std::nullopt;
  if (!expand || (third != nullptr && !project)) return nullptr;
  return prepare_bottleneck(*expand, *depthwise, project ? &*project : nullptr);
}

Prepared prepare_pass_and_conv(const Context& context, const Elementwise& pass, const ConvProblem<Float32>& conv) {
  const auto pointwise = if_pointwise(context, conv);
  return pointwise ? prepare_staged(pass, *pointwise) : nullptr;
}

Prepared prepare_conv_in_runs(const Context& context, const ConvProblem<Float32>& problem) {
  const Choice choice = choose<Float32>(context, problem);
  if (choice.plan.algorithm == Algorithm::planar) return nullptr;
  return prepare_plan<Float32>(choice.context, problem, choice.plan);
}

template Prepared prepare_float_conv<float>(const Context&, const ConvProblem<Float32>&);
template Prepared prepare_float_conv<double>(const Context&, const ConvProblem<Float64>&);

}  // namespace torch_ext
