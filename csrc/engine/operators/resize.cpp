#include "ops/resize/resize.h"

#include <cmath>

#include "engine/planner.h"

namespace torch_ext::engine {
namespace {

class ResizeOperator final : public Operator {
 public:
  explicit ResizeOperator(Fields& fields)
      : input_(fields.tensor("inputs")),
        size_(fields.sizes("size")),
        linear_(fields.flag("linear")),
        align_corners_(fields.flag("align_corners")) {
    for (const std::string_view word : fields.words("factor")) {
      const double units = factors_.emplace_back(fields.number<double>(word)) * kUnit;
      if (!(units >= 1 && units <= INT32_MAX && units == std::floor(units)))
        fields.fail("a factor must be a multiple of 1/64");
    }
    if (size_.empty() == factors_.empty()) fields.fail("it needs either sizes or factors");
    if (align_corners_ && !linear_) fields.fail("only a linear one aligns corners");
  }

  Shape infer(const Shapes& shapes) const override {
    Shape own = shapes[input_];
    shapes.require(own.dtype == Dtype::float32 || own.dtype == Dtype::uint8, "it cannot take ", own);
    shapes.require(own.rank() == std::ssize(size_) + std::ssize(factors_) + 2 && own.rank() <= 5,
                   "it needs one size, or one factor, for each spatial dimension of ", own);
    for (int64_t dim = 2; dim < own.rank(); ++dim) {
      const Size from = own.sizes[dim];
      const int64_t units = size_.empty() ? static_cast<int64_t>(factors_[dim - 2] * kUnit) : 0;
      own.sizes[dim] = !size_.empty()       ? shapes[size_[dim - 2]]
                       : units % kUnit == 0 ? from * (units / kUnit)
                                            : from * units / kUnit;
      for (const Size size : {from, own.sizes[dim]})
        shapes.require(at_least(size, 1) && size.known().value_or(0) <= INT32_MAX,
                       "a size must be positive and below 2^31");
    }
    return own;
  }

  Dims strides(const Planner& planner, Value own) const override {
    return planner.strides_in(own, order_with_last(planner[own].rank(), 1));
  }

  void prepare(Planner& planner) const override {
    // An enlarged image that is needed contiguous had better be transposed while it is small.
    const Dims planar = contiguous_order(planner[result].rank());
    const std::optional<Tensor> home = planner.home(result);
    const bool in_planes = home && home->dtype == Dtype::float32 && !home->row_stride(1) &&
                           home->has_strides(planner.strides_in(result, planar)) &&
                           home->elements() > planner[input_].elements();
    const Tensor input = in_planes ? planner.read_dense(input_, planar) : planner.read_rows(input_, 1);
    const Tensor& own = in_planes ? planner.write(result) : planner.write_rows(result, 1);
    Resize problem{.from = extents_of(input.sizes),
                   .to = extents_of(own.sizes),
                   .dims = own.rank() - 2,
                   .channels = own.sizes[1],
                   .input = input.layout(),
                   .output = own.layout(),
                   .linear = linear_,
                   .align_corners = align_corners_,
                   .bytes = own.dtype == Dtype::uint8};
    std::ranges::copy_backward(factors_, problem.factors.end());
    planner.add({prepare_resize(planner.context(), problem), {input.address}, {}, {}, own.address});
  }

 private:
  static constexpr int64_t kUnit = 64;  // of a factor, so that sizes stay integers

  const Value input_;
  const std::vector<SizeField> size_;
  const bool linear_, align_corners_;
  std::vector<double> factors_;
};

const Registration<ResizeOperator> kResize("resize");

}  // namespace
}  // namespace torch_ext::engine
