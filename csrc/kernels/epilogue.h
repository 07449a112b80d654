// Turns sums into outputs. The common cases finish a tile in its registers. Rarer ones
// take finish_rows, which keeps each of the many tile shapes small.
#pragma once

#include "kernels/float_epilogue.h"
#include "kernels/quantized_epilogue.h"

namespace torch_ext::TORCH_EXT_TARGET {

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
