#include "engine/operators/view.h"

namespace torch_ext::engine {
namespace {

class Permute final : public InvertibleView {
 public:
  explicit Permute(Fields& fields) : InvertibleView(fields), order_(read_order(fields, "order")) {}

  Shape infer(const Shapes& shapes) const override {
    const Shape& given = shapes[input];
    shapes.require(order_.size() == given.rank(), "its order does not have the dimensions of ", given);
    Shape own{given.dtype, {}};
    for (const int64_t dim : order_) own.sizes.push_back(given.sizes[dim]);
    return own;
  }

 private:
  std::optional<Tensor> view(const Planner&, const Tensor& tensor) const override { return tensor.permuted(order_); }

  std::optional<Tensor> inverse(const Planner&, const Tensor& tensor) const override {
    Dims back = order_;
    for (int64_t dim = 0; dim < order_.size(); ++dim) back[order_[dim]] = dim;
    return tensor.permuted(back);
  }

  const Dims order_;
};

const Registration<Permute> kPermute("permute");

}  // namespace
}  // namespace torch_ext::engine
