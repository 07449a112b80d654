#include "ops/norm/softmax.h"

#include "engine/planner.h"

namespace torch_ext::engine {
namespace {

class SoftmaxOperator final : public Operator {
 public:
  explicit SoftmaxOperator(Fields& fields) : input_(fields.tensor("inputs")), axis_(fields.axis()) {}

  Shape infer(const Shapes& shapes) const override {
    shapes.axis_of(shapes[input_], axis_);
    return shapes.require_floats(input_);
  }

  Dims strides(const Planner& planner, Value own) const override {
    return planner.strides_in(own, planner[input_].order());
  }

  void prepare(Planner& planner) const override {
    const int64_t axis = planner.axis_of(input_, axis_);
    // Few columns would leave most of a vector empty, which costs more than a copy.
    constexpr int64_t kFewestColumns = 8, kLongRow = 32;
    Tensor input = planner.read(input_);
    if (planner.context().strict || (input.strides[axis] < kFewestColumns && input.sizes[axis] >= kLongRow))
      input = planner.read_rows(input_, axis);
    const int64_t length = input.sizes[axis];
    Softmax softmax{input.elements() / length, length};
    if (const auto stride = input.row_stride(axis)) {
      softmax.input_stride = *stride;
      softmax.output_stride = *planner.write_rows(result, axis).row_stride(axis);
    } else {
      const Dims order = input.order();
      input = planner.read_dense(input_, order);
      planner.write_dense(result, order);
      const int64_t inner = strides_for(input.sizes, order)[axis];
      softmax = {softmax.outer / inner, length, inner};
    }
    planner.add({prepare_softmax(planner.context(), softmax), {input.address}, {}, {}, planner[result].address});
  }

 private:
  const Value input_;
  const int64_t axis_;
};

const Registration<SoftmaxOperator> kSoftmax("softmax");

}  // namespace
}  // namespace torch_ext::engine
