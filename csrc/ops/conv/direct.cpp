#include "ops/conv/direct.h"

#include "ops/conv/algorithms.h"
#include "ops/conv/conv_rows.h"

namespace torch_ext {
namespace {

// In vector multiplies. Helping with less than a task only moves data between cores, but a short layer that is cut so
// coarsely leaves a thread waiting for most of it. Its tasks may also be too narrow to skip zeros.
constexpr double kTaskWork = 400'000;
constexpr double kShortLayerWork = 2'000'000;
constexpr double kShortTaskWork = 100'000;

// Tasks that share rows each round them, unless a stage before does. With two, its barrier costs more than it saves.
constexpr int64_t kFewestRoundings = 4;
constexpr int64_t kFewestSavedRoundings = 24'000;  // of elements, in each thread

template <class F>
class DirectLayer final : public ConvLayer<F> {
  using Base = ConvLayer<F>;
  using Base::problem_;

 public:
  DirectLayer(const Context& context, const ConvProblem<F>& problem)
      : Base(context, with_rows_joined(problem)), direct_(this->context_, problem_, problem.filter.kept == nullptr) {
    this->threads = context.threads.worth(direct_.work()).count;
    BlockRequest request = direct_.block_request();
    // A patch would be copied, or the rows be rounded, paired or searched, again for each task.
    if (reads_in_place<F>(problem_, box_of(request.extents)) && !problem.int16 && !direct_.is_paired() &&
        !problem.saturating) {
      const bool is_short = direct_.work() < kShortLayerWork;
      request.wanted_tasks =
          static_cast<int64_t>(std::min(direct_.work() / (is_short ? kShortTaskWork : kTaskWork), double{INT32_MAX}));
      request.column_step = is_short ? 1 : direct_.most_sparse_panels();
    }
    blocks_ = Blocks(request, this->threads);
    this->tasks = blocks_.tasks();
    weights_.emplace(direct_.weights(blocks_.boxes() <= smaller(this->threads, kPrivatePackings)));
  }

  RowGeometry row_geometry() const override {
    if (rounded_input_) return {};
    return conv_geometry<F>(problem_, row_axis(problem_.shape), direct_.weight_bytes());
  }

  void run_rows(Range rows, const Buffers& buffers) const override {
    const typename F::Epilogue epilogue = epilogue_for<F>(problem_, buffers);
    each_block_of_rows(direct_.block_request(), row_axis(problem_.shape), rows, [&](const Box& box, Range slice) {
      direct_.compute(
          box, slice, *weights_, source_for<F>(problem_, buffers.inputs[0]),
          {epilogue, problem_.output, offset_of(corner_of(box), problem_.output.strides), buffers.output_in_cache},
          buffers.input_in_cache);
    });
  }

  std::optional<Layer::Rounding> split_off_rounding() override {
    const std::optional<RoundedFilter>& filter = direct_.rounded();
    const ConvShape& shape = problem_.shape;
    const int64_t rows = shape.axes[kWidth].output, roundings = blocks_.tasks() / blocks_.boxes();
    if (!filter || !is_one_row_of_pixels() || roundings < kFewestRoundings ||
        (roundings - 1) * rows * shape.in_channels < kFewestSavedRoundings * this->threads)
      return std::nullopt;
    const RoundedTensor& tensor = rounded_input_.emplace(filter->sections(), rows, shape.out_channels / roundings);
    return Layer::Rounding{
        prepare_rounding(this->context_, tensor, problem_.input.layout.strides[kWidth], filter->balance()),
        tensor.bytes(), rows * tensor.row_bytes()};
  }

 private:
  bool is_one_row_of_pixels() const {
    const ConvShape& shape = problem_.shape;
    return is_pointwise(shape) && volume(shape.outputs()) == shape.axes[kWidth].output &&
           reads_in_place<F>(problem_, box_of(shape.outputs()));
  }

  void compute(int64_t task, const typename Base::Input& input, const typename F::Epilogue& epilogue) const override {
    const Box box = blocks_.box(task);
    const Destination<F> to{epilogue, problem_.output, offset_of(corner_of(box), problem_.output.strides)};
    if constexpr (std::is_same_v<F, Float32>) {
      if (rounded_input_)
        return direct_.compute(box, blocks_.slice(task), *weights_, *rounded_input_, const_cast<float*>(input.data),
                               to);
    }
    direct_.compute(box, blocks_.slice(task), *weights_, input, to);
  }

  const Direct<F> direct_;
  Blocks blocks_;
  std::optional<typename Direct<F>::Weights> weights_;
  std::optional<RoundedTensor> rounded_input_;
};

}  // namespace

template <class F>
Prepared prepare_direct(const Context& context, const ConvProblem<F>& problem) {
  return std::make_unique<DirectLayer<F>>(context, problem);
}

template Prepared prepare_direct<Float32>(const Context&, const ConvProblem<Float32>&);
template Prepared prepare_direct<Float64>(const Context&, const ConvProblem<Float64>&);
template Prepared prepare_direct<Bfloat16Pairs>(const Context&, const ConvProblem<Bfloat16Pairs>&);
template Prepared prepare_direct<Int16Pairs>(const Context&, const ConvProblem<Int16Pairs>&);
template Prepared prepare_direct<ByteQuads>(const Context&, const ConvProblem<ByteQuads>&);
template Prepared prepare_direct<SaturatingQuads>(const Context&, const ConvProblem<SaturatingQuads>&);

}  // namespace torch_ext
