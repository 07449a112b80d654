// The usual float depthwise filters: square, undilated, with one stride. Knowing that, a tile takes two rows of
// outputs where registers allow, which share their loads. Each sum is made in the order that DepthwiseTile makes it.
#pragma once

#include "kernels/depthwise.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <int Taps, int Stride>
class SquareDepthwise {
  using Job = DepthwiseJob<Float32>;
  static constexpr int kPixels = kDepthwisePixels;
  static constexpr int kWidth = kLanes<float>;
  static constexpr int kInputs = (kPixels - 1) * Stride + Taps;
  static constexpr int kRim = Taps / 2;  // inputs at either end of a tile that may be padding

 public:
  static bool takes(const Job& job) {
    const Window& w = job.window;
    const int64_t overrun = (w.output - 1) * Stride + Taps - w.padding - w.input;
    return w.taps == Taps && w.stride == Stride && w.dilation == 1 && job.filter_rows == Taps && w.output >= kPixels &&
           w.padding <= kRim && overrun <= kRim;
  }

  static void run(const Job& job) {
    for (int64_t row = 0; row < job.rows; ++row) {
      if constexpr (kRegisters == 32) {
        if (row + 1 < job.rows && share_inputs(job.input_rows + row * Taps)) {
          run_rows<2>(job, row++);
          continue;
        }
      }
      run_rows<1>(job, row);
    }
  }

 private:
  static bool share_inputs(const float* const* rows) {
    bool same = true;
    unroll<Taps - Stride>([&](int r) { same &= rows[Stride + r] == rows[Taps + r]; });
    return same;
  }

  template <int Rows>
  [[gnu::flatten, gnu::noinline]] static void run_rows(const Job& job, int64_t first_row) {
    constexpr int kInputRows = (Rows - 1) * Stride + Taps;
    const FloatEpilogue<float> epilogue = *job.epilogue;
    const Window window = job.window;
    const Range channels = job.channels;
    const int64_t pixel_stride = job.pixel_stride;
    const float* rows[kInputRows];
    unroll<kInputRows>([&](int r) { rows[r] = job.input_rows[first_row * Taps + (r < Taps ? r : r + Taps - Stride)]; });

    for (int64_t start = 0; start < window.output; start += kPixels) {
      const int64_t x = smaller(window.output - kPixels, start);  // the last tile overlaps, to be whole
      const int64_t column = x * Stride - window.padding;
      const Range inside{-column, window.input - column};
      int64_t offsets[Rows * kPixels];
      unroll<Rows>([&](int row) {
        const int64_t first = job.output_rows[first_row + row] + x * job.output_stride;
        unroll<kPixels>([&](int i) { offsets[row * kPixels + i] = first + i * job.output_stride; });
      });
      const float* weights = job.weights;
      for (int64_t next = 0; next < channels.size(); next += kWidth, weights += Taps * Taps * kWidth) {
        const int64_t channel = smaller(next, channels.size() - kWidth);
        if (job.cold_output) {
          const float* ahead = epilogue.output + channels.begin + channel + Rows * window.output * job.output_stride;
          unroll<Rows * kPixels>([&](int i) { prefetch<Fetch::for_writing>(ahead, offsets[i] * sizeof(float)); });
        }
        Tile<Floats, Rows * kPixels, 1> tile;
        tile.clear();
        each_constant<kInputRows>([&](auto r) {
          if (rows[r] == nullptr) [[unlikely]]
            return;
          add_row<Rows, r>(tile, rows[r] + channel, column, pixel_stride, inside, weights);
        });
        finish(tile, epilogue, {offsets, Rows * kPixels, channels.begin + channel, kWidth});
      }
    }
  }

  // Adds input row number Row to each row of outputs whose filter covers it.
  template <int Rows, int Row>
  static void add_row(Tile<Floats, Rows * kPixels, 1>& tile, const float* row, int64_t column, int64_t pixel_stride,
                      Range inside, const float* weights) {
    const auto covers = [](int out) { return Row - out * Stride >= 0 && Row - out * Stride < Taps; };
    Floats taps[Rows][Taps] = {};
    unroll<Rows>([&](int out) {
      if (!covers(out)) return;
      unroll<Taps>([&](int t) { taps[out][t] = load<Floats>(weights + ((Row - out * Stride) * Taps + t) * kWidth); });
    });
    // An integer, since it may lie before the row. Hidden from GCC, which would keep every offset on the stack.
    uintptr_t pixel = bits_as<uintptr_t>(row) + column * pixel_stride * sizeof(float);
    unroll<kInputs>([&](int i) {
      const bool is_padding = (i < kRim && i < inside.begin) || (i >= kInputs - kRim && i >= inside.end);
      const Floats x = is_padding ? Floats{} : in_register(load<Floats>(bits_as<const void*>(pixel)));
      pixel += pixel_stride * sizeof(float);
      __asm__("" : "+r"(pixel));
      tile.each([&](Floats& sum, int at, int) {
        const int tap = i - at % kPixels * Stride;
        if (covers(at / kPixels) && tap >= 0 && tap < Taps) sum = add_product(sum, x, taps[at / kPixels][tap]);
      });
    });
  }
};

template <class F>
void any_depthwise(const DepthwiseJob<F>& job) {
  if constexpr (std::is_same_v<F, Float32> && kLanes<float> >= 8) {
    const auto run = [&]<class Kernel>(Kernel) { return Kernel::takes(job) && (Kernel::run(job), true); };
    if (job.group_size == 1 &&
        (run(SquareDepthwise<3, 1>{}) || run(SquareDepthwise<3, 2>{}) || run(SquareDepthwise<5, 1>{}) ||
         run(SquareDepthwise<5, 2>{}) || run(SquareDepthwise<7, 1>{}))) {
      return;
    }
  }
  depthwise(job);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
