#include "ops/conv/int8_weights.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "base/memory.h"
#include "ops/copy.h"

namespace torch_ext {
namespace {

// Weights whose products with a byte cannot pass int32 when summed, so that the loop vectorises.
constexpr int64_t kShortSum = 1 << 14;

struct Totals {
  int64_t weighted = 0;   // sum of zx (w - zw)
  int64_t plain = 0;      // sum of w - zw
  int64_t magnitude = 0;  // sum of |w - zw|
  int64_t worst = 0;      // sum of |w - zw| max|x - zx|
  int16_t lowest = 0;
  int16_t highest = 0;
};

Totals add_up(const uint8_t* weights, const int16_t* zero_points, int64_t count, uint8_t shift, int16_t weight_zero) {
  Totals totals;
  for (int64_t start = 0; start < count; start += kShortSum) {
    int32_t weighted = 0;
    int32_t plain = 0;
    int32_t magnitude = 0;
    int32_t worst = 0;
    for (int64_t i = start; i < smaller(count, start + kShortSum); ++i) {
      const auto weight = static_cast<int16_t>((weights[i] ^ shift) - weight_zero);
      const int16_t size = std::max(weight, static_cast<int16_t>(-weight));
      weighted += weight * zero_points[i];
      plain += weight;
      magnitude += size;
      worst += size * std::max(zero_points[i], static_cast<int16_t>(255 - zero_points[i]));
      totals.lowest = std::min(totals.lowest, weight);
      totals.highest = std::max(totals.highest, weight);
    }
    totals.weighted += weighted;
    totals.plain += plain;
    totals.magnitude += magnitude;
    totals.worst += worst;
  }
  return totals;
}

}  // namespace

WeightSummary summarize_weights(const Context& context, const ConvShape& shape, const Filter& filter,
                                const Source<uint8_t>& input) {
  const int64_t inputs = shape.group_inputs();
  const int64_t taps = shape.taps();
  const int64_t count = inputs * taps;
  // Sums do not care about order, so each filter is read in the order that it most likely lies in.
  const bool channels_last = filter.layout.channel_stride == 1;
  const Layout dense{dense_strides(shape.filter(), channels_last ? inputs : 1), channels_last ? 1 : taps};
  bool in_place = inputs <= 1 || filter.layout.channel_stride == dense.channel_stride;
  for (const int axis : {kDepth, kHeight, kWidth}) {
    in_place &= shape.axes[axis].taps == 1 || filter.layout.strides[axis] == dense.strides[axis];
  }
  const uint8_t shift = filter.is_signed ? 128 : 0;

  std::vector<Totals> totals(shape.out_channels);
  context.threads.worth(static_cast<double>(count * shape.out_channels)).split(shape.out_channels, [&](Range channels) {
    const Scratch<uint8_t> copy(count);
    const Scratch<int16_t> zero_points(count);
    for (int64_t k = channels.begin; k < channels.end; ++k) {
      if (k == channels.begin || k % shape.group_outputs() == 0) {
        const uint8_t* group = input.padding_pixel + k / shape.group_outputs() * inputs;
        for (int64_t c = 0; c < inputs; ++c) {
          const auto zero_point = static_cast<int16_t>(group[c] ^ (input.is_signed ? 128 : 0));
          for (int64_t tap = 0; tap < taps; ++tap)
            zero_points[c * dense.channel_stride + tap * dense.strides[kWidth]] = zero_point;
        }
      }
      const uint8_t* weights = static_cast<const uint8_t*>(filter.data) + k * filter.layout.strides[kBatch];
      if (!in_place) copy_pixels(context, weights, filter.layout, copy.data(), dense, shape.filter(), inputs);
      totals[k] = add_up(in_place ? weights : copy.data(), zero_points.data(), count, shift,
                         static_cast<int16_t>(filter.zero_points[k] + shift));
    }
  });

  WeightSummary summary;
  for (const Totals& channel : totals) {
    if (channel.worst > INT32_MAX) {
      throw std::invalid_argument("weight could overflow int32: output channel " +
                                  std::to_string(summary.worst_case.size()) + " can sum to " +
                                  std::to_string(channel.worst) + "; split the input channels over several calls");
    }
    summary.compensation.push_back(static_cast<int32_t>(-channel.weighted));
    summary.totals.push_back(static_cast<int32_t>(channel.plain));
    summary.worst_case.push_back(static_cast<int32_t>(channel.worst));
    summary.largest_one_sided = larger(summary.largest_one_sided, (channel.magnitude + std::abs(channel.plain)) / 2);
    summary.fits_int8 &= channel.lowest >= INT8_MIN && channel.highest <= INT8_MAX;
  }
  return summary;
}

}  // namespace torch_ext
