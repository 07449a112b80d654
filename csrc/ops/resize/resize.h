// Nearest and linear resizing in one to three dimensions, to PyTorch's coordinates, and pixel shuffle.
#pragma once

#include "ops/layer.h"

namespace torch_ext {

// The channels of both sides are adjacent, or else the pixels of the output's rows are.
struct Resize {
  Extents from{}, to{};
  int64_t dims = 2;  // spatial ones
  int64_t channels = 0;
  Layout input, output;
  std::array<double, kAxes> factors{};  // as the user gave them; 0 where the sizes decide
  bool linear = false;
  bool align_corners = false;
  bool exact = false;                // nearest, from the middle of a pixel
  bool given_channels_last = false;  // in PyTorch, whose choice of pixels depends on it
  bool bytes = false;                // both sides are uint8, with adjacent channels; results are rounded
};

Prepared prepare_resize(const Context& context, const Resize& resize);

// Channel (c * factor + y) * factor + x of a pixel goes to channel c of the pixel at y, x in its square.
struct PixelShuffle {
  Extents from{};
  int64_t channels = 0;  // of the output
  int64_t factor = 1;
  Layout input, output;
};

Prepared prepare_pixel_shuffle(const Context& context, const PixelShuffle& shuffle);

}  // namespace torch_ext
