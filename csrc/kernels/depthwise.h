// Depthwise and finely grouped convolution: each lane is a channel, and a tile is a run of pixels.
#pragma once

#include "kernels/epilogue.h"

namespace torch_ext::TORCH_EXT_TARGET {

// With seven taps and one input, this fills 16 registers. It also divides the usual map widths.
inline constexpr int kDepthwisePixels = 7;
inline constexpr int kLongestTaps = 7;

// A filter row is taken Taps at a time, and each input is loaded once for all of those that read it.
// Taps == 0 stands for any stride and dilation.
template <class F, int Taps, int Stride, bool Grouped>
class DepthwiseTile {
  using V = Sums<F>;
  using Input = typename F::Input;
  using Weight = typename F::Weight;
  using Pixels = Tile<V, kDepthwisePixels, 1>;
  static constexpr int kWidth = kLanesOf<V>;
  static constexpr int kWeightsPerVector = kWidth * F::kUnit;
  // An integer multiply sums a unit: channels of the group, or else rows of the filter.
  static constexpr int kChannelsPerStep = Grouped && F::kUnit == 4 ? 4 : 1;
  static constexpr int kRowsPerStep = Grouped ? 1 : F::kUnit;

 public:
  [[gnu::flatten, gnu::noinline]] static void run(const DepthwiseJob<F>& shared) {
    const DepthwiseJob<F> job = shared;
    const Window& window = job.window;
    const int64_t row_weights = window.taps * steps(job) * kWeightsPerVector;
    for (int64_t row = 0; row < job.rows; ++row) {
      const Input* const* input_rows = job.input_rows + row * job.filter_rows;
      for (int64_t start = 0; start < window.output; start += kDepthwisePixels) {
        const int64_t x = bounded(window.output - kDepthwisePixels, 0, start);  // the last tile overlaps, to be whole
        const int64_t column = x * window.stride - window.padding;
        int64_t offsets[kDepthwisePixels];
        unroll<kDepthwisePixels>([&](int i) { offsets[i] = job.output_rows[row] + (x + i) * job.output_stride; });
        const Weight* weights = job.weights;
        for (int64_t next = 0; next < job.channels.size(); next += kWidth) {
          const int64_t channel = smaller(next, job.channels.size() - kWidth);
          Pixels tile;
          tile.clear();
          for (int64_t r = 0; r < job.filter_rows; r += kRowsPerStep, weights += row_weights) {
            if (!F::kInteger && input_rows[r] == nullptr) continue;
            with_constant<kRowsPerStep>(job.filter_rows - r, [&](auto count) {
              add_rows<decltype(count)::value>(tile, job, input_rows + r, column, channel, weights);
            });
          }
          finish(tile, *job.epilogue,
                 {offsets, smaller(kDepthwisePixels, window.output - x), job.channels.begin + channel, kWidth});
        }
      }
    }
  }

 private:
  static int64_t steps(const DepthwiseJob<F>& job) { return Grouped ? job.group_size / kChannelsPerStep : 1; }

  // One unit for each lane, from the same column of Count rows.
  template <int Count>
  static V load_units(auto pixel_in_row) {
    if constexpr (!F::kInteger) {
      return load<V>(pixel_in_row(0));
    } else if constexpr (kChannelsPerStep == 4) {
      return load_first<V>(pixel_in_row(0), kWidth / 4);
    } else {
      V units = widen(load<LaneBytes>(pixel_in_row(0)));
      unroll<Count - 1>([&](int i) { units = insert_bytes(units, pixel_in_row(i + 1), (i + 1) * 4 / F::kUnit); });
      return units;
    }
  }

  // The 32-bit words that bring each lane the input of its own group for this step.
  static Ints group_words(int32_t group_size, int32_t step) {
    constexpr int kWords = sizeof(typename F::Sum) / 4;
    const Ints word = lane_indices<Ints>();
    const Ints group_start = (word >> (kWords - 1)) & -group_size;
    return ((group_start >> (kChannelsPerStep / 2)) + step) * kWords + (word & (kWords - 1));
  }

  template <int Count>
  static void add_rows(Pixels& tile, const DepthwiseJob<F>& job, const Input* const* rows, int64_t column,
                       int64_t channel, const Weight* weights) {
    // A row of padding is the padding pixel at stride 0.
    const Input* const padding = job.padding_pixel + channel;
    const Input* starts[Count];
    int64_t strides[Count];
    unroll<Count>([&](int r) {
      const bool is_padding = F::kInteger && rows[r] == nullptr;
      starts[r] = is_padding ? padding : rows[r] + channel;
      strides[r] = is_padding ? 0 : job.pixel_stride;
    });
    const auto inside = [&](int64_t x) { return load_units<Count>([&](int r) { return starts[r] + x * strides[r]; }); };
    const int64_t reach = (kDepthwisePixels - 1) * job.window.stride + (job.window.taps - 1) * job.window.dilation;
    if (column >= 0 && column + reach < job.window.input) return add_taps(tile, job, weights, column, inside);
    const V outside = F::kInteger ? load_units<Count>([&](int) { return padding; }) : V{};
    add_taps(tile, job, weights, column, [&](int64_t x) {
      return __builtin_expect(static_cast<uint64_t>(x) < static_cast<uint64_t>(job.window.input), 1) ? inside(x)
                                                                                                     : outside;
    });
  }

  static void add_taps(Pixels& tile, const DepthwiseJob<F>& job, const Weight* weights, int64_t column, auto units_at) {
    constexpr bool kAnyLength = Taps == 0 || Taps == kLongestTaps;
    const int64_t tap_stride = steps(job) * kWeightsPerVector;
    for (int64_t step = 0; step < steps(job); ++step, weights += kWeightsPerVector) {
      const Ints words = group_words(static_cast<int32_t>(job.group_size), static_cast<int32_t>(step));
      const auto input = [&](int64_t i) {
        const V units = units_at(column + i);
        return Grouped ? bits_as<V>(permute(bits_as<Ints>(units), words)) : units;
      };
      int64_t done = 0;
      if constexpr (Taps != 0) {
        do {
          V taps[Taps];
          unroll<Taps>([&](int tap) { taps[tap] = load<V>(weights + (done + tap) * tap_stride); });
          unroll<(kDepthwisePixels - 1) * Stride + Taps>([&](int i) {
            const V x = in_register(input(done + i));
            tile.each([&](V& sum, int pixel, int) {
              const int tap = i - pixel * Stride;
              if (tap >= 0 && tap < Taps) sum = accumulate<F>(sum, x, taps[tap]);
            });
          });
          done += Taps;
        } while (kAnyLength && done + Taps <= job.window.taps);
      }
      for (; kAnyLength && done < job.window.taps; ++done) {
        const V weight = load<V>(weights + done * tap_stride);
        tile.each([&](V& sum, int pixel, int) {
          sum = accumulate<F>(sum, input(pixel * job.window.stride + done * job.window.dilation), weight);
        });
      }
    }
  }
};

template <class F>
void depthwise(const DepthwiseJob<F>& job) {
  const auto is = [&](int taps, int stride) {
    return smaller(job.window.taps, kLongestTaps) == taps && job.window.stride == stride && job.window.dilation == 1;
  };
  if (job.group_size > 1) {
    return is(3, 1) ? DepthwiseTile<F, 3, 1, true>::run(job) : DepthwiseTile<F, 0, 0, true>::run(job);
  }
  if (is(3, 1)) return DepthwiseTile<F, 3, 1, false>::run(job);
  if (is(3, 2)) return DepthwiseTile<F, 3, 2, false>::run(job);
  if (is(5, 1)) return DepthwiseTile<F, 5, 1, false>::run(job);
  if (is(5, 2)) return DepthwiseTile<F, 5, 2, false>::run(job);
  if (is(kLongestTaps, 1)) return DepthwiseTile<F, kLongestTaps, 1, false>::run(job);
  DepthwiseTile<F, 0, 0, false>::run(job);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
