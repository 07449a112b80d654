// An elementwise pass and the 1x1 convolution that reads it, such as a squeeze-and-excite gate and its projection.
// Each box of pixels goes through the pass into scratch, so its result is never stored.
#include "ops/conv/algorithms.h"
#include "ops/conv/direct.h"

namespace torch_ext {
namespace {

ConvProblem<Float32> on_scratch(ConvProblem<Float32> problem, int64_t pixel_stride) {
  problem.input.layout = {dense_strides(problem.shape.outputs(), pixel_stride)};
  return with_rows_joined(problem);
}

Elementwise to_scratch(Elementwise pass, int64_t pixel_stride) {
  pass.output_stride = pixel_stride;
  return pass;
}

class Staged final : public Layer {
 public:
  Staged(const Elementwise& pass, const Targeted& conv)
      : context_(conv.context),
        pixel_stride_(round_up(conv.problem.shape.in_channels, kCacheLine / sizeof(float))),
        problem_(on_scratch(conv.problem, pixel_stride_)),
        pass_(context_, to_scratch(pass, pixel_stride_)),
        direct_(context_, problem_),
        weights_(direct_.weights(false)) {
    threads = context_.threads.worth(direct_.work()).count;
    blocks_ = Blocks(direct_.block_request(), threads);
    tasks = blocks_.tasks();
    algorithm = "staged";
    int16 = problem_.int16;
  }

  void run(int64_t task, const Buffers& buffers) const override {
    const Box box = blocks_.box(task);
    const Scratch<float> staged(box[kWidth].size() * pixel_stride_);
    pass_.run({buffers.inputs, nullptr, buffers.gate, staged.data()}, box[kWidth], box[kWidth].begin);
    const FloatEpilogue<float> epilogue = epilogue_for<Float32>(problem_, buffers);
    direct_.compute(box_of(extents_of(box)), blocks_.slice(task), weights_,
                    source_for<Float32>(problem_, staged.data()),
                    {epilogue, problem_.output, offset_of(corner_of(box), problem_.output.strides)}, true);
  }

 private:
  const Context context_;
  const int64_t pixel_stride_;
  const ConvProblem<Float32> problem_;  // all pixels are one row
  const Pass pass_;
  const Direct<Float32> direct_;
  const Direct<Float32>::Weights weights_;
  Blocks blocks_;
};

}  // namespace

Prepared prepare_staged(const Elementwise& pass, const Targeted& pointwise) {
  return std::make_unique<Staged>(pass, pointwise);
}

}  // namespace torch_ext
