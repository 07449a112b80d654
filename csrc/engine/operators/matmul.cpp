// Multiplies two batches of matrices, which broadcast.
#include "engine/planner.h"
#include "ops/elementwise/expression.h"
#include "ops/matmul/batched.h"

namespace torch_ext::engine {
namespace {

class Matmul final : public Operator {
 public:
  explicit Matmul(Fields& fields) : inputs_(fields.tensors("inputs", 2)) {}

  Shape infer(const Shapes& shapes) const override {
    const Sizes& a = shapes.require_floats(inputs_[0]).sizes;
    const Sizes& b = shapes.require_floats(inputs_[1]).sizes;
    shapes.require(a.size() >= 2 && b.size() >= 2 && equal(a.back(), b[b.size() - 2]), "sizes ", a, " and ", b,
                   " cannot be multiplied");
    Shape own{Dtype::float32, shapes.broadcast({a.begin(), a.end() - 2}, {b.begin(), b.end() - 2})};
    own.sizes.push_back(a[a.size() - 2]);
    own.sizes.push_back(b.back());
    return own;
  }

  void prepare(Planner& planner) const override {
    const int64_t rank = planner[result].rank();
    const Tensor& a = planner.read(inputs_[0]);
    const Tensor& b = planner.read(inputs_[1]);
    const std::optional<Tensor> home = planner.home(result);
    const bool fits_home = home && (home->strides.back() == 1 || home->sizes.back() == 1);
    const Tensor& c = fits_home ? planner.write(result) : planner.write_dense(result, contiguous_order(rank));
    if (a.sizes.back() == 0)
      return planner.add(
          {prepare_expression(planner.context(), {{}}, c.sizes, {{c.dtype, c.strides}}), {}, {}, {}, c.address});
    const auto batch = [&](const Dims& dims) { return Dims(dims.begin(), dims.end() - 2); };
    const auto matrices = [](const Tensor& tensor) {
      const int64_t last = tensor.rank() - 1;
      const int64_t column_stride = tensor.sizes[last] == 1 ? 1 : tensor.strides[last];
      return Matrices<const float>{
          nullptr, 0, tensor.sizes[last - 1] == 1 ? tensor.sizes[last] : tensor.strides[last - 1], column_stride};
    };
    const BatchedProducts products{{matrices(a),
                                    matrices(b),
                                    {nullptr, 0, matrices(c).row_stride, 1},
                                    1,
                                    c.sizes[rank - 2],
                                    a.sizes.back(),
                                    c.sizes.back()},
                                   batch(c.sizes),
                                   batch(a.broadcast_strides(rank)),
                                   batch(b.broadcast_strides(rank)),
                                   batch(c.strides)};
    planner.add({prepare_batched_products(planner.context(), products), {a.address, b.address}, {}, {}, c.address});
  }

  double flops(const Planner& planner) const override {
    return 2 * static_cast<double>(planner[result].elements()) * static_cast<double>(planner[inputs_[0]].sizes.back());
  }

 private:
  const Values inputs_;
};

const Registration<Matmul> kMatmul("matmul");

}  // namespace
}  // namespace torch_ext::engine
