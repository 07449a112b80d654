#pragma once

#include <array>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/dims.h"

namespace torch_ext {

// Every image has four axes beside its channels. Unused ones have size 1, and the batch is an
// axis with a one-tap window, so 1-D, 2-D and 3-D work share their loops.
enum AxisName : uint8_t { kBatch, kDepth, kHeight, kWidth, kAxes };
using Extents = std::array<int64_t, kAxes>;

inline int64_t volume(const Extents& extents) { return extents[0] * extents[1] * extents[2] * extents[3]; }

inline int64_t offset_of(const Extents& index, const Extents& strides) {
  return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2] + index[3] * strides[3];
}

// Strides of a packed block whose pixels lie `pixel_stride` elements apart.
inline Extents dense_strides(const Extents& extents, int64_t pixel_stride) {
  const int64_t row = extents[kWidth] * pixel_stride;
  return {extents[kDepth] * extents[kHeight] * row, extents[kHeight] * row, row, pixel_stride};
}

// Visits the start of every row: each index whose width is 0.
template <class Visit>
void for_each_row(const Extents& extents, Visit visit) {
  for (int64_t n = 0; n < extents[kBatch]; ++n)
    for (int64_t d = 0; d < extents[kDepth]; ++d)
      for (int64_t h = 0; h < extents[kHeight]; ++h) visit(Extents{n, d, h, 0});
}

// Writes the offset of every index, in row-major order.
inline void list_offsets(const Extents& extents, const Extents& strides, int64_t origin, int64_t* offsets) {
  const int64_t width = extents[kWidth];
  const int64_t step = strides[kWidth];
  for_each_row(extents, [=](const Extents& row) mutable {
    // In pairs, which every CPU has. One at a time, they took an eighth of a narrow layer's time.
    using Pair = int64_t __attribute__((vector_size(16)));
    const int64_t first = origin + offset_of(row, strides);
    Pair pairs[] = {{first, first + step}, {first + 2 * step, first + 3 * step}};
    int64_t w = 0;
    for (; w + 4 <= width; w += 4, pairs[0] += 4 * step, pairs[1] += 4 * step) {
      __builtin_memcpy(offsets + w, &pairs[0], sizeof(Pair));
      __builtin_memcpy(offsets + w + 2, &pairs[1], sizeof(Pair));
    }
    for (; w < width; ++w) offsets[w] = first + w * step;
    offsets += width;
  });
}

// A sliding window along one axis. Tap t of output o reads input o * stride + t * dilation - padding.
struct Window {
  int64_t input = 1;
  int64_t output = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;  // before the first element; `output` implies the padding after the last
};
using Windows = std::array<Window, kAxes>;

inline Extents extents_of(const Windows& windows, int64_t Window::* field) {
  return {windows[0].*field, windows[1].*field, windows[2].*field, windows[3].*field};
}

struct ConvShape {
  Windows axes;
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  int64_t groups = 1;

  int64_t group_inputs() const { return in_channels / groups; }
  int64_t group_outputs() const { return out_channels / groups; }
  Extents outputs() const { return extents_of(axes, &Window::output); }
  Extents filter() const { return extents_of(axes, &Window::taps); }
  int64_t taps() const { return volume(filter()); }

  // How many input pixels each output reads that the one before it did not.
  int64_t pixels_per_output() const {
    int64_t pixels = 1;
    for (const Window& window : axes) pixels *= smaller(window.stride, window.taps);
    return pixels;
  }
};

// Where an image's elements lie. In a filter, the batch axis counts output channels.
struct Layout {
  Extents strides{};
  int64_t channel_stride = 1;
  int64_t channel_run = 1;  // adjacent channels that channel_stride steps over at once, as in a pixel shuffle
  bool operator==(const Layout&) const = default;
};

// These two take a tensor whose dimensions are batch, channels and up to three spatial ones.
inline Extents extents_of(const Dims& sizes) {
  Extents extents{sizes[0], 1, 1, 1};
  std::copy_backward(sizes.begin() + 2, sizes.end(), extents.end());
  return extents;
}

inline Layout layout_of(const Dims& sizes, const Dims& strides) {
  // A dimension of size 1 may carry any stride. It gets the one that a dense tensor would have.
  Layout layout{{}, sizes[1] == 1 ? 1 : strides[1]};
  int64_t dense = layout.channel_stride == 1 ? sizes[1] : 1;
  for (int axis = kWidth; axis >= kBatch; --axis) {
    const int64_t dim = axis == kBatch ? 0 : sizes.size() - (kAxes - axis);
    const bool present = (axis == kBatch || dim >= 2) && sizes[dim] > 1;
    layout.strides[axis] = present ? strides[dim] : dense;
    if (present) dense = strides[dim] * sizes[dim];
  }
  return layout;
}

}  // namespace torch_ext
