// Winograd's three transforms in two dimensions. Each lane is a channel.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/integer_cook_toom.h"
#include "kernels/target.h"

namespace torch_ext::TORCH_EXT_TARGET {

template <int TileIndex, bool Integer>
class Winograd {
  template <int Outputs, int Taps>
  using Axis = std::conditional_t<Integer, IntegerCookToom<Outputs>, CookToom<Outputs, Taps>>;
  static constexpr WinogradTile kTile = kWinogradTiles[TileIndex];
  using Down = Axis<kTile.vertical.outputs, kTile.vertical.taps>;
  using Across = Axis<kTile.horizontal.outputs, kTile.horizontal.taps>;

  // Transforms each column of a Height x Width block, then the first `rows` resulting rows.
  // The loops stay rolled: unrolled, the compiler spills several times as many vectors as `half` holds.
  template <class V, int Height, int Width, int NewHeight, int NewWidth>
  static void separable(auto read, auto transform, auto write, int64_t rows = NewHeight) {
    V half[NewHeight][Width];
#pragma GCC unroll 1
    for (int x = 0; x < Width; ++x) {
      V column[Height];
      V transformed[NewHeight];
      unroll<Height>([&](auto y) { column[y] = read(y, x); });
      transform(Down{}, column, transformed);
      unroll<NewHeight>([&](auto y) { half[y][x] = transformed[y]; });
    }
#pragma GCC unroll 1
    for (int y = 0; y < rows; ++y) {
      V row[NewWidth];
      transform(Across{}, half[y], row);
      write(y, row);
    }
  }

  template <class T>
  static auto point_writer(T* first, int64_t point_stride) {
    return [first, point_stride](int, const Vec<T>* row) mutable {
      unroll<Across::kPoints>([&](auto x) {
        store(first, row[x]);
        first += point_stride;
      });
    };
  }

 public:
  template <class T>
  [[gnu::flatten]] static void filter(const WinogradFilterJob<T>& shared) {
    using V = Vec<T>;
    const WinogradFilterJob<T> job = shared;
    for (int64_t i = 0; i < job.count; i += kLanes<T>) {
      const auto read = [&](int y, int x) {
        const T* tap = job.taps[y * Across::kTaps + x];
        return tap == nullptr ? V{} : load<V>(tap + i);
      };
      separable<V, Down::kTaps, Across::kTaps, Down::kPoints, Across::kPoints>(
          read, [](auto axis, const V* from, V* to) { axis.filter(from, to); },
          point_writer(job.output + i, job.point_stride));
    }
  }

  template <class T>
  [[gnu::flatten]] static void input(const WinogradInputJob<T>& shared) {
    using V = Vec<T>;
    const WinogradInputJob<T> job = shared;
    for (int64_t tile = 0; tile < job.tiles; ++tile) {
      for (int64_t c = 0; c < job.channels; c += kLanes<T>) {
        const T* corner = job.input + tile * Across::kOutputs * job.pixel_stride + c;
        const auto read = [&](int y, int x) { return load<V>(corner + y * job.row_stride + x * job.pixel_stride); };
        separable<V, Down::kPoints, Across::kPoints, Down::kPoints, Across::kPoints>(
            read, [](auto axis, const V* from, V* to) { axis.input(from, to); },
            point_writer(job.output + tile * job.tile_stride + c, job.point_stride));
      }
    }
  }

  template <class F>
  [[gnu::flatten]] static void output(const WinogradOutputJob<F>& shared) {
    using V = Sums<F>;
    const WinogradOutputJob<F> job = shared;
    const typename F::Epilogue epilogue = *job.epilogue;
    for (int64_t left = 0, tile = 0; left < job.width; left += Across::kOutputs, ++tile) {
      V poison{};  // stays zero until it meets a NaN or an infinity
      for (int64_t c = 0; c < job.columns; c += kLanesOf<V>) {
        const typename F::Sum* sums = job.sums + tile * job.tile_stride + c;
        const auto read = [&](int y, int x) { return load<V>(sums + (y * Across::kPoints + x) * job.point_stride); };
        const auto write = [&](int y, const V* row) {
          if constexpr (!F::kInteger) {
            V total = row[0];
            unroll<Across::kOutputs - 1>([&](int x) { total += row[x + 1]; });
            poison = fma(total, V{}, poison);
          }
          with_constant<Across::kOutputs>(job.width - left, [&](auto width) {
            Tile<V, decltype(width)::value, 1> pixels;
            int64_t offsets[decltype(width)::value];
            pixels.each([&](V& pixel, auto x, auto) {
              offsets[x] = job.origin + y * job.row_stride + (left + x) * job.pixel_stride;
              pixel = row[x];
              if constexpr (F::kInteger) pixel = divide_exactly<Down::kScale * Across::kScale>(pixel);
            });
            finish(pixels, epilogue, {offsets, width, job.channel + c, smaller(kLanesOf<V>, job.columns - c)});
          });
        };
        separable<V, Down::kPoints, Across::kPoints, Down::kOutputs, Across::kOutputs>(
            read, [](auto axis, const V* from, V* to) { axis.output(from, to); }, write,
            smaller(Down::kOutputs, job.rows));
      }
      if (!F::kInteger && any(bits_as<Ints>(poison != 0))) job.spoiled[tile] = true;
    }
  }
};

}  // namespace torch_ext::TORCH_EXT_TARGET
