#include "engine/operators/slice.h"

namespace torch_ext::engine {
namespace {

Size inside(Size bound, Size size) { return is_less(bound, 0) ? max(bound + size, 0) : min(bound, size); }

const Registration<Slice> kSlice("slice");

}  // namespace

Slice::Slice(Fields& fields)
    : View(fields),
      axis_(fields.axis()),
      start_(fields.optional_size("start").value_or(SizeField{})),
      end_(fields.optional_size("end")),
      step_(fields.integer("step", 1, 1)) {}

Shape Slice::infer(const Shapes& shapes) const {
  Shape own = shapes[input];
  Size& size = own.sizes[shapes.axis_of(own, axis_)];
  size = max((end_ ? inside(shapes[*end_], size) : size) - inside(shapes[start_], size), 0);
  if (step_ > 1) size = (size + (step_ - 1)) / step_;
  return own;
}

int64_t Slice::first_index(const Planner& planner) const {
  return inside(planner.number(start_), planner[input].sizes[planner.axis_of(input, axis_)]).number();
}

std::optional<int64_t> Slice::start_along(const Planner& planner, int64_t axis) const {
  return step_ == 1 && planner.axis_of(input, axis_) == axis ? std::optional(first_index(planner)) : std::nullopt;
}

std::optional<Tensor> Slice::view(const Planner& planner, const Tensor& tensor) const {
  const int64_t axis = planner.axis_of(input, axis_);
  return tensor.sliced(axis, first_index(planner), planner[result].sizes[axis], step_);
}

}  // namespace torch_ext::engine
