// A patch is the part of the input that one box of outputs reads, with its padding filled in.
// It is cache-sized: no operator pads, widens or transposes a whole image.
#pragma once

#include <algorithm>
#include <numeric>

#include "base/memory.h"
#include "ops/conv/blocks.h"
#include "ops/conv/problem.h"
#include "ops/half_floats.h"

namespace torch_ext {

// Along one axis, a patch is `segments` segments of `length` pixels. Pixel i of segment s is
// input pixel origin + s * segment_step + i * step.
struct PatchAxis {
  int64_t origin = 0;
  int64_t length = 1;
  int64_t step = 1;
  int64_t segments = 1;
  int64_t segment_step = 0;
  int64_t output_step = 1;  // patch pixels between the windows of adjacent outputs
  int64_t tap_step = 1;     // and between adjacent taps

  int64_t size() const { return segments * length; }
  int64_t source(int64_t index) const {
    return segments == 1 ? origin + index * step : origin + index / length * segment_step + index % length * step;
  }
};
using Region = std::array<PatchAxis, kAxes>;

// Of an axis with one segment.
inline bool is_inside(const PatchAxis& axis, const Window& window) {
  return axis.origin >= 0 && axis.source(axis.length - 1) < window.input;
}

// One segment, from the first pixel that the outputs read to the last.
inline PatchAxis spanning_axis(const Window& window, Range outputs) {
  const int64_t span = (outputs.size() - 1) * window.stride + (window.taps - 1) * window.dilation + 1;
  return {outputs.begin * window.stride - window.padding, span, 1, 1, 0, window.stride, window.dilation};
}

// One segment for each tap, so that a large stride or dilation costs no memory.
inline PatchAxis unfolded_axis(const Window& window, Range outputs) {
  const int64_t origin = outputs.begin * window.stride - window.padding;
  return {origin, outputs.size(), window.stride, window.taps, window.dilation, 1, outputs.size()};
}

// The same without the pixels that no tap reads, where the stride and the dilation have a common factor.
inline PatchAxis thinned_axis(const Window& window, Range outputs) {
  const PatchAxis all = spanning_axis(window, outputs);
  if (window.stride == 1 || window.dilation == 1) return all;  // spares each box the divisions
  const int64_t step = std::gcd(window.stride, window.dilation);
  return {all.origin, (all.length - 1) / step + 1, step, 1, 0, window.stride / step, window.dilation / step};
}

// `planes` says that the input's pixels are adjacent, and not its channels.
inline Region region_under(const ConvShape& shape, const Box& box, bool planes) {
  Region region;
  for (int axis = 0; axis < kAxes; ++axis) {
    const PatchAxis unfolded = unfolded_axis(shape.axes[axis], box[axis]);
    const PatchAxis spanning = (axis == kWidth && planes ? spanning_axis : thinned_axis)(shape.axes[axis], box[axis]);
    // Adjacent pixels of a row copy as vectors, which pays for some that no tap reads.
    region[axis] = spanning.size() <= unfolded.size() * (axis == kWidth ? 2 : 1) ? spanning : unfolded;
  }
  return region;
}

inline Extents extents_of(const Region& region) {
  return {region[0].size(), region[1].size(), region[2].size(), region[3].size()};
}

inline Extents corner_of(const Region& region) {
  return {region[0].origin, region[1].origin, region[2].origin, region[3].origin};
}

// Strides scaled by one of each axis's steps.
inline Extents stepped(const Extents& strides, const Region& region, int64_t PatchAxis::* step) {
  Extents result;
  for (int axis = 0; axis < kAxes; ++axis) result[axis] = strides[axis] * (region[axis].*step);
  return result;
}

// The pixel that a reflected or replicated border shows. Winograd's last tile may reach beyond the border.
inline int64_t mirrored(Border border, int64_t index, int64_t size) {
  if (border == Border::reflect) index = index < 0 ? -index : smaller(index, 2 * (size - 1) - index);
  return bounded(index, 0, size - 1);
}

// Copies `channels` of the region into `to`. Floats may become bfloat16 on the way.
template <class T, class To>
void gather_patch(const Context& context, const ConvShape& shape, const Source<T>& source, const Region& region,
                  Range channels, To* to, const Layout& layout) {
  const PatchAxis& across = region[kWidth];
  const int64_t count = channels.size();
  const auto write = [&](Strided<const T> from, To* pixels, int64_t width) {
    if constexpr (std::is_same_v<T, To>) {
      copy_matrix<T>(context, from, {pixels, layout.strides[kWidth], layout.channel_stride}, width, count);
    } else {
      round_to_bfloat16(context, from, pixels, layout.strides[kWidth], width, count);
    }
  };
  const auto pad = [&](To* pixels, int64_t width) {
    if (width == 0) return;
    if (source.padding_pixel != nullptr) {
      write({source.padding_pixel + channels.begin, 0, 1}, pixels, width);
    } else if (layout.channel_stride == 1) {
      std::fill_n(pixels, width * layout.strides[kWidth], To{0});
    } else {
      for (int64_t c = 0; c < count; ++c) std::fill_n(pixels + c * layout.channel_stride, width, To{0});
    }
  };
  for_each_row(extents_of(region), [&](const Extents& row) {
    To* pixels = to + offset_of(row, layout.strides);
    Extents at{};
    for (const int axis : {kBatch, kDepth, kHeight}) {
      at[axis] = region[axis].source(row[axis]);
      if (source.border != Border::constant) at[axis] = mirrored(source.border, at[axis], shape.axes[axis].input);
      if (at[axis] < 0 || at[axis] >= shape.axes[axis].input) return pad(pixels, across.size());
    }
    for (int64_t segment = 0; segment < across.segments; ++segment, pixels += across.length * layout.strides[kWidth]) {
      const int64_t origin = across.origin + segment * across.segment_step;
      const Range inside = indices_inside(origin, across.step, across.length, shape.axes[kWidth].input);
      const auto copy = [&](int64_t first, int64_t from_pixel, int64_t width) {
        at[kWidth] = from_pixel;
        const T* from =
            source.data + offset_of(at, source.layout.strides) + channels.begin * source.layout.channel_stride;
        const int64_t step = width > 1 ? across.step * source.layout.strides[kWidth] : 0;
        write({from, step, source.layout.channel_stride}, pixels + first * layout.strides[kWidth], width);
      };
      const auto fill = [&](Range outside) {
        if (source.border == Border::constant)
          return pad(pixels + outside.begin * layout.strides[kWidth], outside.size());
        for (int64_t x = outside.begin; x < outside.end; ++x)
          copy(x, mirrored(source.border, origin + x * across.step, shape.axes[kWidth].input), 1);
      };
      fill({0, inside.begin});
      if (inside.size() > 0) copy(inside.begin, origin + inside.begin * across.step, inside.size());
      fill({inside.end, across.length});
    }
  });
}

// A channels-last patch of Operands, whose pixels lie `pixel_stride` apart. A vector may be read from any element.
template <class KernelInput>
class Patch {
 public:
  template <class Input>
  Patch(const Context& context, const ConvShape& shape, const Source<Input>& source, const Region& region,
        Range channels, int64_t pixel_stride)
      : strides_(dense_strides(extents_of(region), pixel_stride)),
        size_(checked_product(strides_[kBatch], region[kBatch].size())),
        memory_(size_ + kSlack) {
    KernelInput* operands = memory_.data();
    const int64_t size = size_;
    std::fill_n(operands + size, kSlack, KernelInput{0});
    const uint8_t shift = source.is_signed ? 128 : 0;
    if constexpr (!std::is_same_v<KernelInput, int16_t>) {
      gather_patch(context, shape, source, region, channels, operands, {strides_, 1});
      if constexpr (std::is_same_v<KernelInput, uint8_t>) {
        if (source.is_signed) std::for_each(operands, operands + size, [shift](uint8_t& byte) { byte ^= shift; });
      }
    } else {
      const Scratch<Input> bytes(size);
      gather_patch(context, shape, source, region, channels, bytes.data(), {strides_, 1});
      std::transform(bytes.data(), bytes.data() + size, operands, [shift](uint8_t byte) { return byte ^ shift; });
    }
  }

  const KernelInput* data() const { return memory_.data(); }
  const Extents& strides() const { return strides_; }

 private:
  static constexpr int64_t kSlack = kCacheLine / sizeof(KernelInput);

  Extents strides_;
  int64_t size_;
  Scratch<KernelInput> memory_;
};

}  // namespace torch_ext
