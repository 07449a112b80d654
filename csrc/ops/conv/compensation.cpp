// The compensation differs only between border classes: runs of outputs whose windows have the same
// taps inside the image. A small table of those is computed, and then expanded.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/memory.h"
#include "ops/conv/conv.h"

namespace torch_ext {
namespace {

struct BorderClass {
  Range outputs;
  Range taps;  // inside the image
};

std::vector<BorderClass> border_classes(const Window& window) {
  std::vector<BorderClass> classes;
  for (int64_t output = 0; output < window.output; ++output) {
    const Range taps =
        indices_inside(output * window.stride - window.padding, window.dilation, window.taps, window.input);
    if (classes.empty() || classes.back().taps.begin != taps.begin || classes.back().taps.end != taps.end) {
      classes.push_back({{output, output}, taps});
    }
    ++classes.back().outputs.end;
  }
  return classes;
}

// Running sums of zx (w - zw) over one filter's taps, from which any box of taps takes eight lookups.
class TapSums {
 public:
  explicit TapSums(const ConvShape& shape)
      : shape_(shape),
        strides_(dense_strides(
            {1, shape.axes[kDepth].taps + 1, shape.axes[kHeight].taps + 1, shape.axes[kWidth].taps + 1}, 1)),
        sums_(strides_[kBatch]) {}

  void read(const Filter& filter, int64_t channel, const int32_t* zero_points) {
    std::fill(sums_.begin(), sums_.end(), 0);
    const Extents taps = shape_.filter();
    const uint8_t* weights = static_cast<const uint8_t*>(filter.data) + channel * filter.layout.strides[kBatch];
    for_each_row(taps, [&](Extents tap) {
      for (; tap[kWidth] < taps[kWidth]; ++tap[kWidth]) {
        int64_t sum = 0;
        for (int64_t c = 0; c < shape_.group_inputs(); ++c) {
          const uint8_t byte = weights[offset_of(tap, filter.layout.strides) + c * filter.layout.channel_stride];
          sum += int64_t{zero_points[c]} *
                 ((filter.is_signed ? static_cast<int8_t>(byte) : byte) - filter.zero_points[channel]);
        }
        // This corner is still zero, so the box of this one tap holds minus what the others contribute.
        const auto one = [&](int axis) { return Range{tap[axis], tap[axis] + 1}; };
        sums_[offset_of({0, tap[kDepth] + 1, tap[kHeight] + 1, tap[kWidth] + 1}, strides_)] =
            sum - over(one(kDepth), one(kHeight), one(kWidth));
      }
    });
  }

  int64_t over(Range depth, Range height, Range width) const {
    const auto row = [&](int64_t d, int64_t h) {
      const int64_t start = d * strides_[kDepth] + h * strides_[kHeight];
      return sums_[start + width.end] - sums_[start + width.begin];
    };
    const auto slab = [&](int64_t d) { return row(d, height.end) - row(d, height.begin); };
    return slab(depth.end) - slab(depth.begin);
  }

  int64_t total() const { return sums_.back(); }

 private:
  const ConvShape& shape_;
  Extents strides_;
  std::vector<int64_t> sums_;
};

int32_t checked_int32(int64_t term) {
  if (term < INT32_MIN || term > INT32_MAX) {
    throw std::invalid_argument("weight and input_zero_point give a term of " + std::to_string(term) +
                                ", which overflows int32");
  }
  return static_cast<int32_t>(term);
}

}  // namespace

void zero_point_compensation(const Context& context, const ConvShape& shape, const Filter& filter,
                             const int32_t* zero_points, bool padding_only, int32_t* output) {
  const auto slabs = border_classes(shape.axes[kDepth]);
  const auto rows = border_classes(shape.axes[kHeight]);
  const auto columns = border_classes(shape.axes[kWidth]);
  const Extents strides = dense_strides(shape.outputs(), 1);
  const auto work = static_cast<double>(shape.out_channels) *
                    static_cast<double>(strides[kBatch] + shape.taps() * shape.group_inputs());
  context.threads.worth(work).split(shape.out_channels, [&](Range channels) {
    TapSums sums(shape);
    const Scratch<int32_t> line(strides[kHeight]);
    for (int64_t k = channels.begin; k < channels.end; ++k) {
      sums.read(filter, k, zero_points + k / shape.group_outputs() * shape.group_inputs());
      for (const BorderClass& slab : slabs) {
        for (const BorderClass& row : rows) {
          for (const BorderClass& column : columns) {
            const int64_t term = (padding_only ? sums.total() : 0) - sums.over(slab.taps, row.taps, column.taps);
            std::fill_n(&line[column.outputs.begin], column.outputs.size(), checked_int32(term));
          }
          for_each_row({1, slab.outputs.size(), row.outputs.size(), 1}, [&](const Extents& at) {
            const Extents first{k, slab.outputs.begin + at[kDepth], row.outputs.begin + at[kHeight], 0};
            std::copy_n(line.data(), strides[kHeight], output + offset_of(first, strides));
          });
        }
      }
    }
  });
}

}  // namespace torch_ext
