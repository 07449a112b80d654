// Surrounds its first input with the scalar that is its second. `padding` is PyTorch's: the last dimension comes
// first, and a negative amount crops.
#include "engine/planner.h"

namespace torch_ext::engine {
namespace {

class Pad final : public Operator {
 public:
  explicit Pad(Fields& fields) : inputs_(fields.tensors("inputs", 2)), padding_(fields.sizes("padding")) {
    if (padding_.size() % 2 != 0) fields.fail("'padding' takes two items for each dimension");
  }

  Shape infer(const Shapes& shapes) const override {
    Shape own = shapes[inputs_[0]];
    shapes.require_like("its filler", shapes[inputs_[1]], {own.dtype, {}});
    shapes.require(dims() <= own.rank(), "it pads more dimensions than those of ", own);
    for (int64_t i = 0; i < dims(); ++i) {
      Size& size = own.sizes[own.rank() - 1 - i];
      const Size before = shapes[padding_[2 * i]];
      const Size after = shapes[padding_[2 * i + 1]];
      shapes.require(at_least(size + before, 0) && at_least(size + after, 0) && at_least(size + before + after, 0),
                     "it crops more than there is of ", shapes[inputs_[0]]);
      size = size + before + after;
    }
    return own;
  }

  Dims strides(const Planner& planner, Value own) const override {
    const Tensor& input = planner[inputs_[0]];
    return std::ranges::count(input.strides, 0) > 0 ? Operator::strides(planner, own)
                                                    : planner.strides_in(own, input.order());
  }

  void prepare(Planner& planner) const override {
    Tensor from = planner.read(inputs_[0]);
    if (std::ranges::all_of(padding_, [&](const SizeField& amount) { return planner.number(amount) == 0; }))
      return planner.set_view(result, from);
    const Tensor filler = planner.read(inputs_[1]);
    const auto fill = [&](const Tensor& part) {
      planner.copy({part.dtype, part.sizes, Dims::filled(part.rank(), 0), filler.address}, part);
    };
    Tensor inside = planner.write(result);
    for (int64_t i = 0; i < dims(); ++i) {
      const int64_t axis = inside.rank() - 1 - i;
      const int64_t before = planner.number(padding_[2 * i]);
      const int64_t start = std::clamp<int64_t>(before, 0, inside.sizes[axis]);
      const int64_t end = std::clamp(before + from.sizes[axis], start, inside.sizes[axis]);
      fill(inside.sliced(axis, 0, start));
      fill(inside.sliced(axis, end, inside.sizes[axis] - end));
      inside = inside.sliced(axis, start, end - start);
      from = from.sliced(axis, larger(-before, 0), end - start);
    }
    planner.copy(from, inside);
  }

 private:
  int64_t dims() const { return std::ssize(padding_) / 2; }

  const Values inputs_;
  const std::vector<SizeField> padding_;
};

const Registration<Pad> kPad("pad");

}  // namespace
}  // namespace torch_ext::engine
