// Depthwise and finely grouped convolution: each lane is a channel, and a tile is a run of pixels.
#pragma once

#include "kernels/epilogue.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

// With seven taps and one input, this fills 16 registers. It also divides the usual map widths.
inline constexpr int kDepthwisePixels = 7;
inline constexpr int kLongestTaps = 7;

// How many of a vector's channels one group has: one, at most half, or all of them.
enum class Group : uint8_t { lane, part, vector };

// A filter row is taken Taps at a time, and each input is loaded once for all of those that read it.
// Taps == 0 stands for any stride and dilation.
template <class F, int Taps, int Stride, Group Size>
class DepthwiseTile {
  using V = Sums<F>;
  using Input = typename F::Input;
  using Weight = typename F::Weight;
  static constexpr int kWidth = kLanesOf<V>;
  static constexpr int kWeightsPerVector = kWidth * F::kUnit;
  static constexpr bool kGrouped = Size != Group::lane;
  static constexpr bool kAnyLength = Taps == 0 || Taps == kLongestTaps;
  // A group's sums are long, and seven of them do not hide the multiply's latency. Odd taps then have their own.
  static constexpr int kSums = kGrouped && !kAnyLength && kRegisters == 32 ? 2 : 1;
  using Pixels = Tile<V, kDepthwisePixels, kSums>;
  // An integer multiply sums a unit: channels of the group, or else rows of the filter.
  static constexpr int kChannelsPerStep = kGrouped && F::kUnit == 4 ? 4 : 1;
  static constexpr int kRowsPerStep = kGrouped ? 1 : F::kUnit;
  static constexpr int32_t kShift = F::kUnit == 4 && kQuadDot == QuadDot::signed_bytes ? ~0x7f7f7f7f : 0;
  static constexpr int kInputs = (kDepthwisePixels - 1) * Stride + Taps;
  static constexpr int64_t kPixelsAhead = int64_t{2} * kDepthwisePixels;
  static constexpr int kRim = Taps / 2;  // inputs at either end of a tile

 public:
  [[gnu::flatten, gnu::noinline]] static void run(const DepthwiseJob<F>& shared) {
    const DepthwiseJob<F> job = shared;
    const Window& window = job.window;
    const int64_t reach = (kDepthwisePixels - 1) * window.stride + (window.taps - 1) * window.dilation;
    const int64_t rim = window.taps == Taps ? kRim : 0;
    for (int64_t row = 0; row < job.rows; ++row) {
      for (int64_t start = 0; start < window.output; start += kDepthwisePixels) {
        const int64_t x = bounded(window.output - kDepthwisePixels, 0, start);  // the last tile overlaps, to be whole
        const int64_t column = x * window.stride - window.padding;
        const bool usual = column + rim >= 0 && column + reach - rim < window.input;
        usual ? run_tiles<true>(job, row, x) : run_tiles<false>(job, row, x);
      }
    }
  }

 private:
  // One tile for each vector of channels. In the Usual case, only the inputs of the rim can be padding.
  template <bool Usual>
  static void run_tiles(const DepthwiseJob<F>& job, int64_t row, int64_t x) {
    const Window& window = job.window;
    const int64_t row_weights = (kAnyLength ? window.taps : Taps) * steps(job) * kWeightsPerVector;
    const Input* const* input_rows = job.input_rows + row * job.filter_rows;
    const int64_t column = x * window.stride - window.padding;
    int64_t offsets[kDepthwisePixels];
    unroll<kDepthwisePixels>([&](int i) { offsets[i] = job.output_rows[row] + (x + i) * job.output_stride; });
    // This tile is done too soon for its own outputs to arrive, so it fetches those of a later one.
    const int64_t ahead = (job.filter_rows == 1 ? kPixelsAhead : window.output) * job.output_stride;
    const Weight* weights = job.weights;
    for (int64_t next = 0; next < job.channels.size(); next += kWidth) {
      const int64_t channel = smaller(next, job.channels.size() - kWidth);
      if (job.cold_output)
        prefetch_place(*job.epilogue, {offsets, kDepthwisePixels, job.channels.begin + channel + ahead, kWidth});
      if (kAnyLength && job.filter_rows == 1) {  // no earlier row has brought a sequence's inputs
        const int64_t first = column + (window.taps - 1) * window.dilation + kPixelsAhead * window.stride;
        unroll<kDepthwisePixels * larger(1, Stride)>([&](int i) {
          prefetch<Fetch::far>(input_rows[0], ((first + i) * job.pixel_stride + channel) * sizeof(Input));
        });
      }
      Pixels tile;
      tile.clear();
      int64_t r = 0;
      do {
        if (F::kInteger || input_rows[r] != nullptr) [[likely]] {
          with_constant<kRowsPerStep>(job.filter_rows - r, [&](auto count) {
            add_rows<Usual, decltype(count)::value>(tile, job, input_rows + r, column, channel, weights);
          });
        }
        weights += row_weights;
        r += kRowsPerStep;
      } while (r < job.filter_rows);
      Tile<V, kDepthwisePixels, 1> sums;
      sums.each([&](V& sum, int pixel, int) {
        sum = kSums == 1 ? tile.at[pixel][0] : tile.at[pixel][0] + tile.at[pixel][kSums - 1];
      });
      finish(sums, *job.epilogue,
             {offsets, smaller(kDepthwisePixels, window.output - x), job.channels.begin + channel, kWidth});
    }
  }

  static int64_t steps(const DepthwiseJob<F>& job) {
    if constexpr (Size == Group::vector) return kWidth;
    return kGrouped ? job.group_size / kChannelsPerStep : 1;
  }

  // One unit for each lane, from the same column of Count rows.
  template <int Count>
  static V load_units(auto pixel_in_row) {
    if constexpr (!F::kInteger) {
      return load<V>(pixel_in_row(0));
    } else if constexpr (kChannelsPerStep == 4) {
      return load_first<V>(pixel_in_row(0), kWidth / 4) ^ kShift;
    } else {
      V units = widen(load<LaneBytes>(pixel_in_row(0)));
      unroll<Count - 1>([&](int i) { units = insert_bytes(units, pixel_in_row(i + 1), (i + 1) * 4 / F::kUnit); });
      return units ^ kShift;
    }
  }

  // The 32-bit words that bring each lane the input of its own group for this step.
  static Ints group_words(int32_t group_size, int32_t step) {
    constexpr int kWords = sizeof(typename F::Sum) / 4;
    const Ints word = lane_indices<Ints>();
    const Ints group_start = (word >> (kWords - 1)) & -group_size;
    return ((group_start >> (kChannelsPerStep / 2)) + step) * kWords + (word & (kWords - 1));
  }

  // What each lane multiplies in this step, of the pixel that `pixel_in_row` points to.
  template <int Count>
  static V operands(const DepthwiseJob<F>& job, int64_t step, auto pixel_in_row) {
    if constexpr (Size == Group::vector) {
      return broadcast_unit<F>(pixel_in_row(0) + step);
    } else if constexpr (Size == Group::part) {
      const auto units = bits_as<Ints>(load_units<Count>(pixel_in_row));
      const Ints words = group_words(static_cast<int32_t>(job.group_size), static_cast<int32_t>(step));
      return bits_as<V>(kChannelsPerStep == 1 ? permute_within_halves(units, words) : permute(units, words));
    } else {
      return load_units<Count>(pixel_in_row);
    }
  }

  template <bool Usual, int Count>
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
      if constexpr (F::kInteger) __asm__ volatile("" : "+r"(strides[r]));  // or GCC keeps every offset on the stack
    });
    for (int64_t step = 0; step < steps(job); ++step) {
      const V outside = F::kInteger ? operands<Count>(job, step, [&](int) { return padding; }) : V{};
      uintptr_t firsts[Count];  // integers, since they may lie before their rows
      unroll<Count>([&](int r) { firsts[r] = bits_as<uintptr_t>(starts[r]) + column * strides[r] * sizeof(Input); });
      add_taps(tile, job, weights + step * kWeightsPerVector, [&](int64_t i, bool on_rim) {
        const int64_t x = column + i;
        if ((on_rim || !Usual) && static_cast<uint64_t>(x) >= static_cast<uint64_t>(job.window.input)) [[unlikely]]
          return outside;
        return operands<Count>(
            job, step, [&](int r) { return bits_as<const Input*>(firsts[r] + i * strides[r] * sizeof(Input)); });
      });
    }
  }

  static void add_taps(Pixels& tile, const DepthwiseJob<F>& job, const Weight* weights, auto input) {
    const int64_t tap_stride = steps(job) * kWeightsPerVector;
    int64_t done = 0;
    if constexpr (Taps != 0) {
      do {
        V taps[Taps];
        unroll<Taps>([&](int tap) { taps[tap] = load<V>(weights + (done + tap) * tap_stride); });
        unroll<kInputs>([&](int i) {
          const V x = in_register(input(done + i, i < kRim || i >= kInputs - kRim));
          tile.each([&](V& sum, int pixel, int own) {
            const int tap = i - pixel * Stride;
            if (tap >= 0 && tap < Taps && tap % kSums == own) sum = accumulate<F>(sum, x, taps[tap]);
          });
        });
        done += Taps;
      } while (kAnyLength && done + Taps <= job.window.taps);
    }
    for (; kAnyLength && done < job.window.taps; ++done) {
      const V weight = load<V>(weights + done * tap_stride);
      tile.each([&](V& sum, int pixel, int) {
        sum = accumulate<F>(sum, input(pixel * job.window.stride + done * job.window.dilation, false), weight);
      });
    }
  }
};

inline bool has_shape(const Window& window, int taps, int stride) {
  return smaller(window.taps, kLongestTaps) == taps && window.stride == stride && window.dilation == 1;
}

template <class F, Group Size>
void depthwise_by_window(const DepthwiseJob<F>& job) {
  if (has_shape(job.window, 3, 1)) return DepthwiseTile<F, 3, 1, Size>::run(job);
  if (has_shape(job.window, 3, 2)) return DepthwiseTile<F, 3, 2, Size>::run(job);
  if constexpr (Size == Group::lane) {
    if (has_shape(job.window, 5, 1)) return DepthwiseTile<F, 5, 1, Size>::run(job);
    if (has_shape(job.window, 5, 2)) return DepthwiseTile<F, 5, 2, Size>::run(job);
    if (has_shape(job.window, kLongestTaps, 1)) return DepthwiseTile<F, kLongestTaps, 1, Size>::run(job);
    if (has_shape(job.window, kLongestTaps, 2)) return DepthwiseTile<F, kLongestTaps, 2, Size>::run(job);
  }
  DepthwiseTile<F, 0, 0, Size>::run(job);
}

template <class F>
void depthwise(const DepthwiseJob<F>& job) {
  if (job.group_size == 1) return depthwise_by_window<F, Group::lane>(job);
  if constexpr (!F::kInteger) {
    if (job.group_size == kLanes<typename F::Sum>) return depthwise_by_window<F, Group::vector>(job);
  }
  depthwise_by_window<F, Group::part>(job);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
