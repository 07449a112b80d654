#include "engine/operators/view.h"

namespace torch_ext::engine {
namespace {

// A size of -1 keeps the input's.
class Expand final : public View {
 public:
  explicit Expand(Fields& fields) : View(fields), shape_(fields.sizes("shape")) {}

  Shape infer(const Shapes& shapes) const override {
    const Shape& given = shapes[input];
    const int64_t added = std::ssize(shape_) - given.rank();
    shapes.require(added >= 0, "its shape has fewer dimensions than ", given);
    Shape own{given.dtype, {}};
    for (const SizeField& field : shape_) {
      const int64_t dim = own.rank() - added;
      own.sizes.push_back(dim >= 0 && shapes[field].known() == -1 ? given.sizes[dim] : shapes[field]);
      const Size size = own.sizes.back();
      shapes.require(at_least(size, 0) && (dim < 0 || given.sizes[dim].known() == 1 || equal(given.sizes[dim], size)),
                     given, " cannot expand to a size of ", size);
    }
    return own;
  }

 private:
  std::optional<Tensor> view(const Planner& planner, const Tensor& tensor) const override {
    return Tensor{tensor.dtype, planner[result].sizes, tensor.broadcast_strides(std::ssize(shape_)), tensor.address};
  }

  const std::vector<SizeField> shape_;
};

const Registration<Expand> kExpand("expand");

}  // namespace
}  // namespace torch_ext::engine
