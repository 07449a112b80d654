#include "ops/conv/depthwise.h"

#include "ops/conv/algorithms.h"
#include "ops/conv/patch.h"

namespace torch_ext {
namespace {

constexpr int64_t kStagedBytes = 96 << 10;  // of input for one box; with its staged output it fits any L2
constexpr int64_t kStagedChannels = 32;     // planes read at a time; prefetchers follow few streams
constexpr int64_t kPixelsInPlace = 1024;    // in a box; small enough that threads can even out their shares

// The kernel pads by itself, so it reads a channels-last input in place, and anything else from a patch.
template <class T>
bool reads_in_place(const Source<T>& input) {
  return input.layout.channel_stride == 1 && !input.is_signed;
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
  request.size = larger(kStagedBytes / pixel_bytes, request.rows * 2 * shape.axes[kWidth].taps);
  return request;
}

template <class F>
void compute(const Context& context, const ConvProblem<F>& problem, const Depthwise<F>& depthwise, const Box& box,
             Range channels) {
  const auto read = [&](const Windows& windows, const typename F::Input* input, const Extents& strides) {
    depthwise.compute(box, channels, windows, strides[kWidth],
                      [&](const Extents& at) { return input + offset_of(at, strides); });
  };
  if (reads_in_place(problem.input)) {
    return read(depthwise.windows_of(box), problem.input.data + channels.begin, problem.input.layout.strides);
  }
  const Region region = region_under(problem.shape, box);
  const Patch<typename F::Input> patch(context, problem.shape, problem.input, region, channels, channels.size());
  Windows windows;
  for (int axis = 0; axis < kAxes; ++axis) {
    windows[axis] = {region[axis].size(),      box[axis].size(),      problem.shape.axes[axis].taps,
                     region[axis].output_step, region[axis].tap_step, 0};
  }
  read(windows, patch.data(), patch.strides());
}

}  // namespace

template <class F>
void depthwise_conv(const Context& context, const ConvProblem<F>& problem) {
  const int64_t lanes = context.products<F>().lanes;
  const int64_t channels = problem.shape.in_channels;
  const Depthwise<F> depthwise(context, problem);
  const Threads threads = context.threads.worth(depthwise.work());
  const Blocks blocks(block_request<F>(problem, lanes), threads.count);
  threads.share(blocks.tasks(), [&](int64_t task) {
    // A partial last vector overlaps the one before it, so it always joins that one's slice.
    const Range vectors = blocks.slice(task);
    compute(context, problem, depthwise, blocks.box(task),
            {vectors.begin * lanes, vectors.end == channels / lanes ? channels : vectors.end * lanes});
  });
}

template void depthwise_conv<Float32>(const Context&, const ConvProblem<Float32>&);
template void depthwise_conv<Float64>(const Context&, const ConvProblem<Float64>&);
template void depthwise_conv<Pairs>(const Context&, const ConvProblem<Pairs>&);
template void depthwise_conv<Quads>(const Context&, const ConvProblem<Quads>&);

}  // namespace torch_ext
