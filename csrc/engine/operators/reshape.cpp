// Replaces `count` dimensions, from `axis` on, with `shape`. By default it replaces them all.
#include "engine/operators/view.h"

namespace torch_ext::engine {
namespace {

class Reshape final : public InvertibleView {
 public:
  explicit Reshape(Fields& fields)
      : InvertibleView(fields),
        axis_(fields.axis(0)),
        count_(fields.integer("count", 0, kAll)),
        shape_(fields.sizes("shape")) {}

  Shape infer(const Shapes& shapes) const override {
    const Shape& given = shapes[input];
    const int64_t begin = axis_ == given.rank() ? axis_ : shapes.axis_of(given, axis_);
    const int64_t end = count_ == kAll ? given.rank() : begin + count_;
    shapes.require(end <= given.rank(), "it replaces more dimensions than those of ", given);
    Sizes wanted;
    for (const SizeField& size : shape_) wanted.push_back(shapes[size]);
    Shape own{given.dtype, {given.sizes.begin(), given.sizes.begin() + begin}};
    const Sizes middle = resolved(shapes, wanted, elements_of(given.sizes, begin, end));
    own.sizes.append(middle.begin(), middle.end());
    own.sizes.append(given.sizes.begin() + end, given.sizes.end());
    return own;
  }

  void prepare(Planner& planner) const override {
    const Tensor& given = planner.read(input);
    std::optional<Tensor> own = view(planner, given);
    if (const auto place = own ? std::nullopt : place_for(planner, input)) {
      planner.copy(given, *place);
      own = planner.home(result);
    }
    planner.set_view(result, own ? *own : *view(planner, planner.read_dense(input, contiguous_order(given.rank()))));
  }

 private:
  static constexpr int64_t kAll = -1;

  // A size of -1 takes what the others leave.
  Sizes resolved(const Shapes& shapes, const Sizes& wanted, Size elements) const {
    Sizes sizes = wanted;
    Size* const free = std::ranges::find(sizes, -1, &Size::known);
    if (free != sizes.end()) *free = 1;
    bool fits = std::ranges::all_of(sizes, [](Size size) { return at_least(size, 0); });
    if (fits && free != sizes.end()) {
      fits = at_least(elements_of(sizes), 1);
      if (fits) *free = elements / elements_of(sizes);
    }
    shapes.require(fits && equal(elements_of(sizes), elements), "shape ", wanted, " is invalid for ", shapes[input]);
    return sizes;
  }

  std::optional<Tensor> view(const Planner& planner, const Tensor& tensor) const override {
    return tensor.reshaped(planner[result].sizes);
  }
  std::optional<Tensor> inverse(const Planner& planner, const Tensor& tensor) const override {
    return tensor.reshaped(planner[input].sizes);
  }

  const int64_t axis_, count_;
  const std::vector<SizeField> shape_;
};

const Registration<Reshape> kReshape("reshape");

}  // namespace
}  // namespace torch_ext::engine
