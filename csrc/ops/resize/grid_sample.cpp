#include "ops/resize/grid_sample.h"

#include <algorithm>
#include <cmath>

#include "base/memory.h"

namespace torch_ext {
namespace {

constexpr double kPointCost = 32;  // in vector operations

// The two pixels around a point, along one axis. An index of -1 lies outside the image.
struct Neighbours {
  Neighbours(const GridSample& sample, int axis, float point) {
    const auto size = static_cast<float>(sample.from[axis]);
    float place = sample.align_corners ? (point + 1) * ((size - 1) / 2) : std::fma(point + 1, size / 2, -0.5F);
    if (sample.repeats_border) place = place > 0 ? std::min(place, size - 1) : 0;  // also for NaN, as in PyTorch
    const float lower = std::floor(place);
    weights = {1 - (place - lower), place - lower};
    if (!(lower >= -1 && lower < size)) return;
    for (int side = 0; side < 2; ++side) {
      const int64_t index = static_cast<int64_t>(lower) + side;
      if (index < sample.from[axis]) indices[side] = index;
    }
  }

  std::array<int64_t, 2> indices{-1, -1};
  std::array<float, 2> weights{};
};

}  // namespace

Prepared prepare_grid_sample(const Context& context, const GridSample& sample) {
  const auto interpolate = [sample, blend = context.rows().blend](Range points, const Buffers& buffers) {
    const Scratch<float> zeros(sample.channels);
    std::fill_n(zeros.data(), sample.channels, 0.0F);
    const auto* const grid = static_cast<const float*>(buffers.inputs[1]);
    const Extents& strides = sample.input.strides;
    for (int64_t point = points.begin; point < points.end; ++point) {
      const float* image = static_cast<const float*>(buffers.inputs[0]) +
                           point / (sample.to[kHeight] * sample.to[kWidth]) * strides[kBatch];
      const Neighbours across(sample, kWidth, grid[2 * point]), down(sample, kHeight, grid[2 * point + 1]);
      BlendJob job{.count = 4,
                   .channels = sample.channels,
                   .output = static_cast<float*>(buffers.output) + point * sample.output_stride};
      for (int corner = 0; corner < 4; ++corner) {
        const int64_t y = down.indices[corner / 2], x = across.indices[corner % 2];
        job.rows[corner] = y < 0 || x < 0 ? zeros.data() : image + y * strides[kHeight] + x * strides[kWidth];
        job.weights[corner] = down.weights[corner / 2] * across.weights[corner % 2];
      }
      blend(job);
    }
  };
  const int64_t points = volume(sample.to);
  const double work = static_cast<double>(points) * (kPointCost + static_cast<double>(sample.channels));
  return split_layer(context, "bilinear", points, work, interpolate);
}

}  // namespace torch_ext
