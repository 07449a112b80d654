#include <optional>

#include "ops/conv/algorithms.h"
#include "ops/conv/output_block.h"
#include "ops/conv/packing.h"
#include "ops/conv/patch.h"

namespace torch_ext {
namespace {

constexpr int64_t kStagedBytes = 96 << 10;  // of input for one box; with its staged output it fits any L2
constexpr int64_t kStagedChannels = 32;     // planes read at a time; prefetchers follow few streams
constexpr int64_t kPixelsInPlace = 1024;    // in a box; small enough that threads can even out their shares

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
        in_place_(problem.input.layout.channel_stride == 1 && !problem.input.is_signed) {}

  void run() const {
    const Buffer packed = packed_filter<Weight>(
        context_, problem_.filter, {&kernels_.depthwise, shape_.groups}, vectors_ * vector_size_, vectors_,
        [&](int64_t vector, Weight* all) { pack(vector, all + vector * vector_size_); });
    const Scratch<Input> padding(shape_.in_channels);
    if (problem_.input.padding_pixel != nullptr) {
      std::copy_n(problem_.input.padding_pixel, shape_.in_channels, padding.data());
    } else {
      std::fill_n(padding.data(), shape_.in_channels, Input{0});
    }
    const Threads threads = context_.threads.worth(static_cast<double>(volume(shape_.outputs())) *
                                                   static_cast<double>(vectors_ * (shape_.taps() + kStoreCost)));
    const Blocks blocks(block_request(), threads.count);
    threads.share(blocks.tasks(), [&](int64_t task) {
      // A partial last vector overlaps the one before it, so it always joins that one's slice.
      Range vectors = blocks.slice(task);
      if (vectors.end == shape_.in_channels / lanes_) vectors.end = vectors_;
      compute(blocks.box(task), {vectors.begin * lanes_, smaller(vectors.end * lanes_, shape_.in_channels)},
              static_cast<const Weight*>(packed.get()) + vectors.begin * vector_size_, padding.data());
    });
  }

 private:
  static constexpr int64_t kStoreCost = 8;  // of one output vector, in multiplies

  // An integer unit holds rows of a depthwise filter, channels of a group in Quads, and one weight in grouped Pairs.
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

  BlockRequest block_request() const {
    BlockRequest request{.extents = shape_.outputs(), .size = kPixelsInPlace, .columns = shape_.in_channels / lanes_};
    if (in_place_ && problem_.output.channel_stride == 1) return request;
    // Transposing a few planes at a time reads each of them as one long stream.
    const bool planes = problem_.input.layout.channel_stride != 1;
    request.slices = planes ? bounded(shape_.in_channels / kStagedChannels, 1, request.columns) : 1;
    int64_t pixel_bytes = ceil_div(shape_.in_channels, request.slices) * sizeof(Input);
    for (const Window& window : shape_.axes) pixel_bytes *= smaller(window.stride, window.taps);
    request.rows = shape_.axes[kHeight].taps;
    request.size = larger(kStagedBytes / pixel_bytes, request.rows * 2 * shape_.axes[kWidth].taps);
    return request;
  }

  void compute(const Box& box, Range channels, const Weight* weights, const Input* padding) const {
    const Extents extents = extents_of(box);
    // The kernel pads by itself, so it reads a channels-last input in place, and anything else from a patch.
    Windows windows = shape_.axes;
    const Input* input = problem_.input.data + channels.begin;
    Extents strides = problem_.input.layout.strides;
    std::optional<Patch<Input>> patch;
    if (in_place_) {
      for (int axis = 0; axis < kAxes; ++axis) windows[axis].padding -= box[axis].begin * windows[axis].stride;
      windows[kWidth].output = extents[kWidth];
    } else {
      const Region region = region_under(shape_, box);
      input = patch.emplace(context_, shape_, problem_.input, region, channels, channels.size()).data();
      strides = patch->strides();
      for (int axis = 0; axis < kAxes; ++axis) {
        windows[axis] = {region[axis].size(),      extents[axis],         windows[axis].taps,
                         region[axis].output_step, region[axis].tap_step, 0};
      }
    }

    const int64_t rows = volume(extents) / extents[kWidth];
    const OutputBlock<F> output(problem_.epilogue, problem_.output, offset_of(corner_of(box), problem_.output.strides),
                                extents, channels);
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
        *next++ = inside ? input + offset_of(at, strides) : nullptr;
      });
    });
    kernels_.depthwise({.input_rows = input_rows.data(),
                        .filter_rows = filter_rows_,
                        .pixel_stride = strides[kWidth],
                        .padding_pixel = padding + channels.begin,
                        .window = windows[kWidth],
                        .channels = channels,
                        .group_size = shape_.group_inputs(),
                        .weights = weights,
                        .epilogue = output.epilogue(),
                        .output_rows = output_rows.data(),
                        .rows = rows,
                        .output_stride = output.strides()[kWidth]});
    output.flush(context_);
  }

  const Context& context_;
  const ConvProblem<F>& problem_;
  const ConvShape& shape_;
  const ProductKernels<F>& kernels_;
  const int64_t lanes_;
  const int64_t vectors_;
  const int64_t filter_rows_;
  const int64_t vector_size_;  // Weights for one vector of channels
  const bool in_place_;
};

}  // namespace

template <class F>
void depthwise_conv(const Context& context, const ConvProblem<F>& problem) {
  Depthwise<F>(context, problem).run();
}

template void depthwise_conv<Float32>(const Context&, const ConvProblem<Float32>&);
template void depthwise_conv<Float64>(const Context&, const ConvProblem<Float64>&);
template void depthwise_conv<Pairs>(const Context&, const ConvProblem<Pairs>&);
template void depthwise_conv<Quads>(const Context&, const ConvProblem<Quads>&);

}  // namespace torch_ext
