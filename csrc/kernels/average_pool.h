// Channels-last average pooling: each lane is a channel.
#pragma once

#include "kernels/pool_loops.h"

namespace torch_ext::TORCH_EXT_TARGET {

// How many of an output's taps the divisor counts. Taps that ceil_mode adds beyond the padding never count.
inline int64_t counted_taps(const Window& window, int64_t output, int64_t inside, const Averaging& averaging) {
  if (!averaging.count_padding) return inside;
  return smaller(window.taps, window.input + 2 * window.padding - output * window.stride);
}

// Floats that are added one after another. Rounding then stays under 4e-6 of their sum, and bytes cannot overflow.
inline constexpr int64_t kLongestSum = 128;

struct ShortTotal {
  Floats sum;
  void add(Floats term) { sum += term; }
  Floats value() const { return sum; }
};

struct LongTotal {
  double sums[kLanes<float>];
  void add(Floats term) {
    unroll<kLanes<float>>([&](int lane) { sums[lane] += term[lane]; });
  }
  Floats value() const {
    Floats rounded{};
    unroll<kLanes<float>>([&](int lane) { rounded[lane] = static_cast<float>(sums[lane]); });
    return rounded;
  }
};

// Pieces of rows are summed apart, and then added up in Total.
template <class Total, class T>
[[gnu::flatten, gnu::noinline]] void average_windows(const PoolJob<T>& shared, const Averaging& shared_averaging) {
  using V = std::conditional_t<sizeof(T) == 1, Ints, Floats>;
  constexpr int kWidth = kLanes<float>;
  const PoolJob<T> job = shared;
  const Averaging averaging = shared_averaging;
  each_pooled_row(job, [&](const T* input, int64_t rows, int64_t output, int64_t y) {
    for (int64_t x = 0; x < job.horizontal.output; ++x, output += job.output_stride) {
      const Taps taps = taps_inside(job.horizontal, x);
      const int64_t divisor =
          counted_taps(job.vertical, y, rows, averaging) * counted_taps(job.horizontal, x, taps.count, averaging);
      const float factor = averaging.scale / static_cast<float>(divisor);
      each_channel_run<kWidth>(job.channels, [&](auto access, auto vectors, int64_t c) {
        constexpr int kVectors = decltype(vectors)::value;
        Total totals[kVectors] = {};
        const auto add_piece = [&](const T* pixel, int64_t count) {
          Tile<V, 1, kVectors> line;
          line.clear();
          for (int64_t tap = 0; tap < count; ++tap, pixel += job.input_stride) {
            line.each([&](V& sum, auto, auto i) {
              if constexpr (sizeof(T) == 1) {
                sum += widen(access.template read<LaneBytes>(pixel + i * kWidth));
              } else {
                sum += access.template read<V>(pixel + i * kWidth);
              }
            });
          }
          const auto zero = static_cast<Element<V>>(count * averaging.zero_point);
          line.each([&](V& sum, auto, auto i) { totals[i].add(convert<Floats>(sum - zero)); });
        };
        for (int64_t row = 0; row < rows; ++row) {
          const T* first = input + (row * job.horizontal.input + taps.first) * job.input_stride + c;
          if constexpr (std::is_same_v<Total, ShortTotal>) {
            add_piece(first, taps.count);
          } else {
            for (int64_t tap = 0; tap < taps.count; tap += kLongestSum)
              add_piece(first + tap * job.input_stride, smaller(kLongestSum, taps.count - tap));
          }
        }
        unroll<kVectors>([&](int i) {
          const int64_t offset = output + c + i * kWidth;
          const Floats mean = totals[i].value() * factor;
          if (averaging.bytes) {
            const Ints rounded = bits_as<Ints>(mean + FloatBits<float>::kRounder);
            access.write(static_cast<uint8_t*>(averaging.output) + offset, narrow(rounded + averaging.zero_point));
          } else {
            access.write(static_cast<float*>(averaging.output) + offset, mean);
          }
        });
      });
    }
  });
}

template <class T>
void average_pool(const PoolJob<T>& job, const Averaging& averaging) {
  if (larger(job.vertical.taps, job.horizontal.taps) <= kLongestSum) return average_windows<ShortTotal>(job, averaging);
  average_windows<LongTotal>(job, averaging);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
