// The fields of a sliding window, which convolutions and pools share.
#pragma once

#include "engine/planner.h"

namespace torch_ext::engine {

struct WindowFields {
  explicit WindowFields(Fields& fields)
      : stride(fields.integers("stride", 1)),
        padding(fields.integers("padding", 0)),
        dilation(fields.integers("dilation", 1)) {
    if (dilation.empty()) dilation.assign(stride.size(), 1);
    if (dims() < 1 || dims() > 3 || padding.size() != 2 * stride.size() || dilation.size() != stride.size())
      fields.fail("its window needs a stride, a dilation and two paddings for each of 1 to 3 dimensions");
  }

  int64_t dims() const { return std::ssize(stride); }
  int64_t span(int64_t dim, int64_t taps) const { return (taps - 1) * dilation[dim] + 1; }
  int64_t both_paddings(int64_t dim) const { return padding[dim] + padding[dim + dims()]; }

  void require_fit(const Shapes& shapes, const Shape& input) const {
    shapes.require(input.rank() == dims() + 2, "input must be ", dims() + 2, "-D (batch, channels, ...), got ", input);
  }

  // How many there are along a dimension, if the last may reach `overhang` beyond the padding.
  Size count(const Shapes& shapes, const Shape& input, int64_t dim, int64_t taps, int64_t overhang = 0) const {
    const Size slack = input.sizes[dim + 2] + (both_paddings(dim) + overhang - span(dim, taps));
    shapes.require(at_least(slack, 0), "input of ", input, " with its padding is smaller than the kernel");
    return slack / stride[dim] + 1;
  }

  Windows axes(const Dims& input, const Dims& output, const Extents& taps) const {
    Windows all;
    for (int axis = 0; axis < kAxes; ++axis) all[axis] = {extents_of(input)[axis], extents_of(output)[axis]};
    for (int64_t dim = 0; dim < dims(); ++dim) {
      Window& window = all[kAxes - dims() + dim];
      window.taps = taps[kAxes - dims() + dim];
      window.stride = stride[dim];
      window.dilation = window.taps == 1 ? 1 : dilation[dim];
      window.padding = padding[dim];
    }
    return all;
  }

  Numbers stride;
  Numbers padding;  // all begins, then all ends
  Numbers dilation;
};

}  // namespace torch_ext::engine
