// A widely dilated filter on a small image has most of its taps on padding. The outputs then fall into a few regions,
// each of which is a convolution with only the taps that meet the image.
#pragma once

#include <vector>

#include "ops/conv/problem.h"

namespace torch_ext {

struct ConvRegion {
  ConvProblem<Float32> problem;
  int64_t first_output;
};

// Empty where there is nothing to gain.
std::vector<ConvRegion> regions_of(const ConvProblem<Float32>& problem);

}  // namespace torch_ext
