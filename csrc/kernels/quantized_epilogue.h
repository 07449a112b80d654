// Applies a QuantEpilogue: to a tile in its registers in the common cases, and to one vector at a time in any.
#pragma once

#include "kernels/epilogue_loops.h"

namespace torch_ext::TORCH_EXT_TARGET {

inline Floats residual_term(LaneBytes residual, const QuantEpilogue& e) {
  return convert<Floats>(widen(residual) - e.residual_zero) * e.residual_scale;
}

inline ByteBounds bounds_of(const QuantEpilogue& e) {
  constexpr float kRounder = FloatBits<float>::kRounder;
  const float low = e.low < e.high ? e.low : e.high;
  return {low, e.high, e.zero_point, bits_as<int32_t>(low + kRounder) - bits_as<int32_t>(kRounder)};
}

inline bool fits_registers(const QuantEpilogue& e) { return e.type != QuantOutput::int32 && e.slopes == nullptr; }

// Only integers have an offset.
inline Ints with_offset(Ints sum, Ints offset) { return sum + offset; }
inline Floats with_offset(Floats value, Ints) { return value; }

template <class V, int Rows, int Cols>
inline void finish_in_registers(Tile<V, Rows, Cols>& tile, const QuantEpilogue& epilogue, const int64_t* rows,
                                int64_t channel, auto access) {
  const QuantEpilogue e = epilogue;
  Tile<Floats, Rows, Cols> real;
  unroll<Cols>([&](int col) {
    const Ints offset = access.template read<Ints>(e.offset + channel, col);
    const Floats scale = access.template read<Floats>(e.scale + channel, col);
    const Floats bias = access.template read<Floats>(e.bias + channel, col);
    unroll<Rows>(
        [&](int row) { real.at[row][col] = convert<Floats>(with_offset(tile.at[row][col], offset)) * scale + bias; });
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
  if (e.type == QuantOutput::float32) {
    float* const output = static_cast<float*>(e.output) + channel;
    return real.each([&](Floats y, int row, int col) { access.write(output + rows[row], col, y); });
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
  using V = decltype(read_input(WholeVector{}, job.input));
  for (int64_t first = 0; first < job.rows; first += kRows) {
    const T* inputs[kRows];
    int64_t offsets[kRows];
    unroll<kRows>([&](int i) {
      const int64_t row = smaller(first + i, job.rows - 1);
      inputs[i] = job.input + row * job.input_stride;
      offsets[i] = output_row(job, row);
    });
    along(job.columns, [&](auto access, int64_t c) {
      Tile<V, kRows, 1> tile;
      tile.each([&](V& x, int row, int) { x = read_input(access, inputs[row] + c); });
      finish_in_registers(tile, e, offsets, job.channel + c, RowAccess<1, decltype(access)>{access});
    });
  }
}

// T is int32_t for sums, and uint8_t or float for elementwise work.
template <class T>
[[gnu::flatten, gnu::noinline]] void finish_rows(const RowsJob<T>& job, const QuantEpilogue& epilogue) {
  const QuantEpilogue e = epilogue;
  if (fits_registers(e) && e.activation.kind == ActivationKind::none && job.rows > 2) return finish_as_tiles(job, e);
  const auto offset_sum = [&](auto access, auto x, int64_t channel) {
    return with_offset(x, access.template read<Ints>(e.offset + channel));
  };
  if (e.type == QuantOutput::int32) {
    return each_vector(job, [&](auto access, auto x, int64_t offset, int64_t channel) {
      access.write(static_cast<int32_t*>(e.output) + offset, offset_sum(access, x, channel));
    });
  }
  const ByteBounds bounds = bounds_of(e);
  with_activation<Rounding::portable, Floats>(e.activation, [&](auto activate) {
    each_vector(job, [&](auto access, auto x, int64_t offset, int64_t channel) {
      Floats y = convert<Floats>(offset_sum(access, x, channel));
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

}  // namespace torch_ext::TORCH_EXT_TARGET
