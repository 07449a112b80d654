#include "ops/conv/packing.h"

namespace torch_ext {
namespace {

// Weights for each column that are rearranged at a time, so that the block stays in L1.
constexpr int64_t kBlockWeights = 96;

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
  if (count < columns.width) std::fill_n(to, taps * tap_size, Real{0});

  // Gives `depth` weights of each output channel, `step` apart, as rows of `width`.
  const auto transpose = [&](const Stored* from, int64_t step, int64_t depth, Real* rows) {
    if constexpr (std::is_same_v<Stored, Real>) {
      copy_matrix<Real>(context, {from, layout.strides[kBatch], step}, {rows, 1, columns.width}, count, depth);
    } else {
      const Scratch<Stored> bytes(depth * count);
      copy_matrix<Stored>(context, {from, layout.strides[kBatch], step}, {bytes.data(), 1, count}, count, depth);
      const int32_t* zero_points = filter.zero_points + columns.channels.begin;
      for (int64_t i = 0; i < depth; ++i) {
        for (int64_t k = 0; k < count; ++k)
          rows[i * columns.width + k] = static_cast<Real>(bytes[i * count + k] - zero_points[k]);
      }
    }
  };

  if (taps > 1 && even_tap_stride(shape, layout) == 1 && (layout.channel_stride == taps || inputs.size() == 1)) {
    // Contiguous: transpose a block with its taps innermost, then deal the rows out to their taps.
    const int64_t block = bounded(kBlockWeights / taps, 1, inputs.size());
    const Scratch<Real> rows(block * taps * columns.width);
    if (count < columns.width) std::fill_n(rows.data(), block * taps * columns.width, Real{0});
    for (int64_t c = 0; c < inputs.size(); c += block) {
      const int64_t size = smaller(block, inputs.size() - c);
      transpose(first + c * taps, 1, size * taps, rows.data());
      for (int64_t i = 0; i < size; ++i) {
        copy_matrix<Real>(context, {&rows[i * taps * columns.width], columns.width, 1},
                          {to + (c + i) * columns.width, tap_size, 1}, taps, columns.width);
      }
    }
    return;
  }
  const Scratch<int64_t> offsets(taps);
  list_offsets(shape.filter(), layout.strides, 0, offsets.data());
  for (int64_t tap = 0; tap < taps; ++tap) {
    transpose(first + offsets[tap], layout.channel_stride, inputs.size(), to + tap * tap_size);
  }
}

}  // namespace

template <class F>
void read_filter(const Context& context, const ConvShape& shape, const Filter& filter, FilterColumns columns,
                 Range inputs, typename F::Real* to) {
  if constexpr (F::kInteger) {
    if (filter.is_signed) return read_as<int8_t>(context, shape, filter, columns, inputs, to);
  }
  read_as<typename F::Input>(context, shape, filter, columns, inputs, to);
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
    for (int64_t k = 0; k < width; ++k) row[k] |= (static_cast<int32_t>(from[i * width + k]) & kMask) << shift;
  }
}

template <class F>
void pack_runs(const Context& context, const ConvShape& shape, const Filter& filter, FilterColumns columns,
               int64_t run_taps, typename F::Weight* to) {
  const Range inputs{0, shape.group_inputs()};
  if constexpr (F::kInteger) {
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
TORCH_EXT_INSTANTIATE(Pairs)
TORCH_EXT_INSTANTIATE(Quads)
template void interleave_units<Pairs>(const float*, int64_t, int64_t, int16_t*);
template void interleave_units<Quads>(const float*, int64_t, int64_t, int8_t*);

}  // namespace torch_ext
