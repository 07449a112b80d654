#include "engine/planner.h"
#include "ops/norm/norm.h"

namespace torch_ext::engine {
namespace {

class GroupNormOperator final : public Operator {
 public:
  explicit GroupNormOperator(Fields& fields)
      : input_(fields.tensor("inputs")),
        scale_(fields.optional_constant("scale")),
        shift_(fields.optional_constant("shift")),
        slope_(fields.optional_constant("slopes")),
        groups_(fields.integer("groups", 1)),
        epsilon_(fields.real("epsilon")),
        activation_(fields.activation()) {
    if (slope_ != kNone && activation_.kind != ActivationKind::none)
      fields.fail("it has both slopes and an activation");
  }

  Shape infer(const Shapes& shapes) const override {
    const Shape& input = shapes.require_floats(input_);
    shapes.require(input.rank() >= 2 && equal(input.sizes[1] % groups_, 0), "groups must divide the channels of ",
                   input);
    shapes.require_vector("scale", scale_, input.sizes[1]);
    shapes.require_vector("shift", shift_, input.sizes[1]);
    shapes.require_vector("slopes", slope_, 1);
    return input;
  }

  Dims strides(const Planner& planner, Value own) const override {
    return is_planar(planner, planner[input_]) ? Operator::strides(planner, own)
                                               : planner.strides_in(own, order_with_last(planner[own].rank(), 1));
  }

  void prepare(Planner& planner) const override {
    const Tensor& given = planner.read(input_);
    GroupNorm norm{
        .images = given.sizes[0],
        .pixels = product_of(given.sizes, 2),
        .channels = given.sizes[1],
        .groups = groups_,
        .weight = planner.floats(scale_),
        .bias = planner.floats(shift_),
        .epsilon = epsilon_,
        .activation = slope_ == kNone ? activation_ : Activation{ActivationKind::leaky_relu, *planner.floats(slope_)}};
    if (is_planar(planner, given)) {
      const Address output = planner.write_dense(result, contiguous_order(given.rank())).address;
      return planner.add({prepare_planar_group_norm(planner.context(), norm), {given.address}, {}, {}, output});
    }
    const Tensor input = planner.read_rows(input_, 1);
    const Tensor& own = planner.write_rows(result, 1);
    norm.input_stride = *input.row_stride(1);
    norm.output_stride = *own.row_stride(1);
    const Address moments = planner.temporary(Dtype::float32, {norm.moments()}, {0}).address;
    planner.add({prepare_group_moments(planner.context(), norm), {input.address}, {}, {}, moments});
    planner.add({prepare_group_norm(planner.context(), norm), {input.address}, {}, moments, own.address});
  }

 private:
  // It then sums in another order, which strict mode does not allow.
  static bool is_planar(const Planner& planner, const Tensor& input) {
    return !planner.context().strict && !input.row_stride(1) &&
           input.has_strides(strides_for(input.sizes, contiguous_order(input.rank())));
  }

  const Value input_, scale_, shift_, slope_;
  const int64_t groups_;
  const double epsilon_;
  const Activation activation_;
};

const Registration<GroupNormOperator> kGroupNorm("group_norm");

}  // namespace
}  // namespace torch_ext::engine
