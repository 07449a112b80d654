// Applies a FloatEpilogue: to a tile in its registers in the common cases, and to one vector at a time in any.
#pragma once

#include "kernels/epilogue_loops.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <class T>
inline bool fits_registers(const FloatEpilogue<T>& e) {
  return e.slopes == nullptr && e.residual_scale == 1;
}

template <class V, int Rows, int Cols>
inline void activate_tile(Tile<V, Rows, Cols>& tile, const Activation& activation) {
  using T = Element<V>;
  const auto apply = [&](auto function) { tile.each([&](V& y, int, int) { y = function(y); }); };
  const ActivationKind kind = activation.kind;
  if (kind == ActivationKind::none) return;
  if (!is_applied_in_registers(kind)) return activate_spilled<Rounding::fastest>(tile, activation);
  if (kind == ActivationKind::clamp) return apply([&](V y) { return clamp(y, T(activation.low), T(activation.high)); });
  if (kind == ActivationKind::hardswish) return apply([](V y) { return y * hardsigmoid(y); });
  if constexpr (std::is_same_v<T, float>) {
    if (kind == ActivationKind::silu) return apply([](V y) { return times_sigmoid<Rounding::fastest>(y, y); });
    if (kind == ActivationKind::gelu) return apply([](V y) { return gelu<Rounding::fastest>(y); });
  }
}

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
  activate_tile(tile, e.activation);
  T* const output = e.output + channel;
  unroll<Rows>([&](int row) {
    T* const pixel = output + rows[row];
    unroll<Cols>([&](int col) { access.write(pixel, col, tile.at[row][col]); });
  });
}

template <class T>
[[gnu::flatten, gnu::noinline]] void finish_rows(const RowsJob<T>& job, const FloatEpilogue<T>& epilogue) {
  using V = Vec<T>;
  const FloatEpilogue<T> e = epilogue;
  with_activation<Rounding::fastest, V>(e.activation, [&](auto activate) {
    each_vector(job, [&](auto access, V y, int64_t offset, int64_t channel) {
      if (e.scale != nullptr) y *= access.template read<V>(e.scale + channel);
      if (e.bias != nullptr) y += access.template read<V>(e.bias + channel);
      if (e.residual != nullptr) y += access.template read<V>(e.residual + offset) * e.residual_scale;
      if (e.slopes != nullptr) y = y > T{0} ? y : y * access.template read<V>(e.slopes + channel);
      access.write(e.output + offset, activate(y));
    });
  });
}

}  // namespace torch_ext::TORCH_EXT_TARGET
