// Takes the channels of two images in turn: a concatenation and a channel shuffle.
#include "ops/elementwise/interleave.h"

#include "engine/planner.h"

namespace torch_ext::engine {
namespace {

class Interleave final : public Operator {
 public:
  explicit Interleave(Fields& fields) : inputs_(fields.tensors("inputs", 2)) {}

  Shape infer(const Shapes& shapes) const override {
    Shape own = shapes[inputs_[0]];
    shapes.require(own.rank() >= 2 && (own.dtype == Dtype::float32 || own.dtype == Dtype::uint8), "it cannot take ",
                   own);
    shapes.require_like("each input", shapes[inputs_[1]], own);
    own.sizes[1] = own.sizes[1] * 2;
    return own;
  }

  Dims strides(const Planner& planner, Value own) const override {
    return planner.strides_in(own, order_with_last(planner[own].rank(), 1));
  }

  void prepare(Planner& planner) const override {
    const Tensor even = planner.read_rows(inputs_[0], 1);
    const Tensor odd = planner.read_rows(inputs_[1], 1);
    const Tensor& own = planner.write_rows(result, 1);
    const Interleaving problem{
        even.elements() / even.sizes[1], even.sizes[1], *even.row_stride(1), *odd.row_stride(1), *own.row_stride(1),
        own.dtype == Dtype::uint8};
    planner.add({prepare_interleave(planner.context(), problem), {even.address, odd.address}, {}, {}, own.address});
  }

 private:
  const Values inputs_;
};

const Registration<Interleave> kInterleave("interleave");

}  // namespace
}  // namespace torch_ext::engine
