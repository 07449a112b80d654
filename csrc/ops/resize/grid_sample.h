// Bilinear sampling of images at the points of a grid, as deformable attention and optical flow use it.
#pragma once

#include "ops/layer.h"

namespace torch_ext {

// The channels of the input and of the output are adjacent. The second input is the grid: a dense x and y, from -1 to
// 1, for each pixel of the output.
struct GridSample {
  Extents from{}, to{};
  int64_t channels = 0;
  Layout input;
  int64_t output_stride = 0;  // from one pixel to the next
  bool align_corners = false;
  bool repeats_border = false;  // or else the image has zeros around it
};

Prepared prepare_grid_sample(const Context& context, const GridSample& sample);

}  // namespace torch_ext
