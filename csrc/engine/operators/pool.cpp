// Max and average pooling, and the average of a whole image, which is float32 whatever its input is.
#include "ops/pool/pool.h"

#include "engine/operators/epilogue.h"
#include "engine/operators/window.h"

namespace torch_ext::engine {
namespace {

class Pooling : public Operator {
 public:
  explicit Pooling(Fields& fields) : input_(fields.tensor("inputs")), quantization_(fields) {
    if (quantization_.output != kNone) fields.fail("it takes no output_qparams");
  }

  Dims strides(const Planner& planner, Value own) const override {
    return planner.strides_in(own, order_with_last(planner[own].rank(), 1));
  }

 protected:
  void check_input(const Shapes& shapes) const {
    const Shape& input = shapes[input_];
    shapes.require(input.dtype == Dtype::float32 || (input.dtype == Dtype::uint8 && input.rank() == 4),
                   "it cannot take ", input);
    if (!quantization_.empty()) quantization_.check(shapes, input.dtype == Dtype::uint8 ? 1 : 0);
    for (int64_t dim = 2; dim < input.rank(); ++dim) shapes.require(at_least(input.sizes[dim], 1), "got no pixel");
  }

  // prepare(job) makes the layer, for a job of floats or of uint8.
  static void add_stage(Planner& planner, const Tensor& from, const Tensor& to, const Windows& axes, auto prepare) {
    const auto make = [&]<class T>(T) {
      return prepare(PoolJob<T>{nullptr,
                                nullptr,
                                axes[kBatch].input * axes[kDepth].input,
                                from.sizes[1],
                                axes[kHeight],
                                axes[kWidth],
                                {},
                                *from.row_stride(1),
                                *to.row_stride(1)});
    };
    planner.add({from.dtype == Dtype::uint8 ? make(uint8_t{}) : make(float{}), {from.address}, {}, {}, to.address});
  }

  const Value input_;
  const QuantizationFields quantization_;
};

class Pool final : public Pooling {
 public:
  explicit Pool(Fields& fields)
      : Pooling(fields),
        window_(fields),
        kernel_(fields.integers("kernel", 1)),
        averages_(fields.kind() == "avg_pool"),
        ceil_mode_(fields.flag("ceil_mode")),
        count_include_pad_(averages_ && fields.flag("count_include_pad")) {
    if (std::ssize(kernel_) != window_.dims()) fields.fail("it needs a kernel size for each dimension");
    if (averages_ && std::ranges::max(window_.dilation) > 1) fields.fail("an average cannot be dilated");
    for (int64_t dim = 0; dim < window_.dims(); ++dim) {
      if (window_.padding[dim] > kernel_[dim] / 2 || window_.both_paddings(dim) != 2 * window_.padding[dim])
        fields.fail("padding must be even, and at most half of the kernel");
    }
  }

  Shape infer(const Shapes& shapes) const override {
    Shape own = shapes[input_];
    window_.require_fit(shapes, own);
    check_input(shapes);
    for (int64_t dim = 0; dim < window_.dims(); ++dim) {
      // ceil_mode adds a last window if it starts inside the input.
      const int64_t overhang = smaller(window_.stride[dim], window_.span(dim, kernel_[dim]) - window_.padding[dim]) - 1;
      own.sizes[dim + 2] = window_.count(shapes, shapes[input_], dim, kernel_[dim], ceil_mode_ ? overhang : 0);
    }
    return own;
  }

  void prepare(Planner& planner) const override {
    Tensor from = planner.read_rows(input_, 1);
    const Tensor& own = planner.write_rows(result, 1);
    Extents taps{1, 1, 1, 1};
    std::ranges::copy_backward(kernel_, taps.end());
    Windows axes = window_.axes(from.sizes, own.sizes, taps);
    const int32_t zero_point = quantization_.of_operand(planner, 0).value_or(Quantization{}).zero_point;
    const auto make = [&](const auto& job) {
      return averages_ ? prepare_average_pool(planner.context(), job,
                                              {nullptr, own.dtype == Dtype::uint8, count_include_pad_, zero_point})
                       : prepare_max_pool(planner.context(), job);
    };
    if (window_.dims() == 3) {  // plane by plane, and then along the depth
      Dims sizes = own.sizes;
      sizes[2] = from.sizes[2];
      const Tensor planes = planner.temporary(own.dtype, sizes, order_with_last(5, 1));
      add_stage(planner, std::exchange(from, planes), planes, axes, make);
      const int64_t pixels = sizes[3] * sizes[4];
      axes = {axes[kBatch], Window{}, axes[kDepth], Window{pixels, pixels}};
    }
    add_stage(planner, from, own, axes, make);
  }

 private:
  const WindowFields window_;
  const Numbers kernel_;
  const bool averages_, ceil_mode_, count_include_pad_;
};

class GlobalAveragePool final : public Pooling {
 public:
  using Pooling::Pooling;

  Shape infer(const Shapes& shapes) const override {
    const Shape& input = shapes[input_];
    shapes.require(input.rank() == 4, "input must be 4-D (batch, channels, height, width), got ", input);
    check_input(shapes);
    return {Dtype::float32, {input.sizes[0], input.sizes[1], 1, 1}};
  }

  void prepare(Planner& planner) const override {
    const Tensor from = planner.read_rows(input_, 1);
    const Dims& sizes = from.sizes;
    const Windows axes{Window{sizes[0], sizes[0]}, Window{}, Window{sizes[2], 1, sizes[2]},
                       Window{sizes[3], 1, sizes[3]}};
    const Quantization given = quantization_.of_operand(planner, 0).value_or(Quantization{});
    add_stage(planner, from, planner.write_rows(result, 1), axes, [&](const auto& job) {
      return prepare_average_pool(planner.context(), job, {nullptr, false, false, given.zero_point, given.scale});
    });
  }
};

const Registration<Pool> kMaxPool("max_pool");
const Registration<Pool> kAveragePool("avg_pool");
const Registration<GlobalAveragePool> kGlobalAveragePool("global_avg_pool");

}  // namespace
}  // namespace torch_ext::engine
