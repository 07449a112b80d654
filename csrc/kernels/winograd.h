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

  // The loops stay rolled: unrolled, the compiler spills several times as many vectors as `half` holds.
  template <int Height, class V, int NewHeight, int Width>
  static void transform_columns(auto read, auto transform, V (&half)[NewHeight][Width]) {
#pragma GCC unroll 1
    for (int x = 0; x < Width; ++x) {
      V column[Height];
      V transformed[NewHeight];
      unroll<Height>([&](auto y) { column[y] = read(y, x); });
      transform(Down{}, column, transformed);
      unroll<NewHeight>([&](auto y) { half[y][x] = transformed[y]; });
    }
  }

  // Transforms each column of a Height x Width block, and then each resulting row.
  template <class V, int Height, int Width, int NewHeight, int NewWidth>
  static void separable(auto read, auto transform, auto write) {
    V half[NewHeight][Width];
    transform_columns<Height>(read, transform, half);
#pragma GCC unroll 1
    for (int y = 0; y < NewHeight; ++y) {
      V row[NewWidth];
      transform(Across{}, half[y], row);
      write(row);
    }
  }

  template <class V, class T>
  static V load_widened(const T* from) {
    if constexpr (Integer) {
      return widen_to_int16(load<HalfBytes>(from));
    } else {
      return load<V>(from);
    }
  }

  template <class T>
  static auto point_writer(T* first, int64_t point_stride) {
    return [first, point_stride](const Vec<T>* row) mutable {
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

  template <class F>
  [[gnu::flatten]] static void input(const WinogradInputJob<F>& shared) {
    using V = Vec<typename F::KernelInput>;
    const WinogradInputJob<F> job = shared;
    for (int64_t tile = 0; tile < job.tiles; ++tile) {
      for (int64_t c = 0; c < job.channels; c += kLanesOf<V>) {
        const auto* corner = job.input + tile * Across::kOutputs * job.pixel_stride + c;
        const auto read = [&](int y, int x) {
          return load_widened<V>(corner + y * job.row_stride + x * job.pixel_stride);
        };
        separable<V, Down::kPoints, Across::kPoints, Down::kPoints, Across::kPoints>(
            read, [](auto axis, const V* from, V* to) { axis.input(from, to); },
            point_writer(job.output + tile * job.tile_stride + c, job.point_stride));
      }
    }
  }

  template <class F>
  [[gnu::flatten]] static void output(const WinogradOutputJob<F>& shared) {
    const WinogradOutputJob<F> job = shared;
    const typename F::Epilogue epilogue = *job.epilogue;
    for (int64_t left = 0, tile = 0; left < job.width; left += Across::kOutputs, ++tile) {
      Sums<F> poison{};  // stays zero until it meets a NaN or an infinity
      // With registers for a whole tile, the epilogue is set up once for all of its rows.
      if (kRegisters == 32 && job.rows >= Down::kOutputs && job.width - left >= Across::kOutputs) {
        finish_pixels<kRegisters == 32 ? Down::kOutputs : 1, Across::kOutputs>(job, epilogue, tile, poison);
      } else {
        with_constant<Across::kOutputs>(job.width - left, [&](auto width) {
          finish_pixels<1, decltype(width)::value>(job, epilogue, tile, poison);
        });
      }
      if (!F::kInteger && any(bits_as<Ints>(poison != 0))) job.spoiled[tile] = true;
    }
  }

 private:
  // Transforms a tile back, and finishes its first Width columns, Rows rows at a time.
  template <int Rows, int Width, class F, class V>
  static void finish_pixels(const WinogradOutputJob<F>& job, const typename F::Epilogue& epilogue, int64_t tile,
                            V& poison) {
    const int64_t corner = job.origin + tile * Across::kOutputs * job.pixel_stride;
    int64_t offsets[Down::kOutputs * Width];
    unroll<Down::kOutputs * Width>(
        [&](int i) { offsets[i] = corner + i / Width * job.row_stride + i % Width * job.pixel_stride; });
    const int64_t rows = Rows > 1 ? Rows : smaller(Down::kOutputs, job.rows);
    for (int64_t c = 0; c < job.columns; c += kLanesOf<V>) {
      const typename F::Sum* sums = job.sums + tile * job.tile_stride + c;
      V half[Down::kOutputs][Across::kPoints];
      transform_columns<Down::kPoints>(
          [&](int y, int x) { return load<V>(sums + (y * Across::kPoints + x) * job.point_stride); },
          [](auto axis, const V* from, V* to) { axis.output(from, to); }, half);
#pragma GCC unroll 1
      for (int top = 0; top < rows; top += Rows) {
        Tile<V, Rows * Width, 1> pixels;
        unroll<Rows>([&](int y) {
          V row[Across::kOutputs];
          Across::output(half[top + y], row);
          if constexpr (F::kInteger) {
            unroll<Width>([&](int x) { row[x] = divide_exactly<Down::kScale * Across::kScale>(row[x]); });
          } else {
            V total = row[0];
            unroll<Across::kOutputs - 1>([&](int x) { total += row[x + 1]; });
            poison = fma(total, V{}, poison);
          }
          unroll<Width>([&](int x) { pixels.at[y * Width + x][0] = row[x]; });
        });
        finish(pixels, epilogue,
               {offsets + top * Width, Rows * Width, job.channel + c, smaller(kLanesOf<V>, job.columns - c)});
      }
    }
  }
};

}  // namespace torch_ext::TORCH_EXT_TARGET
