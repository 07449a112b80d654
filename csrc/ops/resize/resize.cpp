#include "ops/resize/resize.h"

#include <algorithm>
#include <cmath>

#include "base/memory.h"
#include "ops/copy.h"
#include "ops/elementwise/elementwise.h"

namespace torch_ext {
namespace {

constexpr double kOperationsPerElement = 0.5;
constexpr int64_t kFewestCopiedChannels = 16;  // such pixels are copied as fast as a stretched row would be

// For each output along an axis, the two inputs that it lies between, and the second one's share.
struct Samples {
  std::vector<int32_t> lower, upper;
  std::vector<float> shares;  // empty if the first one has all
};

// PyTorch has two kernels for nearest resizing. The one for small or channels-last images ignores the factor of an axis
// that keeps or doubles its size, and rounds the middles of pixels otherwise.
bool follows_channels_last_kernel(const Resize& resize) {
  const bool is_small_image = resize.dims == 2 && resize.to[kHeight] + resize.to[kWidth] <= 128;
  return is_small_image || (resize.given_channels_last && resize.channels > 3);
}

// Each step is rounded to float32 where PyTorch's is.
Samples samples_along(const Resize& resize, int axis) {
  const int64_t from = resize.from[axis];
  const int64_t to = resize.to[axis];
  float step = resize.factors[axis] > 0 ? static_cast<float>(1 / resize.factors[axis])
                                        : static_cast<float>(from) / static_cast<float>(to);
  if (resize.align_corners) step = to > 1 ? static_cast<float>(from - 1) / static_cast<float>(to - 1) : 0;
  const bool blends = resize.linear && from != to;
  if (resize.linear && !blends) step = 1;
  const bool as_channels_last = follows_channels_last_kernel(resize);
  if (!resize.linear && !resize.exact && as_channels_last && (to == from || to == 2 * from))
    step = to == from ? 1 : 0.5F;
  Samples samples;
  samples.lower.reserve(to);
  samples.upper.reserve(to);
  samples.shares.reserve(blends ? to : 0);
  for (int64_t index = 0; index < to; ++index) {
    const auto at = static_cast<float>(index);
    float position = at * step;
    if (blends && !resize.align_corners) position = std::max(std::fma(step, at + 0.5F, -0.5F), 0.0F);
    if (resize.exact) position = as_channels_last ? (at + 0.5F) * step : std::fma(step, at + 0.5F, -0.5F) + 0.5F;
    const auto lower = static_cast<int32_t>(std::min<double>(position, static_cast<double>(from - 1)));
    samples.lower.push_back(lower);
    samples.upper.push_back(blends && lower + 1 < from ? lower + 1 : lower);
    if (blends) samples.shares.push_back(std::min(position - static_cast<float>(lower), 1.0F));
  }
  return samples;
}

class Resizer {
 public:
  Resizer(const Context& context, const Resize& resize)
      : kernels_(context.rows()),
        p_(resize),
        planes_(resize.input.channel_stride == 1 && resize.output.channel_stride == 1 ? 1 : resize.channels),
        channels_(resize.channels / planes_),
        deep_(samples_along(resize, kDepth)),
        down_(samples_along(resize, kHeight)),
        across_(samples_along(resize, kWidth)) {
    if (!resize.bytes) return;
    const auto conversion = [&](int64_t pixels, const ElementwiseInput& from, int64_t stride,
                                std::optional<Quantization> to) {
      return Pass(context, {.inputs = {from},
                            .images = 1,
                            .pixels = pixels,
                            .activation = {},
                            .output_stride = stride,
                            .output_quantization = to});
    };
    widen_ = conversion(p_.from[kWidth], {channels_, p_.input.strides[kWidth], Quantization{}}, channels_, {});
    narrow_ = conversion(p_.to[kWidth], {channels_, channels_}, p_.output.strides[kWidth], Quantization{});
  }

  int64_t rows() const { return p_.to[kBatch] * planes_ * p_.to[kDepth] * p_.to[kHeight]; }

  void operator()(Range rows, const Buffers& buffers) const {
    const int64_t width = p_.to[kWidth];
    const int64_t row_size = round_up(width * channels_, kCacheLine / sizeof(float));
    // The rows that an output blends are neighbours, so the parities of their indices tell them apart.
    const Scratch<float> stretched(4 * row_size);
    std::array<int64_t, 4> held{-1, -1, -1, -1};
    const bool is_dense = p_.bytes || p_.output.strides[kWidth] == channels_;
    const Scratch<float> floats(p_.bytes ? larger(width, p_.from[kWidth]) * channels_ : 0);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t y = row % p_.to[kHeight];
      const int64_t z = row / p_.to[kHeight] % p_.to[kDepth];
      const int64_t image = row / p_.to[kHeight] / p_.to[kDepth];
      const auto offset = [&](const Layout& layout, int64_t own_z, int64_t own_y) {
        return offset_of({image / planes_, own_z, own_y, 0}, layout.strides) + image % planes_ * layout.channel_stride;
      };
      if (!p_.linear && channels_ >= kFewestCopiedChannels) {
        copy_nearest(buffers, offset(p_.input, deep_.lower[z], down_.lower[y]), offset(p_.output, z, y));
        continue;
      }
      BlendJob blend{.count = 0,
                     .channels = is_dense ? width * channels_ : channels_,
                     .output = p_.bytes ? floats.data() : static_cast<float*>(buffers.output) + offset(p_.output, z, y),
                     .pixels = is_dense ? 1 : width,
                     .output_stride = p_.output.strides[kWidth]};
      each_neighbour(deep_, z, [&](int64_t from_z, float deep_share) {
        each_neighbour(down_, y, [&](int64_t from_y, float down_share) {
          const int64_t slot = from_z % 2 * 2 + from_y % 2;
          const int64_t first = offset(p_.input, from_z, from_y);
          if (std::exchange(held[slot], first) != first)
            stretch(buffers.inputs[0], first, floats.data(), &stretched[slot * row_size]);
          blend.rows[blend.count] = &stretched[slot * row_size];
          blend.weights[blend.count++] = deep_share * down_share;
        });
      });
      kernels_.blend(blend);
      if (!p_.bytes) continue;
      const void* const blended = floats.data();
      narrow_->run({.inputs = &blended, .output = static_cast<uint8_t*>(buffers.output) + offset(p_.output, z, y)},
                   {0, width});
    }
  }

 private:
  template <class Visit>
  static void each_neighbour(const Samples& samples, int64_t index, Visit visit) {
    if (samples.shares.empty()) return visit(samples.lower[index], 1.0F);
    visit(samples.lower[index], 1 - samples.shares[index]);
    visit(samples.upper[index], samples.shares[index]);
  }

  // One row of pixels, from and to these offsets.
  void copy_nearest(const Buffers& buffers, int64_t from, int64_t to) const {
    const int64_t from_stride = p_.input.strides[kWidth], to_stride = p_.output.strides[kWidth];
    if (!p_.bytes) {
      return kernels_.stretch({static_cast<const float*>(buffers.inputs[0]) + from, from_stride, p_.from[kWidth],
                               channels_, across_.lower.data(), across_.upper.data(), nullptr, p_.to[kWidth],
                               static_cast<float*>(buffers.output) + to, to_stride});
    }
    const std::byte* const input = static_cast<const std::byte*>(buffers.inputs[0]) + from;
    std::byte* output = static_cast<std::byte*>(buffers.output) + to;
    for (const int32_t pixel : across_.lower)
      copy_rows(input + pixel * from_stride, 0, std::exchange(output, output + to_stride), 0, 1, channels_);
  }

  void stretch(const void* image, int64_t first, float* widened, float* output) const {
    if (p_.bytes) {
      const void* const row = static_cast<const uint8_t*>(image) + first;
      widen_->run({.inputs = &row, .output = widened}, {0, p_.from[kWidth]});
    }
    kernels_.stretch({p_.bytes ? widened : static_cast<const float*>(image) + first,
                      p_.bytes ? channels_ : p_.input.strides[kWidth], p_.from[kWidth], channels_, across_.lower.data(),
                      across_.upper.data(), across_.shares.empty() ? nullptr : across_.shares.data(), p_.to[kWidth],
                      output});
  }

  const RowKernels& kernels_;
  Resize p_;
  int64_t planes_;    // of an image
  int64_t channels_;  // of a plane
  Samples deep_, down_, across_;
  std::optional<Pass> widen_, narrow_;  // of a row of bytes
};

}  // namespace

Prepared prepare_resize(const Context& context, const Resize& resize) {
  Resizer resizer(context, resize);
  const int64_t rows = resizer.rows();
  const double work = static_cast<double>(volume(resize.to) * resize.channels) * kOperationsPerElement;
  return split_layer(context, resize.linear ? "linear" : "nearest", rows, work, std::move(resizer));
}

Prepared prepare_pixel_shuffle(const Context& context, const PixelShuffle& shuffle) {
  const auto run = [context, shuffle](Range rows, const Buffers& buffers) {
    const auto& [from, channels, factor, input, output] = shuffle;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Extents at{row / from[kHeight], 0, row % from[kHeight], 0};
      for (int64_t place = 0; place < factor * factor; ++place) {
        const Extents to{at[kBatch], 0, at[kHeight] * factor + place / factor, place % factor};
        copy_matrix<float>(
            context,
            {static_cast<const float*>(buffers.inputs[0]) + offset_of(at, input.strides) + place * input.channel_stride,
             input.strides[kWidth], factor * factor * input.channel_stride},
            {static_cast<float*>(buffers.output) + offset_of(to, output.strides), factor * output.strides[kWidth],
             output.channel_stride},
            from[kWidth], channels);
      }
    }
  };
  const auto work = static_cast<double>(volume(shuffle.from) * shuffle.channels * shuffle.factor * shuffle.factor);
  return split_layer(context, "shuffle", shuffle.from[kBatch] * shuffle.from[kHeight], work, run);
}

}  // namespace torch_ext
