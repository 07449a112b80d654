// Convolution with a few output channels and many inputs, as in the head of a decoder: a dot product for each output.
#include "ops/conv/algorithms.h"
#include "ops/conv/conv_rows.h"
#include "ops/conv/output_block.h"
#include "ops/conv/packing.h"
#include "ops/conv/window_rows.h"

namespace torch_ext {
namespace {

constexpr double kPatchShare = 0.25;  // of L2, for a box's input
constexpr int64_t kFewestPixels = 64;
constexpr int64_t kMostPixels = 1024;

class Dots final : public ConvLayer<Float32> {
 public:
  Dots(const Context& context, const ConvProblem<Float32>& problem)
      : ConvLayer(context, with_rows_joined(problem)),
        lanes_(context.products<Float32>().lanes),
        run_length_(taps_per_run(shape_) * shape_.in_channels),
        size_(shape_.taps() / taps_per_run(shape_) * round_up(run_length_, lanes_) * shape_.out_channels) {
    const PackingKey key{&context.target->common->window_dots, 1, taps_per_run(shape_)};
    packed_ = packed_filter<float>(context_, problem_.filter, key, size_, 1, [&](int64_t, float* to) { pack(to); });
    const auto pixels = static_cast<double>(volume(shape_.outputs()));
    threads = context_.threads.worth(pixels * static_cast<double>(size_) / static_cast<double>(lanes_)).count;
    const int64_t pixel_bytes = shape_.in_channels * int64_t{sizeof(float)} * shape_.pixels_per_output();
    request_ = {.extents = shape_.outputs(),
                .size = bounded(share_of_l2(kPatchShare) / pixel_bytes, kFewestPixels, kMostPixels),
                .rows = shape_.axes[kHeight].taps > 1 ? 8 : 1,
                .planes = shape_.axes[kDepth].taps > 1 ? 4 : 1};
    blocks_ = Blocks(request_, threads);
    tasks = blocks_.tasks();
  }

  RowGeometry row_geometry() const override {
    return conv_geometry<Float32>(problem_, row_axis(shape_), size_ * int64_t{sizeof(float)});
  }

  void run_rows(Range rows, const Buffers& buffers) const override {
    each_block_of_rows(request_, row_axis(shape_), rows, [&](const Box& box, Range) {
      compute(box, source_for<Float32>(problem_, buffers.inputs[0]), epilogue_for<Float32>(problem_, buffers));
    });
  }

 private:
  void pack(float* to) const {
    const int64_t outputs = shape_.out_channels;
    const int64_t depth = shape_.taps() * shape_.in_channels;
    const Scratch<float> plain(depth * outputs);
    read_filter<Float32>(context_, shape_, problem_.filter, {{0, outputs}, outputs}, {0, shape_.in_channels},
                         plain.data());
    std::fill_n(to, size_, 0.0F);
    for (int64_t run = 0; run < depth; run += run_length_) {
      for (int64_t k = 0; k < run_length_; k += lanes_, to += outputs * lanes_) {
        copy_matrix<float>(context_, {&plain[(run + k) * outputs], outputs, 1}, {to, 1, lanes_},
                           smaller(lanes_, run_length_ - k), outputs);
      }
    }
  }

  void compute(int64_t task, const Input& input, const Epilogue& epilogue) const override {
    compute(blocks_.box(task), input, epilogue);
  }

  void compute(const Box& box, const Input& input, const Epilogue& epilogue) const {
    const int64_t outputs = shape_.out_channels;
    const WindowRows<Float32> windows(context_, problem_, input, box, {0, shape_.in_channels});
    GemmJob<Float32> job = windows.job();
    const Scratch<float> sums((job.rows + kDotsRows) * outputs + lanes_);
    job.weights = packed_.weights<float>();
    job.columns = outputs;
    job.sums = sums.data();
    context_.target->common->window_dots(job);
    const OutputBlock<Float32> output(epilogue, problem_.output, offset_of(corner_of(box), problem_.output.strides),
                                      extents_of(box), {0, outputs});
    list_offsets(extents_of(box), output.strides(), output.origin(), windows.output_rows());
    context_.products<Float32>().finish({sums.data(), outputs, job.rows, outputs, job.output_rows}, *output.epilogue());
    output.flush(context_);
  }

  const int64_t lanes_, run_length_, size_;
  Packing packed_;
  BlockRequest request_;
  Blocks blocks_;
};

}  // namespace

Prepared prepare_dots(const Context& context, const ConvProblem<Float32>& problem) {
  return std::make_unique<Dots>(context, problem);
}

}  // namespace torch_ext
