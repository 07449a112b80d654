#include "ops/conv/packing.h"

#include "ops/half_floats.h"

namespace torch_ext {
namespace {

// Weights of each column that are transposed at a time, so that their rows stay in L1 until they are full.
constexpr int64_t kBlockWeights = 128;

// The distance between consecutive taps, or 0 if it varies.
int64_t even_tap_stride(const ConvShape& shape, const Layout& layout) {
  int64_t stride = 0;
  int64_t taps = 1;
  for (const int axis : {kWidth, kHeight, kDepth}) {
    if (shape.axes[axis].taps == 1) continue;
    if (taps == 1) stride = layout.strides[axis];
    if (layout.strides[axis] != stride * taps) return 0;
    taps *= shape.axes[axis].taps;
  }
  return taps == 1 ? 1 : stride;
}

template <class Stored, class Real>
void read_as(const Context& context, const ConvShape& shape, const Filter& filter, FilterColumns columns, Range inputs,
             Real* to) {
  const Layout& layout = filter.layout;
  const int64_t taps = shape.taps();
  const int64_t count = columns.channels.size();
  const int64_t tap_size = inputs.size() * columns.width;
  const Stored* first = static_cast<const Stored*>(filter.data) + columns.channels.begin * layout.strides[kBatch] +
                        inputs.begin * layout.channel_stride;

  // Writes `depth` weights of each output channel, `step` apart, to the rows that start at `rows`.
  const auto to_rows = [&](const Stored* from, int64_t step, int64_t depth, const int64_t* rows) {
    if constexpr (std::is_same_v<Stored, Real>) {
      if (step == 1) return transpose<Real>(context, {from, layout.strides[kBatch], to, 0, count, depth, rows});
    }
    if constexpr (std::is_same_v<Stored, uint16_t>) {
      const Scratch<float> block(count * depth);
      widen_matrix(context, {from, filter.narrow, layout.strides[kBatch], step}, block.data(), depth, count, depth);
      return transpose<float>(context, {block.data(), depth, to, 0, count, depth, rows});
    }
    const Scratch<Stored> block(depth * count);
    copy_matrix<Stored>(context, {from, layout.strides[kBatch], step}, {block.data(), 1, count}, count, depth);
    for (int64_t i = 0; i < depth; ++i) {
      Real* row = to + rows[i];
      for (int64_t k = 0; k < count; ++k) {
        if constexpr (std::is_same_v<Stored, Real>) {
          row[k] = block[i * count + k];
        } else {
          row[k] = static_cast<Real>(block[i * count + k] - filter.zero_points[columns.channels.begin + k]);
        }
      }
    }
  };

  std::array<int64_t, kBlockWeights> rows{};
  if (even_tap_stride(shape, layout) == 1 && (layout.channel_stride == taps || inputs.size() == 1)) {
    // Contiguous: each output channel is one run of memory, with its taps innermost.
    for (int64_t start = 0, c = 0, tap = 0; start < inputs.size() * taps; start += kBlockWeights) {
      const int64_t depth = smaller(kBlockWeights, inputs.size() * taps - start);
      for (int64_t i = 0; i < depth; ++i) {
        rows[i] = tap * tap_size + c * columns.width;
        if (++tap == taps) {
          tap = 0;
          ++c;
        }
      }
      to_rows(first + start, 1, depth, rows.data());
    }
    return;
  }
  const Scratch<int64_t> offsets(taps);
  list_offsets(shape.filter(), layout.strides, 0, offsets.data());
  for (int64_t tap = 0; tap < taps; ++tap) {
    for (int64_t start = 0; start < inputs.size(); start += kBlockWeights) {
      const int64_t depth = smaller(kBlockWeights, inputs.size() - start);
      for (int64_t i = 0; i < depth; ++i) rows[i] = tap * tap_size + (start + i) * columns.width;
      to_rows(first + offsets[tap] + start * layout.channel_stride, layout.channel_stride, depth, rows.data());
    }
  }
}

}  // namespace

template <class F>
void read_filter(const Context& context, const ConvShape& shape, const Filter& filter, FilterColumns columns,
                 Range inputs, typename F::Real* to) {
  const Range wanted = columns.channels;
  for (int64_t row = 0; wanted.size() < columns.width && row < shape.taps() * inputs.size(); ++row)
    std::fill_n(to + row * columns.width + wanted.size(), columns.width - wanted.size(), typename F::Real{0});
  if constexpr (F::kInteger) {
    if (filter.is_signed) return read_as<int8_t>(context, shape, filter, columns, inputs, to);
  }
  const auto read = [&](const Filter& part, FilterColumns own, typename F::Real* place) {
    if constexpr (std::is_same_v<typename F::Input, float>) {
      if (part.narrow != Dtype::other) return read_as<uint16_t>(context, shape, part, own, inputs, place);
    }
    read_as<typename F::Input>(context, shape, part, own, inputs, place);
  };
  if (filter.pieces.empty()) return read(filter, columns, to);
  int64_t first = 0;
  for (const FilterPiece& piece : filter.pieces) {
    const Range own{larger(wanted.begin - first, 0), smaller(wanted.end - first, piece.channels)};
    if (own.size() > 0) {
      read({.data = piece.data, .layout = piece.layout, .narrow = filter.narrow}, {own, columns.width},
           to + (first + own.begin - wanted.begin));
    }
    first += piece.channels;
  }
}

template <class F>
void interleave_units(const float* from, int64_t depth, int64_t width, typename F::Weight* to) {
  constexpr int kBits = 32 / F::kUnit;
  constexpr uint32_t kMask = (1U << kBits) - 1;
  auto* words = reinterpret_cast<uint32_t*>(to);
  std::fill_n(words, ceil_div(depth, F::kUnit) * width, 0);
  for (int64_t i = 0; i < depth; ++i) {
    uint32_t* row = words + i / F::kUnit * width;
    const int shift = static_cast<int>(i % F::kUnit) * kBits;
    for (int64_t k = 0; k < width; ++k) {
      const float weight = from[i * width + k];
      row[k] |= (F::kInteger ? static_cast<int32_t>(weight) & kMask : to_bfloat16(weight)) << shift;
    }
  }
}

template <class F>
void pack_runs(const Context& context, const ConvShape& shape, const Filter& filter, FilterColumns columns,
               int64_t run_taps, typename F::Weight* to) {
  const Range inputs{0, shape.group_inputs()};
  if constexpr (F::kUnit > 1) {
    const int64_t depth = run_taps * inputs.size();
    const Scratch<float> rows(shape.taps() * inputs.size() * columns.width);
    read_filter<F>(context, shape, filter, columns, inputs, rows.data());
    for (int64_t run = 0; run < shape.taps() / run_taps; ++run) {
      interleave_units<F>(&rows[run * depth * columns.width], depth, columns.width,
                          to + run * round_up(depth, F::kUnit) * columns.width);
    }
  } else {
    read_filter<F>(context, shape, filter, columns, inputs, to);
  }
}

#define TORCH_EXT_INSTANTIATE(F)                                                                                 \
  template void read_filter<F>(const Context&, const ConvShape&, const Filter&, FilterColumns, Range, F::Real*); \
  template void pack_runs<F>(const Context&, const ConvShape&, const Filter&, FilterColumns, int64_t, F::Weight*);
TORCH_EXT_INSTANTIATE(Float32)
TORCH_EXT_INSTANTIATE(Float64)
TORCH_EXT_INSTANTIATE(Bfloat16Pairs)
TORCH_EXT_INSTANTIATE(Int16Pairs)
TORCH_EXT_INSTANTIATE(ByteQuads)
TORCH_EXT_INSTANTIATE(SaturatingQuads)
template void interleave_units<Int16Pairs>(const float*, int64_t, int64_t, int16_t*);
template void interleave_units<ByteQuads>(const float*, int64_t, int64_t, int8_t*);

}  // namespace torch_ext
