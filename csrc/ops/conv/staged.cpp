// An elementwise pass and the 1x1 convolution that reads it, such as a squeeze-and-excite gate and its projection.
// Each box of pixels goes through the pass into scratch, so its result is never stored.
#include "ops/conv/algorithms.h"
#include "ops/conv/fused_direct.h"

namespace torch_ext {
namespace {

template <class Problem>
Problem on_scratch(Problem problem, int64_t pixel_stride) {
  problem.input.layout = {dense_strides(problem.shape.outputs(), pixel_stride)};
  return with_rows_joined(problem);
}

Elementwise to_scratch(Elementwise pass, int64_t pixel_stride) {
  pass.output_stride = pixel_stride;
  return pass;
}

template <class F>
class Staged final : public Layer {
 public:
  Staged(const Elementwise& pass, const Targeted<F>& conv)
      : context_(conv.context),
        pixel_stride_(round_up(conv.problem.shape.in_channels, kCacheLine / sizeof(typename F::Input))),
        pass_(context_, to_scratch(pass, pixel_stride_)),
        direct_({context_, on_scratch(conv.problem, pixel_stride_)}) {
    threads = context_.threads.worth(direct_.work()).count;
    blocks_ = Blocks(direct_.block_request(), threads);
    tasks = blocks_.tasks();
    algorithm = "staged";
    int16 = problem_.int16;
  }

  void run(int64_t task, const Buffers& buffers) const override {
    const Box box = blocks_.box(task);
    const Scratch<typename F::Input> staged(box[kWidth].size() * pixel_stride_);
    pass_.run({buffers.inputs, nullptr, buffers.gate, staged.data()}, box[kWidth], box[kWidth].begin);
    const typename F::Epilogue epilogue = epilogue_for<F>(problem_, buffers);
    direct_.compute(box_of(extents_of(box)), blocks_.slice(task), staged.data(),
                    {epilogue, problem_.output, offset_of(corner_of(box), problem_.output.strides)}, true);
  }

 private:
  const Context context_;
  const int64_t pixel_stride_;
  const Pass pass_;
  const FusedDirect<F> direct_;
  const ConvProblem<F>& problem_ = direct_.problem();  // all pixels are one row
  Blocks blocks_;
};

}  // namespace

template <class F>
Prepared prepare_staged(const Elementwise& pass, const Targeted<F>& pointwise) {
  const Extents& strides = pointwise.problem.output.strides;
  if (strides != dense_strides(pointwise.problem.shape.outputs(), strides[kWidth])) return nullptr;
  return std::make_unique<Staged<F>>(pass, pointwise);
}

template Prepared prepare_staged(const Elementwise&, const Targeted<Float32>&);
template Prepared prepare_staged(const Elementwise&, const Targeted<Int16Pairs>&);
template Prepared prepare_staged(const Elementwise&, const Targeted<ByteQuads>&);

}  // namespace torch_ext
