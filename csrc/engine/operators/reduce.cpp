// Reduces `count` dimensions, from `axis` on, to a size of 1. With `indices`, an extreme's places are a second result.
#include "ops/reduce/reduce.h"

#include "engine/planner.h"

namespace torch_ext::engine {
namespace {

class ReduceOperator final : public Operator {
 public:
  explicit ReduceOperator(Fields& fields)
      : input_(fields.tensor("inputs")),
        axis_(fields.axis()),
        count_(fields.integer("count", 1, 1)),
        reduction_(kReductions[fields.choice("function", {"sum", "sum_of_squares", "mean", "max", "min", "cumsum"})]),
        has_indices_(is_extreme() && fields.flag("indices")) {}

  int64_t results() const override { return has_indices_ ? 2 : 1; }

  Shape infer(const Shapes& shapes) const override {
    Shape own = shapes[input_];
    const int64_t axis = shapes.axis_of(own, axis_);
    shapes.require(axis + count_ <= own.rank(), "it reduces more dimensions than those of ", own);
    shapes.require(own.dtype == Dtype::float32 || (own.dtype == Dtype::int64 && reduction_ != Reduction::mean),
                   "it cannot take ", own);
    for (int64_t dim = axis; dim < axis + count_ && reduction_ != Reduction::cumsum; ++dim) {
      shapes.require(!is_extreme() || at_least(own.sizes[dim], 1), "it cannot reduce a dimension of size 0");
      own.sizes[dim] = 1;
    }
    if (shapes.result_index() == 1) own.dtype = Dtype::int64;
    return own;
  }

  Dims strides(const Planner& planner, Value own) const override { return planner.strides_in(own, order(planner)); }

  void prepare(Planner& planner) const override {
    planner.read(input_);
    const Dims dims = order(planner);
    const Tensor input = planner.read_dense(input_, dims).permuted(dims);
    const int64_t begin = std::ranges::find(dims, planner.axis_of(input_, axis_)) - dims.begin();
    Reduce reduce{reduction_, input.dtype == Dtype::int64, product_of(input.sizes, 0, begin),
                  product_of(input.sizes, begin, begin + count_), product_of(input.sizes, begin + count_)};
    for (int64_t i = 0; i < results(); ++i) {
      if (i == 1) reduce.reduction = reduction_ == Reduction::max ? Reduction::argmax : Reduction::argmin;
      const Address output = planner.write_dense(result + i, dims).address;
      const Program::Source& source = planner.source(result + i);
      if (source.readers.empty() && source.output == kNone) continue;
      planner.add({prepare_reduce(planner.context(), reduce), {input.address}, {}, {}, output});
    }
  }

 private:
  static constexpr Reduction kReductions[] = {
      Reduction::sum, Reduction::sum_of_squares, Reduction::mean, Reduction::max, Reduction::min, Reduction::cumsum};

  bool is_extreme() const { return reduction_ == Reduction::max || reduction_ == Reduction::min; }

  // The input's own, if the reduced dimensions follow each other in it.
  Dims order(const Planner& planner) const {
    const Dims own = planner[input_].order();
    const int64_t axis = planner.axis_of(input_, axis_);
    const int64_t begin = std::ranges::find(own, axis) - own.begin();
    bool fits = begin + count_ <= own.size();
    for (int64_t i = 0; fits && i < count_; ++i) fits = own[begin + i] == axis + i;
    return fits ? own : contiguous_order(own.size());
  }

  const Value input_;
  const int64_t axis_, count_;
  const Reduction reduction_;
  const bool has_indices_;
};

const Registration<ReduceOperator> kReduce("reduce");

}  // namespace
}  // namespace torch_ext::engine
