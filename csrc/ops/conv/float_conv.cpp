#include "ops/conv/conv.h"
#include "ops/conv/direct.h"
#include "ops/conv/parts.h"
#include "ops/conv/prepare_plan.h"
#include "ops/conv/regions.h"

namespace torch_ext {
namespace {

// A multiply on half the lanes costs half as much on some CPUs, and as much on others.
constexpr double kNarrowerCost = 0.9;
constexpr int64_t kUsualRows = 128;

struct Choice {
  Context context;
  Plan plan;
};

template <class F>
Choice choose(const Context& context, const ConvProblem<F>& problem) {
  const unsigned winograd_tiles = context.strict ? 0 : ~0U;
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
  return may_have_regions(problem.shape) && problem.input.border == Border::constant;
}

Prepared prepare_whole(const Context& context, const ConvProblem<Float32>& problem) {
  const Choice choice = choose<Float32>(context, problem);
  return prepare_plan<Float32>(choice.context, problem, choice.plan);
}

// Rounding works on whole rows of inputs, so in int16 each group is a layer of its own. Null unless that is cheaper.
Prepared prepare_rounded_groups(const Context& context, const ConvProblem<Float32>& whole, double whole_cost) {
  constexpr int64_t kNarrowestGroup = 24;  // wider than a vector, so that no depthwise layer comes here
  constexpr double kGroupCost = 12'000;    // of starting one, whose weights nothing has fetched
  const ConvShape& shape = whole.shape;
  if (shape.group_inputs() < kNarrowestGroup || whole.filter.part != 0) return nullptr;
  ConvProblem<Float32> group = whole;
  group.shape = {shape.axes, shape.group_inputs(), shape.group_outputs()};
  const Plan plan = choose<Float32>(context, group).plan;
  const bool is_forced = plan.cost < 0;
  const bool is_cheaper = (plan.cost + kGroupCost) * static_cast<double>(shape.groups) <= whole_cost;
  if (!plan.int16 || !(is_cheaper || is_forced)) return nullptr;
  auto parts = std::make_unique<Parts>();
  for (int64_t index = 0; index < shape.groups; ++index) {
    group.filter.region = -shape.groups;  // the same weight may serve a layer with other groups
    group.filter.part = index;
    parts->add(prepare_whole(context, group), index * shape.group_inputs() * whole.input.layout.channel_stride,
               index * shape.group_outputs() * whole.output.channel_stride);
    group.filter.skip<float>(shape.group_outputs() * whole.filter.layout.strides[kBatch]);
    skip_channels(group.epilogue, shape.group_outputs());
  }
  parts->threads = smaller(context.threads.count, parts->threads * shape.groups);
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
  planned.problem.paired = choice.plan.paired;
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
    Prepared parts;
    if (may_be_cut(problem)) {
      parts = prepare_regions<float>(
          problem, choice.plan.cost, std::make_unique<Parts>(),
          [&](const auto& part) { return choose<Float32>(context, part).plan.cost; },
          [&](const auto& part) { return prepare_whole(context, part); });
    } else if (problem.int16 && problem.shape.groups > 1) {
      parts = prepare_rounded_groups(context, problem, choice.plan.cost);
    }
    if (parts) return parts;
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
  if (expand->context.target != depthwise->context.target) return nullptr;  // both must cut the channels alike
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
