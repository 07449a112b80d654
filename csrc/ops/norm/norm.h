// Layer, RMS and group norm. No sum depends on the thread count.
#pragma once

#include "ops/elementwise/elementwise.h"

namespace torch_ext {

// The job gives the shape and the terms. Its pointers to the input, residual and output are not used.
Prepared prepare_row_norm(const Context& context, const NormJob& job);

// Of channels-last images. It takes two layers: the first finds moments, which the second reads as its gate.
struct GroupNorm {
  int64_t images = 0;
  int64_t pixels = 0;  // in each image
  int64_t channels = 0;
  int64_t groups = 1;
  int64_t input_stride = 0;
  int64_t output_stride = 0;
  const float* weight = nullptr;
  const float* bias = nullptr;
  double epsilon = 0;
  Activation activation;

  // So many pixels of few channels are taken as one, to fill whole vectors. They must adjoin in the input.
  int64_t joined() const;
  int64_t chunks() const;  // of an image's pixels, each with moments of its own
  int64_t moments() const { return images * chunks() * 3 * joined() * channels; }
};
Prepared prepare_planar_group_norm(const Context& context, const GroupNorm& norm);  // contiguous, in one layer
Prepared prepare_group_moments(const Context& context, const GroupNorm& norm);
// With a pass, whose input is dense, the results go through that while they are in L1.
Prepared prepare_group_norm(const Context& context, const GroupNorm& norm,
                            const std::optional<Pass>& pass = std::nullopt);

}  // namespace torch_ext
