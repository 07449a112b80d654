// Indexes adjacent dimensions, from `axis` on, each with a tensor. Those broadcast, and take the dimensions' place.
#include "ops/indexing/gather.h"

#include "engine/planner.h"
#include "ops/tiles.h"

namespace torch_ext::engine {
namespace {

class GatherOperator final : public Operator {
 public:
  explicit GatherOperator(Fields& fields)
      : input_(fields.tensor("inputs")),
        indices_(fields.tensors("indices")),
        axis_(fields.axis()),
        out_of_range_(kRules[fields.choice("out_of_range", {"raises", "wraps", "zeros"})]) {
    if (std::ssize(indices_) + 2 > Tiles::kMostOperands) fields.fail("it has more than 7 indices");
  }

  Shape infer(const Shapes& shapes) const override {
    const Shape& data = shapes[input_];
    const int64_t axis = shapes.axis_of(data, axis_);
    shapes.require(axis + std::ssize(indices_) <= data.rank(), "it has too many indices for ", data);
    Sizes picked;
    for (const Value index : indices_) {
      shapes.require(shapes[index].dtype == Dtype::int64 || shapes[index].dtype == Dtype::int32,
                     "indices must be int32 or int64, got ", shapes[index]);
      picked = shapes.broadcast(picked, shapes[index].sizes);
    }
    Shape own{data.dtype, {data.sizes.begin(), data.sizes.begin() + axis}};
    own.sizes.append(picked.begin(), picked.end());
    own.sizes.append(data.sizes.begin() + axis + indices_.size(), data.sizes.end());
    return own;
  }

  void prepare(Planner& planner) const override {
    const Tensor& data = planner.read(input_);
    const int64_t axis = planner.axis_of(input_, axis_);
    const int64_t trailing = data.rank() - axis - std::ssize(indices_);
    const int64_t picked_end = planner[result].rank() - trailing;
    Stage stage{nullptr, {data.address}};
    Gather gather{.sizes = planner[result].sizes,
                  .data_strides = {data.strides.begin(), data.strides.begin() + axis},
                  .output_strides = {},
                  .indices = {},
                  .row_bytes = bytes_of(data.dtype),
                  .element_bytes = bytes_of(data.dtype),
                  .out_of_range = out_of_range_};
    while (gather.data_strides.size() < picked_end) gather.data_strides.push_back(0);
    gather.data_strides.append(data.strides.end() - trailing, data.strides.end());
    for (int64_t i = 0; i < std::ssize(indices_); ++i) {
      const Tensor& index = planner.read(indices_[i]);
      Dims strides = index.broadcast_strides(picked_end);
      while (strides.size() < gather.sizes.size()) strides.push_back(0);
      gather.indices.push_back({index.dtype, strides, data.sizes[axis + i], data.strides[axis + i]});
      stage.inputs.push_back(index.address);
    }
    const Tensor& own = planner.write(result);
    gather.output_strides = own.strides;
    // Trailing dimensions that are dense on both sides are one row.
    for (int64_t dim = own.rank() - 1, row = 1; dim >= picked_end; row *= own.sizes[dim--]) {
      if (own.sizes[dim] != 1 && (own.strides[dim] != row || gather.data_strides[dim] != row)) break;
      gather.row_bytes *= std::exchange(gather.sizes[dim], 1);
    }
    stage.output = own.address;
    stage.bytes = static_cast<double>(own.bytes());
    stage.layer = prepare_gather(planner.context(), std::move(gather));
    planner.add(std::move(stage));
  }

 private:
  static constexpr OutOfRange kRules[] = {OutOfRange::raises, OutOfRange::wraps_once, OutOfRange::gives_zeros};

  const Value input_;
  const Values indices_;
  const int64_t axis_;
  const OutOfRange out_of_range_;
};

const Registration<GatherOperator> kGather("gather");

}  // namespace
}  // namespace torch_ext::engine
