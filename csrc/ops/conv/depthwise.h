// Convolution whose groups fit inside one vector of channels.
#pragma once

#include "ops/conv/output_block.h"
#include "ops/conv/packing.h"

namespace torch_ext {

template <class F>
class Depthwise {
  using Input = typename F::Input;
  using Weight = typename F::Weight;

 public:
  Depthwise(const Context& context, const ConvProblem<F>& problem)
      : context_(context),
        problem_(problem),
        shape_(problem.shape),
        kernels_(context.products<F>()),
        lanes_(kernels_.lanes),
        vectors_(ceil_div(shape_.in_channels, lanes_)),
        filter_rows_(shape_.taps() / shape_.axes[kWidth].taps),
        vector_size_(vector_size()),
        packed_(packed_filter<Weight>(context, problem.filter, {&kernels_.depthwise, shape_.groups},
                                      vectors_ * vector_size_, vectors_,
                                      [&](int64_t vector, Weight* all) { pack(vector, all + vector * vector_size_); })),
        padding_(shape_.in_channels) {
    if (problem_.input.padding_pixel != nullptr) {
      std::copy_n(problem_.input.padding_pixel, shape_.in_channels, padding_.data());
    }
  }

  // In vector multiplies.
  double work() const {
    constexpr int64_t kStoreCost = 8;  // of one output vector
    return static_cast<double>(volume(shape_.outputs())) * static_cast<double>(vectors_ * (shape_.taps() + kStoreCost));
  }

  // The windows of a box's outputs over the whole input.
  Windows windows_of(const Box& box) const {
    Windows windows = shape_.axes;
    for (int axis = 0; axis < kAxes; ++axis) windows[axis].padding -= box[axis].begin * windows[axis].stride;
    windows[kWidth].output = box[kWidth].size();
    return windows;
  }

  // `channels` start at a whole vector, and fill at least one. row_at(index) points to the first of them in an input
  // row.
  template <class RowAt>
  void compute(const Box& box, Range channels, const Windows& windows, int64_t pixel_stride, const Destination<F>& to,
               RowAt row_at) const {
    const Extents extents = extents_of(box);
    const int64_t rows = volume(extents) / extents[kWidth];
    const OutputBlock<F> output(to.epilogue, to.layout, to.first, extents, channels);
    const Scratch<int64_t> output_rows(rows);
    const Scratch<const Input*> input_rows(rows * filter_rows_);
    list_offsets({extents[kBatch], extents[kDepth], extents[kHeight], 1}, output.strides(), output.origin(),
                 output_rows.data());
    const Input** next = input_rows.data();
    for_each_row(extents, [&](const Extents& row) {
      for_each_row(shape_.filter(), [&](const Extents& tap) {
        Extents at{};
        bool inside = true;
        for (const int axis : {kBatch, kDepth, kHeight}) {
          const Window& window = windows[axis];
          at[axis] = row[axis] * window.stride + tap[axis] * window.dilation - window.padding;
          inside &= at[axis] >= 0 && at[axis] < window.input;
        }
        *next++ = inside ? row_at(at) : nullptr;
      });
    });
    const DepthwiseJob<F> job{.input_rows = input_rows.data(),
                              .filter_rows = filter_rows_,
                              .pixel_stride = pixel_stride,
                              .padding_pixel = padding_.data() + channels.begin,
                              .window = windows[kWidth],
                              .channels = channels,
                              .group_size = shape_.group_inputs(),
                              .weights = packed_.weights<Weight>() + channels.begin / lanes_ * vector_size_,
                              .epilogue = output.epilogue(),
                              .output_rows = output_rows.data(),
                              .rows = rows,
                              .output_stride = output.strides()[kWidth],
                              .cold_output = !to.in_cache && !output.staged()};
    const Window& across = job.window;
    const bool has_phases = across.dilation > 1 && across.dilation % across.stride == 0 &&
                            smaller(across.input, across.output * across.stride) >= kShortestPhase * across.dilation;
    has_phases ? run_phases(job) : kernels_.depthwise(job);
    output.flush(context_);
  }

 private:
  static constexpr int64_t kShortestPhase = 7;  // pixels; they fill a tile

  // The pixels that lie a dilation apart see an undilated filter, whose kernels load each input once for all taps.
  void run_phases(const DepthwiseJob<F>& whole) const {
    const Window& w = whole.window;
    const Scratch<const Input*> input_rows(whole.rows * filter_rows_);
    const Scratch<int64_t> output_rows(whole.rows);
    DepthwiseJob<F> job = whole;
    job.input_rows = input_rows.data();
    job.output_rows = output_rows.data();
    job.pixel_stride *= w.dilation;
    const int64_t phases = w.dilation / w.stride;
    job.output_stride *= phases;
    job.cold_output = false;
    for (int64_t phase = 0; phase < phases; ++phase) {
      const int64_t start = phase * w.stride - w.padding;
      const int64_t first = (start % w.dilation + w.dilation) % w.dilation;
      job.window = {ceil_div(w.input - first, w.dilation), ceil_div(w.output - phase, phases), w.taps, 1, 1,
                    (first - start) / w.dilation};
      for (int64_t i = 0; i < whole.rows * filter_rows_; ++i)
        input_rows[i] = whole.input_rows[i] != nullptr ? whole.input_rows[i] + first * whole.pixel_stride : nullptr;
      for (int64_t i = 0; i < whole.rows; ++i) output_rows[i] = whole.output_rows[i] + phase * whole.output_stride;
      kernels_.depthwise(job);
    }
  }

  // An integer unit holds rows of a depthwise filter. In a group, ByteQuads hold channels, Int16Pairs one weight.
  bool units_of_channels() const { return F::kUnit == 1 || (F::kUnit == 4 && shape_.group_inputs() > 1); }
  int64_t unit_depth() const { return shape_.group_inputs() == 1 ? filter_rows_ : 1; }

  int64_t vector_size() const {
    const int64_t weights = shape_.taps() * shape_.group_inputs() * lanes_;
    return units_of_channels() ? weights : weights / unit_depth() * round_up(unit_depth(), F::kUnit);
  }

  void pack(int64_t vector, Weight* to) const {
    const int64_t first = smaller(vector * lanes_, shape_.in_channels - lanes_);
    const FilterColumns columns{{first, first + lanes_}, lanes_};
    if (units_of_channels()) return pack_runs<F>(context_, shape_, problem_.filter, columns, 1, to);
    if constexpr (F::kInteger) {
      const int64_t count = shape_.taps() * shape_.group_inputs() * lanes_;
      const Scratch<float> plain(count);
      read_filter<F>(context_, shape_, problem_.filter, columns, {0, shape_.group_inputs()}, plain.data());
      interleave_units<F>(plain.data(), unit_depth(), count / unit_depth(), to);
    }
  }

  const Context& context_;
  const ConvProblem<F>& problem_;
  const ConvShape& shape_;
  const ProductKernels<F>& kernels_;
  const int64_t lanes_;
  const int64_t vectors_;
  const int64_t filter_rows_;
  const int64_t vector_size_;  // Weights for one vector of channels
  const Packing packed_;
  std::vector<Input> padding_;
};

}  // namespace torch_ext
