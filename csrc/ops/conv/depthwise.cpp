#include "ops/conv/depthwise.h"

#include "ops/conv/algorithms.h"
#include "ops/conv/conv_rows.h"
#include "ops/conv/patch.h"

namespace torch_ext {
namespace {

constexpr double kStagedShare = 3.0 / 32;  // of L2, for the input of one box; its staged output takes as much
constexpr int64_t kStagedChannels = 32;    // planes read at a time; prefetchers follow few streams
constexpr int64_t kPixelsInPlace = 1024;   // in a box; small enough that threads can even out their shares

// The kernel pads by itself, so it reads a channels-last input in place, and anything else from a patch.
template <class T>
bool reads_in_place(const Source<T>& input) {
  return input.layout.channel_stride == 1 && !input.is_signed && input.border == Border::constant;
}

template <class F>
BlockRequest block_request(const ConvProblem<F>& problem, int64_t lanes) {
  const ConvShape& shape = problem.shape;
  BlockRequest request{.extents = shape.outputs(), .size = kPixelsInPlace, .columns = shape.in_channels / lanes};
  if (reads_in_place(problem.input) && problem.output.channel_stride == 1) return request;
  // Transposing a few planes at a time reads each of them as one long stream.
  const bool planes = problem.input.layout.channel_stride != 1;
  request.slices = planes ? bounded(shape.in_channels / kStagedChannels, 1, request.columns) : 1;
  const int64_t pixel_bytes =
      ceil_div(shape.in_channels, request.slices) * int64_t{sizeof(typename F::Input)} * shape.pixels_per_output();
  request.rows = shape.axes[kHeight].taps;
  request.size = larger(share_of_l2(kStagedShare) / pixel_bytes, request.rows * 2 * shape.axes[kWidth].taps);
  return request;
}

template <class F>
class DepthwiseLayer final : public ConvLayer<F> {
  using Base = ConvLayer<F>;
  using Base::context_, Base::problem_, Base::shape_;

 public:
  DepthwiseLayer(const Context& context, const ConvProblem<F>& problem)
      : Base(context, problem), lanes_(context.products<F>().lanes), depthwise_(context_, problem_) {
    this->threads = context.threads.worth(depthwise_.work()).count;
    blocks_ = Blocks(block_request<F>(problem, lanes_), this->threads);
    this->tasks = blocks_.tasks();
  }

  RowGeometry row_geometry() const override { return conv_geometry<F>(problem_, row_axis(shape_), 0); }

  void run_rows(Range rows, const Buffers& buffers) const override {
    each_block_of_rows(block_request<F>(problem_, lanes_), row_axis(shape_), rows, [&](const Box& box, Range slice) {
      compute(box, slice, source_for<F>(problem_, buffers.inputs[0]), epilogue_for<F>(problem_, buffers),
              buffers.output_in_cache);
    });
  }

 private:
  void compute(int64_t task, const typename Base::Input& input, const typename F::Epilogue& epilogue) const override {
    compute(blocks_.box(task), blocks_.slice(task), input, epilogue, false);
  }

  void compute(const Box& box, Range vectors, const typename Base::Input& input, const typename F::Epilogue& epilogue,
               bool output_in_cache) const {
    // A partial last vector overlaps the one before it, so it always joins that one's slice.
    const int64_t all = shape_.in_channels;
    const Range channels{vectors.begin * lanes_, vectors.end == all / lanes_ ? all : vectors.end * lanes_};
    const auto read = [&](const Windows& windows, const typename F::Input* pixels, const Extents& strides) {
      depthwise_.compute(
          box, channels, windows, strides[kWidth],
          {epilogue, problem_.output, offset_of(corner_of(box), problem_.output.strides), output_in_cache},
          [&](const Extents& at) { return pixels + offset_of(at, strides); });
    };
    if (reads_in_place(input))
      return read(depthwise_.windows_of(box), input.data + channels.begin, input.layout.strides);
    const Region region = region_under(shape_, box, input.layout.channel_stride != 1);
    const Patch<typename F::Input> patch(context_, shape_, input, region, channels, channels.size());
    Windows windows;
    for (int axis = 0; axis < kAxes; ++axis) {
      windows[axis] = {region[axis].size(),      box[axis].size(),      shape_.axes[axis].taps,
                       region[axis].output_step, region[axis].tap_step, 0};
    }
    read(windows, patch.data(), patch.strides());
  }

  const int64_t lanes_;
  const Depthwise<F> depthwise_;
  Blocks blocks_;
};

}  // namespace

template <class F>
Prepared prepare_depthwise(const Context& context, const ConvProblem<F>& problem) {
  return std::make_unique<DepthwiseLayer<F>>(context, problem);
}

template Prepared prepare_depthwise<Float32>(const Context&, const ConvProblem<Float32>&);
template Prepared prepare_depthwise<Float64>(const Context&, const ConvProblem<Float64>&);
template Prepared prepare_depthwise<Int16Pairs>(const Context&, const ConvProblem<Int16Pairs>&);
template Prepared prepare_depthwise<ByteQuads>(const Context&, const ConvProblem<ByteQuads>&);

}  // namespace torch_ext
