// A widely dilated filter on a small image has most of its taps on padding. The outputs then fall into a few regions,
// each of which is a convolution with only the taps that meet the image.
#pragma once

#include <vector>

#include "ops/conv/parts.h"
#include "ops/conv/problem.h"

namespace torch_ext {

struct ConvRegion {
  ConvShape shape;
  Filter filter;
  int64_t first_output = 0;
};

inline bool may_have_regions(const ConvShape& shape) { return shape.groups == 1 && shape.axes[kHeight].dilation > 1; }

// Empty where there is nothing to gain. The padding must be constant, and add nothing to a sum.
template <class Weight>
std::vector<ConvRegion> regions_of(const ConvShape& shape, const Filter& filter, const Layout& output);

// Null unless the regions together are clearly cheaper than the whole. The two functions take a problem.
template <class Weight, class Problem>
Prepared prepare_regions(const Problem& whole, double whole_cost, std::unique_ptr<Parts> parts, auto cost_of,
                         auto prepare) {
  constexpr double kRegionCost = 5'000;  // of starting one, in the time of one vector multiply
  constexpr double kRegionsShare = 0.8;  // of the whole's cost, since they take more memory
  const std::vector<ConvRegion> regions = regions_of<Weight>(whole.shape, whole.filter, whole.output);
  const auto problem_of = [&](const ConvRegion& region) {
    Problem part = whole;
    part.shape = region.shape;
    part.filter = region.filter;
    return part;
  };
  double cost = 0;
  for (const ConvRegion& region : regions) cost += cost_of(problem_of(region)) + kRegionCost;
  if (regions.empty() || cost > kRegionsShare * whole_cost) return nullptr;
  for (const ConvRegion& region : regions) parts->add(prepare(problem_of(region)), 0, region.first_output);
  parts->algorithm = "regions";
  return parts;
}

}  // namespace torch_ext
