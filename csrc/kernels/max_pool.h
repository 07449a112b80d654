#pragma once

#include "kernels/pool_loops.h"
#include "simd/shuffle.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Bytes fetched ahead: with so little work for each byte, the hardware's own prefetch falls behind.
inline constexpr int64_t kPoolInputAhead = 2048;
inline constexpr int64_t kPoolOutputAhead = 1024;

// What padding stands for: it never wins.
template <class T>
inline Vec<T> lowest() {
  if constexpr (std::is_floating_point_v<T>) {
    return splat<Vec<T>>(-T(__builtin_inf()));
  } else {
    return splat<Vec<T>>(std::is_signed_v<T> ? T(-128) : T{0});
  }
}

// Channels-last: each lane is a channel.
template <class T>
[[gnu::flatten]] void max_pool_pixels(const PoolJob<T>& shared) {
  using V = Vec<T>;
  const PoolJob<T> job = shared;
  const int64_t row_step = job.vertical.dilation * job.horizontal.input * job.input_stride;
  const int64_t tap_step = job.horizontal.dilation * job.input_stride;
  each_pooled_row(job, [&](const T* input, int64_t rows, int64_t first_output, int64_t) {
    T* output = job.output + first_output;
    for (int64_t x = 0; x < job.horizontal.output; ++x, output += job.output_stride) {
      const Taps taps = taps_inside(job.horizontal, x);
      each_channel_run<kLanes<T>>(job.channels, [&](auto access, auto vectors, int64_t c) {
        Tile<V, 1, decltype(vectors)::value> best;
        best.each([](V& value, auto, auto) { value = lowest<T>(); });
        best.each(
            [&](V&, auto, auto i) { prefetch<Fetch::for_writing>(output + c + i * kLanes<T>, kPoolOutputAhead); });
        for (int64_t row = 0; row < rows; ++row) {
          const T* pixel = input + row * row_step + taps.first * job.input_stride + c;
          for (int64_t tap = 0; tap < taps.count; ++tap, pixel += tap_step) {
            best.each([&](V& value, auto, auto i) {
              prefetch(pixel + i * kLanes<T>, kPoolInputAhead);
              value = max_or_nan(value, access.template read<V>(pixel + i * kLanes<T>));
            });
          }
        }
        best.each([&](V& value, auto, auto i) { access.write(output + c + i * kLanes<T>, value); });
      });
    }
  });
}

// Contiguous: each lane is a column. Rows and Taps, where not 0, fix the window's size.
template <class T, int Rows, int Taps>
class PlanePool {
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;

 public:
  explicit PlanePool(const PoolJob<T>& job)
      : job_(job),
        row_step_(job.vertical.dilation * job.horizontal.input),
        input_size_(job.images * job.vertical.input * job.horizontal.input) {}

  [[gnu::flatten]] void run() const {
    const Window window = job_.horizontal;
    const T* const output_end = job_.output + job_.rows.end * window.output;
    const bool halving = Taps != 0 || (window.stride == 2 && window.dilation == 1);
    const int64_t per_vector = halving ? kWidth : ceil_div(kWidth, window.stride);
    // Outputs whose windows hold no padding. Their loads may stray into the next row: no output keeps those lanes.
    const int64_t span = (window.taps - 1) * window.dilation + 1;
    const Range plain = indices_inside(-window.padding, window.stride, window.output, window.input - span + 1);
    const int64_t last_plain = plain.end == window.output ? window.output : plain.end - per_vector;
    const int64_t overrun = window.output * window.stride + span + 2 * kWidth;
    const int64_t last_safe_row = input_size_ - (job_.vertical.taps - 1) * row_step_ - overrun;

    each_pooled_row(job_, [&](const T* input, int64_t rows, int64_t first_output, int64_t) {
      T* output = job_.output + first_output;
      const bool roomy =
          input - job_.input <= last_safe_row && rows > 0 && output_end - output >= window.output + kWidth;
      const auto pool = [&](int64_t x, auto checked) {
        const int64_t column = x * (Taps != 0 ? 2 : window.stride) - window.padding;
        const auto columns = [&](int64_t offset) {
          return checked ? padded_column_max(input, rows, column + offset) : column_max(input + column + offset, rows);
        };
        const V best = halving ? every_second(columns) : every_column(columns);
        if (!halving && window.stride > 1) {
          for (int64_t i = 0; i < smaller(per_vector, window.output - x); ++i) output[x + i] = best[i * window.stride];
        } else if (!checked || roomy) {
          store(output + x, best);  // the next rows overwrite what runs past this one
        } else {
          store_first(output + x, best, smaller(kWidth, window.output - x));
        }
      };
      for (int64_t x = 0; x < window.output; x += per_vector) {
        if (roomy && x >= plain.begin && x <= last_plain) [[likely]] {
          pool(x, std::false_type{});
        } else {
          pool(x, std::true_type{});
        }
      }
    });
  }

 private:
  // The maximum down each of kWidth columns.
  V column_max(const T* top, int64_t rows) const {
    V best = load<V>(top);
    if constexpr (Rows != 0) {
      unroll<Rows - 1>([&](auto i) { best = max_or_nan(best, load<V>(top + smaller(i + 1, rows - 1) * row_step_)); });
    } else {
      for (int64_t row = 1; row < rows; ++row) best = max_or_nan(best, load<V>(top + row * row_step_));
    }
    return best;
  }

  V padded_column_max(const T* input, int64_t rows, int64_t column) const {
    const int64_t width = job_.horizontal.input;
    if (column >= width || column <= -kWidth || rows == 0) return lowest<T>();
    const int64_t start = input - job_.input + column;
    if (start < 0 || start + (rows - 1) * row_step_ + kWidth > input_size_) [[unlikely]] {
      return column_max_at_tensor_edge(input, rows, column);
    }
    V best = column_max(input + column, rows);
    const V lane = lane_indices<V>();
    if (column < 0) best = lane < T(-column) ? lowest<T>() : best;
    if (column + kWidth > width) best = lane < T(width - column) ? best : lowest<T>();
    return best;
  }

  [[gnu::noinline]] V column_max_at_tensor_edge(const T* input, int64_t rows, int64_t column) const {
    const Range lanes = indices_inside(column, 1, kWidth, job_.horizontal.input);
    V best = lowest<T>();
    for (int64_t row = 0; row < rows; ++row) {
      V values = lowest<T>();
      for (int64_t i = lanes.begin; i < lanes.end; ++i) values[i] = input[row * row_step_ + column + i];
      best = max_or_nan(best, values);
    }
    return best;
  }

  // The windows that start at each of kWidth adjacent columns.
  V every_column(auto columns) const {
    V best = lowest<T>();
    for (int64_t tap = 0; tap < job_.horizontal.taps; ++tap) {
      best = max_or_nan(best, columns(tap * job_.horizontal.dilation));
    }
    return best;
  }

  // At stride 2, the even and the odd lanes of one pair of vectors are two taps.
  V every_second(auto columns) const {
    const int64_t taps = Taps != 0 ? Taps : job_.horizontal.taps;
    V best = lowest<T>();
    for (int64_t tap = 0; tap < taps; tap += 2) {
      const V left = columns(tap);
      const V right = columns(tap + kWidth);
      best = tap == 0 ? even_lanes(left, right) : max_or_nan(best, even_lanes(left, right));
      if (tap + 1 < taps) best = max_or_nan(best, odd_lanes(left, right));
    }
    return best;
  }

  const PoolJob<T> job_;
  const int64_t row_step_;
  const int64_t input_size_;
};

// 2x2 at stride 2 with no padding runs at the speed of memory only if a row costs nothing but its loads.
// Vectors run past the end of each row, so the last rows are left undone. Returns the first of those.
template <class T>
int64_t halve_planes(const PoolJob<T> job) {
  using V = Vec<T>;
  const int64_t width = job.horizontal.input;
  const int64_t half = job.horizontal.output;
  const int64_t end = job.rows.end - ceil_div(kLanes<T>, half);
  const int64_t skipped = job.vertical.input % 2 * width;
  int64_t y = job.rows.begin % job.vertical.output;
  const T* top = job.input + (job.rows.begin / job.vertical.output * job.vertical.input + 2 * y) * width;
  for (int64_t row = job.rows.begin; row < end; ++row, top += 2 * width) {
    for (int64_t x = 0; x < half; x += kLanes<T>) {
      const auto column_max = [&](int64_t column) {
        return max_or_nan(load<V>(top + column), load<V>(top + width + column));
      };
      prefetch<Fetch::for_writing>(job.output + row * half + x, 8 * kVectorBytes);
      const V left = column_max(2 * x);
      const V right = column_max(2 * x + kLanes<T>);
      store(job.output + row * half + x, max_or_nan(even_lanes(left, right), odd_lanes(left, right)));
    }
    if (++y == job.vertical.output) {
      y = 0;
      top += skipped;
    }
  }
  return larger(job.rows.begin, end);
}

template <class T>
[[gnu::flatten]] void max_pool_planes(const PoolJob<T>& whole) {
  PoolJob<T> job = whole;
  const auto halves = [](const Window& w) {
    return w.taps == 2 && w.stride == 2 && w.dilation == 1 && w.padding == 0 && w.output == w.input / 2;
  };
  if (halves(job.vertical) && halves(job.horizontal)) job.rows.begin = halve_planes(job);
  const Window& window = job.horizontal;
  if (window.stride == 2 && window.dilation == 1 && window.taps == job.vertical.taps) {
    if (window.taps == 2) return PlanePool<T, 2, 2>(job).run();
    if (window.taps == 3) return PlanePool<T, 3, 3>(job).run();
  }
  PlanePool<T, 0, 0>(job).run();
}

}  // namespace torch_ext::TORCH_EXT_TARGET
