#include "engine/operators/view.h"

namespace torch_ext::engine {
namespace {

class Select final : public View {
 public:
  explicit Select(Fields& fields)
      : View(fields), axis_(fields.axis()), index_(fields.optional_size("index").value_or(SizeField{})) {}

  Shape infer(const Shapes& shapes) const override {
    Shape own = shapes[input];
    const int64_t axis = shapes.axis_of(own, axis_);
    const Size index = shapes[index_];
    if (!at_least(own.sizes[axis], is_less(index, 0) ? 0 - index : index + 1)) {
      throw std::out_of_range("select: index " + index.describe() + " is out of bounds for a dimension of size " +
                              own.sizes[axis].describe());
    }
    own.sizes.erase(axis);
    return own;
  }

 private:
  std::optional<Tensor> view(const Planner& planner, const Tensor& tensor) const override {
    const int64_t axis = planner.axis_of(input, axis_);
    const int64_t index = planner.number(index_);
    Tensor own = tensor.sliced(axis, index < 0 ? index + tensor.sizes[axis] : index, 1);
    own.sizes.erase(axis);
    own.strides.erase(axis);
    return own;
  }

  const int64_t axis_;
  const SizeField index_;
};

const Registration<Select> kSelect("select");

}  // namespace
}  // namespace torch_ext::engine
