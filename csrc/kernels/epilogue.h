// Turns sums into outputs. The common cases finish a tile in its registers. Rarer ones
// take finish_rows, which keeps each of the many tile shapes small.
#pragma once

#include "kernels/access.h"
#include "kernels/activation.h"
#include "kernels/jobs.h"
#include "kernels/tile.h"

namespace torch_ext::TORCH_EXT_TARGET {

// Calls visit(access, input, output offset, channel) for each vector of the job.
template <int Lanes, class T, class Visit>
inline void each_vector(const RowsJob<T> job, Visit&& visit) {
  for (int64_t row = 0; row < job.rows; ++row) {
    const T* input = job.input + row * job.input_stride;
    const int64_t origin = (job.output_rows != nullptr ? job.output_rows[row] : row * job.output_stride) + job.channel;
    int64_t c = 0;
    for (; c + Lanes <= job.columns; c += Lanes) visit(WholeVector{}, input + c, origin + c, job.channel + c);
    if (c < job.columns) visit(PartialVector{job.columns - c}, input + c, origin + c, job.channel + c);
  }
}

template <class T>
[[gnu::flatten, gnu::noinline]] void finish_rows(const RowsJob<T>& job, const FloatEpilogue<T>& epilogue) {
  using V = Vec<T>;
  const FloatEpilogue<T> e = epilogue;
  with_activation<Rounding::fastest, V>(e.activation, [&](auto activate) {
    each_vector<kLanes<T>>(job, [&](auto access, const T* input, int64_t offset, int64_t channel) {
      V y = access.template read<V>(input);
      if (e.scale != nullptr) y *= access.template read<V>(e.scale + channel);
      if (e.bias != nullptr) y += access.template read<V>(e.bias + channel);
      if (e.residual != nullptr) y += access.template read<V>(e.residual + offset) * e.residual_scale;
      if (e.slopes != nullptr) y = y > T{0} ? y : y * access.template read<V>(e.slopes + channel);
      access.write(e.output + offset, activate(y));
    });
  });
}

inline Floats residual_term(LaneBytes residual, const QuantEpilogue& e) {
  return convert<Floats>(widen(residual) - e.residual_zero) * e.residual_scale;
}

inline ByteBounds bounds_of(const QuantEpilogue& e) {
  constexpr float kRounder = FloatBits<float>::kRounder;
  const float low = e.low < e.high ? e.low : e.high;
  return {low, e.high, e.zero_point, bits_as<int32_t>(low + kRounder) - bits_as<int32_t>(kRounder)};
}

template <class T>
inline bool fits_registers(const FloatEpilogue<T>& e) {
  return e.slopes == nullptr && e.residual_scale == 1;
}

inline bool fits_registers(const QuantEpilogue& e) { return e.type == QuantOutput::bytes && e.slopes == nullptr; }

template <Rounding R, class V, int Rows, int Cols>
inline void activate_spilled(Tile<V, Rows, Cols>& tile, const Activation& activation) {
  V spilled[Rows * Cols];
  tile.each([&](V& y, int row, int col) { spilled[row * Cols + col] = y; });
  activate_vectors<R>(spilled, Rows * Cols, activation);
  tile.each([&](V& y, int row, int col) { y = spilled[row * Cols + col]; });
}

// Reads and writes the vectors of a tile's row. `last` says how much of the last one is there.
template <int Cols, class Last>
struct RowAccess {
  Last last;
  template <class V>
  V read(const Element<V>* row, int col) const {
    return col + 1 < Cols ? load<V>(row + col * kLanesOf<V>) : last.template read<V>(row + col * kLanesOf<V>);
  }
  template <class V>
  void write(Element<V>* row, int col, V value) const {
    col + 1 < Cols ? store(row + col * kLanesOf<V>, value) : last.write(row + col * kLanesOf<V>, value);
  }
};

template <class T, int Rows, int Cols>
inline void finish_in_registers(Tile<Vec<T>, Rows, Cols>& tile, const FloatEpilogue<T>& e, const int64_t* rows,
                                int64_t channel, auto access) {
  using V = Vec<T>;
  if (e.scale != nullptr) [[unlikely]]
    tile.each([&](V& y, int, int col) { y *= access.template read<V>(e.scale + channel, col); });
  if (e.bias != nullptr) tile.each([&](V& y, int, int col) { y += access.template read<V>(e.bias + channel, col); });
  if (e.residual != nullptr) {
    tile.each([&](V& y, int row, int col) { y += access.template read<V>(e.residual + channel + rows[row], col); });
  }
  if (e.activation.kind == ActivationKind::clamp) {
    tile.each([&](V& y, int, int) { y = clamp(y, T(e.activation.low), T(e.activation.high)); });
  } else if (e.activation.kind == ActivationKind::hardswish) {
    tile.each([&](V& y, int, int) { y *= hardsigmoid(y); });
  } else if (e.activation.kind != ActivationKind::none) [[unlikely]] {
    activate_spilled<Rounding::fastest>(tile, e.activation);
  }
  T* const output = e.output + channel;
  unroll<Rows>([&](int row) {
    T* const pixel = output + rows[row];
    unroll<Cols>([&](int col) { access.write(pixel, col, tile.at[row][col]); });
  });
}

template <class V, int Rows, int Cols>
inline void finish_in_registers(Tile<V, Rows, Cols>& tile, const QuantEpilogue& epilogue, const int64_t* rows,
                                int64_t channel, auto access) {
  const QuantEpilogue e = epilogue;
  Tile<Floats, Rows, Cols> real;
  unroll<Cols>([&](int col) {
    const Ints offset = access.template read<Ints>(e.offset + channel, col);
    const Floats scale = access.template read<Floats>(e.scale + channel, col);
    const Floats bias = access.template read<Floats>(e.bias + channel, col);
    unroll<Rows>([&](int row) {
      V sum = tile.at[row][col];
      if constexpr (std::is_same_v<V, Ints>) sum += offset;
      real.at[row][col] = convert<Floats>(sum) * scale + bias;
    });
  });
  if (e.residual != nullptr) {
    real.each([&](Floats& y, int row, int col) {
      y += residual_term(access.template read<LaneBytes>(e.residual + channel + rows[row], col), e);
    });
  }
  if (e.activation.kind != ActivationKind::none) [[unlikely]] {
    activate_spilled<Rounding::portable>(real, epilogue.activation);
    real.each([&](Floats& y, int, int) { y *= e.after_activation; });
  }
  const ByteBounds bounds = bounds_of(e);
  uint8_t* pixels[Rows];
  unroll<Rows>([&](int row) { pixels[row] = static_cast<uint8_t*>(e.output) + channel + rows[row]; });
  constexpr int kCount = Rows * Cols;
  unroll<(kCount + 3) / 4>([&](int four) {
    const auto index = [&](int i) { return 4 * four + i < kCount ? 4 * four + i : kCount - 1; };
    Floats y[4];
    LaneBytes bytes[4];
    unroll<4>([&](int i) { y[i] = real.at[index(i) / Cols][index(i) % Cols]; });
    round_to_bytes(y, bounds, bytes);
    unroll<4>([&](int i) {
      if (4 * four + i < kCount) access.write(pixels[index(i) / Cols], index(i) % Cols, bytes[i]);
    });
  });
}

// Four rows at a time, which share their terms. The last row stands in for those that are missing.
template <class T>
inline void finish_as_tiles(const RowsJob<T> job, const QuantEpilogue& e) {
  constexpr int kRows = 4;
  using V = std::conditional_t<std::is_same_v<T, float>, Floats, Ints>;
  for (int64_t first = 0; first < job.rows; first += kRows) {
    const T* inputs[kRows];
    int64_t offsets[kRows];
    unroll<kRows>([&](int i) {
      const int64_t row = smaller(first + i, job.rows - 1);
      inputs[i] = job.input + row * job.input_stride;
      offsets[i] = job.output_rows != nullptr ? job.output_rows[row] : row * job.output_stride;
    });
    along(job.columns, [&](auto access, int64_t c) {
      Tile<V, kRows, 1> tile;
      tile.each([&](V& x, int row, int) {
        if constexpr (sizeof(T) == 1) {
          x = widen(access.template read<LaneBytes>(inputs[row] + c));
        } else {
          x = access.template read<V>(inputs[row] + c);
        }
      });
      finish_in_registers(tile, e, offsets, job.channel + c, RowAccess<1, decltype(access)>{access});
    });
  }
}

// T is int32_t for sums, and uint8_t or float for elementwise work.
template <class T>
[[gnu::flatten, gnu::noinline]] void finish_rows(const RowsJob<T>& job, const QuantEpilogue& epilogue) {
  const QuantEpilogue e = epilogue;
  if (fits_registers(e) && e.activation.kind == ActivationKind::none && job.rows > 2) return finish_as_tiles(job, e);
  const ByteBounds bounds = bounds_of(e);
  const auto read_integers = [&](auto access, const T* input, int64_t channel) {
    const Ints offset = access.template read<Ints>(e.offset + channel);
    if constexpr (sizeof(T) == 1) {
      return widen(access.template read<LaneBytes>(input)) + offset;
    } else {
      return access.template read<Ints>(input) + offset;
    }
  };
  if (e.type == QuantOutput::int32) {
    return each_vector<kLanes<float>>(job, [&](auto access, const T* input, int64_t offset, int64_t channel) {
      access.write(static_cast<int32_t*>(e.output) + offset, read_integers(access, input, channel));
    });
  }
  with_activation<Rounding::portable, Floats>(e.activation, [&](auto activate) {
    each_vector<kLanes<float>>(job, [&](auto access, const T* input, int64_t offset, int64_t channel) {
      Floats y = std::is_same_v<T, float> ? access.template read<Floats>(input)
                                          : convert<Floats>(read_integers(access, input, channel));
      y = y * access.template read<Floats>(e.scale + channel) + access.template read<Floats>(e.bias + channel);
      if (e.residual != nullptr) y += residual_term(access.template read<LaneBytes>(e.residual + offset), e);
      if (e.slopes != nullptr) y = y > 0.0F ? y : y * access.template read<Floats>(e.slopes + channel);
      y = activate(y) * e.after_activation;
      if (e.type == QuantOutput::bytes) {
        access.write(static_cast<uint8_t*>(e.output) + offset, round_to_bytes(y, bounds));
      } else {
        access.write(static_cast<float*>(e.output) + offset, y);
      }
    });
  });
}

// Fetches the outputs and residuals of a place while its sums are made. Stores leave a core in order,
// so one that misses the cache holds up all later ones.
template <class Epilogue>
inline void prefetch_place(const Epilogue& e, const TilePlace& place) {
  with_output(e, [&]<class T>(T* output) {
    for (int64_t row = 0; row < place.rows; ++row) {
      const int64_t first = place.offsets[row] + place.channel;
      for (int64_t c = 0; c < place.columns; c += 64 / sizeof(T)) {
        prefetch<Fetch::for_writing>(output, (first + c) * sizeof(T));
        if (e.residual != nullptr) prefetch(e.residual, (first + c) * sizeof(*e.residual));
      }
    }
  });
}

template <class V, int Rows, int Cols, class Epilogue>
inline void finish(Tile<V, Rows, Cols>& tile, const Epilogue& epilogue, const TilePlace& place) {
  constexpr int kWidth = Cols * kLanesOf<V>;
  if (place.rows == Rows && fits_registers(epilogue)) [[likely]] {
    if (place.columns == kWidth)
      return finish_in_registers(tile, epilogue, place.offsets, place.channel, RowAccess<Cols, WholeVector>{});
    // Only the widest vectors leave tails in ordinary networks, and only narrow tiles feel them.
    if constexpr (kVectorBytes == 64 && Cols < 4) {
      const RowAccess<Cols, PartialVector> access{{place.columns - kWidth + kLanesOf<V>}};
      return finish_in_registers(tile, epilogue, place.offsets, place.channel, access);
    }
  }
  alignas(V) Element<V> spilled[Rows * kWidth];
  tile.each([&](V& sum, auto row, auto col) { store(spilled + row * kWidth + col * kLanesOf<V>, sum); });
  finish_rows(RowsJob<Element<V>>{spilled, kWidth, place.rows, place.columns, place.offsets, 0, place.channel},
              epilogue);
}

}  // namespace torch_ext::TORCH_EXT_TARGET
