// Its first input, with the slices of its second in the places along `axis` that `indices` names.
#include "engine/planner.h"
#include "ops/indexing/scatter.h"

namespace torch_ext::engine {
namespace {

class IndexCopy final : public Operator {
 public:
  explicit IndexCopy(Fields& fields)
      : inputs_(fields.tensors("inputs", 2)),
        indices_(fields.tensor("indices")),
        axis_(fields.axis()),
        wraps_(fields.flag("wraps")) {}

  Shape infer(const Shapes& shapes) const override {
    const Shape &data = shapes[inputs_[0]], &indices = shapes[indices_];
    shapes.require(indices.dtype == Dtype::int64 && indices.rank() == 1, "indices must be an int64 vector, got ",
                   indices);
    Shape source = data;
    source.sizes[shapes.axis_of(data, axis_)] = indices.sizes[0];
    shapes.require_like("its second input", shapes[inputs_[1]], source);
    return data;
  }

  Value overwrites() const override { return inputs_[0]; }

  void prepare(Planner& planner) const override {
    const Tensor &data = planner.read(inputs_[0]), &source = planner.read(inputs_[1]);
    const Tensor& indices = planner.read(indices_);
    const Tensor& own = planner.write(result);
    planner.copy(data, own);
    if (source.elements() == 0) return;
    const int64_t axis = planner.axis_of(result, axis_);
    const Scatter scatter{source.sizes,    source.strides,     own.strides,         axis,
                          own.sizes[axis], indices.strides[0], bytes_of(own.dtype), wraps_};
    planner.add({.layer = prepare_scatter(planner.context(), scatter),
                 .inputs = {source.address, indices.address, own.address},  // the last makes it wait for the copy
                 .output = own.address,
                 .bytes = static_cast<double>(source.bytes())});
  }

 private:
  const Values inputs_;
  const Value indices_;
  const int64_t axis_;
  const bool wraps_;
};

const Registration<IndexCopy> kIndexCopy("index_copy");

}  // namespace
}  // namespace torch_ext::engine
